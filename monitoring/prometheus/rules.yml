groups:
  - name: hybridpca
    rules:
      - alert: HybridpcaLatencyRising
        expr: |
          (
            histogram_quantile(0.99, sum by (job, le) (rate(hybridpca_latency_seconds_bucket[5m]))) > 1
          ) > 3 * histogram_quantile(0.99, sum by (job, le) (rate(hybridpca_latency_seconds_bucket[1h] offset 30m)))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is over three times as slow as it was, and takes over a second."
          runbook: docs/troubleshooting.md#latency-rising
      - alert: HybridpcaConsumerLag
        expr: |
          hybridpca_kafka_lag_messages > 10000 and deriv(hybridpca_kafka_lag_messages[10m]) >= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is behind its topic, and is not catching up."
          runbook: docs/troubleshooting.md#consumer-lag
      - alert: HybridpcaWatermarkStalled
        expr: |
          changes(hybridpca_watermark_timestamp_seconds[10m]) == 0 and increase(hybridpca_rows_in_total[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} takes rows, but its watermark stands still."
          runbook: docs/troubleshooting.md#watermark-stalled
      - alert: HybridpcaWorkersLost
        expr: |
          hybridpca_workers < max_over_time(hybridpca_workers[1h])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has fewer workers than it had."
          runbook: docs/troubleshooting.md#workers-lost
      - alert: HybridpcaSnapshotStale
        expr: |
          hybridpca_state_age_seconds{kind="snapshot"} > 3 * hybridpca_state_interval_seconds + 60
          or (hybridpca_state_age_seconds{kind="snapshot"} > 3600 unless hybridpca_state_interval_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has stored no model for three slides."
          runbook: docs/troubleshooting.md#snapshot-stale
      - alert: HybridpcaCheckpointStale
        expr: |
          hybridpca_state_age_seconds{kind="checkpoint"} > 3 * hybridpca_state_interval_seconds + 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has missed three checkpoints."
          runbook: docs/troubleshooting.md#checkpoint-stale
      - alert: HybridpcaIllConditioned
        expr: |
          hybridpca_condition_number{part="kept"} > 1e6
          or ignoring (part) hybridpca_condition_number{part="whole"} > 1e10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has variances of very different sizes."
          runbook: docs/troubleshooting.md#ill-conditioned
      - alert: HybridpcaSolverUnconverged
        expr: |
          increase(hybridpca_unconverged_models_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has published a model that the solver did not finish."
          runbook: docs/troubleshooting.md#solver-unconverged
      - alert: HybridpcaComponentsOscillating
        expr: |
          resets(hybridpca_components[1h]) >= 3
          and changes(hybridpca_components[1h]) - resets(hybridpca_components[1h]) >= 3
          unless hybridpca_keys
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} keeps changing its number of components."
          runbook: docs/troubleshooting.md#components-oscillating
      - alert: HybridpcaErrorRising
        expr: |
          rate(hybridpca_scored_error_total[10m]) / rate(hybridpca_rows_out_total[10m])
            > 2 * avg_over_time(hybridpca_reconstruction_error[1h] offset 30m) + 1e-9
          or avg_over_time(hybridpca_reconstruction_error[10m])
            > 2 * avg_over_time(hybridpca_reconstruction_error[1h] offset 30m) + 1e-9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} reconstructs its rows less than half as well as it did."
          runbook: docs/troubleshooting.md#error-rising
