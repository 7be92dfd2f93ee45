# Required: built from deploy/Dockerfile.
image: ""
imagePullSecrets: []

bundle:
  # Required: either a volume, such as {persistentVolumeClaim: {claimName: bundles}}, with the
  # bundle's path in it...
  volume: {}
  path: ""
  # ...or a directory in an object store, as rclone names it, such as ":s3,env_auth:bucket/bundle".
  remote: ""
  # A Secret with rclone's environment, where the service account is not enough.
  credentialsSecret: ""
  fetchImage: rclone/rclone:1.71
  # Required: `sha256sum manifest.json`. The manifest holds every other file's checksum, which the
  # server checks, so this pins the whole bundle.
  manifestSha256: ""

# One of these three is required. A Secret with the entry `api-key`, which is read once...
apiKeySecret: ""
# ...a Secret with named keys in the entry `keys.json`, whose changes apply without a restart...
apiKeysFileSecret: ""
# ...or no authentication.
anonymous: false
# A kubernetes.io/tls Secret whose certificate names the Services below.
tlsSecret: ""
# More names for the model in the HTTP API.
aliases: []

serviceAccountName: ""
# Tensors cross /dev/shm. This counts toward a pod's memory.
sharedMemory: 2Gi
# The most that loading, compiling and warming up may take.
startupSeconds: 900
# text or json.
logFormat: text
# Both need the Prometheus Operator. prometheusRule installs alerts.yaml. Its rules cover every
# latechunk server that Prometheus scrapes, so enable it in one release only.
podMonitor: false
prometheusRule: false
# kube-prometheus-stack selects only resources with the label {release: ITS_RELEASE_NAME}.
monitoringLabels: {}

# A pool can set these four too. Its runtimeClassName and affinity replace these, and its podLabels
# and extraEnv are added.
runtimeClassName: ""
affinity: {}
podLabels: {}
# For the server container, such as [{name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel:4318"}].
extraEnv: []

# Restricts ingress. Each list holds NetworkPolicy peers, and an empty list closes its ports.
networkPolicy:
  enabled: false
  # gRPC and the HTTP API. The default is every pod of the release's namespace.
  clients: [{podSelector: {}}]
  # The metrics port. The default is every pod of the cluster.
  metricsScrapers: [{namespaceSelector: {}}]

# Each pod has a claim of its own for compiled kernels and timings, which its successors reuse.
compileCache:
  enabled: true
  size: 5Gi
  storageClassName: ""

# A pool is left out if it is set to null. Without autoscaling, it has minReplicas pods.
pools:
  queries:
    queriesOnly: true
    queueSeconds: 60
    minReplicas: 2
    # Needs a metrics adapter that serves latechunk_queued_tokens.
    autoscaling: {enabled: true, maxReplicas: 8, queuedTokens: 256}
    resources:
      requests: {cpu: 4, memory: 16Gi}
      limits: {nvidia.com/gpu: 1, memory: 24Gi}
    nodeSelector: {}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
    extraArgs: []
  documents:
    queriesOnly: false
    queueSeconds: 60
    minReplicas: 2
    autoscaling: {enabled: true, maxReplicas: 16, queuedTokens: 30000}
    resources:
      requests: {cpu: 4, memory: 16Gi}
      limits: {nvidia.com/gpu: 1, memory: 24Gi}
    nodeSelector: {}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
    extraArgs: []
