{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "winnow.name" -}}
{{ ternary .Release.Name (print .Release.Name "-winnow") (contains "winnow" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "winnow.selector" -}}
app.kubernetes.io/name: winnow
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "winnow.metadata" -}}
name: {{ include "winnow.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "winnow.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
