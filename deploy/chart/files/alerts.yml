# For compose, the chart, and any other Prometheus. docs/monitoring.md has a runbook entry for each alert.
#
# Every selector has the matcher experiment!="", which the chart narrows to its own experiment.
# `max by (..., shard)` comes before any sum, because two workers report a shard for a moment when it moves.
groups:
  - name: stream-rita
    rules:
      # It looks back a day, because nothing reports the list of shards once the last worker has stopped.
      - alert: RitaShardUnowned
        expr: |
          max by (namespace, experiment, shard) (max_over_time(rita_shard_info{experiment!=""}[1d]))
            unless on (namespace, experiment, shard) rita_shard_live{experiment!=""} == 1
          or absent_over_time(rita_shard_info{experiment!=""}[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.experiment "stream-rita" }}: no worker is running {{ with $labels.shard }}shard {{ . }}{{ else }}any shard{{ end }}.'
          runbook: docs/monitoring.md#ritashardunowned

      - alert: RitaWorkerRestarting
        expr: |
          sum by (namespace, experiment) (increase(rita_restarts_total{experiment!=""}[15m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: workers keep failing and recovering."
          runbook: docs/monitoring.md#ritaworkerrestarting

      # A wait for Redis has its own alert, RitaCheckpointStale. Of the others, only `trim` lets decisions go on.
      - alert: RitaWorkerWaiting
        expr: |
          max by (namespace, experiment, shard, reason) (rita_wait_seconds{experiment!="", reason!="redis"}) > 300
        labels:
          severity: '{{ if eq $labels.reason "trim" }}warning{{ else }}critical{{ end }}'
        annotations:
          summary: '{{ $labels.experiment }}: {{ with $labels.shard }}shard {{ . }}{{ else }}a worker{{ end }} has been held up for five minutes ({{ $labels.reason }}).'
          runbook: docs/monitoring.md#ritaworkerwaiting

      - alert: RitaBoundaryOverdue
        expr: |
          (
            time() - max by (namespace, experiment) (rita_next_boundary_timestamp_seconds{experiment!=""}) > 300
            or
            time() - max by (namespace, experiment) (rita_last_boundary_timestamp_seconds{experiment!=""}) > 8 * 86400
              unless on (namespace, experiment) rita_next_boundary_timestamp_seconds{experiment!=""}
          )
          unless on (namespace, experiment) rita_ended{experiment!=""} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: the open period should have closed, so nobody gets a new decision."
          runbook: docs/monitoring.md#ritaboundaryoverdue

      - alert: RitaLagGrowing
        expr: |
          max by (namespace, experiment, shard) (rita_lag_records{experiment!=""})
            > max by (namespace, experiment, shard) (rita_lag_records{experiment!=""} offset 10m)
          and on (namespace, experiment, shard)
            (rita_lag_records{experiment!=""} > 10000 or rita_lag_seconds{experiment!=""} > 60)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: shard {{ $labels.shard }} is falling behind its outcomes."
          runbook: docs/monitoring.md#ritalaggrowing

      # This needs the relay's own metrics. To the workers, a stopped relay looks like a quiet app.
      - alert: RitaRelayBehind
        expr: |
          max by (namespace, experiment) (max_over_time(rita_relay_partitions{experiment!=""}[1d]))
            unless on (namespace, experiment) rita_relay_partitions{experiment!=""} > 0
          or
          (sum by (namespace, experiment) (rita_relay_lag_records{experiment!=""}) > 10000)
            > sum by (namespace, experiment) (rita_relay_lag_records{experiment!=""} offset 10m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: the relay has stopped, or is falling behind the app's topic."
          runbook: docs/monitoring.md#ritarelaybehind

      - alert: RitaCheckpointStale
        expr: |
          min by (namespace, experiment, shard) (rita_checkpoint_age_seconds{experiment!=""}) > 120
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: Redis is behind shard {{ $labels.shard }}, so lookups give old decisions."
          runbook: docs/monitoring.md#ritacheckpointstale

      # Each `or` falls back on the last reported value, so that the alert still works when a shard has no owner.
      # Prometheus keeps that value for 15 days by default, which is less than a topic may. So the second half
      # fires after a week without an owner, whatever the limit is.
      - alert: RitaRetentionNearCheckpoint
        expr: |
          time() - (
            max by (namespace, experiment, shard) (rita_recovery_point_timestamp_seconds{experiment!=""})
            or max by (namespace, experiment, shard) (last_over_time(rita_recovery_point_timestamp_seconds{experiment!=""}[14d]))
          )
          > on (namespace, experiment) group_left 0.5 * (
            min by (namespace, experiment) (rita_retention_seconds{experiment!=""})
            or min by (namespace, experiment) (last_over_time(rita_retention_seconds{experiment!=""}[14d]))
              unless on (namespace, experiment) rita_shards{experiment!=""}
          )
          or
          (
            max by (namespace, experiment, shard) (last_over_time(rita_recovery_point_timestamp_seconds{experiment!=""}[14d]))
            unless on (namespace, experiment, shard) last_over_time(rita_recovery_point_timestamp_seconds{experiment!=""}[7d])
            and on (namespace, experiment) last_over_time(rita_retention_seconds{experiment!=""}[14d])
            unless on (namespace, experiment) last_over_time(rita_ended{experiment!=""}[14d]) == 1
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.experiment }}: Kafka will delete outcomes that shard {{ $labels.shard }} has not saved in a snapshot."
          runbook: docs/monitoring.md#ritaretentionnearcheckpoint

      # A shard takes its totals with it to another worker. The highest total minus the lowest counts each record
      # once. increase() would count some twice if a shard left a worker and came back.
      - alert: RitaRejectedShareHigh
        expr: |
          sum by (namespace, experiment) (
            max by (namespace, experiment, shard, fate) (rita_events_total{experiment!="", fate="rejected"})
            - min by (namespace, experiment, shard, fate) (min_over_time(rita_events_total{experiment!=""}[1h]))
          )
          / (sum by (namespace, experiment) (
            max by (namespace, experiment, shard, fate) (rita_events_total{experiment!=""})
            - min by (namespace, experiment, shard, fate) (min_over_time(rita_events_total{experiment!=""}[1h]))
          ) >= 100) > 0.05
          or
          sum by (namespace, experiment) (increase(rita_relay_records_total{experiment!="", fate="rejected"}[1h]))
          / (sum by (namespace, experiment) (increase(rita_relay_records_total{experiment!="", fate=~"copied|rejected"}[1h])) >= 100)
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: over 5% of the last hour's records were rejected."
          runbook: docs/monitoring.md#ritarejectedsharehigh

      - alert: RitaUncreditedShareHigh
        expr: |
          sum by (namespace, experiment) (
            max by (namespace, experiment, shard, fate) (rita_events_total{experiment!="", fate=~"wrong_arm|late"})
            - min by (namespace, experiment, shard, fate) (min_over_time(rita_events_total{experiment!=""}[1h]))
          )
          / (sum by (namespace, experiment) (
            max by (namespace, experiment, shard, fate) (rita_events_total{experiment!=""})
            - min by (namespace, experiment, shard, fate) (min_over_time(rita_events_total{experiment!=""}[1h]))
          ) >= 100) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: over 10% of recent records were late or named the wrong arm."
          runbook: docs/monitoring.md#ritauncreditedsharehigh

      # Individuals settle only in periods that they take part in. The last clause estimates how many those are.
      - alert: RitaSwitchRateNotSettling
        expr: |
          max by (namespace, experiment) (rita_switch_rate{experiment!=""} and rita_ranked{experiment!=""} >= 500) > 0.35
          and
            max by (namespace, experiment) (rita_period{experiment!=""})
            * max by (namespace, experiment) (rita_ranked{experiment!=""})
            / sum by (namespace, experiment) (max by (namespace, experiment, shard, arm) (rita_enrolled{experiment!=""}))
            > 10
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.experiment }}: over 35% still switch arm at each boundary."
          runbook: docs/monitoring.md#ritaswitchratenotsettling

      - alert: RitaResponsesTied
        expr: |
          max by (namespace, experiment) (rita_tied_share{experiment!=""} and rita_ranked{experiment!=""} >= 100) > 0.99
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.experiment }}: nearly every response ties with another."
          runbook: docs/monitoring.md#ritaresponsestied

      # The expected count is the sum of individuals' own probabilities, so learning toward one arm does not fire it.
      # It has no `for`, because a period's figures are final and the next period may hide the loss.
      - alert: RitaSampleRatioMismatch
        expr: |
          max by (namespace, experiment) (
            abs(rita_ranked_on_arm{experiment!=""} - rita_ranked_expected{experiment!=""})
            / sqrt(rita_ranked_variance{experiment!=""} >= 25)
          ) > 5
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.experiment }}: one arm has fewer responses than its probabilities allow."
          runbook: docs/monitoring.md#ritasampleratiomismatch
