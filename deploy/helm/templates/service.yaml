{{- if .Values.deployment.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "ti-watchdog.metadata" (dict "root" . "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  {{- /* A blind watchdog is unready, and that is when its metrics and pages are needed. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "ti-watchdog.selectorLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
{{- end }}
