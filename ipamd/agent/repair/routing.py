"""Keeps links, addresses, routes, rules and sysctls as declared.

It compares them at start, when the node's ENIs change, and when other software changes them.
"""

import asyncio
import logging
import math
from dataclasses import replace

from ipamd import metrics
from ipamd.agent.addresses.events import EnisChanged, VpcChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.repair.interference import Interference
from ipamd.agent.repair.nat import NatRepair
from ipamd.agent.repair.notifications import Notifications
from ipamd.agent.sandboxes.lost_veths import LostVeths
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.datapath import conntrack
from ipamd.datapath.family import BOTH
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.netlink.kernel import Snapshot
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import declared, drift, ipv6_sysctls, reader
from ipamd.datapath.routing.declared import FamiliesInUse, Node
from ipamd.datapath.routing.drift import Drift
from ipamd.datapath.routing.items import Item
from ipamd.errors import KernelError, is_host_shortage, some
from ipamd.pool.eni_states import EniState

log = logging.getLogger(__name__)

# Lets a flush finish before we undo it, and lets udev give a new link its final name.
_SETTLE_SECONDS = 0.02
_RETRY_SECONDS = 1.5
_SEARCH_SECONDS = 5.0
# How often conntrack is read while marks stay only for connections that are still open.
_DRAIN_SECONDS = 5.0
# One repair can reveal the next: a link that was down has also lost its routes.
_PASSES = 4


