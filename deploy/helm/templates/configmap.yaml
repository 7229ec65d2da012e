{{- if .Values.deployment.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ti-watchdog.metadata" (dict "root" .) | nindent 2 }}
data:
  config.yaml: |
    {{- include "ti-watchdog.config" . | nindent 4 }}
{{- end }}
