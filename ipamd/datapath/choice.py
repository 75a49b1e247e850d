"""Which module wires a sandbox. Each sandbox keeps its own, whatever the setting is now."""

from collections.abc import Iterator
from typing import Protocol

from ipamd.datapath import ipvlan, veth
from ipamd.datapath.declared import WiredPod
from ipamd.datapath.kernel import Snapshot
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import Netlink
from ipamd.datapath.veth import Ends
from ipamd.model import Datapath


class Wirer(Protocol):
    def wire(
        self, host: Netlink, namespace: PodNamespace, pod: WiredPod, keep_ipv6: bool
    ) -> Ends: ...

    def cut(self, host: Netlink, pod: WiredPod) -> None: ...

    def empty_graveyard(self, host: Netlink) -> None: ...

    def ends(self, found: Snapshot, inside: Snapshot, pod: WiredPod) -> Ends | None: ...

    def faults(self, found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> Iterator[str]: ...

    def mend(
        self, host: Netlink, found: Snapshot, namespace: PodNamespace, pod: WiredPod
    ) -> None: ...


WIRERS: dict[Datapath, Wirer] = {"veth": veth, "ipvlan": ipvlan}


def wirer(pod: WiredPod) -> Wirer:
    return WIRERS[pod.allocation.datapath]
