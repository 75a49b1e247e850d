"""The commands for a node. `status`, `enis` and `pods` show the daemon's own report.

The others import their modules when they run, so that `status` stays quick.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from ipamd.ctl import daemon
from ipamd.ctl.output import (
    WIDTH,
    Format,
    Output,
    coloured,
    plain,
    print_json,
    print_table,
    table,
    wrapped,
)
from ipamd.errors import Problem

app = typer.Typer()

_MARKS = {
    "used": ("#", "green"),
    "warm": ("o", "cyan"),
    "cooling": ("~", "yellow"),
    "leaving": ("x", "red"),
    "empty": (".", "bright_black"),
}
_PODS_SHOWN = 5
# These tick by themselves, which is no change to a watcher.
_CLOCKS = ("seconds", "seconds_ago", "seconds_left", "subnet_free_seconds_ago")


@app.command(epilog="Example: ipamctl status --watch")
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Show the ENIs and their slots, the room left, waiting pods and the last EC2 error."""
    if watch:
        _watch(output)
    elif output is Format.JSON:
        print_json(daemon.report())
    else:
        print("\n".join(_picture(daemon.report())))


@app.command(epilog="Example: ipamctl enis -o json")
def enis(output: Output = Format.TEXT) -> None:
    """List the ENIs that are attached to the node."""
    found = daemon.report()["enis"]
    if output is Format.JSON:
        print_json(found)
        return
    keys = ("id", "device", "address", "state", "used", "warm", "cooling")
    heading = ("ENI", *map(str.upper, keys[1:]))
    print_table(heading, *(tuple(eni[key] for key in keys) for eni in found))


@app.command(epilog="Example: ipamctl pods -o json")
def pods(output: Output = Format.TEXT) -> None:
    """List the pods that have an address from the node."""
    found = daemon.report()["pods"]
    if output is Format.JSON:
        print_json(found)
        return
    print("\n".join(pod_lines(found)))


def pod_lines(found: list[dict[str, Any]]) -> Iterator[str]:
    """What only some pods have goes below their rows, where it widens no column."""
    heading, *rows = table(
        ("ADDRESS", "ENI", "POD"), *((pod["address"], pod["eni"], _name(pod)) for pod in found)
    )
    yield heading
    for pod, row in zip(found, rows, strict=True):
        yield row
        yield from (f"  and {other}" for other in pod["addresses"] if other != pod["address"])
        if pod.get("datapath") == "ipvlan":
            yield "  by ipvlan"


@app.command(epilog="Example: ipamctl doctor --fix")
def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Mend what can be mended here.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Check the node, even with the daemon down. Exits 1 on a finding."""
    from ipamd.ctl.doctor import examination, summary
    from ipamd.ctl.facts import Facts

    outcomes = (examination.treat if fix else examination.examine)(Facts.of_this_node())
    document = summary.document(outcomes)
    _show(output, document, summary.lines(outcomes))
    raise typer.Exit(0 if document["healthy"] else 1)


@app.command(epilog="Example: ipamctl trace default/web 10.0.3.7 5432")
def trace(
    pod: Annotated[str, typer.Argument(help="NAME, NAMESPACE/NAME or the pod's address.")],
    address: Annotated[str, typer.Argument(help="An IPv4 or IPv6 address, or a pod here.")],
    port: Annotated[
        str | None, typer.Argument(help="Such as 80 or 53/udp, to check NetworkPolicy too.")
    ] = None,
    port_option: Annotated[
        str | None, typer.Option("--port", "-p", help="The same as PORT.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Show the way of a pod's packet, and of the reply. Exits 1 if either is dropped."""
    from ipamd.ctl import trace as tracing
    from ipamd.ctl.facts import Facts

    found = tracing.trace(Facts.of_this_node(), pod, address, port or port_option)
    _show(output, found, tracing.lines(found))
    raise typer.Exit(1 if found["verdict"] == "dropped" else 0)


