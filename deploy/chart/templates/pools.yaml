{{- range $name, $pool := .Values.pools }}
{{- if $pool }}
{{- $scope := dict "root" $ "name" $name "pool" $pool }}
---
# A StatefulSet, for the claim that keeps each pod's compile cache. It replaces one pod at a time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "latechunk.metadata" $scope | nindent 2 }}
spec:
  serviceName: {{ include "latechunk.name" $scope }}
  podManagementPolicy: Parallel
  minReadySeconds: 30  # until clients have found the new pod
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.minReplicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "latechunk.labels" $scope | nindent 6 }}
  template:
    metadata:
      labels: {{ include "latechunk.podLabels" $scope }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      {{- include "latechunk.pod" $scope | nindent 6 }}
  {{- if $.Values.compileCache.enabled }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $.Values.compileCache.size }}}}
        {{- with $.Values.compileCache.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "latechunk.metadata" $scope | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "latechunk.labels" $scope | nindent 6 }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "latechunk.metadata" $scope | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ include "latechunk.name" $scope }}}
  minReplicas: {{ $pool.minReplicas }}
  maxReplicas: {{ $pool.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: latechunk_queued_tokens}
        target: {type: AverageValue, averageValue: {{ int64 $pool.autoscaling.queuedTokens | quote }}}
  behavior:
    # An empty queue does not mean an idle pool, and a pod takes minutes to come back.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
{{- end }}
