"""Keeps links, addresses, routes, rules and sysctls as declared.

It compares them at start, when the node's ENIs change, and when other software changes them.
"""

import asyncio
import logging
import math

from ipamd import metrics
from ipamd.agent.addresses.events import EnisChanged, VpcChanged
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
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import declared, drift, ipv6_sysctls
from ipamd.datapath.routing.declared import TO_LOCAL_NETWORK, FamiliesInUse, Node
from ipamd.datapath.routing.drift import Drift
from ipamd.errors import KernelError, some
from ipamd.pool.eni_states import EniState

log = logging.getLogger(__name__)

# Lets a flush finish before we undo it, and lets udev give a new link its final name.
_SETTLE_SECONDS = 0.02
_RETRY_SECONDS = 1.5
# How often conntrack is read while marks stay only for connections that are still open.
_DRAIN_SECONDS = 5.0
# One repair can reveal the next: a link that was down has also lost its routes.
_PASSES = 3


class RoutingRepair:
    def __init__(
        self,
        settings: Settings,
        state: NodeState,
        wiring: Wiring,
        sandboxes: Sandboxes,
        nat_repair: NatRepair,
    ) -> None:
        self.failures: list[str] = []  # of the last comparison
        self.draining = False  # see `Node.draining`
        self._settings = settings
        self._state = state
        self._wiring = wiring
        self._sandboxes = sandboxes
        self._nat = nat_repair
        in_use = FamiliesInUse.of(settings, state.allocations.values())
        self._monitor = Monitor(wiring.host.port, in_use.families)
        # When the next comparison is due, and whether a change of our own is the reason for it.
        self._due_at, self._is_own_change, self._wakeup = math.inf, False, Wakeup()
        self._paused_until = 0.0
        # What the last comparison found. The first reads both families, for earlier settings.
        self._families: tuple[int, ...] = BOTH
        self._eni_links: dict[int, Link] = {}
        self._other_links: set[int] = set()
        self._macs_with_tables: set[str] | None = None
        self._had_default_route: set[int] = set()
        self._for_node: set[declared.Item] = set()
        self._for_old_pods: object = None
        self._waits_for_nat = False

    async def start(self) -> None:
        """Raises KernelError unless the primary ENI can serve pods afterwards."""
        self.draining = await self._connections_need_marks()
        self._converge(is_own_change=True)
        primary = [eni for eni in self._state.attached_enis() if eni.is_primary]
        if not any(self._state.link_state_of(eni.id) is EniState.READY for eni in primary):
            raise KernelError(
                "; ".join(self.failures)
                or f"no link has the primary ENI's MAC {self._state.instance.mac}",
                "run ipamd as root in the host's network namespace, with CAP_NET_ADMIN",
            )
        for kind in (EnisChanged, VpcChanged):
            self._state.events.subscribe(kind, lambda _: self._after_own_change())
        self._listen()

    async def run(self) -> None:
        while True:
            while now() < self._due_at:
                await self._wakeup.wait(self._due_at)
            is_own_change, self._is_own_change, began = self._is_own_change, False, now()
            try:
                self._converge(is_own_change)
            except (KernelError, OSError) as error:
                self._note_failures([str(error)])
            if not is_own_change:
                # If other software keeps changing routes, most of the time is left for ADDs.
                self._paused_until = now() + min(4 * (now() - began), 1)

    async def follow_nat(self) -> None:
        """Removes the routing rules for marks once the NAT rules no longer set those marks."""
        while True:
            await self._nat.written.wait()
            if self._waits_for_nat:
                self._after_own_change()

    async def end_draining(self) -> None:
        while self.draining:
            began = now()
            self.draining = await self._connections_need_marks()
            if self.draining:
                await asyncio.sleep(max(_DRAIN_SECONDS, 20 * (now() - began)))
            else:
                log.info("the last connection that needed the marks of earlier settings has ended")
                self._after_own_change()

    def _after_own_change(self) -> None:
        self._due_at, self._is_own_change = now(), True
        self._wakeup.notify()

    def _after_outside_change(self) -> None:
        self._due_at = min(self._due_at, max(now() + _SETTLE_SECONDS, self._paused_until))
        self._wakeup.notify()

    def _converge(self, is_own_change: bool) -> None:
        """Differences that follow from our own changes do not count as repairs."""
        found = self._snapshot()
        failures = []
        if lost := self._wiring.without_veth(found):
            for allocation in lost:
                try:
                    self._sandboxes.rewire_or_free(allocation)
                except (KernelError, OSError) as error:
                    failures.append(f"{allocation} ({error})")
            found = self._snapshot()
        node, state_of = self._node(), self._state.link_state_of
        if found.link_with_mac(node.instance.mac):
            self._nat.declare(nat.declare(node, found))

        new = {eni.id for eni in node.enis if state_of(eni.id) is EniState.WAITING_FOR_LINK}
        # The node's own rules follow the host's routes. Do not count such changes as repairs.
        for_node, self._for_node = self._for_node, set(declared.for_node(node, found))
        new |= {"the node"} if for_node != self._for_node else set()
        repaired, failed, left, found = self._repair(node, found)
        if not is_own_change:
            _count([each for each in repaired if each.subject not in new])
        metrics.RECONCILES.labels("kernel").inc()

        failures += [f"{each} ({failed.get(each, 'the change did not last')})" for each in left]
        self._note_failures(failures + self._wiring.update_ipvlan_pods())
        self._note_links(node, found, broken={each.subject for each in failed})
        self._for_old_pods = self._needs_of_old_pods()
        if not self._waits_for_nat:
            self._families = node.in_use.families

    def _repair(
        self, node: Node, found: Snapshot
    ) -> tuple[list[Drift], dict[Drift, str], list[Drift], Snapshot]:
        """Returns what was repaired, what was refused and why, what is left, and the state."""
        left = self._compare(node, found)
        former = {**ipv6_sysctls.before_change(node, left), **self._state.former_sysctls}
        self._state.set_former_sysctls(ipv6_sysctls.restore(former, node, found))
        repaired: list[Drift] = []
        refused: dict[Drift, str] = {}
        for _ in range(_PASSES):
            if refused.keys() == set(left):
                break
            tried, refusals = left, drift.repair(self._wiring.host, left)
            found = self._snapshot()
            left = self._compare(node, found)
            still_there = set(left)
            refused = {each: reason for each, reason in refusals if each in still_there}
            repaired += [each for each in tried if each not in still_there]
        return repaired, refused, left, found

    def _compare(self, node: Node, found: Snapshot) -> list[Drift]:
        # A host that never had a default route is not given one.
        self._had_default_route |= drift.with_default_route(found)
        stand_ins = drift.stand_in_default_routes(node, found, self._had_default_route)
        drifts = drift.compare(node, found) + stand_ins
        self._waits_for_nat = not self._nat.is_current and any(d.after_nat for d in drifts)
        return [d for d in drifts if not (self._waits_for_nat and d.after_nat)]

    def _snapshot(self) -> Snapshot:
        found = kernel.snapshot(self._wiring.host, self._families)
        self._wiring.note_eni_links(found)
        return found

    def _node(self) -> Node:
        enis, instance = self._state.attached_enis(), self._state.instance
        managed, others = [e for e in enis if e.is_managed], [e for e in enis if not e.is_managed]
        return Node(self._settings, instance, managed, self._wiring.all(), others, self.draining)

    async def _connections_need_marks(self) -> bool:
        if self._settings.node_port_support:
            return False  # the marks are on anyway
        node, found = self._node(), kernel.snapshot(self._wiring.host)
        return await asyncio.to_thread(conntrack.any_needs_marks, node, found)

    def _needs_of_old_pods(self) -> object:
        """What the node keeps only for pods that were wired under earlier settings, or None."""
        settings, allocations = self._settings, self._state.allocations.values()
        in_use = FamiliesInUse.of(settings, allocations)
        prefixes = {naming.prefix_of(each.veth) for each in allocations} - {settings.veth_prefix}
        mtus = {each.mtu for each in allocations if each.mtu > settings.eni_mtu}
        if in_use == FamiliesInUse.of(settings, ()) and not prefixes and not mtus:
            return None
        return in_use, prefixes, mtus

    def _note_failures(self, failures: list[str]) -> None:
        for failure in set(failures) - set(self.failures):
            metrics.ERRORS.labels("repair").inc()
            log.error("cannot repair %s", failure)
        self._due_at = now() + _RETRY_SECONDS if failures else math.inf
        if failures and not self.failures:
            self._after_outside_change()  # the first retry comes at once
        self.failures = failures

    def _note_links(self, node: Node, found: Snapshot, broken: set[str]) -> None:
        links = {eni.id: link for eni in node.enis if (link := found.link_with_mac(eni.mac))}
        self._eni_links = {link.ifindex: link for link in links.values()}
        others = (found.link_with_mac(eni.mac) for eni in node.unmanaged)
        self._other_links = {link.ifindex for link in others if link}
        # When a bridge or tunnel is deleted, the kernel reports its address but not its routes.
        local = {rule.destination for rule in found.rules if rule.priority == TO_LOCAL_NETWORK}
        self._other_links |= {r.ifindex for r in found.routes if r.destination in local}
        # A link that has gone may be a detached ENI. A link that the host has just given a route
        # table may be an attached one. Metadata would show both some seconds later.
        lost = any(eni.id not in links for eni in self._state.ready_enis())
        with_tables = (found.links.get(ifindex) for ifindex, _ in declared.tables_by_link(found))
        macs = {link.mac for link in with_tables if link and link.mac}
        before, self._macs_with_tables = self._macs_with_tables, macs
        known = {eni.mac for eni in (*node.enis, *node.unmanaged)}
        if lost or (before is not None and macs - before - known):
            self._state.request_resync()
        self._state.set_links_up(links.keys() - broken)

    def _listen(self) -> None:
        """Most notices come from our own ADDs and DELs, so they are read after the reply."""
        loop, monitor = asyncio.get_running_loop(), self._monitor.fileno()

        def read_later() -> None:
            loop.remove_reader(monitor)
            loop.call_later(AFTER_REPLY, self._read_notices)

        loop.add_reader(monitor, read_later)

    def _read_notices(self) -> None:
        self._listen()
        notices = self._monitor.read({*self._eni_links, *self._other_links})
        # Every state counts, since a link that went down and came up again has lost its routes.
        # The kernel also reports an unchanged ENI whenever an ipvlan link comes or goes.
        eni_changed = any(self._eni_links.get(ln.ifindex, ln) != ln for ln in notices.states)
        if eni_changed:
            self._wiring.recheck_ipvlan_pods()
        if (
            notices.routing
            or eni_changed
            or any(map(self._wiring.at, notices.stripped))
            or any(self._concerns_us(*item) for item in notices.links.items())
        ):
            self._after_outside_change()
        if self._for_old_pods and self._for_old_pods != self._needs_of_old_pods():
            self._after_own_change()  # the last pod of earlier settings has gone

    def _concerns_us(self, ifindex: int, link: Link | None) -> bool:
        """`link` is None if it was deleted."""
        if allocation := self._wiring.at(ifindex):
            return link is None or link.mtu != allocation.mtu
        if ifindex in self._eni_links:
            return link is None
        return link is not None and any(eni.mac == link.mac for eni in self._state.attached_enis())


def _count(repaired: list[Drift]) -> None:
    for difference in repaired:
        metrics.REPAIRS.labels(difference.kind).inc()
    if repaired:
        log.warning("repaired %s", some(repaired, between="; "))
