rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="karpenter-leader-election"}', values: 1x10 stale}
      - {series: 'karpenter_nodepools_usage{nodepool="a",resource_type="cpu"}', values: 95x30}
      - {series: 'karpenter_nodepools_limit{nodepool="a",resource_type="cpu"}', values: 100x30}
      - {series: 'karpenter_nodepools_usage{nodepool="unlimited",resource_type="cpu"}', values: 95x30}
      - {series: 'joiner_unreadable_objects{kind="NodePool"}', values: 1x30}
      - {series: 'joiner_unreadable_objects{kind="Pod"}', values: 0x30}
    alert_rule_test:
      - {alertname: JoinerCannotReadObjects, eval_time: 4m, exp_alerts: []}
      - alertname: JoinerCannotReadObjects
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, kind: NodePool}
            exp_annotations:
              summary: Some NodePool objects cannot be read, so nodes that they concern stay. Run `joiner doctor`.
      - {alertname: JoinerHasNoLeader, eval_time: 10m, exp_alerts: []}
      - alertname: JoinerHasNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No controller leads, so no node is launched or removed. Run `joiner doctor`.
      - alertname: JoinerPoolNearItsLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, nodepool: a, resource_type: cpu}
            exp_annotations:
              summary: NodePool a has used 90% of its limit on cpu.
