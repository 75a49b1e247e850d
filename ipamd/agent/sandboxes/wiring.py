"""Which host veth is whose, kept in step with the kernel as pods are wired and cut off."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from dataclasses import replace

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import Wakeup
from ipamd.config import Settings
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import kernel
from ipamd.datapath.netlink.kernel import Link, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import ipvlan, naming, veth
from ipamd.datapath.pods.interface import WIRERS, wirer
from ipamd.datapath.routing.declared import WiredPod
from ipamd.errors import BadNamespace, KernelError
from ipamd.model import Allocation, Datapath, Pod, Sandbox

log = logging.getLogger(__name__)


class Wiring:
    def __init__(
        self, settings: Settings, node_state: NodeState, host: Netlink, found: Iterable[WiredPod]
    ) -> None:
        self.host = host
        self.datapath: Datapath = settings.datapath  # for new sandboxes
        self._settings = settings
        self._node_state = node_state
        self._ifindexes: dict[Sandbox, int] = {}
        self._by_ifindex: dict[int, Sandbox] = {}
        self._by_name: dict[str, Sandbox] = {}
        self._eni_links: dict[str, Link] = {}  # by MAC
        # What each ipvlan pod was last brought into step with.
        self._followed: dict[Sandbox, object] = {}
        self._graveyards = {self.datapath}  # the last daemon may have left some links in it
        self._buried = Wakeup()
        self._buried.notify()
        for pod in found:
            self._remember(pod.allocation, pod.ifindex)

    def of(self, allocation: Allocation) -> WiredPod:
        ifindex = self._ifindexes.get(allocation.sandbox, 0)
        pod = WiredPod.of(allocation, ifindex, self._node_state.table.eni_of)
        return pod.with_uplinks(self._settings, self._node_state.instance, self._eni_links.get)

    def all(self) -> list[WiredPod]:
        return [self.of(allocation) for allocation in self._node_state.table.allocations.values()]

    def at(self, ifindex: int) -> Allocation | None:
        sandbox = self._by_ifindex.get(ifindex)
        return self._node_state.table.allocations[sandbox] if sandbox else None

    def name_for(self, sandbox: Sandbox, pod: Pod | None) -> str:
        prefix = self._settings.veth_prefix
        name = naming.usual_name(prefix, sandbox, pod)
        owner = self._by_name.get(name)
        sibling = owner is not None and owner.container_id == sandbox.container_id
        return naming.spare_name(prefix, sandbox) if sibling else name

    def wire(self, allocation: Allocation, namespace: PodNamespace) -> veth.Ends:
        """A pod that this one replaces gives up the veth's name, and keeps its traffic."""
        replaced = self._by_name.get(allocation.veth)
        if replaced:
            self._rename(replaced, naming.spare_name(self._settings.veth_prefix, replaced))
        keep_ipv6 = not self._settings.disable_pod_v6
        pod = self.of(allocation)
        try:
            ends = wirer(pod).wire(self.host, namespace, pod, keep_ipv6)
        except KernelError:
            if replaced:
                self._rename(replaced, allocation.veth)
            raise
        self._remember(allocation, ends.host_ifindex)
        if pod.uplinks:
            self._followed[allocation.sandbox] = _circumstances(pod)
        return ends

    def cut(self, allocation: Allocation) -> None:
        pod = self.of(allocation)
        wirer(pod).cut(self.host, pod)
        self._forget(allocation)
        self._graveyards.add(allocation.datapath)
        self._buried.notify()

    def faults(self, allocation: Allocation, namespace: PodNamespace) -> list[str]:
        pod = self.of(allocation)
        return list(wirer(pod).faults(kernel.snapshot(self.host, pod.families), namespace, pod))

    def sound_ends(self, allocation: Allocation, namespace: PodNamespace) -> veth.Ends | None:
        """None if anything is amiss with the sandbox."""
        pod = self.of(allocation)
        found = kernel.snapshot(self.host, pod.families)
        if any(wirer(pod).faults(found, namespace, pod)):
            return None
        return wirer(pod).ends(found, kernel.snapshot(namespace.netlink, pod.families), pod)

    def note_enis(self, found: Snapshot) -> None:
        links = (found.link_with_mac(eni.mac) for eni in self._node_state.pool.managed())
        self._eni_links = {link.mac: link for link in links if link}

    def doubt_uplinks(self) -> None:
        """An ENI's link has changed, even if it is as before by now."""
        self._followed.clear()

    def follow_uplinks(self) -> list[str]:
        """Keeps ipvlan pods in step with their ENIs and the VPC's CIDRs. Returns the failures."""
        failures = []
        for allocation in self._node_state.table.allocations.values():
            if allocation.datapath != "ipvlan" or not (pod := self.of(allocation)).uplinks:
                continue
            if self._followed.get(allocation.sandbox) != (now := _circumstances(pod)):
                try:
                    self._follow(pod)
                    self._followed[allocation.sandbox] = now
                except KernelError as error:
                    failures.append(f"{allocation}: {error}")
        return failures

    async def delete_cut_veths(self) -> None:
        # The loop's socket must not wait on this one's requests.
        with contextlib.closing(Netlink()) as own:
            while True:
                await self._buried.wait()
                try:
                    while self._graveyards:
                        await asyncio.to_thread(WIRERS[self._graveyards.pop()].delete_pending, own)
                except KernelError as error:
                    log.error("%s", error)

    def _follow(self, pod: WiredPod) -> None:
        """A pod whose namespace is unknown is left to `ipamctl doctor`. Its veth serves it."""
        allocation = pod.allocation
        with contextlib.suppress(BadNamespace), PodNamespace(allocation.netns) as namespace:
            same = namespace.cookie == allocation.netns_cookie
            if same and (damage := ipvlan.follow(self.host, namespace, pod)):
                metrics.REPAIRS.labels("link").inc()
                log.warning("repaired %s: %s", allocation, damage)

    def _rename(self, sandbox: Sandbox, name: str) -> None:
        pod = self.of(self._node_state.table.allocations[sandbox])
        veth.rename(self.host, pod, name)
        renamed = replace(pod.allocation, veth=name)
        self._forget(pod.allocation)
        self._remember(renamed, pod.ifindex)
        self._node_state.amend(renamed)

    def _remember(self, allocation: Allocation, ifindex: int) -> None:
        self._ifindexes[allocation.sandbox] = ifindex
        self._by_ifindex[ifindex] = self._by_name[allocation.veth] = allocation.sandbox

    def _forget(self, allocation: Allocation) -> None:
        self._followed.pop(allocation.sandbox, None)
        if ifindex := self._ifindexes.pop(allocation.sandbox, 0):
            del self._by_ifindex[ifindex], self._by_name[allocation.veth]


def _circumstances(pod: WiredPod) -> object:
    """An ENI's IPv4 blocks come and go all the time, and are no concern of a running pod's."""
    return [(uplink.parent, uplink.instance, uplink.eni.prefixes6) for uplink in pod.uplinks]
