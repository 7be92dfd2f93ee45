{{- define "latechunk.releaseLabels" -}}
app.kubernetes.io/name: latechunk
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Label values must be strings, and `--set tier=1` is a number. */}}
{{- define "latechunk.stringMap" -}}
{{- $strings := dict }}
{{- range $key, $value := . }}
{{- $_ := set $strings $key (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- toJson $strings }}
{{- end }}

{{/* Each of the following takes a dict of the chart's `root`, a pool's `name`, and the `pool`. */}}

{{- define "latechunk.name" -}}
{{ .root.Release.Name | trunc 36 | trimSuffix "-" }}-{{ .name }}
{{- end }}

{{- define "latechunk.labels" -}}
{{ include "latechunk.releaseLabels" .root }}
app.kubernetes.io/component: {{ .name | quote }}
{{- end }}

{{- define "latechunk.podLabels" -}}
{{- $labels := include "latechunk.labels" . | fromYaml }}
{{- $extraLabels := mergeOverwrite dict (.root.Values.podLabels | default dict) (.pool.podLabels | default dict) }}
{{- range $key, $_ := $extraLabels }}
{{- if hasKey $labels $key }}
{{- fail (printf "podLabels cannot set %s, which selects the pods" $key) }}
{{- end }}
{{- end }}
{{- include "latechunk.stringMap" (merge $labels $extraLabels) }}
{{- end }}

{{- define "latechunk.metadata" -}}
name: {{ include "latechunk.name" . }}
labels:
  {{- include "latechunk.labels" . | nindent 2 }}
{{- end }}

{{- define "latechunk.containerSecurityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
