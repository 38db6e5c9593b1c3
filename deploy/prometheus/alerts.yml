groups:
  - name: winnow
    rules:
      - alert: WinnowDown
        # A pod that is gone has no series at all. One that came back has its name, and a new address.
        expr: |
          up{job=~".*winnow.*"} == 0
          or (max_over_time(up{job=~".*winnow.*"}[1h]) unless on (job, namespace, pod) up)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, and its sequences may be lost."

      - alert: WinnowRestarting
        expr: resets(winnow_queue_seconds_count[30m]) >= 2
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Its log names any device error or hung launch."

      - alert: WinnowPoolNearlyFull
        expr: winnow_pool_free_bytes / winnow_pool_bytes < 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has under 5% of --memory free."

      - alert: WinnowHostPoolNearlyFull
        expr: winnow_host_pool_free_bytes / winnow_host_pool_bytes < 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has under 5% of --host_memory free."

      - alert: WinnowRefusing
        expr: sum by (instance) (rate(winnow_requests_total{code="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests for lack of room, or for a limit."

      - alert: WinnowUnauthenticated
        expr: sum by (instance) (rate(winnow_requests_total{code="UNAUTHENTICATED"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps getting calls with a missing or unknown token."

      - alert: WinnowQueueing
        expr: histogram_quantile(0.99, rate(winnow_queue_seconds_bucket[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} makes over 1% of its work wait more than 10 ms."

      - alert: WinnowLowQuality
        expr: rate(winnow_audit_kept_mass_sum[15m]) / rate(winnow_audit_kept_mass_count[15m]) < 0.8
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} reads under 80% of the attention mass. Its clients need a larger budget."

      - alert: WinnowStillDraining
        expr: winnow_draining == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has taken no new sequences for half an hour."
