# For `promtool test rules`. In each case, one instance is at fault and the other comes close.
rule_files: [../../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="winnow",instance="bad"}', values: 1x4 0x60 }
      - { series: 'up{job="winnow",instance="good"}', values: 1x30 0 1x30 }
    alert_rule_test:
      - alertname: WinnowDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: winnow, instance: bad, severity: critical }
            exp_annotations:
              summary: bad does not answer, and its sequences may be lost.

  - interval: 1m
    input_series:
      - { series: 'up{job="winnow",pod="winnow-0",instance="bad"}', values: 1x20 stale }
      - { series: 'up{job="winnow",pod="winnow-1",instance="old"}', values: 1x20 stale }
      - { series: 'up{job="winnow",pod="winnow-1",instance="good"}', values: _x22 1x40 }
    alert_rule_test:
      - alertname: WinnowDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: winnow, pod: winnow-0, instance: bad, severity: critical }
            exp_annotations:
              summary: bad does not answer, and its sequences may be lost.

  - interval: 1m
    input_series:
      - { series: 'winnow_queue_seconds_count{instance="bad"}', values: 9x20 1+1x5 1+1x30 }
      - { series: 'winnow_queue_seconds_count{instance="good"}', values: 9x20 1+1x40 }
    alert_rule_test:
      - alertname: WinnowRestarting
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations:
              summary: bad keeps restarting. Its log names any device error or hung launch.

  - interval: 1m
    input_series:
      - { series: 'winnow_pool_free_bytes{instance="bad"}', values: 4x60 }
      - { series: 'winnow_pool_free_bytes{instance="good"}', values: 6x60 }
      - { series: 'winnow_pool_bytes{instance="bad"}', values: 100x60 }
      - { series: 'winnow_pool_bytes{instance="good"}', values: 100x60 }
    alert_rule_test:
      - alertname: WinnowPoolNearlyFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad has under 5% of --memory free.

  - interval: 1m
    input_series:
      - { series: 'winnow_host_pool_free_bytes{instance="bad"}', values: 4x60 }
      - { series: 'winnow_host_pool_free_bytes{instance="good"}', values: 0x60 }
      - { series: 'winnow_host_pool_bytes{instance="bad"}', values: 100x60 }
      - { series: 'winnow_host_pool_bytes{instance="good"}', values: 0x60 }
    alert_rule_test:
      - alertname: WinnowHostPoolNearlyFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad has under 5% of --host_memory free.

  - interval: 1m
    input_series:
      - { series: 'winnow_requests_total{code="RESOURCE_EXHAUSTED",instance="bad"}', values: 0+1x60 }
      - { series: 'winnow_requests_total{code="RESOURCE_EXHAUSTED",instance="good"}', values: 0x35 1x25 }
    alert_rule_test:
      - alertname: WinnowRefusing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad keeps refusing requests for lack of room, or for a limit.

  - interval: 1m
    input_series:
      - { series: 'winnow_requests_total{code="UNAUTHENTICATED",instance="bad"}', values: 0+1x60 }
      - { series: 'winnow_requests_total{code="UNAUTHENTICATED",instance="good"}', values: 7x60 }
    alert_rule_test:
      - alertname: WinnowUnauthenticated
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad keeps getting calls with a missing or unknown token.

  - interval: 1m
    input_series:
      - { series: 'winnow_queue_seconds_bucket{le="0.001",instance="bad"}', values: 0+90x60 }
      - { series: 'winnow_queue_seconds_bucket{le="0.001",instance="good"}', values: 0+100x60 }
      - { series: 'winnow_queue_seconds_bucket{le="0.1",instance="bad"}', values: 0+100x60 }
      - { series: 'winnow_queue_seconds_bucket{le="0.1",instance="good"}', values: 0+100x60 }
      - { series: 'winnow_queue_seconds_bucket{le="+Inf",instance="bad"}', values: 0+100x60 }
      - { series: 'winnow_queue_seconds_bucket{le="+Inf",instance="good"}', values: 0+100x60 }
    alert_rule_test:
      - alertname: WinnowQueueing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad makes over 1% of its work wait more than 10 ms.

  - interval: 1m
    input_series:
      - { series: 'winnow_audit_kept_mass_sum{instance="bad"}', values: 0+70x60 }
      - { series: 'winnow_audit_kept_mass_sum{instance="good"}', values: 0+95x60 }
      - { series: 'winnow_audit_kept_mass_count{instance="bad"}', values: 0+100x60 }
      - { series: 'winnow_audit_kept_mass_count{instance="good"}', values: 0+100x60 }
    alert_rule_test:
      - alertname: WinnowLowQuality
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad reads under 80% of the attention mass. Its clients need a larger budget.

  - interval: 1m
    input_series:
      - { series: 'winnow_draining{instance="bad"}', values: 1x60 }
      - { series: 'winnow_draining{instance="good"}', values: 0x35 1x25 }
    alert_rule_test:
      - alertname: WinnowStillDraining
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: bad has taken no new sequences for half an hour.
