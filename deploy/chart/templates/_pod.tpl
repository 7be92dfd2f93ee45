{{- define "latechunk.pod" -}}
{{- $values := .root.Values }}
{{- $bundle := $values.bundle }}
{{- $image := required "set image" $values.image }}
{{- if eq (empty $bundle.volume) (empty $bundle.remote) }}
{{- fail "set either bundle.volume or bundle.remote" }}
{{- end }}
{{- if not (regexMatch "^[0-9a-f]{64}$" $bundle.manifestSha256) }}
{{- fail "set bundle.manifestSha256 to the sha256 of the bundle's manifest.json" }}
{{- end }}
{{- if not (or $values.apiKeySecret $values.apiKeysFileSecret $values.anonymous) }}
{{- fail "set apiKeySecret or apiKeysFileSecret, or anonymous=true to disable authentication" }}
{{- end }}
{{- $logFormat := $values.logFormat | default "text" }}
{{- if not (has $logFormat (list "text" "json")) }}
{{- fail (printf "logFormat=%v must be text or json" $logFormat) }}
{{- end }}
{{- $bundleDirectory := clean (printf "/bundle/%s" $bundle.path) }}
{{- $ready := dict "path" "/ready" "port" "api" "scheme" (ternary "HTTP" "HTTPS" (empty $values.tlsSecret)) -}}
# The pause before SIGTERM, and then what `serve` allows for draining full queues.
terminationGracePeriodSeconds: {{ add 60 (mul 6 .pool.queueSeconds) }}
enableServiceLinks: false
automountServiceAccountToken: false
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .pool.runtimeClassName | default $values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- with .pool.affinity | default $values.affinity }}
affinity: {{ toJson . }}
{{- end }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson (.pool.nodeSelector | default dict) }}
tolerations: {{ toJson (.pool.tolerations | default list) }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "latechunk.labels" . | nindent 8 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
initContainers:
  {{- if $bundle.remote }}
  - name: fetch
    image: {{ quote $bundle.fetchImage }}
    args: [copy, --config=, {{ quote $bundle.remote }}, {{ quote $bundleDirectory }}]
    {{- with $bundle.credentialsSecret }}
    envFrom: [{secretRef: {name: {{ quote . }}}}]
    {{- end }}
    volumeMounts: [{name: bundle, mountPath: /bundle}]
    {{- include "latechunk.containerSecurityContext" . | nindent 4 }}
  {{- end }}
  - name: check
    image: {{ quote $image }}
    command: [sh, -c, 'echo "$0  $1/manifest.json" | sha256sum --check']
    args: [{{ quote $bundle.manifestSha256 }}, {{ quote $bundleDirectory }}]
    volumeMounts: [{name: bundle, mountPath: /bundle, readOnly: true}]
    {{- include "latechunk.containerSecurityContext" . | nindent 4 }}
containers:
  - name: server
    image: {{ quote $image }}
    args:
      - serve
      - {{ quote $bundleDirectory }}
      - --host=0.0.0.0
      - --queue-seconds={{ .pool.queueSeconds }}
      - --log-format={{ $logFormat }}
      {{- if $values.apiKeysFileSecret }}
      - --api-keys-file=/keys/keys.json
      {{- end }}
      {{- if .pool.queriesOnly }}
      - --queries-only
      {{- end }}
      {{- if $values.tlsSecret }}
      - --tls-cert=/tls/tls.crt
      - --tls-key=/tls/tls.key
      {{- end }}
      {{- range $values.aliases }}
      - {{ printf "--alias=%s" . | quote }}
      {{- end }}
      {{- range .pool.extraArgs }}
      - {{ quote . }}
      {{- end }}
    env:
      - {name: XDG_CACHE_HOME, value: /cache}
      - {name: TRITON_CACHE_DIR, value: /cache/triton}
      {{- with $values.apiKeySecret }}
      - name: LATECHUNK_API_KEY
        valueFrom: {secretKeyRef: {name: {{ quote . }}, key: api-key}}
      {{- end }}
      {{- range concat ($values.extraEnv | default list) (.pool.extraEnv | default list) }}
      - {{ toJson . }}
      {{- end }}
    ports:
      - {name: grpc, containerPort: 8001}
      - {name: metrics, containerPort: 8002}
      - {name: api, containerPort: 8080}
    # There is no liveness probe: `serve` restarts a failed engine, and exits when that fails.
    startupProbe:
      httpGet: {{ toJson $ready }}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: {{ div $values.startupSeconds 5 }}
    readinessProbe:
      httpGet: {{ toJson $ready }}
      periodSeconds: 5
      timeoutSeconds: 5
    lifecycle:
      # Services and clients stop sending before the server stops taking.
      preStop: {exec: {command: [sleep, "15"]}}
    resources: {{ toJson .pool.resources }}
    volumeMounts:
      - {name: bundle, mountPath: /bundle, readOnly: true}
      - {name: cache, mountPath: /cache}
      - {name: shared-memory, mountPath: /dev/shm}
      - {name: scratch, mountPath: /tmp}
      {{- if $values.apiKeysFileSecret }}
      # The kubelet does not update a subPath mount.
      - {name: keys, mountPath: /keys, readOnly: true}
      {{- end }}
      {{- if $values.tlsSecret }}
      - {name: tls, mountPath: /tls, readOnly: true}
      {{- end }}
    {{- include "latechunk.containerSecurityContext" . | nindent 4 }}
volumes:
  - {{ merge (dict "name" "bundle") ($bundle.volume | default (dict "emptyDir" dict)) | toJson }}
  - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ quote $values.sharedMemory }}}}
  - {name: scratch, emptyDir: {}}
  {{- if not $values.compileCache.enabled }}
  - {name: cache, emptyDir: {}}
  {{- end }}
  {{- with $values.apiKeysFileSecret }}
  - {name: keys, secret: {secretName: {{ quote . }}, items: [{key: keys.json, path: keys.json}]}}
  {{- end }}
  {{- with $values.tlsSecret }}
  - {name: tls, secret: {secretName: {{ quote . }}}}
  {{- end }}
{{- end }}
