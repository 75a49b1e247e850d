"""Decides which of the kernel's notifications call for a comparison with what is declared."""

import asyncio
import math
from collections.abc import Callable

from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.agent.wakeup import AFTER_REPLY, now
from ipamd.datapath.family import Network, is_single
from ipamd.datapath.netlink.kernel import Link, Snapshot
from ipamd.datapath.netlink.monitor import Changes, Monitor, Watched
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import branches, declared, drift, reader
from ipamd.datapath.routing.declared import Node
from ipamd.model import V4_EGRESS, V6_EGRESS

# Other software that keeps making route tables must not make the daemon keep calling EC2.
_RESYNC_PAUSE_SECONDS = 60.0


class Notifications:
    def __init__(self, state: NodeState, wiring: Wiring, families: tuple[int, ...]) -> None:
        self.eni_links: dict[int, Link] = {}  # as they were last read
        self._state = state
        self._wiring = wiring
        self._monitor = Monitor(wiring.host.port, families)
        self._resynced_at = -math.inf

    def follow_enis(self, node: Node) -> None:
        """Call this before each reading of the kernel, or a new ENI's link could go unnoticed."""
        if watched := self._monitor.watched:
            self._monitor.watch(watched._replace(macs=set(reader.tables_by_mac(node))))

    def follow(self, node: Node, found: Snapshot) -> None:
        """Call this after each reading of the kernel."""
        tables = reader.tables_by_mac(node)
        links = filter(None, map(found.link_with_mac, tables))
        self.eni_links = {link.ifindex: link for link in links}
        watched_tables = {index: tables[link.mac] for index, link in self.eni_links.items()}
        for link in found.links.values():
            if vlan := branches.vlan_of(link.name):  # it is the link of a branch ENI
                self.eni_links[link.ifindex] = link
                watched_tables[link.ifindex] = branches.table_of(vlan)
        others = declared.routes_by_other_links(node, found)
        network_links = {
            r.ifindex for r in others if not (is_single(r.destination) or r.is_default)
        }
        prefixes = {naming.prefix_of(pod.allocation.veth) for pod in node.pods}
        prefixes |= {branches.PREFIX} if node.trunk else set()
        networks: set[Network] = {*node.instance.vpc_cidrs, V4_EGRESS, V6_EGRESS}
        watched = Watched(
            macs=set(tables),
            tables=watched_tables,
            veth_prefixes={node.settings.veth_prefix, *filter(None, prefixes)},
            alias_prefix=naming.ALIAS_PREFIX,
            pod_networks=networks.union(*(eni.prefixes6 for eni in node.enis)),
            priorities=declared.PRIORITIES,
            network_links=None if found.crowded or not node.marks_replies else network_links,
        )
        self._monitor.watch(watched)

    def listen(self, on_changes: Callable[[bool, bool], None]) -> None:
        """The listener is told whether something of ours has changed, and whether other networks.

        Most notifications come from our own ADDs and DELs, so they are read after the reply.
        """
        loop, monitor = asyncio.get_running_loop(), self._monitor.fileno()

        def read_later() -> None:
            loop.remove_reader(monitor)
            loop.call_later(AFTER_REPLY, read)

        def read() -> None:
            loop.add_reader(monitor, read_later)
            changes = self._monitor.read()
            on_changes(self._concern_us(changes), changes.networks)

        loop.add_reader(monitor, read_later)

    def _concern_us(self, changes: Changes) -> bool:
        wiring = self._wiring
        if changes.freed_nsids:
            wiring.forget_nsids(changes.freed_nsids)
        wiring.note_veths(link for link in changes.links.values() if link)
        # It may be an ENI that somebody has attached. Metadata would show that some seconds later.
        if changes.new_table and now() > self._resynced_at + _RESYNC_PAUSE_SECONDS:
            self._resynced_at = now()
            self._state.request_resync()
        # Every state counts, since a link that went down and came up again has lost its routes.
        # The kernel also reports an unchanged ENI whenever an ipvlan link comes or goes.
        if eni_changed := any(self.eni_links.get(ln.ifindex, ln) != ln for ln in changes.states):
            wiring.recheck_ipvlan_pods()
        return (
            changes.routing
            or eni_changed
            or any(map(wiring.at, changes.stripped))
            or any(self._link_concerns_us(*item) for item in changes.links.items())
            or (bool(changes.rerouted) and not changes.rerouted.isdisjoint(wiring.addresses()))
        )

    def _link_concerns_us(self, ifindex: int, link: Link | None) -> bool:
        """`link` is None if it was deleted."""
        if allocation := self._wiring.at(ifindex):
            wanted = declared.host_veth(self._wiring.pod(allocation))
            return link is None or drift.of_link(wanted, link) is not None
        if ifindex in self.eni_links:
            return link is None
        if link and branches.vlan_of(link.name):
            return link.up  # a new pod's: the next reading starts to watch it
        return link is not None and any(eni.mac == link.mac for eni in self._state.attached_enis())
