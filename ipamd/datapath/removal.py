"""Removes the daemon's links, addresses, routes and rules, for `ipamctl uninstall` and `doctor`."""

import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ipamd.datapath import marks
from ipamd.datapath.family import BOTH, only
from ipamd.datapath.netlink import requests
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, Address, Route, Rule, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import veth
from ipamd.datapath.routing import branches, declared, drift
from ipamd.datapath.routing.declared import Node
from ipamd.model import Ownership

_ALREADY_DELETED = (errno.ENODEV, errno.ENOENT, errno.ESRCH, errno.EADDRNOTAVAIL)
_STALE = (
    branches.BY_LINK,
    branches.NO_OTHER_WAY,
    declared.TO_POD,
    *declared.FOR_MARKS,
    declared.TO_EXTERNAL_SERVICE,
    declared.FROM_POD,
)
_KUBE_MASQUERADE = marks.Mark.bits(marks.KUBE_MASQUERADE)


class Removal(NamedTuple):
    what: str
    request: bytes


def of_address(address: Address) -> Removal:
    return Removal(str(address), address.delete())


def of_node(node: Node, found: Snapshot) -> Iterator[Removal]:
    """Sysctls and MTUs stay: their old values are unknown, and other software may need them."""
    wanted = declared.everything(node, found)
    for moved in (Rule.for_all(family, branches.LOCAL, LOCAL_TABLE) for family in BOTH):
        if moved in found.rules:
            kernels = moved._replace(priority=branches.KERNELS_LOCAL)
            wanted.pop(kernels, None)
            wanted[moved] = "the node"
            if kernels not in found.rules:  # first, or the node would get no more packets
                yield Removal(f"the gap where {kernels} was", kernels.add())
    for item in reversed(wanted):
        if isinstance(item, Route | Rule) and (item in found.routes or item in found.rules):
            yield Removal(str(item), item.delete())
        elif isinstance(item, Address) and item in found.addresses:
            yield of_address(item)
    fixes = {difference.fix for difference in drift.compare(node, found)}
    of_pods = {only(address) for pod in node.pods for address in pod.allocation.addresses}
    for rule in found.rules_in_order():
        # Also remove the rules of pods that were deleted with no daemon, or whose ENI is unknown.
        stale = rule.priority in _STALE and rule.delete() in fixes
        without_eni = rule.priority == declared.FROM_POD and rule.plain and rule.source in of_pods
        if rule not in wanted and (stale or without_eni):
            yield Removal(str(rule), rule.delete())
    for pod in node.pods:
        set_down = requests.set_link(False, index=pod.ifindex, group=veth.PENDING_DELETION)
        yield Removal(f"veth {pod.allocation.veth} of {pod.allocation}", set_down)
    for vlan in (each for each in found.links.values() if branches.vlan_of(each.name)):
        set_down = requests.set_link(False, index=vlan.ifindex, group=veth.PENDING_DELETION)
        yield Removal(f"link {vlan.name}", set_down)
    for eni in node.enis:
        link = found.link_with_mac(eni.mac)
        if link and link.up and eni.ownership is Ownership.CREATED:
            down = requests.set_link(False, index=link.ifindex)
            yield Removal(f"link {link.name} of {eni.id} from service", down)


def beside_upstream(found: Snapshot) -> Iterator[Removal]:
    """Removes only the routing rules that amazon-vpc-cni-k8s does not also use."""
    for rule in found.rules_in_order():
        if drift.is_for_marks(rule) and (
            rule.priority != declared.MARKED or rule.mark == _KUBE_MASQUERADE
        ):
            yield Removal(str(rule), rule.delete())


def carry_out(netlink: Netlink, removals: Sequence[Removal]) -> None:
    for removal in removals:
        netlink.change(f"remove {removal.what}", [removal.request], tolerate=_ALREADY_DELETED)
