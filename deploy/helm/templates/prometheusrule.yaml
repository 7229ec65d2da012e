{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- $scope := printf "namespace=%q" .Release.Namespace }}
{{- if and .Values.deployment.enabled .Values.serviceMonitor.enabled }}
{{- $scope = printf "%s, job=%q" $scope (include "ti-watchdog.job" .) }}
{{- end }}
{{- $scope = $values.scope | default $scope }}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- $unknown := $values.disabledAlerts }}
{{- range $group := $file.groups }}
{{- $kept := list }}
{{- range $rule := $group.rules }}
{{- $_ := set $rule "expr" (replace "job=~\".+\"" $scope $rule.expr) }}
{{- if $rule.alert }}
{{- $_ := set $rule "labels" (merge $rule.labels $values.alertLabels) }}
{{- $_ := set $rule.annotations "runbook_url" (replace "docs/runbooks.md" $values.runbookUrl $rule.annotations.runbook_url) }}
{{- $unknown = without $unknown $rule.alert }}
{{- end }}
{{- if not (has $rule.alert $values.disabledAlerts) }}
{{- $kept = append $kept $rule }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $kept }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "prometheusRule.disabledAlerts: no alert is named %s" (join ", " .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ti-watchdog.metadata" (dict "root" . "labels" $values.labels) | nindent 2 }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