class RoutingRepair:
    def __init__(
        self,
        settings: Settings,
        state: NodeState,
        wiring: Wiring,
        lost_veths: LostVeths,
        nat_repair: NatRepair,
    ) -> None:
        self.failures: list[str] = []  # of the last comparison
        self.draining = False  # see `Node.draining`
        self.interference = Interference()
        self._settings = settings
        self._state = state
        self._wiring = wiring
        self._lost_veths = lost_veths
        self._nat = nat_repair
        in_use = FamiliesInUse.of(settings, state.allocations.values())
        self._notifications = Notifications(state, wiring, in_use.families)
        # When the next comparison is due, and whether a change of our own is the reason for it.
        self._due_at, self._is_own_change, self._wakeup = math.inf, False, Wakeup()
        self._is_busy = self._is_listening = False
        # When the last comparison after a change by other software ended, and how long it took.
        self._ended_at = self._took = 0.0
        # What the last comparison found. The first reads both families, for earlier settings.
        self._families: tuple[int, ...] = BOTH
        self._unrepaired: set[Drift] = set()
        self._had_default_route: set[int] = set()
        self._for_node: set[Item] = set()
        self._for_old_pods: object = None
        self._waits_for_nat = False

    async def start(self) -> None:
        """Raises KernelError unless the primary ENI can serve pods afterwards."""
        self.draining = await self._connections_need_marks()
        await self._read()  # a new veth needs its ENI's link, and its rules must not look stale
        await self._lost_veths.rewire_or_free()
        refusals = await self._converge(is_own_change=True)
        primary = [eni for eni in self._state.attached_enis() if eni.is_primary]
        if not any(self._state.link_state_of(eni.id) is EniState.READY for eni in primary):
            raise next(filter(is_host_shortage, refusals), None) or KernelError(
                "; ".join(self.failures)
                or f"no link has the primary ENI's MAC {self._state.instance.mac}",
                "run ipamd as root in the host's network namespace, with CAP_NET_ADMIN",
            )
        if not self._is_listening:  # after a shortage, the start is repeated
            self._is_listening = True
            for kind in (EnisChanged, VpcChanged):
                self._state.events.subscribe(kind, lambda _: self._after_own_change())
            self._notifications.listen(self._after_notifications)

    async def run(self) -> None:
        while True:
            while now() < self._due_at:
                await self._wakeup.wait(self._due_at)
            is_own_change, self._is_own_change, began = self._is_own_change, False, now()
            self._due_at, self._is_busy = math.inf, True
            try:
                await self._converge(is_own_change)
            except (KernelError, OSError) as error:
                self._note_failures([str(error)])
            except Exception:
                self._due_at = now()  # for when the supervisor has restarted this task
                raise
            finally:
                self._is_busy = False
            if not is_own_change:
                self._ended_at, self._took = now(), now() - began

    async def finish(self, seconds: float) -> None:
        """Gives `run` that long to follow the last change of ENIs."""
        deadline = now() + seconds
        while (self._is_own_change or self._is_busy) and now() < deadline:
            await asyncio.sleep(0.01)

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

    def _after_notifications(self, concern_us: bool, other_networks: bool) -> None:
        # If other software keeps making changes, these pauses leave most of the time for ADDs.
        if concern_us:
            self._compare_after(min(4 * self._took, 1))
        elif other_networks:
            self._compare_after(max(50 * self._took, 1))
        if self._for_old_pods and self._for_old_pods != self._needs_of_old_pods():
            self._after_own_change()  # the last pod of earlier settings has gone

    def _compare_after(self, pause: float) -> None:
        ended_at = now() if self._is_busy else self._ended_at
        self._due_at = min(self._due_at, max(now() + _SETTLE_SECONDS, ended_at + pause))
        self._wakeup.notify()

    async def _converge(self, is_own_change: bool) -> list[KernelError]:
        """Returns the kernel's refusals."""
        node, found = await self._read()
        # What follows from our own changes, or from the host's own routes, is no repair.
        state_of = self._state.link_state_of
        expected = {eni.id for eni in node.enis if state_of(eni.id) is EniState.WAITING_FOR_LINK}
        for_node, self._for_node = self._for_node, set(declared.for_node(node, found))
        expected |= {"the node"} if for_node != self._for_node else set()
        left = self._compare(node, found)
        former = {**ipv6_sysctls.before_change(node, left), **self._state.former_sysctls}
        self._state.set_former_sysctls(ipv6_sysctls.restore(former, node, found))
        tried: set[Drift] = set()
        refused: dict[Drift, KernelError] = {}
        for _ in range(_PASSES):
            if refused.keys() >= set(left):
                break
            done, refused = drift.repair(self._wiring.host, left)
            # Our own changes make rules go missing too, but they leave no other sign.
            self.interference.note(each for each in done if each.kind != "rule")
            if not (is_own_change or self._is_own_change):
                known = tried | self._unrepaired
                repaired = [d for d in done if d.subject not in expected and d not in known]
                self.interference.note(repaired)
                _count(repaired)
            tried.update(left)
            node, found = await self._read()
            left = self._compare(node, found)
        metrics.RECONCILES.labels("kernel").inc()

        self._unrepaired = tried.intersection(left)
        if len(self._unrepaired) < len(left):
            self._compare_after(0)
        failures = [f"{d} ({refused.get(d, 'the change did not last')})" for d in self._unrepaired]
        self._note_failures(sorted(failures) + self._wiring.update_ipvlan_pods())
        # A new ENI must not serve before its routing has at least been tried.
        untried = {each.subject for each in left if each not in tried}
        broken = untried & {eni.id for eni in node.enis if state_of(eni.id) is not EniState.READY}
        self._note_links(node, found, broken | {d.subject for d in left if d in refused})
        self._for_old_pods = self._needs_of_old_pods()
        if not self._waits_for_nat:
            self._families = node.in_use.families
        return list(refused.values())

    def _compare(self, node: Node, found: Snapshot) -> list[Drift]:
        if found.link_with_mac(node.instance.mac):
            self._nat.declare(nat.declare(node, found))
        # A host that never had a default route is not given one.
        self._had_default_route |= drift.with_default_route(found)
        stand_ins = drift.stand_in_default_routes(node, found, self._had_default_route)
        drifts = drift.compare(node, found) + stand_ins
        self._waits_for_nat = not self._nat.is_current and any(d.after_nat for d in drifts)
        return [d for d in drifts if not (self._waits_for_nat and d.after_nat)]

    async def _read(self) -> tuple[Node, Snapshot]:
        """ADDs and DELs go on meanwhile. The snapshot has no link for a pod that they changed."""
        wiring, notifications = self._wiring, self._notifications
        while True:
            asked, known = self._node(), notifications.eni_links
            notifications.follow_enis(asked)
            found = await asyncio.to_thread(reader.read_node, asked, self._families, known)
            changed = {p.ifindex for p in asked.pods if wiring.at(p.ifindex) is not p.allocation}
            found = replace(
                found, links={i: ln for i, ln in found.links.items() if i not in changed}
            )
            wiring.note_eni_links(found)
            wiring.note_veths(found.links.values())
            lost = [p for p in asked.pods if not (p.ifindex in changed or p.ifindex in found.links)]
            for pod in lost:
                wiring.note_lost(pod.allocation)
            if lost:
                await self._lost_veths.rewire_or_free()
            if reader.tables_by_mac(node := self._node()) == reader.tables_by_mac(asked):
                notifications.follow(node, found)
                return node, found

    def _node(self) -> Node:
        enis, instance = self._state.attached_enis(), self._state.instance
        managed, others = [e for e in enis if e.is_managed], [e for e in enis if not e.is_managed]
        return Node(self._settings, instance, managed, self._wiring.all(), others, self.draining)

    async def _connections_need_marks(self) -> bool:
        if self._settings.node_port_support:
            return False  # the marks are on anyway
        node = self._node()
        found = await asyncio.to_thread(reader.read_node, node, BOTH, self._notifications.eni_links)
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
        if failures:
            self._compare_after(_RETRY_SECONDS if self.failures else 0)  # the first retry is prompt
        self.failures = failures

    def _note_links(self, node: Node, found: Snapshot, broken: set[str]) -> None:
        links = {eni: link for eni in node.enis if (link := found.link_with_mac(eni.mac))}
        linked = {eni.id for eni in links}
        # The start needs the primary ENI, and its carrier may come a moment after it is set up.
        working = {eni.id for eni, link in links.items() if link.carrier or eni.is_primary}
        # A link that has gone may be a detached ENI. Metadata would show that some seconds later.
        if any(eni.id not in linked for eni in self._state.ready_enis()):
            self._state.request_resync()
        self._state.set_links_up(working - broken)
        if len(working) < len(node.enis):  # a search can miss a link while other links come and go
            self._compare_after(_SEARCH_SECONDS)


def _count(repaired: list[Drift]) -> None:
    for difference in repaired:
        metrics.REPAIRS.labels(difference.kind).inc()
    if repaired:
        log.warning("repaired %s", some(repaired, between="; "))
