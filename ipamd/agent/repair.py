"""Keeps the kernel as declared: at start, as ENIs come and go, and when others change it."""

import asyncio
import logging

from ipamd import metrics
from ipamd.agent.bell import AFTER_REPLY, Bell, now
from ipamd.agent.ledger import Ledger
from ipamd.agent.sandboxes import Sandboxes
from ipamd.agent.wiring import Wiring
from ipamd.config import Settings
from ipamd.datapath import drift, iptables, kernel, nat, nftables
from ipamd.datapath.declared import Carried, Node
from ipamd.datapath.drift import Drift
from ipamd.datapath.family import BOTH
from ipamd.datapath.kernel import Link, Snapshot
from ipamd.datapath.monitor import Monitor
from ipamd.errors import KernelError, some

log = logging.getLogger(__name__)

# Lets a flush finish before it is undone, and a hot-plugged link get its final name.
_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 1.5
# iptables tells nobody of changes, so it is looked at this often.
_NAT_SECONDS = 20.0
# Mending one thing can show the next: a link that was down has lost its routes.
_PASSES = 3


class Repair:
    def __init__(
        self, settings: Settings, ledger: Ledger, wiring: Wiring, sandboxes: Sandboxes
    ) -> None:
        # What could not be mended the last time.
        self.unmended: list[str] = []
        self._settings = settings
        self._ledger = ledger
        self._wiring = wiring
        self._sandboxes = sandboxes
        self._carried = self._now_carried()
        self._by_settings = Carried.of(settings, ())
        # The first look takes in both, for what earlier settings may have left.
        self._families: tuple[int, ...] = BOTH
        self._monitor = Monitor(wiring.host.port, self._carried.families)
        self._routing_changed = Bell()
        self._nat_changed = Bell()
        self._eni_links: dict[int, Link] = {}
        self._ever_linked: set[str] = set()
        self._had_default_route: set[int] = set()
        self._nat_wanted: dict[int, nat.Rules] = {}
        self._nat_applied: dict[int, nat.Rules] = {}
        self._nat_leftovers: set[int] = set()
        self._routed_for = ledger.instance

    def converge(self, *, expected: bool) -> None:
        """`expected` differences come of our own changes, and do not count as repairs."""
        found = kernel.snapshot(self._wiring.host, self._families)
        self._wiring.note_enis(found)
        if self._sandboxes.sweep(found):
            found = kernel.snapshot(self._wiring.host, self._families)
        pool = self._ledger.pool
        node = Node(self._settings, self._ledger.instance, pool.managed(), self._wiring.all())
        if 6 not in node.carried.families and drift.has_marked_rule(found, 6):
            self._nat_leftovers.add(6)
        new_enis = {eni.id for eni in node.enis} - self._ever_linked
        failed: list[tuple[Drift, str]] = []
        drifts = self._compare(node, found)
        for _ in range(_PASSES):
            if len(failed) == len(drifts):
                break
            failed = drift.mend(self._wiring.host, drifts)
            found = kernel.snapshot(self._wiring.host, self._families)
            tried, drifts = drifts, self._compare(node, found)
            left = set(drifts)
            failed = [(difference, reason) for difference, reason in failed if difference in left]
            if not expected:
                _count([d for d in tried if d not in left and d.subject not in new_enis])
        self._carried, self._families = node.carried, node.carried.families
        metrics.RECONCILES.labels("kernel").inc()
        reasons = dict(failed)
        failures = [f"{d} ({reasons.get(d, 'the change did not last')})" for d in drifts]
        self._wiring.note_enis(found)
        self._note_failures(failures + self._wiring.follow_uplinks())
        self._note_links(node, found, {difference.subject for difference, _ in failed})
        self.declare_nat()

    def after_our_change(self) -> None:
        self._attempt(expected=True)

    def declare_nat(self) -> None:
        instance = self._ledger.instance
        primary = next((ln for ln in self._eni_links.values() if ln.mac == instance.mac), None)
        if primary is None:
            return
        allocations = self._ledger.book.allocations.values()
        self._nat_wanted = nat.declare(self._settings, instance, primary.name, allocations)
        if self._nat_wanted != self._nat_applied:
            self._nat_changed.ring()
        if instance != self._routed_for:  # ipvlan pods have routes to the VPC's CIDRs
            self._routed_for = instance
            self._routing_changed.ring()

    async def converge_nat(self) -> None:
        wanted = self._nat_wanted
        emptied: dict[int, nat.Rules] = {f: {} for f in (*self._nat_applied, *self._nat_leftovers)}
        changes = await asyncio.to_thread(iptables.converge, emptied | wanted)
        self._nat_leftovers -= emptied.keys()
        if wanted == self._nat_applied:
            for change in changes:
                metrics.REPAIRS.labels("iptables").inc(len(change.chains))
                log.warning("repaired %s: %s", change.mode, ", ".join(map(str, change.chains)))
        elif not self._nat_applied and await asyncio.to_thread(nftables.remove_predecessors_table):
            log.info("removed the nftables table of amazon-vpc-cni-k8s; iptables does its work now")
        self._nat_applied = wanted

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

    async def watch_nat(self) -> None:
        last_read = None  # the rules' generation just before they were last brought into line
        while True:
            await self._nat_changed.wait(now() + _NAT_SECONDS)
            generation = iptables.generation()
            unchanged = generation is not None and generation == last_read
            if unchanged and self._nat_wanted == self._nat_applied and not self._nat_leftovers:
                continue
            try:
                await self.converge_nat()
                last_read = generation
            except KernelError as error:
                metrics.ERRORS.labels("iptables").inc()
                log.error("%s", error)

    def _attempt(self, *, expected: bool) -> None:
        try:
            self.converge(expected=expected)
        except KernelError as error:
            self._note_failures([str(error)])

    def _compare(self, node: Node, found: Snapshot) -> list[Drift]:
        # A host that never had a default route is not given one.
        self._had_default_route |= drift.with_default_route(found)
        stand_ins = drift.stand_in_default_routes(node, found, self._had_default_route)
        return drift.compare(node, found) + stand_ins

    def _now_carried(self) -> Carried:
        return Carried.of(self._settings, self._ledger.book.allocations.values())

    def _note_failures(self, failures: list[str]) -> None:
        for failure in set(failures) - set(self.unmended):
            metrics.ERRORS.labels("repair").inc()
            log.error("cannot repair %s", failure)
        if failures and not self.unmended:
            self._routing_changed.ring()
        self.unmended = failures

    def _note_links(self, node: Node, found: Snapshot, broken: set[str]) -> None:
        pool = self._ledger.pool
        links = {eni.id: link for eni in node.enis if (link := found.link_with_mac(eni.mac))}
        self._eni_links = {link.ifindex: link for link in links.values()}
        if pool.linked - links.keys() - pool.inventory.leaving:
            pool.suspect(now())  # somebody may have detached it
        pool.set_linked(links.keys() - broken, now())
        self._ever_linked = (self._ever_linked | pool.linked) & pool.inventory.enis.keys()
        self._ledger.changed()

    def _listen(self) -> None:
        """Most notices are of our own ADDs and DELs, so they are read a moment later."""
        loop, monitor = asyncio.get_running_loop(), self._monitor.fileno()

        def put_off() -> None:
            loop.remove_reader(monitor)
            loop.call_later(AFTER_REPLY, self._read_notices)

        loop.add_reader(monitor, put_off)

    def _read_notices(self) -> None:
        self._listen()
        notices = self._monitor.read(self._eni_links)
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
            self._routing_changed.ring()
        if self._carried != self._by_settings and self._carried != self._now_carried():
            self.after_our_change()  # the last pod of earlier settings has gone

    def _concerns_us(self, ifindex: int, link: Link | None) -> bool:
        if allocation := self._wiring.at(ifindex):
            return link is None or link.mtu != allocation.mtu
        if ifindex in self._eni_links:
            return link is None
        return link is not None and any(eni.mac == link.mac for eni in self._ledger.pool.managed())


def _count(mended: list[Drift]) -> None:
    for difference in mended:
        metrics.REPAIRS.labels(difference.kind).inc()
    if mended:
        log.warning("repaired %s", some(mended, between="; "))
