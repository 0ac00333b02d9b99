groups:
  - name: trunkline
    rules:
      - alert: TrunklineDown
        expr: up{job="trunkline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: TrunklineHung
        expr: trunkline_hung == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A run on {{ $labels.instance }} makes no progress. Restart the server."

      - alert: TrunklineNotReady
        expr: trunkline_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready: a start-up model has failed, or still loads."

      - alert: TrunklineModelFailedToLoad
        expr: trunkline_failed_models > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} models failed to load or reload on {{ $labels.instance }}. The console says why."

      - alert: TrunklineRunsFail
        expr: >
          sum by (model) (rate(nv_inference_request_failure{reason="BACKEND"}[5m]))
          > 0.01 * sum by (model) (rate(nv_inference_request_success[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 1 in 100 runs of {{ $labels.model }} fail."

      - alert: TrunklineOverloaded
        expr: >
          sum by (model) (rate(nv_inference_request_failure{reason="REJECTED"}[5m]))
          > 0.05 * sum by (model) (rate(nv_inference_request_success[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 1 in 20 requests for {{ $labels.model }} are refused or time out. Add replicas."

      - alert: TrunklineUrgentRequestsWait
        expr: >
          histogram_quantile(0.95, sum by (le) (rate(trunkline_queue_duration_seconds_bucket{priority="1"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests of priority 1 queue for {{ $value | humanizeDuration }}: too much work claims that priority."

      - alert: TrunklineBatchingDeclined
        expr: trunkline_model_batching_declined == 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} asks for batching that could change its answers, and runs without it."

      - alert: TrunklineMemoryNearLimit
        # Not with --workers, where the sum counts the shared weights once for each worker.
        expr: process_resident_memory_bytes / trunkline_memory_limit_bytes > 0.9 unless trunkline_workers
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanizePercentage }} of its memory limit."
