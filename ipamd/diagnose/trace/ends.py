"""Finds the addresses of a trace's two ends on this node, from what the user typed."""

import difflib
from ipaddress import IPv6Network

from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose.arguments import OUTSIDE, read_address
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.errors import Problem, printable
from ipamd.model import Address, is_egress

# A NAT gateway translates these to IPv4. That is how IPv6-only nodes reach IPv4 hosts.
_NAT64 = IPv6Network("64:ff9b::/96")


def find(node: NodeSnapshot, sender: str, to: str) -> tuple[Address, Address]:
    """The source and the destination. At least one of them is on this node."""
    named = read_address(sender)
    is_outside = sender.strip().lower() == "outside" and not _named(node, sender)
    pod = None if is_outside or (named and named not in node.pod_addresses) else _pod(node, sender)
    families = [named.version] if named else list(pod.families) if pod else [4]
    destination = read_address(to) or min(
        _pod(node, to, "an address or a pod").allocation.vpc_addresses,
        key=lambda address: address.version not in families,
    )
    own = pod.allocation.addresses if pod else (named or OUTSIDE[destination.version],)
    source = next((each for each in own if each.version == destination.version), None)
    if source is None:
        raise Problem(
            f"{destination} is an IPv{destination.version} address, and "
            f"{printable(pod.allocation if pod else named)} has none",
            f"give an IPv{own[0].version} address",
        )
    _refuse_impossible(source, destination)
    if not (is_here(node, source) or is_here(node, destination) or node.eni_of(destination)):
        raise Problem(
            f"{sender!r} is not a pod of this node, and the node does not have {destination}",
            "`ipamctl pods` lists them",
        )
    return source, destination


def is_here(node: NodeSnapshot, address: Address) -> bool:
    """Whether a pod of this node, or the host, has the address."""
    return address in node.pod_addresses or any(a.address == address for a in node.kernel.addresses)


def location(node: NodeSnapshot, address: Address) -> str:
    if user := node.pod_addresses.get(address):
        return f"{user}, on this node"
    if node.eni_of(address) or is_egress(address):
        return "this node"
    if address.version == 6:  # the daemon does not need the VPC's IPv6 CIDRs, so they are unknown
        own = node.instance.address6
        near = own and address in IPv6Network((own, 64), strict=False)
        return "in the node's subnet" if near else "beyond the node's subnet"
    inside = any(address in cidr for cidr in node.instance.vpc_cidrs)
    return "in the VPC" if inside else "outside the VPC"


def _refuse_impossible(source: Address, destination: Address) -> None:
    if destination == source or destination.is_loopback:
        raise Problem(f"a packet to {destination} never leaves the pod", "give another address")
    reserved = destination.is_reserved and destination not in _NAT64
    if destination.is_multicast or destination.is_unspecified or reserved:
        raise Problem(f"a VPC carries no packet to {destination}", "give a host's address")
    if source.is_multicast or source.is_unspecified or source.is_loopback:
        raise Problem(f"a VPC carries no packet from {source}", "give a host's address")
    if destination.version == 6 and destination.is_link_local:
        raise Problem(f"a packet to {destination} stays on the pod's link", "give a global address")


def _names(node: NodeSnapshot) -> dict[str, list[WiredPod]]:
    names: dict[str, list[WiredPod]] = {}
    for pod in node.declared.pods:
        allocation = pod.allocation
        short = allocation.pod.name if allocation.pod else allocation.sandbox.container_id[:12]
        # An interface on a further network card is named by its address.
        own = () if allocation.sandbox.position else (str(allocation), short)
        for name in (*own, *map(str, allocation.addresses)):
            names.setdefault(name, []).append(pod)
    return names


def _named(node: NodeSnapshot, text: str) -> list[WiredPod] | None:
    names, wanted = _names(node), str(read_address(text) or text.strip())
    return names.get(wanted) or names.get(wanted.removeprefix("pod/"))


def _pod(node: NodeSnapshot, text: str, expected: str = "a pod") -> WiredPod:
    match _named(node, text):
        case [pod]:
            return pod
        case None:
            nearest = difflib.get_close_matches(text.strip().lower(), _names(node), n=1)
            raise Problem(
                f"{text!r} is not {expected} of this node",
                f"did you mean {printable(nearest[0])}?"
                if nearest
                else "`ipamctl pods` lists them",
            )
        case several:
            choices = ", ".join(f"{p.allocation} ({p.allocation.address})" for p in several)
            raise Problem(
                f"{text!r} names {len(several)} pods", f"give one of {printable(choices)}"
            )
