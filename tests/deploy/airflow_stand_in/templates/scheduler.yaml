{{- with .Values.scheduler }}
apiVersion: v1
kind: Pod
metadata:
  name: scheduler
spec:
  containers:
    - name: scheduler
      volumeMounts: {{ tpl (toYaml .extraVolumeMounts) $ | nindent 8 }}
  volumes: {{ tpl (toYaml .extraVolumes) $ | nindent 4 }}
{{- end }}
