{{- $image := print .Values.defaultAirflowRepository ":" .Values.defaultAirflowTag }}
{{- $confined := "{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}" }}
{{- range $component := list "scheduler" "triggerer" }}
{{- $values := get $.Values $component }}
{{- $labels := dict "tier" "airflow" "component" $component "release" $.Release.Name | toJson }}
{{- $isStateful := ($values.persistence | default dict).enabled }}
---
apiVersion: apps/v1
kind: {{ if $isStateful }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  name: {{ $component }}
spec:
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      securityContext: {runAsUser: {{ $.Values.uid }}, fsGroup: 0}
      terminationGracePeriodSeconds: 60
      containers:
        - name: {{ $component }}
          image: {{ $image }}
          args: [airflow, {{ $component }}]
          securityContext: {{ $confined }}
          env:
            - name: AIRFLOW__DATABASE__SQL_ALCHEMY_CONN
              valueFrom:
                secretKeyRef: {name: {{ include "airflow_metadata_secret" $ }}, key: connection}
            {{- range $.Values.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts: {{ include "entries" (list $ $values.extraVolumeMounts "1.10.0") | nindent 12 }}
            - {name: logs, mountPath: {{ $.Values.airflowHome }}/logs}
        - name: {{ $component }}-log-groomer
          image: {{ $image }}
          args: [bash, /clean-logs]
          securityContext: {{ $confined }}
          volumeMounts:
            - {name: logs, mountPath: {{ $.Values.airflowHome }}/logs}
        {{- include "entries" (list $ $values.extraContainers "1.14.0") | nindent 8 }}
      volumes: {{ include "entries" (list $ $values.extraVolumes "1.10.0") | nindent 8 }}
  {{- if $.Values.logs.persistence.enabled }}
        - {name: logs, persistentVolumeClaim: {claimName: logs}}
  {{- else if not $isStateful }}
        - {name: logs, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: logs}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  {{- end }}
{{- end }}
