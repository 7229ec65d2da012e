{{- if .Values.deployment.enabled }}
{{- $name := include "ti-watchdog.fullname" . }}
{{- $host := ternary (printf "[%s]" .Values.http.host) .Values.http.host (contains ":" .Values.http.host) }}
{{- range $suffix := include "ti-watchdog.suffixes" . | fromYamlArray }}
{{- with $ }}
{{- /* The first keeps the selector that it has always had, as that cannot be changed. */}}
{{- $copy := ternary (dict "ti-watchdog/copy" (trimPrefix "-copy-" $suffix)) dict (ne $suffix "") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ti-watchdog.metadata" (dict "root" . "suffix" $suffix) | nindent 2 }}
spec:
  replicas: {{ ternary (min 1 .Values.replicaCount) (int .Values.replicaCount) .Values.persistence.enabled }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- /* With a volume, the old pod must let go of it first. */}}
      maxSurge: {{ ternary 0 1 .Values.persistence.enabled }}
      maxUnavailable: {{ ternary 1 0 .Values.persistence.enabled }}
  selector:
    matchLabels:
      {{- merge (include "ti-watchdog.selectorLabels" . | fromYaml) $copy | toYaml | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "ti-watchdog.labels" . | fromYaml) $copy .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "ti-watchdog.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- range $field := list "serviceAccountName" "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: ti-watchdog
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --config, /etc/ti-watchdog/config.yaml]
          env:
            {{- /* For the commands that are run in the container. */}}
            - name: TI_WATCHDOG_CONFIG
              value: /etc/ti-watchdog/config.yaml
            - name: TI_WATCHDOG__HTTP__LISTEN
              value: {{ printf "%s:%d" $host (int .Values.http.port) | quote }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.http.port }}
          {{- range $field := list "livenessProbe" "readinessProbe" "resources" "securityContext" }}
          {{- with get $.Values $field }}
          {{- dict $field . | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: settings
              mountPath: /etc/ti-watchdog
              readOnly: true
            - name: state
              mountPath: /var/lib/ti-watchdog
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- /* Files, not variables: a rotated password then arrives without a restart. */}}
        - name: settings
          projected:
            defaultMode: 288 # 0440: PostgreSQL's client refuses a key that others can read.
            sources:
              - configMap:
                  name: {{ $name }}
              - secret:
                  name: {{ .Values.database.existingSecret | quote }}
                  items:
                    - key: {{ .Values.database.secretKey | quote }}
                      path: database_url
              {{- with include "ti-watchdog.tlsFiles" . | fromYaml }}
              - secret:
                  name: {{ $.Values.database.tls.existingSecret | quote }}
                  items:
                    {{- range $setting, $key := . }}
                    - key: {{ $key | quote }}
                      path: {{ $setting }}
                    {{- end }}
              {{- end }}
              {{- with .Values.http.token.existingSecret }}
              - secret:
                  name: {{ . | quote }}
                  items:
                    - key: {{ $.Values.http.token.secretKey | quote }}
                      path: token
              {{- end }}
        - name: state
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim:
            claimName: {{ and (not $suffix) .Values.persistence.existingClaim | default (print $name $suffix) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
