# Prometheus alert rules for crfs. They expect every crfsd in the job "crfsd".
groups:
  - name: crfs
    rules:
      - alert: CrfsServerDown
        expr: up{job="crfsd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          remedy: "Start crfsd there. Its log says why it stopped."

      - alert: CrfsDataServerAway
        expr: crfsd_server_cluster_servers_away > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} data servers do not answer {{ $labels.instance }}."
          remedy: "'crfsd status' names them. Start them, or retire them with --force."

      - alert: CrfsDrainFailing
        expr: crfsd_server_checkpoints_drain_failing == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The drain of {{ $labels.instance }} fails."
          remedy: "'crfsd status' gives the cause. Writers wait once the store is full."

      - alert: CrfsMirrorStale
        expr: crfsd_mirror_primary == 1 and crfsd_mirror_in_step == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The mirror of {{ $labels.instance }} is not current."
          remedy: "Start the other server, or wait for it to catch up."

      - alert: CrfsStoreNearlyFull
        expr: (crfsd_space_free_bytes + crfsd_space_evictable_bytes) / crfsd_space_capacity_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its space left, even after eviction."
          remedy: "'crfsd status' shows who has filled it."

      - alert: CrfsExportNearlyFull
        expr: (crfsd_export_used_bytes - crfsd_export_evictable_bytes) / (crfsd_export_quota_bytes > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.export }} uses {{ $value | humanizePercentage }} of its quota, even after eviction."
          remedy: "Remove files, or raise the quota and run 'crfsd reload'."

      - alert: CrfsMetadataFull
        expr: crfsd_store_metadata_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no memory left for metadata."
          remedy: "Remove files, or raise limits.memory and run 'crfsd reload'."

      - alert: CrfsCheckpointDamaged
        expr: crfsd_export_damaged_checkpoints > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.export }} has {{ $value }} damaged checkpoints."
          remedy: "The server's log names them."

      - alert: CrfsCheckpointUnprotected
        expr: crfsd_export_oldest_unprotected_age_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A checkpoint in {{ $labels.export }} is short of copies, and is not drained."
          remedy: "'crfsd status' says whether a server or a failure domain is missing."

      - alert: CrfsDrainBehind
        expr: crfsd_export_oldest_undrained_age_seconds > 21600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A checkpoint in {{ $labels.export }} has waited {{ $value | humanizeDuration }} for the drain."
          remedy: "'crfsd status' shows the queue. Raise drain.rate if that holds it back."

      - alert: CrfsReloadFailed
        expr: crfsd_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its configuration file, and could not start with it."
          remedy: "'crfsd reload' names the mistake."
