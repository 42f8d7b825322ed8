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
      - alert: RedisWritesRefused
        expr: remedis_incident{code="writes-refused"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} refuses writes; `remedis doctor` has the cause and the cure"
      - alert: RedisNoQuorum
        expr: remedis_incident{code="no-quorum"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Sentinel cannot fail {{ $labels.host }} over; `remedis doctor` has the cause and the cure"
      - alert: RedisClientsNearLimit
        expr: remedis_incident{code="clients-near-limit"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} is running out of connections; `remedis doctor` has the cause and the cure"
      - alert: RedisClientBuffer
        expr: remedis_incident{code="client-buffer"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "One client takes the memory of {{ $labels.host }}; `remedis doctor` has the cause and the cure"
      - alert: RedisCriticalFinding
        expr: remedis_findings{severity="critical", code!~"writes-refused|no-quorum|clients-near-limit|client-buffer"} > 0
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
          summary: "remedis doctor has not written {{ $labels.textfile }} for half an hour"
