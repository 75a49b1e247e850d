"""Works out at start which sandbox has which address.

The kernel decides, since it carries the packets. The database and the checkpoint add what a veth
does not record. Either of them may be missing or out of date.
"""

import errno
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ipamd.datapath.family import is_single
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Link, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import ipvlan, namespaces, naming, veth, vlan
from ipamd.datapath.pods.interface import wirer
from ipamd.datapath.pods.veth import PENDING_DELETION
from ipamd.datapath.routing import branches, reader
from ipamd.datapath.routing.declared import WiredPod
from ipamd.errors import KernelError
from ipamd.model import Address, Allocation, Sandbox, is_egress

log = logging.getLogger(__name__)

_NAMELESS = "_adopted-"  # no runtime's container ID starts with an underscore


class Recovered(NamedTuple):
    pods: list[WiredPod]
    # Those among them whose veth has no alias yet.
    unlabelled: list[WiredPod]
    # Left by an ADD that did not finish.
    half_made: list[WiredPod]
    # Recorded sandboxes that have no veth. They may still exist: see `lost_veths`.
    unwired: list[Allocation]
    # Addresses that are recorded, or on a veth that a DEL has disconnected, and on no other veth.
    freed: set[Address]
    # Egress addresses that amazon-vpc-cni-k8s gave to pods, on a second veth that is not ours.
    foreign_egress: frozenset[Address]
    # VLAN links whose pods are gone.
    stray_vlans: Sequence[Link] = ()


def has_no_container_id(sandbox: Sandbox) -> bool:
    return sandbox.container_id.startswith(_NAMELESS)


def read_kernel(host: Netlink) -> Snapshot:
    """The part of the host that `recover` needs."""
    return reader.read_links(namespaces.pod_veths(host))


def recover(
    found: Snapshot, stored: Sequence[Allocation], checkpoint: Sequence[Allocation], prefix: str
) -> Recovered:
    records = {(a.sandbox, a.address): a for a in (*checkpoint, *stored)}
    pods: dict[Address, WiredPod] = {}
    freed = {address for allocation in records.values() for address in allocation.addresses}
    foreign = []
    for link in sorted(found.links.values()):
        labelled = naming.from_alias(link.alias, link.name)
        if labelled and link.group == PENDING_DELETION:
            freed.update(labelled.addresses)
        elif labelled:
            record = records.get((labelled.sandbox, labelled.address), labelled)
            allocation = replace(
                record,
                veth=link.name if naming.prefix_of(link.name) else _name_before(record, prefix),
                mtu=record.mtu or link.mtu,
                second=labelled.second,
                datapath=labelled.datapath,
                branch=record.branch or labelled.branch,
            )
            pods[labelled.address] = WiredPod(allocation, link.ifindex, None)
        elif naming.prefix_of(link.name) and link.group != PENDING_DELETION:
            foreign.append(link)

    routed, on_branches = _routed(found), vlan.in_kernel(found)
    stored_by_veth = {allocation.veth: allocation for allocation in stored}
    sandboxes = {pod.allocation.sandbox for pod in pods.values()}
    unlabelled, half_made = [], []
    for link in foreign:
        addresses = routed.get(link.ifindex, [])
        ours = stored_by_veth.get(link.name)
        # A veth pair that has its routes is complete. An ipvlan pod needs more steps after that.
        if ours and (not addresses or ours.datapath != "veth") and ours.address not in pods:
            half_made.append(WiredPod(ours, link.ifindex, None))
            continue
        # amazon-vpc-cni-k8s keeps no record of a pod on a branch ENI.
        branch = on_branches.get(addresses[0]) if addresses else None
        if branch:
            adopted = _adopt(link, addresses, ours, (), naming.prefix_of(link.name) or prefix)
        else:
            adopted = _adopt(link, addresses, ours, checkpoint, prefix)
        if adopted and branch and not adopted.branch:
            adopted = replace(adopted, branch=branch)
        if adopted and adopted.address not in pods:
            if adopted.sandbox in sandboxes:
                adopted = replace(adopted, sandbox=_nameless(link))
            sandboxes.add(adopted.sandbox)
            pods[adopted.address] = WiredPod(adopted, link.ifindex, None)
            unlabelled.append(pods[adopted.address])
    used = {address for pod in pods.values() for address in pod.allocation.addresses}
    egress = frozenset(a for addresses in routed.values() for a in addresses if is_egress(a))
    unwired = _unwired([*stored, *checkpoint], [pod.allocation for pod in pods.values()], prefix)
    wired = list(pods.values())
    allocations = (*unwired, *(pod.allocation for pod in wired))
    vlans = {None, *(each.branch.vlan for each in allocations if each.branch)}
    strays = [link for link in found.links.values() if branches.vlan_of(link.name) not in vlans]
    return Recovered(wired, unlabelled, half_made, unwired, freed - used, egress - used, strays)


