"""`ipamctl trace`, and its text."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ipamd.ctl import where
from ipamd.ctl.output import Format, Output, coloured, show, with_state, wrapped
from ipamd.ctl.where import SYSTEM, Where
from ipamd.diagnose import daemon
from ipamd.errors import some

app = typer.Typer()

_SHOWN = 3  # of rules, endpoints and other nodes
_COLOURS = {"translated": "yellow", "passes": "green", "unknown": "yellow", "dropped": "red"}
_PROBE_RESULTS = {
    "connected": "was answered",
    "refused": "was refused",
    "unreachable": "got the error that the host is unreachable",
    "no answer": "got no answer",
}


@app.command(epilog="Example: ipamctl trace default/web 10.0.3.7 5432")
def trace(
    pod: Annotated[
        str, typer.Argument(help="The sender: NAME, NAMESPACE/NAME, an address, or 'outside'.")
    ],
    address: Annotated[str, typer.Argument(help="An IPv4 or IPv6 address, or a pod.")],
    port: Annotated[
        str | None, typer.Argument(help="Such as 80 or 53/udp. Without it, every port.")
    ] = None,
    port_option: Annotated[
        str | None, typer.Option("--port", "-p", help="The same as PORT.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Also send a real probe, by default to port 80.")
    ] = False,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Show the path of a packet and its reply. Exits 1 if it is dropped.

    On a node it examines that node. Elsewhere it finds the pod's node, and those after it.
    """
    place, port = Where(node, kubeconfig, context, namespace), port or port_option
    if place.is_here:
        from ipamd.diagnose.node_snapshot import NodeSnapshot
        from ipamd.diagnose.trace import on_node

        found = on_node.trace(NodeSnapshot.of_this_node(), pod, address, port, live)
    else:
        from ipamd.diagnose.cluster.trace import across

        found = across(place.cluster, place.node() if node else None, pod, address, port, live)
    is_translated = any(path["destination"] != found["destination"] for path in found["paths"])
    if found["verdict"] == "unknown" and is_translated and not found["port"]:
        found["verdict"] = "translated"
    show(output, found, [*_on_nodes(found), "", *_conclusion(found)])
    raise typer.Exit(1 if found["verdict"] == "dropped" else 0)


def _on_nodes(found: dict[str, Any]) -> Iterator[str]:
    yield from _on_one_node(found)
    onward = {id(path["next"]): path["next"] for path in found["paths"] if "next" in path}
    for far in sorted(onward.values(), key=lambda each: each["verdict"] == "passes")[:1]:
        yield from ("", *_on_nodes(far))


def _on_one_node(found: dict[str, Any]) -> Iterator[str]:
    pool = f", of pool {found['pool']}" if found["pool"] else ""
    sender = f"{found['pod']} ({found['address']}{pool})" if found["pod"] else found["address"]
    node = f"On {found['node']}: " if "node" in found else ""
    shown = found["paths"][0]
    is_translated = shown["destination"] != found["destination"]
    where = "" if is_translated else f" ({found['destination_is']})"
    yield from wrapped(f"{node}{sender} to {found['destination']}{where}", rest="  ")
    if found["by_ipvlan"]:
        yield "It goes by ipvlan: the pod's routes apply, not the host's."
    for title, leg in (("Out", found["out"]), ("Back", found["back"])):
        if leg is None:
            continue
        yield ""
        rows = {"from": _link(leg["arrives_on"], leg["arrives_on_eni"])}
        if title == "Out" and is_translated:
            port = f" port {shown['port']}" if shown["port"] else ""
            rows["DNAT"] = f"{shown['destination']}{port} ({shown['destination_is']})"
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
    if allowed := shown["security_groups"]:
        yield ""
        yield from (line for each in allowed for line in wrapped(f"{each[0].upper()}{each[1:]}."))
    endpoints = {path["destination"]: path["verdict"] for path in reversed(found["paths"])}
    if len(endpoints) > 1 and found["port"]:
        verdicts = [f"{address} {verdict}" for address, verdict in endpoints.items()]
        verdicts.sort(key=lambda each: each.endswith("passes"))
        yield from ("", *wrapped(some(verdicts, 2 * _SHOWN), "Endpoints  "))


def _policy_lines(found: dict[str, Any]) -> Iterator[str]:
    if found["policy"]:
        yield ""
        yield f"NetworkPolicy, for {found['port']}"
        for ruling in found["policy"]:
            yield from wrapped(daemon.sentence(ruling), "  ", "    ")
    elif found["port"] and not found["policy_enforced"]:
        yield ""
        yield "routed-eni enforces no NetworkPolicy here: IPAMD_NETWORK_POLICY is off."


def _conclusion(found: dict[str, Any]) -> Iterator[str]:
    verdict, live = found["verdict"], found["live"]
    if live:
        yield f"The probe to port {found['port']} {_PROBE_RESULTS[live['result']]}."
    word, colour = verdict.capitalize(), _COLOURS[verdict]
    if verdict == "passes":
        limit = ", as far as it was examined" if found["not_examined"] else ""
        yield f"{coloured(word, colour)} both ways{limit}."
        if live and live["result"] == "refused":
            yield "Nothing listens on that port."
        if found["destination_is"] == "outside the VPC" and all(
            (path["source"], path["destination"]) == (found["address"], found["destination"])
            for path in found["paths"]
        ):
            yield "Without SNAT, it needs a NAT gateway, a peering or a transit gateway from here."
    else:
        yield from with_state(word, colour, found["reason"], f"{word}: ")
    if verdict != "dropped" and found["not_examined"]:
        error = f" ({found['groups_error']})" if found["groups_error"] else ""
        left_out = (each + error * (each == "security groups") for each in found["not_examined"])
        yield from wrapped("; ".join(left_out) + ".", "Not examined: ")
    if verdict in ("unknown", "translated") and (undecided := found["undecided"]):
        yield f"{len(undecided)} rule(s) may match or not, such as:"
        for rule in undecided[:_SHOWN]:
            yield from wrapped(rule, "  ", "    ")


def _link(name: str | None, eni: str | None) -> str:
    return f"{name} ({eni})" if eni else name or "the host"
