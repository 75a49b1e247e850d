"""Connects a pod to its branch ENI: a veth pair, and a VLAN link on the trunk."""

import errno
from collections.abc import Iterator

from ipamd.datapath import sysctl
from ipamd.datapath.family import is_single
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import queries, requests
from ipamd.datapath.netlink.kernel import Link, Route, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import veth
from ipamd.datapath.pods.veth import GONE, PENDING_DELETION, Ends
from ipamd.datapath.routing import branches, declared, drift
from ipamd.datapath.routing.declared import WiredPod
from ipamd.datapath.routing.items import Sysctl, VlanLink
from ipamd.errors import KernelError
from ipamd.model import Address, Branch

# The inside of the pod is as usual, and one request deletes all links that are pending.
delete_pending, interfaces, repair = veth.delete_pending, veth.interfaces, veth.repair


def wire(host: Netlink, namespace: PodNamespace, pod: WiredPod, keep_ipv6: bool) -> Ends:
    allocation, branch = pod.allocation, pod.allocation.branch
    assert branch
    if pod.trunk is None:
        raise KernelError("the node has no link of a trunk ENI", "run `ipamctl doctor`")
    try:
        ifindex = _create(host, branches.vlan_link(allocation, branch, pod.trunk))
        changes = [requests.set_link(True, index=ifindex)]
        for item in branches.on_vlan_link(allocation, branch, ifindex, mtu=0):
            if isinstance(item, Sysctl):
                sysctl.write(*item)
            elif isinstance(item, Route):
                changes.append(item.add())
        # The rules come before the veth, so that no packet of the pod can take another way.
        changes += [rule.add() for rule in declared.pod_rules(pod)]
        host.change(f"configure {branches.link_name(branch.vlan)}", changes, [errno.EEXIST])
        return veth.wire(host, namespace, pod, keep_ipv6)
    except BaseException:
        cut(host, pod)
        raise


def cut(host: Netlink, pod: WiredPod) -> None:
    assert pod.allocation.branch
    veth.cut(host, pod)
    if link := queries.link_named(host, branches.link_name(pod.allocation.branch.vlan)):
        discard(host, link)


def discard(host: Netlink, link: Link) -> None:
    request = requests.set_link(False, index=link.ifindex, group=PENDING_DELETION)
    host.change(f"disconnect {link.name}", [request], tolerate=GONE)


def faults(found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> Iterator[str]:
    yield from veth.faults(found, namespace, pod)
    if not (pod.trunk and pod.trunk.up):
        yield "the node has no link of a trunk ENI that is up"
    for item in branches.for_branch(pod.allocation, pod.trunk, found):
        if difference := drift.missing(item, "", found):
            yield difference.cause


def in_kernel(found: Snapshot) -> dict[Address, Branch]:
    """The branch of each pod's address, from the VLAN links and their tables and rules."""
    result = {}
    for link in found.links.values():
        if not (vlan := branches.vlan_of(link.name)) or link.group == PENDING_DELETION:
            continue
        table = branches.table_of(vlan)
        routes = [route for route in found.routes if route.table == table]
        gateways = (route.gateway for route in routes if route.is_default)
        gateway = next((each for each in gateways if each and each.version == 4), None)
        for rule in found.rules:
            if rule.table == table and is_single(rule.source):
                result[rule.source.network_address] = Branch(vlan, link.mac, gateway, strict=False)
        for route in routes:
            if route.ifindex != link.ifindex and is_single(route.destination):
                address = route.destination.network_address
                result[address] = Branch(vlan, link.mac, gateway, strict=True)
    return result


def _create(host: Netlink, wanted: VlanLink) -> int:
    """A link of that name is an earlier pod's, since the caller has made sure that it is free."""
    if old := queries.link_named(host, wanted.name):
        deletion = requests.delete_link(index=old.ifindex, nsid=None)
        host.change(f"delete the old {wanted.name}", [deletion], tolerate=GONE)
    try:
        host.change(f"create {wanted.name}", [requests.add_vlan(*wanted)])
    except KernelError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise KernelError(
            "this kernel has no VLAN links, which a branch ENI needs",
            "install its module 8021q; in the lab, use `ipamctl lab guest`",
        ) from None
    return host.ifindex(wanted.name)