@app.command(epilog="Example: ipamctl bundle /tmp/node.tar.gz")
def bundle(
    path: Annotated[
        Path | None, typer.Argument(help="A new file, or a folder. By default, the current one.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Write one archive for a bug report, with no credentials or tokens in it."""
    from ipamd.ctl.bundle import write
    from ipamd.ctl.facts import Facts

    written = write(Facts.of_this_node(), path)
    _show(output, written, [plain(written["path"])])


@app.command(epilog="Example: ipamctl uninstall --dry-run")
def uninstall(
    force: Annotated[bool, typer.Option("--force", help="Cut off pods that still run.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Remove the plugin, its rules and its state from the node. ENIs stay attached."""
    from ipamd.ctl import uninstall as removing
    from ipamd.ctl.facts import Facts

    result = removing.uninstall(Facts.of_this_node(), force, dry_run)
    _show(output, result, removing.lines(result))


def _show(output: Format, document: object, lines: Iterable[str]) -> None:
    if output is Format.JSON:
        print_json(document)
    else:
        print("\n".join(lines))


def _name(pod: dict[str, Any]) -> str:
    if pod["name"] is None:
        return f"(sandbox {pod['container_id'][:12]})"
    return f"{pod['namespace']}/{pod['name']}"


def _watch(output: Format) -> None:
    """On a terminal the picture is redrawn. A pipe gets each new one, or a line of JSON."""
    shown = None
    redraw = output is Format.TEXT and sys.stdout.isatty()
    while True:
        try:
            report = daemon.report()
            text = json.dumps(report) if output is Format.JSON else "\n".join(_picture(report))
        except Problem as problem:  # a restart is just what one may be watching for
            report = {"error": str(problem)}
            text = json.dumps(report) if output is Format.JSON else "\n".join(wrapped(str(problem)))
        state = text if redraw else _timeless(report)
        if state != shown:
            if output is Format.TEXT:
                print("\033[H\033[J" if redraw else "\n" if shown else "", end="")
            print(text, flush=True)
            shown = state
        time.sleep(1)


def _timeless(value: object) -> object:
    if isinstance(value, dict):
        return {key: _timeless(item) for key, item in value.items() if key not in _CLOCKS}
    return list(map(_timeless, value)) if isinstance(value, list) else value


def _picture(report: daemon.Report) -> Iterator[str]:
    node, pool = report["node"], report["pool"]
    state = coloured("ready", "green") if report["ready"] else coloured("not ready", "red")
    yield f"{node['instance_id']}  {node['instance_type']}  {node['zone']}  {state}"
    yield ""
    for eni in report["enis"]:
        yield from _slots(eni, pool)
    shown = {address["state"] for eni in report["enis"] for address in eni["addresses"]}
    legend = [state for state in _MARKS if state != "leaving" or state in shown]
    yield " " * 26 + "  ".join(f"{coloured(*_MARKS[state])} {state}" for state in legend)
    yield ""
    yield from wrapped(
        f"{pool['used']} used, {pool['warm']} warm, {pool['cooling']} cooling; "
        f"sized {'by ' * (pool['sizing'] != 'by demand')}{pool['sizing']}",
        "Pool     ",
    )
    stranded = [f"{_name(pod)} ({pod['address']})" for pod in report["pods"] if not pod["eni"]]
    room = max(pool["capacity"] - pool["used"], 0)
    yield from wrapped(
        f"room for {room} more pod{'s' * (room != 1)}, of {pool['capacity']}; "
        f"{pool['enis']} of {pool['max_enis']} ENIs attached",
        "Node     ",
    )
    subnet = f"{node['subnet_id']} ({node['subnet_cidr']})"
    if node["subnet_free"] is not None:
        subnet += f": {node['subnet_free']} free, {_age(node['subnet_free_seconds_ago'])} ago"
    yield from wrapped(subnet, "Subnet   ")
    waiting = [f"{w['pod']} ({w['seconds']:.0f} s)" for w in report["waiting"]]
    yield from wrapped(_some(waiting) or "no pod", "Waiting  ")
    if stranded:
        text = f"{_some(stranded)}: on no ENI of this node; see `ipamctl doctor`"
        yield from (coloured(line, "red") for line in wrapped(text, "Stranded "))
    error = report["last_ec2_error"]
    text = error and f"{_age(error['seconds_ago'])} ago, {error['cause']}; {error['remedy']}"
    yield from wrapped(text or "no error", "EC2      ")


def _some(pods: list[str]) -> str:
    more = f", and {len(pods) - _PODS_SHOWN} more" if len(pods) > _PODS_SHOWN else ""
    return ", ".join(pods[:_PODS_SHOWN]) + more


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _slots(eni: dict[str, Any], pool: dict[str, Any]) -> Iterator[str]:
    label = f"{eni['device']:>2}  {eni['id']:<21} "
    states = sorted((address["state"] for address in eni["addresses"]), key=list(_MARKS).index)
    if eni["state"] in ("up", "no link"):
        filled = len(states) - 15 * len(eni["prefixes"])  # a prefix takes one slot
        states += ["empty"] * (pool["slots_per_eni"] - filled)
    width = WIDTH - len(label)
    rows = [states[start : start + width] for start in range(0, len(states), width)]
    lines = [
        "".join(coloured(_MARKS[s][0] * len(list(run)), _MARKS[s][1]) for s, run in groupby(row))
        for row in rows
    ]
    if eni["state"] != "up" or not lines:
        lines.insert(0, f"({eni['state']})")
    for number, line in enumerate(lines):
        yield (" " * len(label) if number else label) + line
