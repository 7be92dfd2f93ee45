{{- if .Values.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ include "latechunk.stringMap" .Values.monitoringLabels }}
spec:
  selector:
    matchLabels:
      {{- include "latechunk.releaseLabels" . | nindent 6 }}
  podMetricsEndpoints: [{port: metrics, interval: 15s}]
{{- end }}
{{- if .Values.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ include "latechunk.stringMap" .Values.monitoringLabels }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
