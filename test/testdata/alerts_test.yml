# For "promtool test rules". Each alert is silent after 9 minutes, and fires after 20.
rule_files: [../../packaging/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="crfsd", instance="a"}', values: 1x9 0x20}
      - {series: 'up{job="other", instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: CrfsServerDown, eval_time: 9m}
      - alertname: CrfsServerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, job: crfsd}
            exp_annotations:
              summary: "a does not answer."
              remedy: "Start crfsd there. Its log says why it stopped."
  - interval: 1m
    input_series:
      - {series: 'crfsd_server_cluster_servers_away{instance="a"}', values: 0 1 0x7 2x20}
    alert_rule_test:
      - {alertname: CrfsDataServerAway, eval_time: 9m}
      - alertname: CrfsDataServerAway
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "2 data servers do not answer a."
              remedy: "'crfsd status' names them. Start them, or retire them with --force."
  - interval: 1m
    input_series:
      - {series: 'crfsd_server_checkpoints_drain_failing{instance="a"}', values: 0x5 1x3 0 1x20}
    alert_rule_test:
      - {alertname: CrfsDrainFailing, eval_time: 9m}
      - alertname: CrfsDrainFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The drain of a fails."
              remedy: "'crfsd status' gives the cause. Writers wait once the store is full."
  - interval: 1m
    input_series:
      - {series: 'crfsd_mirror_primary{instance="a"}', values: 1x30}
      - {series: 'crfsd_mirror_in_step{instance="a"}', values: 1x9 0x20}
      - {series: 'crfsd_mirror_primary{instance="b"}', values: 0x30}
      - {series: 'crfsd_mirror_in_step{instance="b"}', values: 1x9 0x20}
    alert_rule_test:
      - {alertname: CrfsMirrorStale, eval_time: 9m}
      - alertname: CrfsMirrorStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The mirror of a is not current."
              remedy: "Start the other server, or wait for it to catch up."
  - interval: 1m
    input_series:
      - {series: 'crfsd_space_capacity_bytes{instance="a"}', values: 100x30}
      - {series: 'crfsd_space_free_bytes{instance="a"}', values: 5x30}
      - {series: 'crfsd_space_evictable_bytes{instance="a"}', values: 50x9 0x20}
    alert_rule_test:
      - {alertname: CrfsStoreNearlyFull, eval_time: 9m}
      - alertname: CrfsStoreNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a has 5% of its space left, even after eviction."
              remedy: "'crfsd status' shows who has filled it."
  - interval: 1m
    input_series:
      - {series: 'crfsd_export_quota_bytes{instance="a", export="/x"}', values: 100x30}
      - {series: 'crfsd_export_used_bytes{instance="a", export="/x"}', values: 95x30}
      - {series: 'crfsd_export_evictable_bytes{instance="a", export="/x"}', values: 50x9 0x20}
      - {series: 'crfsd_export_quota_bytes{instance="a", export="/y"}', values: 0x30}
      - {series: 'crfsd_export_used_bytes{instance="a", export="/y"}', values: 95x30}
      - {series: 'crfsd_export_evictable_bytes{instance="a", export="/y"}', values: 0x30}
    alert_rule_test:
      - {alertname: CrfsExportNearlyFull, eval_time: 9m}
      - alertname: CrfsExportNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, export: /x}
            exp_annotations:
              summary: "/x uses 95% of its quota, even after eviction."
              remedy: "Remove files, or raise the quota and run 'crfsd reload'."
  - interval: 1m
    input_series:
      - {series: 'crfsd_store_metadata_full{instance="a"}', values: 0x9 1x20}
    alert_rule_test:
      - {alertname: CrfsMetadataFull, eval_time: 9m}
      - alertname: CrfsMetadataFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a has no memory left for metadata."
              remedy: "Remove files, or raise limits.memory and run 'crfsd reload'."
  - interval: 1m
    input_series:
      - {series: 'crfsd_export_damaged_checkpoints{instance="a", export="/x"}', values: 0x9 2x20}
    alert_rule_test:
      - {alertname: CrfsCheckpointDamaged, eval_time: 9m}
      - alertname: CrfsCheckpointDamaged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, export: /x}
            exp_annotations:
              summary: "/x has 2 damaged checkpoints."
              remedy: "The server's log names them."
  - interval: 1m
    input_series:
      - {series: 'crfsd_export_oldest_unprotected_age_seconds{instance="a", export="/x"}', values: 1260+60x30}
    alert_rule_test:
      - {alertname: CrfsCheckpointUnprotected, eval_time: 9m}
      - alertname: CrfsCheckpointUnprotected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, export: /x}
            exp_annotations:
              summary: "A checkpoint in /x is short of copies, and is not drained."
              remedy: "'crfsd status' says whether a server or a failure domain is missing."
  - interval: 1m
    input_series:
      - {series: 'crfsd_export_oldest_undrained_age_seconds{instance="a", export="/x"}', values: 21060+60x30}
    alert_rule_test:
      - {alertname: CrfsDrainBehind, eval_time: 9m}
      - alertname: CrfsDrainBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, export: /x}
            exp_annotations:
              summary: "A checkpoint in /x has waited 6h 11m 0s for the drain."
              remedy: "'crfsd status' shows the queue. Raise drain.rate if that holds it back."
  - interval: 1m
    input_series:
      - {series: 'crfsd_reload_failed{instance="a"}', values: 0x9 1x20}
    alert_rule_test:
      - {alertname: CrfsReloadFailed, eval_time: 9m}
      - alertname: CrfsReloadFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a refused its configuration file, and could not start with it."
              remedy: "'crfsd reload' names the mistake."
