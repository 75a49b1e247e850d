"""`ipamctl trace`: finds the pod, follows its packet, and asks the daemon about NetworkPolicy."""

import difflib
import re
from ipaddress import IPv6Network, ip_address
from typing import Any

from ipamd.datapath.netlink.kernel import LOCAL_TABLE, MAIN_TABLE
from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose import daemon, packet_path
from ipamd.diagnose.doctor import pods
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.diagnose.packet_path import Leg
from ipamd.errors import Problem, printable
from ipamd.model import Address, is_egress
from ipamd.policy.api import LAST_PORT

# A NAT gateway translates these to IPv4. That is how IPv6-only nodes reach IPv4 hosts.
_NAT64 = IPv6Network("64:ff9b::/96")
_TABLES = {MAIN_TABLE: "main", LOCAL_TABLE: "local"}
# 80, 53/udp or udp:53. The protocol may come before the number or after it, but not both.
_PORT = re.compile(r"(?:(TCP|UDP|SCTP)[/:])?([0-9]{1,5})(?(1)|(?:/(TCP|UDP|SCTP))?)")


def trace_packet(node: NodeSnapshot, pod_name: str, to: str, port: str | None) -> dict[str, Any]:
    """`to` is an address, or another pod of this node. A port adds the NetworkPolicy check."""
    service = None if port is None else _read_port(port)
    pod = _pod(node, pod_name)
    destination = _address(to) or _address_of_peer(node, pod, _address(pod_name), to)
    address = next((a for a in pod.allocation.addresses if a.version == destination.version), None)
    if address is None:
        raise Problem(
            f"{destination} is an IPv{destination.version} address, and "
            f"{printable(pod.allocation)} has none",
            f"give an IPv{pod.allocation.address.version} address",
        )
    if destination == address or destination.is_loopback:
        raise Problem(f"a packet to {destination} never leaves the pod", "give another address")
    reserved = destination.is_reserved and destination not in _NAT64
    if destination.is_multicast or destination.is_unspecified or reserved:
        raise Problem(f"a VPC carries no packet to {destination}", "give a host's address")
    if destination.version == 6 and destination.is_link_local:
        raise Problem(f"a packet to {destination} stays on the pod's link", "give a global address")
    found = packet_path.follow(node, pod, address, destination)
    eni = pod.eni or pod.eni6
    fault = next(iter(pods.faults_inside(node, pod) or ()), None)
    verdict = found.out.verdict
    translated = verdict is not None and verdict.target in ("DNAT", "REDIRECT")
    rulings = None
    if service and not translated:
        enforced = node.settings.network_policy
        rulings = daemon.explain(str(address), str(destination), *service) if enforced else []
    denial = next((daemon.sentence(each) for each in rulings or () if not each["allowed"]), None)
    dropped = fault or found.dropped or denial
    return {
        "pod": str(pod.allocation),
        "address": address,
        "pool": eni and eni.pool,
        "destination": destination,
        "destination_is": _location(node, destination),
        "by_ipvlan": found.by_ipvlan,
        "out": _leg(node, found.out),
        "eni": found.eni and found.eni.id,
        "source": found.source,
        "back": found.back and _leg(node, found.back),
        "verdict": "dropped" if dropped else "translated" if translated else "passes",
        "reason": dropped or (f"{verdict} gives it another destination" if translated else None),
        "undecided": [*found.out.undecided, *(found.back.undecided if found.back else ())],
        "port": service and f"{service[1]}/{service[0]}",
        "policy_enforced": node.settings.network_policy,
        "policy": rulings,
    }


def _read_port(text: str) -> tuple[str, int]:
    """Returns the protocol and the number."""
    match = _PORT.fullmatch(text.strip().upper())
    if not match or not 0 < int(match[2]) <= LAST_PORT:
        raise Problem(
            f"{text[:40]!r} is not a port",
            f"give 1 to {LAST_PORT}, and a protocol unless it is TCP: 80, 53/udp or 9000/sctp",
        )
    return match[1] or match[3] or "TCP", int(match[2])


def _address(text: str) -> Address | None:
    try:
        return ip_address(text.strip().removesuffix("/32").removesuffix("/128").strip("[]"))
    except ValueError:
        return None


def _address_of_peer(
    node: NodeSnapshot, pod: WiredPod, named: Address | None, text: str
) -> Address:
    """The peer's address in the family of `named`, if given, or else in one that `pod` has."""
    families = [named.version] if named else pod.families
    addresses = _pod(node, text, "an address or a pod").allocation.vpc_addresses
    return min(addresses, key=lambda address: address.version not in families)


def _pod(node: NodeSnapshot, text: str, expected: str = "a pod") -> WiredPod:
    names: dict[str, list[WiredPod]] = {}
    for pod in node.declared.pods:
        allocation = pod.allocation
        short = allocation.pod.name if allocation.pod else allocation.sandbox.container_id[:12]
        for name in (str(allocation), short, *map(str, allocation.addresses)):
            names.setdefault(name, []).append(pod)
    wanted = str(_address(text) or text.strip())
    match names.get(wanted):
        case [pod]:
            return pod
        case None:
            nearest = difflib.get_close_matches(wanted.lower(), names, n=1)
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


def _location(node: NodeSnapshot, address: Address) -> str:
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


def _leg(node: NodeSnapshot, leg: Leg) -> dict[str, Any]:
    enis = {eni.mac: eni.id for eni in node.attached_enis}
    way, rule = leg.way, leg.way.rule if leg.way else None
    return {
        "arrives_on": leg.arrives_on and leg.arrives_on.name,
        "arrives_on_eni": leg.arrives_on and enis.get(leg.arrives_on.mac),
        "mark": leg.mark,
        "priority": rule and rule.priority,
        "rule": rule and str(rule).split("'")[1],
        "table": way and _TABLES.get(way.table, str(way.table)),
        "gateway": way and way.gateway,
        "leaves_by": leg.leaves_by and leg.leaves_by.name,
        "leaves_by_eni": leg.leaves_by and enis.get(leg.leaves_by.mac),
    }
