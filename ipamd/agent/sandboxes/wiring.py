"""Connects and disconnects sandboxes in the kernel, and knows which host veth is whose."""

import asyncio
import logging
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.sandboxes.link_deleter import LinkDeleter
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import nsids, queries
from ipamd.datapath.netlink.kernel import Link, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import ipvlan, naming, veth
from ipamd.datapath.pods.interface import wirer
from ipamd.datapath.pods.veth import Interface
from ipamd.datapath.routing import reader
from ipamd.datapath.routing.declared import WiredPod
from ipamd.errors import BadNamespace, KernelError
from ipamd.model import Address, Allocation, Branch, Pod, Sandbox

log = logging.getLogger(__name__)

_USABLE_SECONDS = 1.0


class WiredSandbox(NamedTuple):
    allocation: Allocation
    interfaces: list[Interface]


class Wiring:
    def __init__(
        self, settings: Settings, state: NodeState, host: Netlink, found: Iterable[WiredPod]
    ) -> None:
        self.host = host
        self.deleter = LinkDeleter(settings.datapath)
        self.veth_lost = Wakeup()
        self._settings = settings
        self._state = state
        self._ifindexes: dict[Sandbox, int] = {}
        self._by_ifindex: dict[int, Sandbox] = {}
        self._by_name: dict[str, Sandbox] = {}
        self._macs: dict[Sandbox, str] = {}  # of each host veth
        self._nsids: dict[Sandbox, int] = {}  # of each namespace; kept when the veth is lost
        self._eni_links: dict[str, Link] = {}  # by MAC
        self._trunk: Link | None = None
        # For each ipvlan pod, what its links and routes were last made from.
        self._ipvlan_inputs: dict[Sandbox, object] = {}
        for pod in found:
            self._remember(pod.allocation, pod.ifindex)

    def all(self) -> list[WiredPod]:
        return [self.pod(each) for each in self._state.allocations.values() if self.is_wired(each)]

    def addresses(self) -> Iterator[Address]:
        return (address for each in self._state.allocations.values() for address in each.addresses)

    def is_wired(self, allocation: Allocation) -> bool:
        return allocation.sandbox in self._ifindexes

    def unwired(self) -> list[Allocation]:
        """The sandboxes that have addresses and no veth."""
        return [each for each in self._state.allocations.values() if not self.is_wired(each)]

    def at(self, ifindex: int) -> Allocation | None:
        sandbox = self._by_ifindex.get(ifindex)
        return self._state.allocations[sandbox] if sandbox else None

    def in_namespace(self, netns: str, ifname: str) -> Allocation | None:
        with suppress(BadNamespace), PodNamespace(netns) as namespace:
            link = queries.link_named(namespace.netlink, ifname)
            found = self.at(link.peer) if link else None
            if found and self.nsid_of(found) == nsids.of_file(self.host, namespace.file):
                return found
        return None

    def nsid_of(self, allocation: Allocation) -> int | None:
        """None if this daemon has never seen its veth, or the ID has been freed since."""
        return self._nsids.get(allocation.sandbox)

    def nsids_of_others(self, allocation: Allocation) -> set[int]:
        """Those of the wired sandboxes of other containers."""
        own = allocation.sandbox.container_id
        wired = (each for each in self._ifindexes if each.container_id != own)
        return {self._nsids[sandbox] for sandbox in wired if sandbox in self._nsids}

    def note_veths(self, links: Iterable[Link]) -> None:
        """Keeps what it sees first. Later, other software may have changed a link."""
        for link in links:
            if sandbox := self._by_ifindex.get(link.ifindex):
                self._macs.setdefault(sandbox, link.mac)
                if link.peer_nsid is not None:
                    self._nsids.setdefault(sandbox, link.peer_nsid)

    def forget_nsids(self, freed: Container[int]) -> None:
        """Another namespace can get them next. One that a pod has got already is learnt again."""
        self._nsids = {sandbox: nsid for sandbox, nsid in self._nsids.items() if nsid not in freed}

    def note_lost(self, allocation: Allocation) -> None:
        self._forget(allocation)
        self.veth_lost.notify()

    def trunk_is_up(self) -> bool:
        return self._trunk is not None and self._trunk.carrier

    def relabel(self, allocation: Allocation) -> None:
        if self.is_wired(allocation):
            with suppress(KernelError):  # the next repair sets the alias
                veth.label(self.host, self.pod(allocation))

    def name_for(self, sandbox: Sandbox, pod: Pod | None, branch: Branch | None) -> str:
        prefix = naming.prefix_for(self._settings.veth_prefix, branch)
        name = naming.usual_name(prefix, sandbox, pod)
        owner = self._by_name.get(name)
        is_second_interface = owner is not None and owner.container_id == sandbox.container_id
        return naming.spare_name(prefix, sandbox) if is_second_interface else name

    def wire(self, allocation: Allocation, namespace: PodNamespace) -> WiredSandbox:
        """All or nothing. An older sandbox of the pod gives up its veth's name, and runs on."""
        namespace.require_mounted()
        pod, keep_ipv6 = self.pod(allocation), not self._settings.disable_pod_v6
        if older := self._by_name.get(allocation.veth):
            self._rename(older, self._spare_name(older))
        try:
            pair = wirer(pod).wire(self.host, namespace, pod, keep_ipv6)
        except BaseException:
            self.deleter.schedule(allocation)
            if older:
                self._give_name_back(pod, older)
            raise
        self._remember(allocation, pair.host_ifindex)
        self._macs[allocation.sandbox] = pair.host_mac
        self._nsids.pop(allocation.sandbox, None)  # the kernel's notification brings the new one
        if pod.uplinks:
            self._ipvlan_inputs[allocation.sandbox] = _ipvlan_inputs(pod)
        return WiredSandbox(allocation, wirer(pod).interfaces(pod, pair))

    def rewire(self, allocation: Allocation, namespace: PodNamespace) -> WiredSandbox:
        """After a failure, the sandbox has no veth and keeps its addresses."""
        self._cut(allocation)
        if allocation.veth in self._by_name:  # a newer sandbox of the pod has the name now
            allocation = replace(allocation, veth=self._spare_name(allocation.sandbox))
            self._state.amend(allocation)
        try:
            return self.wire(allocation, namespace)
        except BaseException:
            self.veth_lost.notify()
            raise

    async def until_usable(self, wired: list[WiredSandbox], namespace: PodNamespace) -> None:
        """Waits for two steps that the kernel does later, in work queues. Both are usually done.

        The host's veth drops packets until the kernel has handled its carrier, and a dropped ARP
        request is repeated only after a second. An IPv6 address gets no packets until it is local.
        A slow kernel is no reason to fail the pod.
        """
        deadline = now() + _USABLE_SECONDS
        with suppress(KernelError, OSError):
            for allocation, _ in wired:
                while not self._is_usable(allocation, namespace) and now() < deadline:
                    await asyncio.sleep(0.001)

    def remove(self, allocation: Allocation) -> None:
        """Stops the sandbox's traffic now. Its links are deleted a moment later."""
        self._cut(allocation)
        self._macs.pop(allocation.sandbox, None)
        self._nsids.pop(allocation.sandbox, None)

    async def inspect(
        self, allocation: Allocation, namespace: PodNamespace
    ) -> tuple[list[str], WiredSandbox | None]:
        """Returns what is wrong with the sandbox. If nothing is, it returns its interfaces too."""
        pod = self.pod(allocation)
        found = await asyncio.to_thread(reader.read_pod, pod)
        if faults := list(wirer(pod).faults(found, namespace, pod)):
            return faults, None
        pair = veth.ends(found, queries.snapshot(namespace.netlink, ()), pod)
        return [], pair and WiredSandbox(allocation, wirer(pod).interfaces(pod, pair))

    def note_eni_links(self, found: Snapshot) -> None:
        enis = (eni for eni in self._state.attached_enis() if eni.is_managed)
        links = (found.link_with_mac(eni.mac) for eni in enis)
        self._eni_links = {link.mac: link for link in links if link}
        trunk = self._state.trunk()
        self._trunk = found.link_with_mac(trunk.mac) if trunk else None

    def recheck_ipvlan_pods(self) -> None:
        """For a change to an ENI's link. Pods lose routes even if it was down only briefly."""
        self._ipvlan_inputs.clear()

    def update_ipvlan_pods(self) -> list[str]:
        """Makes ipvlan pods follow their ENIs and the VPC's CIDRs. Returns the failures."""
        failures = []
        for allocation in filter(self.is_wired, self._state.allocations.values()):
            if allocation.datapath != "ipvlan" or not (pod := self.pod(allocation)).uplinks:
                continue
            if self._ipvlan_inputs.get(allocation.sandbox) == (inputs := _ipvlan_inputs(pod)):
                continue
            try:
                # If the namespace is unknown, the pod's veth carries its traffic.
                with suppress(BadNamespace), PodNamespace.of(allocation) as namespace:
                    if damage := ipvlan.follow(self.host, namespace, pod):
                        metrics.REPAIRS.labels("link").inc()
                        log.warning("repaired %s: %s", allocation, damage)
                self._ipvlan_inputs[allocation.sandbox] = inputs
            except (KernelError, OSError) as error:
                failures.append(f"{allocation}: {error}")
        return failures

    def pod(self, allocation: Allocation) -> WiredPod:
        ifindex = self._ifindexes.get(allocation.sandbox, 0)
        pod = WiredPod.of(allocation, ifindex, self._state.eni_of)
        if allocation.branch:
            pod = pod._replace(trunk=self._trunk)
        if ifindex:
            mac = self._macs.get(allocation.sandbox, "")
            pod = pod._replace(mac=mac, alias=naming.alias(allocation))
        return pod.with_uplinks(self._settings, self._state.instance, self._eni_links.get)

    def _is_usable(self, allocation: Allocation, namespace: PodNamespace) -> bool:
        ifindex = self._ifindexes.get(allocation.sandbox, 0)
        ipv6 = (address for address in allocation.addresses if address.version == 6)
        return queries.is_operational(self.host, ifindex) and all(
            queries.is_local(namespace.netlink, address) for address in ipv6
        )

    def _cut(self, allocation: Allocation) -> None:
        pod = self.pod(allocation)
        wirer(pod).cut(self.host, pod)
        self._forget(allocation)
        self.deleter.schedule(allocation)

    def _spare_name(self, sandbox: Sandbox) -> str:
        branch = self._state.allocations[sandbox].branch
        return naming.spare_name(naming.prefix_for(self._settings.veth_prefix, branch), sandbox)

    def _give_name_back(self, failed: WiredPod, older: Sandbox) -> None:
        name = failed.allocation.veth
        if queries.link_named(self.host, name):  # it is waiting for deletion
            failed = failed._replace(ifindex=self.host.ifindex(name))
            # Its rules are gone, and must not come back under the new name.
            failed = failed._replace(allocation=replace(failed.allocation, branch=None))
            veth.rename(self.host, failed, self._spare_name(failed.allocation.sandbox))
        self._rename(older, name)

    def _rename(self, sandbox: Sandbox, name: str) -> None:
        pod = self.pod(self._state.allocations[sandbox])
        veth.rename(self.host, pod, name)
        renamed = replace(pod.allocation, veth=name)
        self._forget(pod.allocation)
        self._remember(renamed, pod.ifindex)
        self._state.amend(renamed)

    def _remember(self, allocation: Allocation, ifindex: int) -> None:
        self._ifindexes[allocation.sandbox] = ifindex
        self._by_ifindex[ifindex] = self._by_name[allocation.veth] = allocation.sandbox

    def _forget(self, allocation: Allocation) -> None:
        self._ipvlan_inputs.pop(allocation.sandbox, None)
        if ifindex := self._ifindexes.pop(allocation.sandbox, 0):
            del self._by_ifindex[ifindex], self._by_name[allocation.veth]


def _ipvlan_inputs(pod: WiredPod) -> object:
    """It leaves out an ENI's IPv4 blocks, which change often and do not affect a running pod."""
    return [(uplink.parent, uplink.instance, uplink.eni.prefixes6) for uplink in pod.uplinks]