def with_namespaces(recovered: Recovered, found: Snapshot, host: Netlink) -> Recovered:
    """Finds the namespace of each pod that is known only from its veth or from the checkpoint."""
    if all(pod.allocation.netns for pod in recovered.pods):
        return recovered
    known = {nsid: (path, cookie) for nsid, path, cookie in namespaces.mounted(host)}

    def completed(pod: WiredPod) -> WiredPod:
        nsid = found.links[pod.ifindex].peer_nsid
        if pod.allocation.netns or nsid is None or nsid not in known:
            return pod
        path, cookie = known[nsid]
        return pod._replace(allocation=replace(pod.allocation, netns=path, netns_cookie=cookie))

    return recovered._replace(pods=list(map(completed, recovered.pods)))


def finish(host: Netlink, recovered: Recovered, had_database: bool) -> None:
    """Removes what a crash left half made, and gives adopted veths their alias."""
    if not had_database:
        known = {pod.allocation.sandbox for pod in (*recovered.pods, *recovered.half_made)}
        for stray in ipvlan.remove_strays(host, known):
            log.warning("took %s off its ENI, since its veth and its record are gone", stray)
    for pod in recovered.half_made:
        wirer(pod).cut(host, pod)
    for link in recovered.stray_vlans:
        vlan.discard(host, link)
    for pod in recovered.unlabelled:
        try:
            veth.label(host, pod)
            log.info("adopted %s at %s", pod.allocation, pod.allocation.address)
        except KernelError as error:
            if error.errno != errno.ENODEV:  # the pod may have just gone
                raise


def _routed(found: Snapshot) -> dict[int, list[Address]]:
    """The single addresses that are routed to each link, in the order of an allocation's."""
    routed: dict[int, list[Address]] = {}
    for route in found.routes:
        is_ours = route.table == MAIN_TABLE or branches.is_branch_table(route.table)
        if is_ours and is_single(route.destination) and not route.gateway:
            routed.setdefault(route.ifindex, []).append(route.destination.network_address)
    for addresses in routed.values():
        addresses.sort(key=lambda address: (is_egress(address), address.version, int(address)))
    return routed


def _unwired(
    records: Sequence[Allocation], wired: Sequence[Allocation], prefix: str
) -> list[Allocation]:
    """Of two records for one sandbox, address or VLAN, the first counts."""

    def keys(each: Allocation) -> list[object]:
        return [each.sandbox, *each.addresses, *([each.branch.vlan] if each.branch else [])]

    taken = {key for each in wired for key in keys(each)}
    unwired = []
    for record in records:
        if taken.isdisjoint(keys(record)):
            taken.update(keys(record))
            unwired.append(replace(record, veth=_name_before(record, prefix)))
    return unwired


def _name_before(record: Allocation, prefix: str) -> str:
    """For a veth that has been renamed or deleted. The checkpoint has no names."""
    usual = naming.usual_name(naming.prefix_for(prefix, record.branch), record.sandbox, record.pod)
    return record.veth if naming.prefix_of(record.veth) else usual


def _nameless(link: Link) -> Sandbox:
    return Sandbox(_NAMELESS + link.name, "eth0")


def _adopt(
    link: Link,
    addresses: Sequence[Address],
    stored: Allocation | None,
    checkpoint: Sequence[Allocation],
    prefix: str,
) -> Allocation | None:
    """For a veth without an alias. amazon-vpc-cni-k8s made it, or we crashed before the alias."""
    own_prefix = naming.prefix_of(link.name) or prefix

    def has_this_name(entry: Allocation) -> bool:
        return naming.usual_name(own_prefix, entry.sandbox, entry.pod) == link.name

    if not addresses:  # its routes were flushed
        entry = next(filter(has_this_name, checkpoint), None)
    else:
        address = addresses[0]
        same = [entry for entry in checkpoint if entry.address == address]
        entry = next((entry for entry in same if entry.pod is None or has_this_name(entry)), None)
        if (
            stored
            and stored.address == address
            and (not entry or entry.allocated_ns < stored.allocated_ns)
        ):
            entry = stored
        if entry is None and own_prefix == prefix:
            entry = Allocation(_nameless(link), address, link.name)
        if entry and entry.second is None:
            second = next((other for other in addresses if other.version != address.version), None)
            entry = replace(entry, second=second)
    return entry and replace(entry, veth=link.name, mtu=link.mtu)
