"""The daemon's counters and timings. Gauges are read from the pool when Prometheus asks.

Names that start with `awscni_` are those of amazon-vpc-cni-k8s, which dashboards rely on.
"""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    Summary,
    disable_created_metrics,
)

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 100)


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(name, text, labels, registry=REGISTRY)


def _histogram(name: str, text: str, *labels: str) -> Histogram:
    return Histogram(name, text, labels, buckets=_SECONDS, registry=REGISTRY)


ADDS = _counter("awscni_add_ip_req_count", "ADDs received")
DELS = _counter("awscni_del_ip_req_count", "Sandboxes asked to be deleted, by cause", "reason")
NO_ADDRESS = _counter("awscni_no_available_ip_addresses", "ADDs that got no address")
ERRORS = _counter("awscni_ipamd_error_count", "Failures in the daemon, by task", "fn")
RECONCILES = _counter("awscni_reconcile_count", "Comparisons with EC2 or the kernel", "fn")
EC2_CALLS = _counter("awscni_ec2api_req_count", "EC2 calls, by action", "fn")
EC2_FAILURES = _counter("awscni_ec2api_error_count", "Failed EC2 calls, by action", "fn")
AWS_ERRORS = _counter("awscni_aws_api_error_count", "Failed AWS calls, by code", "api", "error")
STEP_ERRORS = _counter(
    "awscni_aws_utils_error_count", "Failed changes to the pool, by step and code", "fn", "error"
)
BRANCH_ERRORS = _counter(
    "awscni_pod_eni_error_count", "Failures to get a trunk or a branch, by cause", "fn"
)
ENIS_TAKEN = _counter("awscni_force_removed_enis", "ENIs taken away while pods used them")
ADDRESSES_TAKEN = _counter("awscni_force_removed_ips", "Addresses taken away while pods used them")
IN_PROGRESS = Gauge(
    "awscni_ipamd_action_inprogress", "Changes to the pool under way", ["fn"], registry=REGISTRY
)
AWS_LATENCY = Summary(
    "awscni_aws_api_latency_ms",
    "How long AWS calls take, in milliseconds",
    ["api", "error", "status"],
    registry=REGISTRY,
)
NAT_RECONCILES = _counter("awscni_connmark_reconcile", "Comparisons of marks and NAT", "result")
START_SECONDS = _histogram(
    "awscni_ipamd_startup_duration_seconds",
    "From the start of the process until it was ready",
    *("success", "with_api_server", "failure_reason"),
)
NODE_START_SECONDS = _histogram(
    "awscni_ipamd_node_initialization_duration_seconds",
    "Finding and setting up the node",
    "success",
)

ADD_SECONDS = _histogram("ipamd_add_duration_seconds", "An ADD's time in the daemon")
DEL_SECONDS = _histogram("ipamd_del_duration_seconds", "A DEL's time in the daemon")
WAIT_SECONDS = _histogram("ipamd_add_wait_seconds", "How long ADDs that found no address waited")
REPAIRS = _counter("ipamd_repairs", "Pieces of kernel state put right, by kind", "kind")
UNWIRED = Gauge(
    "ipamd_unwired_pods", "Pods that keep their address without a veth", registry=REGISTRY
)
THROTTLES = _counter("ipamd_ec2_throttled", "EC2 calls refused for their rate, by action", "action")

# increase() misses the first event of a series that appears only with that event.
for _family, _values in (
    (DELS, ("GC", "Operator", "PodDeleted", "SandboxVanished")),
    (BRANCH_ERRORS, ("annotation", "cninode", "controller", "room", "trunk")),
    (RECONCILES, ("ec2", "kernel")),
    (NAT_RECONCILES, ("success", "error")),
    (REPAIRS, ("address", "file", "iptables", "link", "route", "rule", "sysctl")),
    (ERRORS, ("ADD", "CHECK", "DEL", "GC", "checkpoint", "conntrack", "iptables")),
    (ERRORS, ("kubernetes", "leak sweep", "metadata", "repair", "store")),
):
    for _value in _values:
        _family.labels(_value)
