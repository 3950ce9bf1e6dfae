# Prometheus alert rules. Every relay reports the whole database's backlog, hence max and not sum.
# The label `database` is there only with `databases`.
# They assume that the scrape job is named outbox-relay.
groups:
  - name: outbox-relay
    rules:
      - alert: OutboxRelayDown
        expr: absent(up{job="outbox-relay"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay answers, so nothing is published.

      - alert: OutboxRelayWithoutDatabase
        expr: relay_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A relay cannot read the outbox. Run `relay check` where it runs.

      - alert: OutboxMessagesLate
        expr: max by (database, queue) (relay_oldest_due_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} has a message that is {{ $value | humanizeDuration }} late. Run `relay status`."

      - alert: OutboxPublishesFailing
        expr: sum by (database, queue, fault) (rate(relay_failed_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Publishing {{ $labels.queue }} keeps failing. Run `relay status`."

      - alert: OutboxDeadMessages
        expr: max by (database, queue) (relay_backlog{state="dead"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has dead messages. Run `relay list --state dead`."

      - alert: OutboxSlotLost
        expr: max by (database) (relay_slot_lost) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The replication slot is lost, and no change is captured from the log. Run `relay status`.

      - alert: OutboxSlotBehind
        expr: max by (database) (relay_slot_lag_bytes) > 2^30 or max by (database) (relay_slot_held_bytes) > 4 * 2^30
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The replication slot keeps {{ $value | humanize1024 }}B of WAL or more. Run `relay status`."
