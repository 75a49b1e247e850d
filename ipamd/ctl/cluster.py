"""`ipamctl cluster status` and `ipamctl cluster doctor`."""

import shutil
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ipamd.ctl import where
from ipamd.ctl.output import Format, Output, age, coloured, counted, show, table, wrapped
from ipamd.ctl.where import SYSTEM, Where, paced
from ipamd.errors import printable, some

app = typer.Typer(
    help="Look at all nodes of a cluster, through Kubernetes.",
    epilog="Example: ipamctl cluster status",
    no_args_is_help=True,
)

_COLOURS = {"ready": "green", "full": "yellow"}
_NAMES_SHOWN = 3
_FEWEST_ROWS = 2
_REASONS_SHOWN = 2


@app.command(epilog="Example: ipamctl cluster status --context prod")
def status(
    everything: Annotated[
        bool, typer.Option("--all", help="Show every row, even beyond the terminal's height.")
    ] = False,
    selector: where.Selector = "",
    parallel: where.Parallel = 32,
    timeout: where.Timeout = 30,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Show a line for each node and each subnet, the troubled ones first, and a summary."""
    from ipamd.diagnose.cluster.status import of_cluster

    with paced(parallel, timeout) as pace:
        found = of_cluster(Where(None, kubeconfig, context, namespace).cluster, selector, pace)
    fits_screen = sys.stdout.isatty() and not everything
    height = shutil.get_terminal_size().lines - 1 if fits_screen else sys.maxsize
    show(output, found, status_lines(found, height))


@app.command(epilog="Example: ipamctl cluster doctor -l topology.kubernetes.io/zone=us-east-1a")
def doctor(
    selector: where.Selector = "",
    parallel: where.Parallel = 8,  # each doctor calls EC2, whose rate limit the daemons need too
    timeout: where.Timeout = 120,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Run doctor on every node, and group the findings by cause. Exits 1 on a finding."""
    from ipamd.diagnose.cluster.doctor import of_cluster

    with paced(parallel, timeout) as pace:
        found = of_cluster(Where(None, kubeconfig, context, namespace).cluster, selector, pace)
    show(output, found, doctor_lines(found))
    raise typer.Exit(0 if found["healthy"] else 1)


def status_lines(found: dict[str, Any], height: int) -> list[str]:
    """The tables get the lines that the summary leaves. The last line of a cut table says so."""
    summary, nodes, subnets = list(_summary(found)), found["nodes"], found["subnets"]
    room = height - len(summary) - 4  # each table has a heading, and an empty line after it
    for_subnets = max(min(len(subnets), max(room // 3, room - len(nodes))), _FEWEST_ROWS)
    for_nodes = max(room - min(for_subnets, len(subnets)), _FEWEST_ROWS)
    node_heading = "NODE", "STATE", "VERSION", "PODS", "ROOM", "WAITING", "LAST EC2 ERROR"
    subnet_heading = "SUBNET", "CIDR", "FREE", "OF", "NODES", "READ"
    return [
        *_cut_table(node_heading, list(map(_node_row, nodes)), for_nodes),
        *_cut_table(subnet_heading, list(map(_subnet_row, subnets)), for_subnets),
        *summary,
    ]


_Row = tuple[str | None, tuple[object, ...]]  # its colour, and its cells


def _cut_table(heading: tuple[str, ...], rows: list[_Row], most: int) -> Iterator[str]:
    shown = rows if len(rows) <= most else rows[: most - 1]
    if not rows:
        return
    first, *lines = table(heading, *(cells for _, cells in shown))
    yield first
    for (colour, _), line in zip(shown, lines, strict=True):
        yield coloured(line, colour) if colour else line
    if left_out := len(rows) - len(shown):
        yield f"... and {left_out} more, which --all shows"
    yield ""


def _node_row(node: dict[str, Any]) -> _Row:
    state, error = node["state"], node["last_ec2_error"]
    last = error and f"{error['code']}, {age(error['seconds_ago'])} ago"
    cells = node["name"], state, node["version"], node["pods"], node["room"], node["waiting"], last
    return None if state == "ready" else _COLOURS.get(state, "red"), cells


def _subnet_row(subnet: dict[str, Any]) -> _Row:
    read = None if subnet["free"] is None else f"{age(subnet['free_seconds_ago'])} ago"
    room = subnet["free"], subnet["size"] or None
    cells = subnet["id"], subnet["cidr"] or "IPv6 only", *room, subnet["nodes"], read
    return "red" if subnet["nearly_full"] else None, cells


def _summary(found: dict[str, Any]) -> Iterator[str]:
    totals = found["summary"]
    states = ", ".join(f"{count} {state}" for state, count in totals["states"].items())
    yield from wrapped(f"{totals['nodes']}: {states}", "Nodes    ")
    versions = some([f"{name} on {count}" for name, count in totals["versions"].items()])
    outdated = f"; the rollout has {totals['outdated']} to replace" if totals["outdated"] else ""
    yield from wrapped((versions or "not known") + outdated, "Version  ")
    yield f"Pods     {totals['pods']}, {totals['waiting']} waiting; room for {totals['room']} more"
    yield f"Subnets  {totals['subnets']}, {totals['subnets_nearly_full'] or 'none'} nearly full"
    worst = {node["state"]: node for node in reversed(found["nodes"]) if node["why"]}
    for node in list(reversed(worst.values()))[:_REASONS_SHOWN]:
        yield from wrapped(f"{node['name']}: {node['why']}", "Why      ", most=3)


def doctor_lines(found: dict[str, Any]) -> Iterator[str]:
    for group in found["causes"]:
        nodes, first = group["nodes"], group["findings"][0]
        yield coloured(f"{printable(group['check'])}, on {counted(len(nodes), 'node')}", "red")
        subject = "" if first["subject"] == "the node" else f"{first['subject']}: "
        yield from wrapped(subject + group["cause"], "  Cause   ")
        if others := len(group["findings"]) - 1:
            yield from wrapped(f"That is on {first['node']}, with {others} more like it.", " " * 10)
        yield from wrapped(some(nodes, _NAMES_SHOWN), "  Nodes   ")
        yield from wrapped(group["remedy"], "  Remedy  ")
        yield ""
    for check in found["unexamined"]:
        where = f"{check['check']}, on {counted(len(check['nodes']), 'node')}"
        yield from wrapped(f"{where}: {check['why']}", "Not examined: ", "  ")
    nodes = counted(found["nodes"], "node")
    if found["healthy"]:
        yield f"No findings on {nodes}."
    else:
        causes = counted(len(found["causes"]), "cause")
        yield f"{causes}, on {found['nodes_with_findings']} of {nodes}."
        yield "For all findings of one node, run `ipamctl doctor --node NAME`."
