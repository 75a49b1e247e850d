"""Which host veth is whose, kept in step with the kernel as pods are wired and cut off."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from ipamd.agent.bell import Bell
from ipamd.agent.ledger import Ledger
from ipamd.config import Settings
from ipamd.datapath import kernel, naming, veth
from ipamd.datapath.declared import WiredPod
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import Netlink
from ipamd.errors import KernelError
from ipamd.model import Allocation, Datapath, Pod, Sandbox

log = logging.getLogger(__name__)


class Wiring:
    def __init__(
        self, settings: Settings, ledger: Ledger, host: Netlink, found: Iterable[WiredPod]
    ) -> None:
        self.host = host
        self.datapath: Datapath = settings.datapath  # for new sandboxes
        self._settings = settings
        self._ledger = ledger
        self._ifindexes: dict[Sandbox, int] = {}
        self._by_ifindex: dict[int, Sandbox] = {}
        self._by_name: dict[str, Sandbox] = {}
        self._buried = Bell()
        self._buried.ring()  # the last daemon may have left some
        for pod in found:
            self._remember(pod.allocation, pod.ifindex)

    def of(self, allocation: Allocation) -> WiredPod:
        ifindex = self._ifindexes.get(allocation.sandbox, 0)
        return WiredPod.of(allocation, ifindex, self._ledger.book.eni_of)

    def all(self) -> list[WiredPod]:
        return [self.of(allocation) for allocation in self._ledger.book.allocations.values()]

    def at(self, ifindex: int) -> Allocation | None:
        sandbox = self._by_ifindex.get(ifindex)
        return self._ledger.book.allocations[sandbox] if sandbox else None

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
        try:
            ends = veth.wire(self.host, namespace, self.of(allocation), keep_ipv6)
        except KernelError:
            if replaced:
                self._rename(replaced, allocation.veth)
            raise
        self._remember(allocation, ends.host_ifindex)
        return ends

    def cut(self, allocation: Allocation) -> None:
        veth.cut(self.host, self.of(allocation))
        self._forget(allocation)
        self._buried.ring()

    def faults(self, allocation: Allocation, namespace: PodNamespace) -> list[str]:
        pod = self.of(allocation)
        return list(veth.faults(kernel.snapshot(self.host, pod.families), namespace, pod))

    def sound_ends(self, allocation: Allocation, namespace: PodNamespace) -> veth.Ends | None:
        """None if anything is amiss with the sandbox."""
        pod = self.of(allocation)
        found = kernel.snapshot(self.host, pod.families)
        if any(veth.faults(found, namespace, pod)):
            return None
        return veth.ends(found, kernel.snapshot(namespace.netlink, pod.families), pod)

    async def delete_cut_veths(self) -> None:
        with closing(Netlink()) as own:  # the loop's socket must not wait on this one's requests
            while True:
                await self._buried.wait()
                try:
                    await asyncio.to_thread(veth.empty_graveyard, own)
                except KernelError as error:
                    log.error("%s", error)

    def _rename(self, sandbox: Sandbox, name: str) -> None:
        pod = self.of(self._ledger.book.allocations[sandbox])
        veth.rename(self.host, pod, name)
        renamed = replace(pod.allocation, veth=name)
        self._forget(pod.allocation)
        self._remember(renamed, pod.ifindex)
        self._ledger.amend(renamed)

    def _remember(self, allocation: Allocation, ifindex: int) -> None:
        self._ifindexes[allocation.sandbox] = ifindex
        self._by_ifindex[ifindex] = self._by_name[allocation.veth] = allocation.sandbox

    def _forget(self, allocation: Allocation) -> None:
        if ifindex := self._ifindexes.pop(allocation.sandbox, 0):
            del self._by_ifindex[ifindex], self._by_name[allocation.veth]
