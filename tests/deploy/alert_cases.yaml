# For `promtool test rules`. In each case, `search` has the fault and `healthy` is just below it.
rule_files: [../../deploy/chart/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'latechunk_engine_ready{model="search", instance="a"}', values: "1 0x10"}
      - {series: 'latechunk_engine_ready{model="healthy", instance="a"}', values: "1 0 0 0 1x7"}
      - {series: 'latechunk_engine_restarts_total{model="search", instance="a"}', values: "0x20 1 2 3x9"}
      - {series: 'latechunk_engine_restarts_total{model="healthy", instance="a"}', values: "0x20 1 2x10"}
    alert_rule_test:
      - {alertname: LatechunkEngineDown, eval_time: 4m}
      - alertname: LatechunkEngineDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, model: search, instance: a}
            exp_annotations: {summary: search on a has had no engine for 5 minutes.}
      - alertname: LatechunkEngineRestarting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: search, instance: a}
            exp_annotations: {summary: The engine of search on a restarts repeatedly.}

  - interval: 1m
    input_series:
      - {series: 'latechunk_responses_total{model="search", task="queries", status="ok"}', values: "0+1000x20"}
      - {series: 'latechunk_responses_total{model="search", task="queries", status="internal"}', values: "0+20x20"}
      - {series: 'latechunk_responses_total{model="search", task="queries", status="overloaded"}', values: "0+20x20"}
      - {series: 'latechunk_responses_total{model="healthy", task="queries", status="ok"}', values: "0+1000x20"}
      - {series: 'latechunk_responses_total{model="healthy", task="queries", status="internal"}', values: "0+5x20"}
      - {series: 'latechunk_responses_total{model="healthy", task="queries", status="overloaded"}', values: "0+5x20"}
      - {series: 'latechunk_responses_total{model="healthy", task="queries", status="invalid"}', values: "0+100x20"}
      - {series: 'latechunk_responses_total{model="healthy", task="documents", status="overloaded"}', values: "0+100x20"}
    alert_rule_test:
      - alertname: LatechunkServerErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: search}
            exp_annotations: {summary: Over 1% of the requests to search fail in the server.}
      - alertname: LatechunkQueriesRejected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: search}
            exp_annotations: {summary: A full queue rejects over 1% of the queries to search.}

  - interval: 1m
    input_series:
      - {series: 'latechunk_request_seconds_bucket{model="search", task="queries", le="1"}', values: "0+980x20"}
      - {series: 'latechunk_request_seconds_bucket{model="search", task="queries", le="2.5"}', values: "0+1000x20"}
      - {series: 'latechunk_request_seconds_bucket{model="search", task="queries", le="+Inf"}', values: "0+1000x20"}
      - {series: 'latechunk_request_seconds_bucket{model="healthy", task="queries", le="1"}', values: "0+995x20"}
      - {series: 'latechunk_request_seconds_bucket{model="healthy", task="queries", le="2.5"}', values: "0+1000x20"}
      - {series: 'latechunk_request_seconds_bucket{model="healthy", task="queries", le="+Inf"}', values: "0+1000x20"}
    alert_rule_test:
      - alertname: LatechunkQueryLatencyHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: search}
            exp_annotations: {summary: The p99 query latency of search exceeds 1 second.}

  - interval: 1m
    input_series:
      - {series: 'latechunk_key_rate_limited_total{model="search", key="batch"}', values: "0+5x40"}
      - {series: 'latechunk_key_rate_limited_total{model="healthy", key="batch"}', values: "0+5x10 50x29"}
      - {series: 'latechunk_keys_file_invalid{model="search", instance="a"}', values: "0 1x39"}
      - {series: 'latechunk_keys_file_invalid{model="healthy", instance="b"}', values: "0x34 1 0x5"}
      - {series: 'latechunk_gpu_memory_used_bytes{model="search", instance="a", device="cuda:0"}', values: "99x40"}
      - {series: 'latechunk_gpu_memory_total_bytes{model="search", instance="a", device="cuda:0"}', values: "100x40"}
      - {series: 'latechunk_gpu_memory_used_bytes{model="healthy", instance="a", device="cuda:1"}', values: "96x40"}
      - {series: 'latechunk_gpu_memory_total_bytes{model="healthy", instance="a", device="cuda:1"}', values: "100x40"}
    alert_rule_test:
      - alertname: LatechunkKeyRateLimited
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, model: search, key: batch}
            exp_annotations: {summary: The key batch has been at its limit on search for 30 minutes.}
      - alertname: LatechunkKeysFileInvalid
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The API keys file on a is invalid, so its previous keys apply."}
      - alertname: LatechunkGpuMemoryFull
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "cuda:0"}
            exp_annotations: {summary: "cuda:0 on a has under 3% of its memory free."}
