# Prometheus alert rules. With the Prometheus operator, this file is the `spec` of a PrometheusRule.
groups:
  - name: latechunk
    rules:
      - alert: LatechunkEngineDown
        expr: latechunk_engine_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has had no engine for 5 minutes."

      - alert: LatechunkEngineRestarting
        expr: increase(latechunk_engine_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.model }} on {{ $labels.instance }} restarts repeatedly."

      - alert: LatechunkServerErrors
        expr: |
          sum by (namespace, model) (rate(latechunk_responses_total{status=~"internal|unavailable"}[5m]))
            / sum by (namespace, model) (rate(latechunk_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.model }} fail in the server."

      # A corpus job fills the document queue by design, so only queries count.
      - alert: LatechunkQueriesRejected
        expr: |
          sum by (namespace, model) (rate(latechunk_responses_total{task="queries", status="overloaded"}[5m]))
            / sum by (namespace, model) (rate(latechunk_responses_total{task="queries"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A full queue rejects over 1% of the queries to {{ $labels.model }}."

      - alert: LatechunkQueryLatencyHigh
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, model, le) (rate(latechunk_request_seconds_bucket{task="queries"}[5m]))
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 query latency of {{ $labels.model }} exceeds 1 second."

      - alert: LatechunkKeyRateLimited
        expr: sum by (namespace, model, key) (rate(latechunk_key_rate_limited_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The key {{ $labels.key }} has been at its limit on {{ $labels.model }} for 30 minutes."

      - alert: LatechunkKeysFileInvalid
        expr: max by (namespace, instance) (latechunk_keys_file_invalid) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The API keys file on {{ $labels.instance }} is invalid, so its previous keys apply."

      - alert: LatechunkGpuMemoryFull
        expr: |
          max by (namespace, instance, device) (
            latechunk_gpu_memory_used_bytes / latechunk_gpu_memory_total_bytes
          ) > 0.97
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has under 3% of its memory free."
