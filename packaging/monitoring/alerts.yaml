# Prometheus alerting rules. To point runbook_url at your copy of the docs, see docs/monitoring.md.
groups:
  - name: routed-eni
    rules:
      - alert: RoutedEniDaemonDown
        expr: up{job="aws-node"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "ipamd on {{ $labels.instance }} does not answer, so no pod can start there"
          runbook_url: docs/troubleshooting.md#the-daemon-is-down

      - alert: RoutedEniPodsGetNoAddress
        expr: increase(awscni_no_available_ip_addresses[10m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Pods on {{ $labels.instance }} are refused an address"
          runbook_url: docs/troubleshooting.md#pods-get-no-address

      - alert: RoutedEniPodsStranded
        expr: ipamd_stranded_pods > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Pods on {{ $labels.instance }} use addresses that no ENI of the node holds"
          runbook_url: docs/troubleshooting.md#a-pods-address-was-taken-away

      - alert: RoutedEniNodeFull
        expr: ipamd_room_pods == 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has no address for another pod"
          runbook_url: docs/troubleshooting.md#a-node-is-full

      - alert: RoutedEniSubnetNearlyFull
        expr: |
          min by (subnet) (
            ipamd_subnet_free_addresses / ipamd_subnet_addresses
            and bottomk by (subnet) (1, ipamd_subnet_reading_age_seconds)
          ) < 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.subnet }} has less than a tenth of its addresses free"
          runbook_url: docs/troubleshooting.md#a-subnet-is-nearly-full

      - alert: RoutedEniAddsSlow
        expr: histogram_quantile(0.9, rate(ipamd_add_duration_seconds_bucket[10m])) > 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A tenth of the ADDs on {{ $labels.instance }} take over 5 s"
          runbook_url: docs/troubleshooting.md#pods-start-slowly

      - alert: RoutedEniEc2Throttled
        expr: sum by (action) (rate(ipamd_ec2_throttled_total[10m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "EC2 keeps throttling {{ $labels.action }}"
          runbook_url: docs/troubleshooting.md#ec2-throttles-the-nodes

      - alert: RoutedEniEc2CallsFailing
        expr: |
          sum by (instance, api, error) (
            increase(awscni_aws_api_error_count{error!~"RequestLimitExceeded|Insufficient.*"}[15m])
          ) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.api }} keeps failing on {{ $labels.instance }} with {{ $labels.error }}"
          runbook_url: docs/troubleshooting.md#ec2-calls-fail

      - alert: RoutedEniRepairsRepeating
        expr: sum by (instance, kind) (increase(ipamd_repairs_total[10m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Something on {{ $labels.instance }} keeps undoing ipamd's {{ $labels.kind }} state"
          runbook_url: docs/troubleshooting.md#repairs-repeat

      - alert: RoutedEniDaemonErrors
        expr: |
          sum by (instance, fn) (
            increase(awscni_ipamd_error_count{fn!="leak sweep"}[10m])
          ) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "ipamd on {{ $labels.instance }} keeps failing at {{ $labels.fn }}"
          runbook_url: docs/troubleshooting.md#the-daemon-reports-errors

      - alert: RoutedEniPolicyStale
        expr: ipamd_policy_current == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "NetworkPolicy on {{ $labels.instance }} no longer follows the cluster"
          runbook_url: docs/troubleshooting.md#networkpolicy-is-stale

      - alert: RoutedEniConntrackNearlyFull
        expr: ipamd_conntrack_entries / ipamd_conntrack_limit > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The conntrack table of {{ $labels.instance }} is over 90% full"
          runbook_url: docs/troubleshooting.md#conntrack-is-nearly-full

      # Short bursts over the bandwidth and packet allowances are common, and are mostly queued.
      - alert: RoutedEniAllowanceExceeded
        expr: |
          sum by (instance, allowance) (
            rate(ipamd_ena_allowance_exceeded_total{allowance=~"conntrack|linklocal"}[5m])
          ) > 0
          or sum by (instance, allowance) (rate(ipamd_ena_allowance_exceeded_total[5m])) > 100
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps exceeding EC2's {{ $labels.allowance }} allowance"
          runbook_url: docs/troubleshooting.md#an-ec2-allowance-is-exceeded
