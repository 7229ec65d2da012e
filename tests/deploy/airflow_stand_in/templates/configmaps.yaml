{{- range $name, $content := .Values.extraConfigMaps }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ tpl $name $ }}
data: {{ tpl $content.data $ | nindent 2 }}
{{- end }}
