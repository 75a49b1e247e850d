"""The text of /metrics: the counters, and gauges read from the pool."""

import re
from collections.abc import Iterable
from functools import cache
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
from ipamd.pool import shortage
from ipamd.pool.steps import Step, label

# prometheus-client adds _total to every counter's name. Those of amazon-vpc-cni-k8s lack it.
_TOTAL = re.compile(rb"^((?:# HELP |# TYPE )?awscni_\w+)_total\b", re.MULTILINE)
_RESERVED = 5  # EC2 keeps a subnet's first four addresses and its last


class _Gauges(Collector):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def collect(self) -> Iterable[Metric]:
        pool = self._agent.node_state.pool
        table, enis = pool.table, pool.managed()
        blocks = [block for entry in table.entries.values() for block in entry.eni.blocks]
        held = sum(block.num_addresses for block in blocks)
        attached = [eni.attachment for eni in pool.inventory.enis.values() if eni.attachment]
        others = sum(attachment.place.card == 0 for attachment in attached) - len(enis)
        most_enis = max(pool.targets.eni_limit(pool.limits) - others, len(enis))
        warm = sum(entry.free for entry in table.entries.values())
        for name, text, value in (
            ("awscni_eni_allocated", "ENIs that serve pods", len(enis)),
            ("awscni_eni_max", "The most ENIs that can serve pods", most_enis),
            ("awscni_ip_max", "The most addresses that pods can have", shortage.capacity(pool)),
            ("awscni_total_ip_addresses", "Addresses held for pods, used or not", held),
            ("awscni_assigned_ip_addresses", "Addresses that pods use", len(table.holders)),
            ("awscni_total_ipv4_prefixes", "Prefixes held", sum(map(is_prefix, blocks))),
            ("ipamd_warm_addresses", "Addresses ready for a pod", warm),
            ("ipamd_cooling_addresses", "Addresses in their cooldown", len(table.cooldowns())),
            ("ipamd_stranded_pods", "Pods whose address no ENI holds", len(table.stranded)),
            ("ipamd_waiting_adds", "ADDs waiting for an address", len(self._agent.queue.tickets)),
        ):
            yield GaugeMetricFamily(name, text, value)

        per_eni = GaugeMetricFamily("awscni_assigned_ip_per_eni", "Pods on an ENI", labels=["eni"])
        for eni_id, entry in table.entries.items():
            per_eni.add_metric([eni_id], entry.used)
        yield per_eni
        per_cidr = GaugeMetricFamily(
            "awscni_assigned_ip_per_cidr", "Pods in a block", labels=["cidr"]
        )
        for block in blocks:
            per_cidr.add_metric([str(block)], sum(address in table.holders for address in block))
        yield per_cidr
        yield _labelled("ipamd_build_info", "Always 1", 1, version=__version__)
        yield from self._subnet()
        yield from self._policy()

    def _policy(self) -> Iterable[Metric]:
        if not (policy := self._agent.policy):
            return
        drops = CounterMetricFamily(
            "ipamd_policy_drops", "Packets that NetworkPolicy dropped", labels=["reason"]
        )
        for reason, packets in policy.drops().items():
            drops.add_metric([reason], packets)
        yield drops
        isolated = GaugeMetricFamily(
            "ipamd_policy_isolated_pods", "Pods that are isolated", labels=["direction"]
        )
        for direction, pods in policy.isolated().items():
            isolated.add_metric([direction], pods)
        yield isolated
        yield GaugeMetricFamily(
            "ipamd_policy_current", "1 while the rules follow the cluster", policy.is_current
        )

    def _subnet(self) -> Iterable[Metric]:
        room, subnet = self._agent.discovery, self._agent.node_state.instance.subnet
        size = subnet.cidr.num_addresses - _RESERVED
        yield _labelled("ipamd_subnet_addresses", "The subnet's size", size, subnet=subnet.id)
        if room.free is None:
            return  # a zero would say that the subnet is full
        for name, text, value in (
            ("ipamd_subnet_free_addresses", "Free addresses when last read", room.free),
            ("ipamd_subnet_reading_age_seconds", "Time since then", now() - room.read_at),
        ):
            yield _labelled(name, text, value, subnet=subnet.id)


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


def exposition(agent: Agent) -> bytes:
    _start_at_zero()
    return _TOTAL.sub(rb"\1", generate_latest(_Gauges(agent)) + generate_latest(metrics.REGISTRY))
