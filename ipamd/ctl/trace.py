"""The text of `ipamctl trace`."""

from collections.abc import Iterator
from typing import Any

from ipamd.ctl.output import coloured, wrapped
from ipamd.diagnose import daemon

_UNDECIDED_SHOWN = 3


def lines(found: dict[str, Any]) -> Iterator[str]:
    pool = f", of pool {found['pool']}" if found["pool"] else ""
    yield from wrapped(
        f"{found['pod']} ({found['address']}{pool}) to {found['destination']} "
        f"({found['destination_is']})",
        rest="  ",
    )
    if found["by_ipvlan"]:
        yield "It leaves by ipvlan: the pod's routes apply, not the host's."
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
    yield from _policy_lines(found)
    yield ""
    if found["reason"]:
        label = f"{found['verdict'].capitalize()}: "
        first, *rest = wrapped(found["reason"], label)
        yield coloured(label, "red") + first.removeprefix(label)
        yield from rest
    else:
        yield f"{coloured('Passes', 'green')} both ways. Security groups and ACLs are not checked."
        if found["destination_is"] == "outside the VPC" and found["source"] == found["address"]:
            yield "Without SNAT, it needs a NAT gateway, a peering or a transit gateway from here."
    if undecided := found["undecided"]:
        yield f"Skipped {len(undecided)} iptables rule(s) that trace cannot evaluate, such as:"
        for rule in undecided[:_UNDECIDED_SHOWN]:
            yield from wrapped(rule, "  ", "    ")


def _policy_lines(trace: dict[str, Any]) -> Iterator[str]:
    if trace["policy"]:
        yield ""
        yield f"NetworkPolicy, for {trace['port']}"
        for ruling in trace["policy"]:
            yield from wrapped(daemon.sentence(ruling), "  ", "    ")
    elif trace["policy_enforced"]:
        yield ""
        yield (
            "NetworkPolicy applies to the translated destination: trace to that address."
            if trace["port"]
            else "NetworkPolicy is not checked without a port."
        )
    elif trace["port"]:
        yield ""
        yield "routed-eni enforces no NetworkPolicy here: IPAMD_NETWORK_POLICY is off."


def _link(name: str | None, eni: str | None) -> str:
    return f"{name} ({eni})" if eni else name or "the host"
