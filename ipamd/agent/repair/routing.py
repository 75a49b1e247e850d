"""Keeps the kernel as declared: at start, as ENIs come and go, and when others change it."""

import asyncio
import logging

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.repair.nat import NatRepair
from ipamd.agent.sandboxes.lifecycle import Sandboxes
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.agent.wakeup import AFTER_REPLY, Wakeup, now
from ipamd.config import Settings
from ipamd.datapath import conntrack
from ipamd.datapath.family import BOTH
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.netlink import kernel
from ipamd.datapath.netlink.kernel import Link, Snapshot
from ipamd.datapath.netlink.monitor import Monitor
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import declared, drift, ipv6_sysctls
from ipamd.datapath.routing.declared import FamiliesInUse, Node
from ipamd.datapath.routing.drift import Drift
from ipamd.errors import KernelError, some
from ipamd.pool.eni_states import EniState

log = logging.getLogger(__name__)

# Lets a flush finish before it is undone, and a hot-plugged link get its final name.
_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 1.5
# How often conntrack is read while marks stay only for connections that are still open.
_DRAIN_SECONDS = 5.0
# Mending one thing can show the next: a link that was down has lost its routes.
_PASSES = 3


class Repair:
    def __init__(
        self,
        settings: Settings,
        node_state: NodeState,
        wiring: Wiring,
        sandboxes: Sandboxes,
        tables: TableMonitor,
    ) -> None:
        # What could not be mended the last time.
        self.unmended: list[str] = []
        self.draining = False
        self._settings = settings
        self._node_state = node_state
        self._wiring = wiring
        self._sandboxes = sandboxes
        self._nat_written = Wakeup()
        self.nat = NatRepair(settings.nat_backend, tables, self._nat_written)
        self._of_old_pods = self._needs_of_old_pods()
        # The first look takes in both, for what earlier settings may have left.
        self._families: tuple[int, ...] = BOTH
        in_use = FamiliesInUse.of(settings, node_state.table.allocations.values())
        self._monitor = Monitor(wiring.host.port, in_use.families)
        self._routing_changed = Wakeup()
        self._eni_links: dict[int, Link] = {}
        self._unmanaged_links: set[int] = set()
        self._had_default_route: set[int] = set()
        self._for_node: set[declared.Item] = set()
        self._macs_with_tables: set[str] | None = None
        self._waits_for_nat = False

    async def start(self) -> None:
        """Brings routing to what is declared. `nat.start` does the rest."""
        self.draining = await self._connections_need_marks()
        self.converge(expected=True)

    def converge(self, *, expected: bool) -> None:
        """`expected` differences come of our own changes, and do not count as repairs."""
        found = kernel.snapshot(self._wiring.host, self._families)
        self._wiring.note_enis(found)
        if self._sandboxes.sweep(found):
            found = kernel.snapshot(self._wiring.host, self._families)
        node = self._node()
        self._declare_nat(node, found)
        state_of = self._node_state.pool.states.ignoring_removal
        new_enis = {eni.id for eni in node.enis if state_of(eni.id) is EniState.WAITING_FOR_LINK}
        # The node's own rules follow the VPC's CIDRs and the host's routes. That is no repair.
        for_node, before = set(declared.for_node(node, found)), self._for_node
        self._for_node = for_node
        changed = new_enis | ({"the node"} if for_node != before else set())
        self._look_for_unknown_enis(found)
        failed: list[tuple[Drift, str]] = []
        drifts = self._compare(node, found)
        former = ipv6_sysctls.before_change(node, drifts) | self._node_state.former_sysctls
        self._node_state.set_former_sysctls(ipv6_sysctls.restore(former, node, found))
        for _ in range(_PASSES):
            if len(failed) == len(drifts):
                break
            failed = drift.mend(self._wiring.host, drifts)
            found = kernel.snapshot(self._wiring.host, self._families)
            tried, drifts = drifts, self._compare(node, found)
            left = set(drifts)
            failed = [(difference, reason) for difference, reason in failed if difference in left]
            if not expected:
                _count([d for d in tried if d not in left and d.subject not in changed])
        self._of_old_pods = self._needs_of_old_pods()
        if not self._waits_for_nat:
            self._families = node.in_use.families
        metrics.RECONCILES.labels("kernel").inc()
        reasons = dict(failed)
        failures = [f"{d} ({reasons.get(d, 'the change did not last')})" for d in drifts]
        self._wiring.note_enis(found)
        self._note_failures(failures + self._wiring.follow_uplinks())
        self._note_links(node, found, {difference.subject for difference, _ in failed})

    def after_our_change(self) -> None:
        self._attempt(expected=True)

    async def watch_routing(self) -> None:
        self._listen()
        retry_at = float("inf")
        while True:
            await self._routing_changed.wait(retry_at)
            await asyncio.sleep(_GATHER_SECONDS)
            began = now()
            self._attempt(expected=False)
            retry_at = now() + _RETRY_SECONDS if self.unmended else float("inf")
            # Against something that keeps changing routes, leave most of the time to ADDs.
            await asyncio.sleep(min(4 * (now() - began), 1))

    async def follow_nat(self) -> None:
        """Removes the routing rules for marks that the rules of NAT no longer set."""
        while True:
            await self._nat_written.wait()
            if self._waits_for_nat:
                self.after_our_change()

    async def end_draining(self) -> None:
        while self.draining:
            began = now()
            self.draining = await self._connections_need_marks()
            if self.draining:
                await asyncio.sleep(max(_DRAIN_SECONDS, 20 * (now() - began)))
            else:
                log.info("the last connection that needed the marks of earlier settings has ended")
                self.after_our_change()

    async def _connections_need_marks(self) -> bool:
        if self._settings.node_port_support:
            return False  # the marks are on anyway
        node, found = self._node(), kernel.snapshot(self._wiring.host)
        return await asyncio.to_thread(conntrack.any_needs_marks, node, found)

    def _look_for_unknown_enis(self, found: Snapshot) -> None:
        """Asks EC2 when the host gives a link a route table. Metadata would take seconds more."""
        pool = self._node_state.pool
        links = (found.links.get(ifindex) for ifindex, _ in declared.tables_by_link(found))
        macs, before = {link.mac for link in links if link and link.mac}, self._macs_with_tables
        self._macs_with_tables = macs
        if before is not None and macs - before - {eni.mac for eni in pool.inventory.enis.values()}:
            pool.suspect(now())

    def _node(self) -> Node:
        pool, instance = self._node_state.pool, self._node_state.instance
        managed = pool.managed()
        others = [e for e in pool.inventory.enis.values() if e.attachment and e not in managed]
        return Node(self._settings, instance, managed, self._wiring.all(), others, self.draining)

    def _declare_nat(self, node: Node, found: Snapshot) -> None:
        if found.link_with_mac(node.instance.mac):
            self.nat.declare(nat.declare(node, found))

    def _attempt(self, *, expected: bool) -> None:
        try:
            self.converge(expected=expected)
        except KernelError as error:
            self._note_failures([str(error)])

    def _compare(self, node: Node, found: Snapshot) -> list[Drift]:
        # A host that never had a default route is not given one.
        self._had_default_route |= drift.with_default_route(found)
        stand_ins = drift.stand_in_default_routes(node, found, self._had_default_route)
        drifts = drift.compare(node, found) + stand_ins
        self._waits_for_nat = not self.nat.is_current and any(d.after_nat for d in drifts)
        return [d for d in drifts if not (self._waits_for_nat and d.after_nat)]

    def _needs_of_old_pods(self) -> object:
        """What the node keeps only for pods that were wired under earlier settings, or None."""
        settings, allocations = self._settings, self._node_state.table.allocations.values()
        in_use = FamiliesInUse.of(settings, allocations)
        prefixes = {naming.prefix_of(each.veth) for each in allocations} - {settings.veth_prefix}
        mtus = {each.mtu for each in allocations if each.mtu > settings.eni_mtu}
        if in_use == FamiliesInUse.of(settings, ()) and not prefixes and not mtus:
            return None
        return in_use, prefixes, mtus

    def _note_failures(self, failures: list[str]) -> None:
        for failure in set(failures) - set(self.unmended):
            metrics.ERRORS.labels("repair").inc()
            log.error("cannot repair %s", failure)
        if failures and not self.unmended:
            self._routing_changed.notify()
        self.unmended = failures

    def _note_links(self, node: Node, found: Snapshot, broken: set[str]) -> None:
        pool = self._node_state.pool
        links = {eni.id: link for eni in node.enis if (link := found.link_with_mac(eni.mac))}
        self._eni_links = {link.ifindex: link for link in links.values()}
        others = (found.link_with_mac(eni.mac) for eni in node.unmanaged)
        self._unmanaged_links = {link.ifindex for link in others if link}
        if any(
            pool.state_of(eni.id) is EniState.READY and eni.id not in links for eni in node.enis
        ):
            pool.suspect(now())  # somebody may have detached it
        pool.set_linked(links.keys() - broken, now())
        self._node_state.changed()

    def _listen(self) -> None:
        """Most notices are of our own ADDs and DELs, so they are read a moment later."""
        loop, monitor = asyncio.get_running_loop(), self._monitor.fileno()

        def put_off() -> None:
            loop.remove_reader(monitor)
            loop.call_later(AFTER_REPLY, self._read_notices)

        loop.add_reader(monitor, put_off)

    def _read_notices(self) -> None:
        self._listen()
        notices = self._monitor.read({*self._eni_links, *self._unmanaged_links})
        # Even if it is now as it was: one that went down and came up again has lost its routes.
        # But the kernel also tells of an unchanged ENI whenever an ipvlan link comes or goes.
        eni_changed = any(self._eni_links.get(ln.ifindex, ln) != ln for ln in notices.states)
        if eni_changed:
            self._wiring.doubt_uplinks()
        if (
            notices.routing
            or eni_changed
            or any(map(self._wiring.at, notices.stripped))
            or any(self._concerns_us(*item) for item in notices.links.items())
        ):
            self._routing_changed.notify()
        if self._of_old_pods and self._of_old_pods != self._needs_of_old_pods():
            self.after_our_change()  # the last pod of earlier settings has gone

    def _concerns_us(self, ifindex: int, link: Link | None) -> bool:
        if allocation := self._wiring.at(ifindex):
            return link is None or link.mtu != allocation.mtu
        if ifindex in self._eni_links:
            return link is None
        enis = self._node_state.pool.inventory.enis.values()
        return link is not None and any(eni.mac == link.mac for eni in enis if eni.attachment)


def _count(mended: list[Drift]) -> None:
    for difference in mended:
        metrics.REPAIRS.labels(difference.kind).inc()
    if mended:
        log.warning("repaired %s", some(mended, between="; "))
