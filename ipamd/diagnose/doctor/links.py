"""Finds what other software has put on our links or on the host, and the daemon leaves alone."""

from collections.abc import Iterator
from functools import partial

from ipamd.datapath.family import VPC_GATEWAY6
from ipamd.datapath.netlink import queries, queues
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, Link
from ipamd.diagnose.doctor.finding import FIX, Finding, Results, Unjudged
from ipamd.diagnose.doctor.routing import pods_on
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.errors import some
from ipamd.model import Address

_FOR_FILTERS = ("ingress", "clsact")
# These are meant to lose or hold packets. Any other qdisc drops some only under load.
_LOSSY = ("netem", "blackhole", "plug")


def check(node: NodeSnapshot) -> Results:
    found, declared = node.kernel, node.declared
    # By the index of each link: its pod or ENI, and the neighbours that the host needs there.
    ours: dict[int, tuple[str, tuple[Address, ...]]] = {
        pod.ifindex: (str(pod.allocation), pod.allocation.addresses) for pod in declared.pods
    }
    for eni in declared.enis:
        if link := found.link_with_mac(eni.mac):
            ipv4 = (eni.subnet.gateway,) if eni.subnet.cidr else ()
            ours[link.ifindex] = eni.id, (*ipv4, VPC_GATEWAY6)
            if eni.is_primary and link.master:
                cause = (
                    f"{link.name} is a port of a bridge, a bond or a VRF, which gets its packets"
                )
                yield Finding(eni.id, cause, f"run `ip link set {link.name} nomaster`")
    for qdisc in queues.qdiscs(node.netlink):
        if qdisc.ifindex in ours and (drops := _drops(node, qdisc, found.links[qdisc.ifindex])):
            subject, name = ours[qdisc.ifindex][0], found.links[qdisc.ifindex].name
            remedy = f"look at `tc -s qdisc show dev {name}`, and remove what is not wanted"
            yield Finding(subject, drops, remedy, pods=pods_on(node, subject))
    for entry in queries.permanent_neighbours(node.netlink, ours):
        subject, needed = ours[entry.ifindex]
        if entry.address in needed:
            name = found.links[entry.ifindex].name
            cause = f"{name} has a permanent {entry}; if that MAC is wrong, packets are lost"
            fix = partial(node.netlink.change, f"delete the {entry}", [entry.delete()])
            yield Finding(
                subject, cause, f"{FIX}, which deletes it", fix, pods=pods_on(node, subject)
            )
    for family in declared.in_use.families:
        if not any(rule.family == family and rule.table == LOCAL_TABLE for rule in found.rules):
            cause = f"no IPv{family} rule looks up the local table, so the node gets no packets"
            yield Finding("the node", cause, f"run `ip -{family} rule add priority 0 lookup local`")
    if programs := [found.links[index].name for index in sorted(ours) if _has_bpf(node, index)]:
        yield Unjudged(f"BPF programs on {some(programs)} cannot be examined")
    yield "no qdisc or neighbour entry is in the way"


def what_may_drop(node: NodeSnapshot, link: Link) -> Iterator[str]:
    """For `trace`: what is on one link, and could drop a packet."""
    for qdisc in queues.qdiscs(node.netlink):
        if qdisc.ifindex == link.ifindex and (drops := _drops(node, qdisc, link)):
            yield drops
    if _has_bpf(node, link.ifindex):
        yield f"a BPF program on {link.name} cannot be examined"
    if link.master:
        yield f"{link.name} is a port of a bridge, a bond or a VRF"
    for entry in queries.permanent_neighbours(node.netlink, [link.ifindex]):
        yield f"{link.name} has a permanent {entry}, whose MAC may be wrong"


def _has_bpf(node: NodeSnapshot, ifindex: int) -> bool:
    has_filter = "bpf" in queues.filter_kinds(node.netlink, ifindex)
    return has_filter or queues.has_xdp_program(node.netlink, ifindex)


def _drops(node: NodeSnapshot, qdisc: queues.Qdisc, link: Link) -> str | None:
    if qdisc.kind not in _FOR_FILTERS:
        is_lossy = qdisc.kind in _LOSSY or qdisc.dropped > qdisc.sent
        return f"the qdisc {qdisc.kind} on {link.name} drops packets" if is_lossy else None
    # A policy agent's BPF program drops packets on purpose. The bandwidth plugin redirects them.
    kinds = queues.filter_kinds(node.netlink, link.ifindex) - {"bpf"}
    limits_bandwidth = any(each.name.startswith("bwp") for each in node.kernel.links.values())
    if kinds and (qdisc.dropped or not limits_bandwidth):
        return f"a tc {min(kinds)} filter on {link.name} can drop or redirect packets"
    return None
