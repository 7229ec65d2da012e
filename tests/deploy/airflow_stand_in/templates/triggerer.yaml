{{- define "airflow_metadata_secret" }}{{ .Release.Name }}-metadata{{ end -}}
apiVersion: v1
kind: Pod
metadata:
  name: triggerer
  labels: {tier: airflow, component: triggerer, release: {{ .Release.Name }}}
spec:
  securityContext: {runAsUser: 50000, fsGroup: 0}
  containers:
    {{- with .Values.triggerer.extraVolumeMounts }}
    - name: triggerer
      volumeMounts: {{ tpl (toYaml .) $ | nindent 8 }}
    {{- end }}
    {{- with .Values.triggerer.extraContainers }}
    {{- tpl (toYaml .) $ | nindent 4 }}
    {{- end }}
  volumes: {{ tpl (toYaml .Values.triggerer.extraVolumes) . | nindent 4 }}
