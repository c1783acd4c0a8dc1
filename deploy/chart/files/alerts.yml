# For compose, the chart, and any other Prometheus. docs/monitoring.md has a runbook entry for each alert.
#
# Every selector has the matcher project!="", which the chart narrows to its own project.
# What belongs to no experiment, such as a shard's lag, has the project's name in the label `experiment` too.
# No experiment need have that name, so a rule that uses both kinds of series joins them on `project` alone.
# `max by (..., shard)` comes before any sum, because two workers report a shard for a moment when it moves.
groups:
  - name: stream-rita
    rules:
      # It looks back a day, because nothing reports the list of shards once the last worker has stopped.
      - alert: RitaShardUnowned
        expr: |
          max by (namespace, project, experiment, shard) (max_over_time(rita_shard_info{project!=""}[1d]))
            unless on (namespace, project, experiment, shard) rita_shard_live{project!=""} == 1
          or absent_over_time(rita_shard_info{project!=""}[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.project "stream-rita" }}: no worker is running {{ with $labels.shard }}shard {{ . }}{{ else }}any shard{{ end }}.'
          runbook: docs/monitoring.md#ritashardunowned

      - alert: RitaWorkerRestarting
        expr: |
          sum by (namespace, project, experiment) (increase(rita_restarts_total{project!=""}[15m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.project }}: workers keep failing and recovering."
          runbook: docs/monitoring.md#ritaworkerrestarting

      # A wait for Redis has its own alert, RitaCheckpointStale. Of the others, only `trim` lets decisions go on.
      - alert: RitaWorkerWaiting
        expr: |
          max by (namespace, project, experiment, shard, reason) (rita_wait_seconds{project!="", reason!="redis"}) > 300
        labels:
          severity: '{{ if eq $labels.reason "trim" }}warning{{ else }}critical{{ end }}'
        annotations:
          summary: '{{ $labels.project }}: {{ with $labels.shard }}shard {{ . }}{{ else }}a worker{{ end }} has been held up for five minutes ({{ $labels.reason }}).'
          runbook: docs/monitoring.md#ritaworkerwaiting

      - alert: RitaBoundaryOverdue
        expr: |
          (
            time() - max by (namespace, project, experiment) (rita_next_boundary_timestamp_seconds{project!=""}) > 300
            or
            time() - max by (namespace, project, experiment) (rita_last_boundary_timestamp_seconds{project!=""}) > 8 * 86400
              unless on (namespace, project, experiment) rita_next_boundary_timestamp_seconds{project!=""}
          )
          unless on (namespace, project, experiment) (rita_ended{project!=""} == 1 or rita_off{project!=""} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: the open period should have closed, so nobody gets a new decision."
          runbook: docs/monitoring.md#ritaboundaryoverdue

      - alert: RitaLagGrowing
        expr: |
          max by (namespace, project, experiment, shard) (rita_lag_records{project!=""})
            > max by (namespace, project, experiment, shard) (rita_lag_records{project!=""} offset 10m)
          and on (namespace, project, experiment, shard)
            (rita_lag_records{project!=""} > 10000 or rita_lag_seconds{project!=""} > 60)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.project }}: shard {{ $labels.shard }} is falling behind its outcomes."
          runbook: docs/monitoring.md#ritalaggrowing

      # This needs the relay's own metrics. To the workers, a stopped relay looks like a quiet app.
      - alert: RitaRelayBehind
        expr: |
          max by (namespace, project, experiment) (max_over_time(rita_relay_partitions{project!=""}[1d]))
            unless on (namespace, project, experiment) rita_relay_partitions{project!=""} > 0
          or
          (sum by (namespace, project, experiment) (rita_relay_lag_records{project!=""}) > 10000)
            > sum by (namespace, project, experiment) (rita_relay_lag_records{project!=""} offset 10m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.project }}: the relay has stopped, or is falling behind the app's topic."
          runbook: docs/monitoring.md#ritarelaybehind

      - alert: RitaCheckpointStale
        expr: |
          min by (namespace, project, experiment, shard) (rita_checkpoint_age_seconds{project!=""}) > 120
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.project }}: Redis is behind shard {{ $labels.shard }}, so lookups give old decisions."
          runbook: docs/monitoring.md#ritacheckpointstale

      # Each `or` falls back on the last reported value, so that the alert still works when a shard has no owner.
      # Prometheus keeps that value for 15 days by default, which is less than a topic may. So the second half
      # fires after a week without an owner, whatever the limit is, unless every experiment has ended.
      - alert: RitaRetentionNearCheckpoint
        expr: |
          time() - (
            max by (namespace, project, experiment, shard) (rita_recovery_point_timestamp_seconds{project!=""})
            or max by (namespace, project, experiment, shard) (last_over_time(rita_recovery_point_timestamp_seconds{project!=""}[14d]))
          )
          > on (namespace, project, experiment) group_left 0.5 * (
            min by (namespace, project, experiment) (rita_retention_seconds{project!=""})
            or min by (namespace, project, experiment) (last_over_time(rita_retention_seconds{project!=""}[14d]))
              unless on (namespace, project, experiment) rita_shards{project!=""}
          )
          or
          (
            max by (namespace, project, experiment, shard) (last_over_time(rita_recovery_point_timestamp_seconds{project!=""}[14d]))
            unless on (namespace, project, experiment, shard) last_over_time(rita_recovery_point_timestamp_seconds{project!=""}[7d])
            and on (namespace, project, experiment) last_over_time(rita_retention_seconds{project!=""}[14d])
            unless on (namespace, project) min by (namespace, project) (
              max by (namespace, project, experiment) (last_over_time(rita_ended{project!=""}[14d]))
            ) == 1
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.project }}: Kafka will delete outcomes that shard {{ $labels.shard }} has not saved in a snapshot."
          runbook: docs/monitoring.md#ritaretentionnearcheckpoint

      # A shard takes its totals with it to another worker. The highest total minus the lowest counts each record
      # once. increase() would count some twice if a shard left a worker and came back.
      # The three parts are the whole project, each experiment's own values and arms, and the relay.
      - alert: RitaRejectedShareHigh
        expr: |
          sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard) (rita_rejected_total{project!=""})
            - min by (namespace, project, experiment, shard) (min_over_time(rita_rejected_total{project!=""}[1h]))
          )
          / (sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard) (rita_records_total{project!=""})
            - min by (namespace, project, experiment, shard) (min_over_time(rita_records_total{project!=""}[1h]))
          ) >= 100) > 0.05
          or
          sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard) (rita_entries_rejected_total{project!=""})
            - min by (namespace, project, experiment, shard) (min_over_time(rita_entries_rejected_total{project!=""}[1h]))
          )
          / (sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard, fate) (rita_events_total{project!="", fate!="unrelated"})
            - min by (namespace, project, experiment, shard, fate) (min_over_time(rita_events_total{project!="", fate!="unrelated"}[1h]))
          ) >= 100) > 0.05
          or
          sum by (namespace, project, experiment) (increase(rita_relay_records_total{project!="", fate="rejected"}[1h]))
          / (sum by (namespace, project, experiment) (increase(rita_relay_records_total{project!="", fate=~"copied|rejected"}[1h])) >= 100)
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: over 5% of the last hour's records were rejected."
          runbook: docs/monitoring.md#ritarejectedsharehigh

      # Other experiments' records, and those of outsiders, would hide the share of a small experiment.
      - alert: RitaUncreditedShareHigh
        expr: |
          sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard, fate) (rita_events_total{project!="", fate=~"wrong_arm|late"})
            - min by (namespace, project, experiment, shard, fate) (min_over_time(rita_events_total{project!="", fate=~"wrong_arm|late"}[1h]))
          )
          / (sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard, fate) (rita_events_total{project!="", fate!~"unrelated|outside|off"})
            - min by (namespace, project, experiment, shard, fate) (min_over_time(rita_events_total{project!="", fate!~"unrelated|outside|off"}[1h]))
          ) >= 100) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: over 10% of recent records were late or named the wrong arm."
          runbook: docs/monitoring.md#ritauncreditedsharehigh

      # A few are normal just after `traffic` is lowered. After the end, outsiders rightly get the final arm.
      - alert: RitaOutsidersExposed
        expr: |
          sum by (namespace, project, experiment) (
            max by (namespace, project, experiment, shard) (rita_misexposed_total{project!=""})
            - min by (namespace, project, experiment, shard) (min_over_time(rita_misexposed_total{project!=""}[1h]))
          ) >= 10
          unless on (namespace, project, experiment) rita_ended{project!=""} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: individuals outside the experiment are getting an arm other than the default."
          runbook: docs/monitoring.md#ritaoutsidersexposed

      # Individuals settle only in periods that they take part in. The last clause estimates how many those are.
      - alert: RitaSwitchRateNotSettling
        expr: |
          max by (namespace, project, experiment) (rita_switch_rate{project!=""} and rita_ranked{project!=""} >= 500) > 0.35
          and
            max by (namespace, project, experiment) (rita_period{project!=""})
            * max by (namespace, project, experiment) (rita_ranked{project!=""})
            / sum by (namespace, project, experiment) (max by (namespace, project, experiment, shard, arm) (rita_enrolled{project!=""}))
            > 10
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.experiment }}: over 35% still switch arm at each boundary."
          runbook: docs/monitoring.md#ritaswitchratenotsettling

      - alert: RitaResponsesTied
        expr: |
          max by (namespace, project, experiment) (rita_tied_share{project!=""} and rita_ranked{project!=""} >= 100) > 0.99
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.experiment }}: nearly every response ties with another."
          runbook: docs/monitoring.md#ritaresponsestied

      # The expected count is the sum of individuals' own probabilities, so learning toward one arm does not fire it.
      # It has no `for`, because a period's figures are final and the next period may hide the loss.
      - alert: RitaSampleRatioMismatch
        expr: |
          max by (namespace, project, experiment) (
            abs(rita_ranked_on_arm{project!=""} - rita_ranked_expected{project!=""})
            / sqrt(rita_ranked_variance{project!=""} >= 25)
          ) > 5
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.experiment }}: one arm has fewer responses than its probabilities allow."
          runbook: docs/monitoring.md#ritasampleratiomismatch

      # These two have no `for`, because their intervals already allow for a look after every period.
      - alert: RitaGuardrailHarmed
        expr: |
          min by (namespace, project, experiment, guardrail) (rita_guardrail_state{project!=""}) == -1
          unless on (namespace, project, experiment) rita_ended{project!=""} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.experiment }}: the guardrail {{ $labels.guardrail }} shows harm."
          runbook: docs/monitoring.md#ritaguardrailharmed

      - alert: RitaPolicyDidWorse
        expr: |
          min by (namespace, project, experiment) (rita_verdict{project!=""}) == -1
          unless on (namespace, project, experiment) rita_ended{project!=""} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: the policy did worse than a single arm."
          runbook: docs/monitoring.md#ritapolicydidworse

      - alert: RitaGuardrailsUnchecked
        expr: |
          max by (namespace, project, experiment) (rita_verdict_wait_seconds{project!=""}) > 1800
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }}: its guardrails have not been checked since a close half an hour ago."
          runbook: docs/monitoring.md#ritaguardrailsunchecked
