"""`ipamctl trace`: finding the pod that was meant, and telling its packet's journey."""

import difflib
from collections.abc import Iterator
from ipaddress import IPv6Network, ip_address
from typing import Any

from ipamd.ctl import journey, trace_policy
from ipamd.ctl.doctor import pods
from ipamd.ctl.facts import Facts
from ipamd.ctl.journey import Leg
from ipamd.ctl.output import coloured, plain, wrapped
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, MAIN_TABLE
from ipamd.datapath.routing.declared import WiredPod
from ipamd.errors import Problem
from ipamd.model import Address, is_egress

Trace = dict[str, Any]

_TABLES = {MAIN_TABLE: "main", LOCAL_TABLE: "local"}
_OUTSIDE = "outside the VPC"
_UNDECIDED_SHOWN = 3


def trace(facts: Facts, pod_name: str, to: str, port: str | None = None) -> Trace:
    """`to` is an address, or another pod of this node. With a port, NetworkPolicy is asked too."""
    service = None if port is None else trace_policy.read_port(port)
    pod = _pod(facts, pod_name)
    destination = _address(to) or _address_of_other(facts, pod, _address(pod_name), to)
    address = next((a for a in pod.allocation.addresses if a.version == destination.version), None)
    if address is None:
        raise Problem(
            f"{destination} is an IPv{destination.version} address, and "
            f"{plain(pod.allocation)} has none",
            f"give an IPv{pod.allocation.address.version} address",
        )
    if destination == address or destination.is_loopback:
        raise Problem(f"a packet to {destination} never leaves the pod", "give another address")
    if destination.is_multicast or destination.is_unspecified or destination.is_reserved:
        raise Problem(f"a VPC carries no packet to {destination}", "give a host's address")
    if destination.version == 6 and destination.is_link_local:
        raise Problem(f"a packet to {destination} stays on the pod's link", "give a global address")
    found = journey.follow(facts, pod, address, destination)
    home = pod.eni or pod.eni6
    inside = next(iter(pods.faults_inside(facts, pod) or ()), None)
    verdict = found.out.verdict
    translated = verdict is not None and verdict.target in ("DNAT", "REDIRECT")
    rulings = None
    if service and not translated:
        rulings = trace_policy.rulings(facts, address, destination, service)
    dropped = inside or found.dropped or trace_policy.denial(rulings or ())
    return {
        "pod": str(pod.allocation),
        "address": address,
        "pool": home and home.pool,
        "destination": destination,
        "destination_is": _place(facts, destination),
        "by_ipvlan": found.by_ipvlan,
        "out": _leg(facts, found.out),
        "eni": found.eni and found.eni.id,
        "source": found.source,
        "back": found.back and _leg(facts, found.back),
        "verdict": "dropped" if dropped else "translated" if translated else "passes",
        "reason": dropped or (f"{verdict} gives it another destination" if translated else None),
        "undecided": [*found.out.undecided, *(found.back.undecided if found.back else ())],
        "port": service and str(service),
        "policy_enforced": facts.settings.network_policy,
        "policy": rulings,
    }


def lines(found: Trace) -> Iterator[str]:
    pool = f", of pool {found['pool']}" if found["pool"] else ""
    yield from wrapped(
        f"{found['pod']} ({found['address']}{pool}) to {found['destination']} "
        f"({found['destination_is']})",
        rest="  ",
    )
    if found["by_ipvlan"]:
        yield "It leaves by ipvlan: the pod's own routes choose, and not the host's."
    for title, leg in (("Out", found["out"]), ("Back", found["back"])):
        if leg is None:
            continue
        yield ""
        rows = {"from": _link(leg["arrives_on"], leg["arrives_on_eni"])}
        if leg["mark"]:
            rows["mark"] = f"{leg['mark']:#x}"
        if leg["table"]:
            rows["rule"] = leg["rule"] or "-"
            rows["table"] = leg["table"] + (f", via {leg['gateway']}" if leg["gateway"] else "")
            rows["to"] = _link(leg["leaves_by"], leg["leaves_by_eni"])
        if title == "Out" and found["source"]:
            own = found["source"] == found["address"]
            rows["source"] = f"{found['source']} ({'unchanged' if own else 'SNAT'})"
        for number, (name, text) in enumerate(rows.items()):
            yield from wrapped(text, f"{'' if number else title:<6}{name:<8}")
    yield from trace_policy.lines(found)
    yield ""
    if found["reason"]:
        label = f"{found['verdict'].capitalize()}: "
        first, *rest = wrapped(found["reason"], label)
        yield coloured(label, "red") + first.removeprefix(label)
        yield from rest
    else:
        yield f"{coloured('Passes', 'green')} both ways. Security groups and ACLs are not checked."
        if found["destination_is"] == _OUTSIDE and found["source"] == found["address"]:
            yield "Without SNAT, it needs a NAT gateway, a peering or a transit gateway from here."
    if undecided := found["undecided"]:
        yield f"Passed over {len(undecided)} iptables rule(s) that need more to go by, such as:"
        for rule in undecided[:_UNDECIDED_SHOWN]:
            yield from wrapped(rule, "  ", "    ")


def _address(text: str) -> Address | None:
    try:
        return ip_address(text.strip().removesuffix("/32").removesuffix("/128").strip("[]"))
    except ValueError:
        return None


def _address_of_other(facts: Facts, pod: WiredPod, named: Address | None, text: str) -> Address:
    """In the family of the address by which the first pod was named, or else in one of both."""
    families = [named.version] if named else pod.families
    addresses = _pod(facts, text, "an address or a pod").allocation.vpc_addresses
    return min(addresses, key=lambda address: address.version not in families)


def _pod(facts: Facts, text: str, expected: str = "a pod") -> WiredPod:
    names: dict[str, list[WiredPod]] = {}
    for pod in facts.node.pods:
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
                f"did you mean {plain(nearest[0])}?" if nearest else "`ipamctl pods` lists them",
            )
        case several:
            choices = ", ".join(f"{p.allocation} ({p.allocation.address})" for p in several)
            raise Problem(f"{text!r} names {len(several)} pods", f"give one of {plain(choices)}")


def _place(facts: Facts, address: Address) -> str:
    if user := facts.users.get(address):
        return f"{user}, on this node"
    if facts.owner(address) or is_egress(address):
        return "this node"
    if address.version == 6:  # the VPC's IPv6 CIDRs matter to nothing else, so they are not known
        own = facts.instance.address6
        near = own and address in IPv6Network((own, 64), strict=False)
        return "in the node's subnet" if near else "beyond the node's subnet"
    inside = any(address in cidr for cidr in facts.instance.vpc_cidrs)
    return "in the VPC" if inside else _OUTSIDE


def _leg(facts: Facts, leg: Leg) -> dict[str, Any]:
    enis = {eni.mac: eni.id for eni in facts.attached}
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


def _link(name: str | None, eni: str | None) -> str:
    return f"{name} ({eni})" if eni else name or "the host"
