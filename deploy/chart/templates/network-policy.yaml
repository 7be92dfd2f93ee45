{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote .Release.Name }}
spec:
  podSelector:
    matchLabels:
      {{- include "latechunk.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with an empty `from` would admit every source, so it is omitted.
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{port: grpc}, {port: api}]
    {{- end }}
    {{- with .Values.networkPolicy.metricsScrapers }}
    - from: {{ toJson . }}
      ports: [{port: metrics}]
    {{- end }}
{{- end }}
