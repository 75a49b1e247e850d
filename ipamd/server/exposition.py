"""The text of /metrics: the counters, and gauges read from the pool."""

import asyncio
import re
import time
from collections.abc import Iterable
from functools import cache, partial
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ipamd import __version__, metrics
from ipamd.agent.agent import Agent
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import ACTIONS
from ipamd.errors import SHORTAGES, THROTTLED
from ipamd.model import is_prefix
from ipamd.pool.steps import Step, label

# prometheus-client adds _total to every counter's name. Of amazon-vpc-cni-k8s's, only one has it.
_TOTAL = re.compile(rb"^((?:# HELP |# TYPE )?awscni_(?!connmark_)\w+)_total\b", re.MULTILINE)
# Name, help, label, the start of the kernel's counters' names, and whether it counts bytes.
_POLICY_COUNTERS = (
    ("ipamd_policy_drops", "Packets that NetworkPolicy dropped", "reason", "", False),
    ("ipamd_policy_audited", "Packets that only the audit let pass", "reason", "audited-", False),
    # These are aws-eks-nodeagent's.
    ("network_policy_drop_count", "Packets that policies dropped", "direction", "", False),
    ("network_policy_drop_bytes", "Bytes that policies dropped", "direction", "", True),
)


class _Gauges(Collector):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def collect(self) -> Iterable[Metric]:
        summary, targets = self._agent.state.summary(), self._agent.state.targets
        serving = summary.serving
        blocks = {block: each for eni in serving for block, each in eni.blocks.items()}
        managed = sum(each.eni.is_managed for each in summary.enis)
        cards, allocations = self._agent.state.cards(), self._agent.state.allocations.values()
        others = sum(e.eni.place.card in cards and not e.eni.is_managed for e in summary.enis)
        most_enis = max(sum(targets.eni_limit(summary.limits, c) for c in cards) - others, managed)
        held, waiting = sum(map(len, blocks.values())), len(self._agent.warm_pool.waiters)
        warm, cooling = sum(eni.warm for eni in serving), sum(eni.cooling for eni in serving)
        for name, text, value in (
            ("awscni_eni_allocated", "ENIs that serve pods", managed),
            ("awscni_eni_max", "The most ENIs that can serve pods", most_enis),
            ("awscni_ip_max", "The most addresses that pods can have", summary.capacity),
            ("awscni_total_ip_addresses", "Addresses held for pods, used or not", held),
            ("awscni_assigned_ip_addresses", "Addresses that pods use", summary.assigned),
            ("awscni_total_ipv4_prefixes", "Prefixes held", sum(map(is_prefix, blocks))),
            ("ipamd_room_pods", "More pods that the node's own pool has room for", summary.room),
            ("ipamd_warm_addresses", "Addresses ready for a pod", warm),
            ("ipamd_cooling_addresses", "Addresses in their cooldown", cooling),
            ("ipamd_stranded_pods", "Pods whose address no ENI holds", summary.stranded),
            ("ipamd_branch_pods", "Pods on branch ENIs", sum(bool(a.branch) for a in allocations)),
            ("ipamd_trunk_up", "1 if the trunk ENI's link is up", self._agent.wiring.trunk_is_up()),
            ("ipamd_waiting_adds", "ADDs waiting for an address", waiting),
            ("ipamd_tasks", "Tasks of the event loop", len(asyncio.all_tasks())),
        ):
            yield GaugeMetricFamily(name, text, value)

        per_eni = GaugeMetricFamily("awscni_assigned_ip_per_eni", "Pods on an ENI", labels=["eni"])
        for each in serving:
            per_eni.add_metric([each.eni.id], each.used)
        yield per_eni
        per_cidr = GaugeMetricFamily(
            "awscni_assigned_ip_per_cidr", "Pods in a block", labels=["cidr"]
        )
        for block, addresses in blocks.items():
            per_cidr.add_metric([str(block)], sum(bool(each.allocation) for each in addresses))
        yield per_cidr
        yield _labelled("ipamd_build_info", "Always 1", 1, version=__version__)
        # The label is amazon-vpc-cni-k8s's. Prometheus takes an empty one as absent.
        yield _labelled("awscni_build_info", "Always 1", 1, version=__version__, goversion="")
        backend = self._agent.settings.nat_backend
        yield _labelled("awscni_connmark_backend", "1 for the back end in use", 1, backend=backend)
        yield from self._subnets()
        yield from self._policy()

    def _policy(self) -> Iterable[Metric]:
        if not (policy := self._agent.policy):
            return
        counted = policy.counters()
        for name, text, key, prefix, in_bytes in _POLICY_COUNTERS:
            family = CounterMetricFamily(name, text, labels=[key])
            for reason in ("ingress", "egress", *["forged"] * (key == "reason")):
                if count := counted.get(prefix + reason):
                    family.add_metric([reason], count.size if in_bytes else count.packets)
            yield family
        peers, learnt = policy.sizes()
        yield GaugeMetricFamily("ipamd_policy_peers", "Pods, Services and Nodes held", peers)
        yield GaugeMetricFamily("ipamd_policy_dns_addresses", "Addresses learnt from DNS", learnt)
        isolated = GaugeMetricFamily(
            "ipamd_policy_isolated_pods", "Pods that are isolated", labels=["direction"]
        )
        for direction, pods in policy.isolated().items():
            isolated.add_metric([direction], pods)
        yield isolated
        yield GaugeMetricFamily(
            "ipamd_policy_current", "1 while the rules follow the cluster", policy.is_current
        )

    def _subnets(self) -> Iterable[Metric]:
        subnets, family = self._agent.subnets, partial(GaugeMetricFamily, labels=["subnet"])
        sizes = family("ipamd_subnet_addresses", "The subnet's size")
        frees = family("ipamd_subnet_free_addresses", "Free addresses when last read")
        ages = family("ipamd_subnet_reading_age_seconds", "Time since then")
        for subnet, free in subnets.in_use().items():
            if subnet.capacity:  # otherwise it is IPv6-only
                sizes.add_metric([subnet.id], subnet.capacity)
            if free is not None:  # a zero would say that the subnet is full
                frees.add_metric([subnet.id], free)
                ages.add_metric([subnet.id], now() - subnets.read_at)
        return sizes, frees, ages


def _labelled(name: str, text: str, value: float, **labels: str) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


@cache
def _start_at_zero() -> None:
    """increase() misses the first event of a series that appears only with that event."""
    for action in ACTIONS:
        for family in (metrics.EC2_CALLS, metrics.EC2_FAILURES, metrics.THROTTLES):
            family.labels(action)
        metrics.AWS_ERRORS.labels(action, THROTTLED)
    metrics.AWS_LATENCY.labels("DescribeNetworkInterfaces", "false", 200)
    for step in get_args(Step):
        metrics.IN_PROGRESS.labels(label(step))
    for code in SHORTAGES:
        metrics.STEP_ERRORS.labels("Assign", code)
        metrics.STEP_ERRORS.labels("Create", code)


def note_ready(agent: Agent) -> None:
    """A start that fails ends the process, so no other result can be scraped."""
    started = metrics.REGISTRY.get_sample_value("process_start_time_seconds") or time.time()
    with_api_server = str(agent.cluster is not None).lower()
    metrics.START_SECONDS.labels("true", with_api_server, "").observe(max(time.time() - started, 0))


def exposition(agent: Agent) -> bytes:
    _start_at_zero()
    return _TOTAL.sub(rb"\1", generate_latest(_Gauges(agent)) + generate_latest(metrics.REGISTRY))
