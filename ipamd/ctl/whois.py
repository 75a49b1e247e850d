"""`ipamctl whois`: who has an address, and who had it."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import typer

from ipamd.ctl import where
from ipamd.ctl.options import as_usage_error
from ipamd.ctl.output import Format, Output, counted, show, table, wrapped
from ipamd.ctl.where import SYSTEM, Where, paced
from ipamd.diagnose.arguments import read_address
from ipamd.errors import some

app = typer.Typer()

_HOLDERS = {
    "pod": "{pod}",
    "egress": "{pod} (for egress)",
    "node": "the node itself",
    "spare": "no pod (spare)",
}
_NOTES = {
    "node": "Pods on the host's network use a node's own address. So does the traffic that any of "
    "its pods sends out of the VPC with SNAT.",
    "egress": "An egress address is local to its node. Flow logs show the node's address instead.",
}


@app.command(epilog="Example: ipamctl whois 10.0.3.7 --at 'yesterday 14:30'")
def whois(
    address: Annotated[str, typer.Argument(help="An IPv4 or IPv6 address.")],
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Such as 2026-03-14T09:26Z, '2h ago' or 1773480413."),
    ] = None,
    parallel: where.Parallel = 32,
    timeout: where.Timeout = 30,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Show who has an address, and who had it. Exits 1 if nobody is found.

    On a node it answers for that node. Elsewhere, or with --context, it asks all nodes.
    """
    from dateutil import tz

    from ipamd.diagnose import times

    if (wanted := read_address(address, with_port=True)) is None:
        raise typer.BadParameter(f"{address[:60]!r} is not an IP address", param_hint="ADDRESS")
    with as_usage_error("--at"):
        span = None if at is None else times.read(at, datetime.now(tz.tzlocal()))
    place = Where(node, kubeconfig, context, namespace)
    if place.is_here:
        from ipamd.diagnose.whois import on_this_node

        found = on_this_node(wanted, span)
    else:
        from ipamd.diagnose.cluster.whois import on_nodes

        nodes = [place.cluster.node(node)] if node else place.cluster.nodes()
        with paced(parallel, timeout) as pace:
            found = on_nodes(place.cluster, nodes, wanted, span, pace)
    show(output, found, _lines(found))
    raise typer.Exit(0 if found["holders"] else 1)


def _lines(found: dict[str, Any]) -> Iterator[str]:
    holders, when = found["holders"], ""
    if at := found["at"]:
        first, last = _to_the_second(at["from"]), _to_the_second(at["to"])
        when = f" at {first}" if first == last else f" from {first} to {last}"
    if holders:
        yield from wrapped(found["address"] + when)
        in_cluster = "nodes" in found
        heading = "HOLDER", *["NODE"] * in_cluster, "ENI", "SINCE", "UNTIL"
        yield from table(heading, *map(_row, holders))
    else:
        yield from wrapped(f"No record of {found['address']}{when}.")
    for kind in sorted(_NOTES.keys() & {holder["kind"] for holder in holders}):
        yield from wrapped(_NOTES[kind])
    begins = found["history_since"]
    if begins and (not holders or (at and at["from"] < begins)):
        whose = "Some node's history" if found.get("nodes", 1) > 1 else "The node's history"
        yield from wrapped(
            f"{whose} begins only at {_to_the_second(begins)}, and that of a deleted node is gone."
        )
    if silent := found.get("no_answer"):
        names = some([each["node"] for each in silent])
        yield from wrapped(f"No answer from {counted(len(silent), 'node')}: {names}.")
        yield from wrapped(f"{silent[0]['node']}: {silent[0]['why']}", "  ")


def _row(holder: dict[str, Any]) -> tuple[object, ...]:
    until = _to_the_second(holder["until"]) if holder["until"] else "now"
    return (
        _HOLDERS.get(holder["kind"], "{pod}").format(pod=holder["pod"]),
        *([holder["node"]] if "node" in holder else []),
        holder["eni"],
        _to_the_second(holder["since"]),
        until if holder["until_is_exact"] else f"{until} or earlier",
    )


def _to_the_second(time: str) -> str:
    return f"{time[:19]}Z"
