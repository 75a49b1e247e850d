"""Metrics of the limits beyond which a node loses packets: EC2's allowances, and conntrack."""

import asyncio
from collections.abc import Iterable

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ipamd.agent.addresses.node_state import NodeState
from ipamd.datapath import allowances, conntrack
from ipamd.datapath.allowances import Allowances
from ipamd.datapath.netlink.kernel import Snapshot

_POLL_SECONDS = 30


class PacketLimits(Collector):
    """Reading a link's counters can block. So a thread polls them, and a scrape does not."""

    def __init__(self) -> None:
        self.readings: dict[str, Allowances] = {}

    async def poll(self, state: NodeState) -> None:
        links = Snapshot({})
        while True:
            enis = state.attached_enis()
            links = await asyncio.to_thread(allowances.find_links, enis, links)
            self.readings = await asyncio.to_thread(allowances.read, enis, links)
            await asyncio.sleep(_POLL_SECONDS)

    def collect(self) -> Iterable[Metric]:
        exceeded = CounterMetricFamily(
            "ipamd_ena_allowance_exceeded",
            "Packets that EC2 queued or dropped",
            labels=["eni", "allowance"],
        )
        left = GaugeMetricFamily(
            "ipamd_ena_conntrack_allowance_available",
            "Connections that EC2 can still track for the instance",
            labels=["eni"],
        )
        for eni, reading in self.readings.items():
            for allowance, packets in reading.exceeded.items():
                exceeded.add_metric([eni, allowance], packets)
            if reading.connections_left is not None:
                left.add_metric([eni], reading.connections_left)
        yield from (exceeded, left)
        if fill := conntrack.fill():
            yield GaugeMetricFamily("ipamd_conntrack_entries", "Entries in conntrack", fill.entries)
            yield GaugeMetricFamily("ipamd_conntrack_limit", "nf_conntrack_max", fill.limit)
