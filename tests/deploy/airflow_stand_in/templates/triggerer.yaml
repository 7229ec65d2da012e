{{- define "airflow_metadata_secret" }}{{ .Release.Name }}-metadata{{ end -}}
apiVersion: v1
kind: Pod
metadata:
  name: triggerer
  labels: {tier: airflow, component: triggerer, release: {{ .Release.Name }}}
spec:
  securityContext: {runAsUser: 50000, fsGroup: 0}
  containers: {{ tpl (toYaml .Values.triggerer.extraContainers) . | nindent 4 }}
  volumes: {{ tpl (toYaml .Values.triggerer.extraVolumes) . | nindent 4 }}
