# Prometheus alert rules for `remedis doctor --prometheus FILE`, run every few minutes.
groups:
  - name: remedis
    rules:
      - alert: RedisUnreachable
        expr: remedis_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "remedis cannot examine {{ $labels.host }}"
      - alert: RedisCriticalFinding
        expr: remedis_findings{severity="critical"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.code }} on {{ $labels.host }}; `remedis doctor` has the evidence and the cure"
      - alert: RedisWarning
        expr: remedis_findings{severity="warning"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.code }} on {{ $labels.host }}; `remedis doctor` has the evidence and the cure"
      - alert: RedisLazyFreeBacklog
        expr: min_over_time(remedis_lazyfree_pending_objects[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The lazy-free backlog of {{ $labels.host }} does not drain"
      - alert: RemedisDoctorSilent
        expr: time() - remedis_doctor_last_run_timestamp_seconds > 1800 or absent(remedis_doctor_last_run_timestamp_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "remedis doctor has not run for half an hour"
