"""What each datapath provides. A sandbox keeps its datapath when IPAMD_DATAPATH changes."""

from collections.abc import Iterator
from typing import Protocol

from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink.kernel import Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import ipvlan, veth, vlan
from ipamd.datapath.pods.veth import Ends, Interface
from ipamd.datapath.routing.declared import WiredPod
from ipamd.model import Datapath


class PodWiring(Protocol):
    def wire(
        self, host: Netlink, namespace: PodNamespace, pod: WiredPod, keep_ipv6: bool
    ) -> Ends: ...

    def cut(self, host: Netlink, pod: WiredPod) -> None: ...

    def delete_pending(self, host: Netlink) -> None: ...

    def interfaces(self, pod: WiredPod, pair: Ends) -> list[Interface]: ...

    def faults(self, found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> Iterator[str]: ...

    def repair(
        self, host: Netlink, found: Snapshot, namespace: PodNamespace, pod: WiredPod
    ) -> None: ...


WIRERS: dict[Datapath, PodWiring] = {"veth": veth, "ipvlan": ipvlan}


def wirer(pod: WiredPod) -> PodWiring:
    return vlan if pod.allocation.branch else WIRERS[pod.allocation.datapath]
