"""The commands for a node. `status`, `enis` and `pods` show the daemon's own report.

The others import their modules when they run, so that `status` stays quick.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ipamd.ctl import daemon, picture
from ipamd.ctl.output import (
    Format,
    Output,
    plain,
    print_json,
    print_table,
    table,
)

app = typer.Typer()


@app.command(epilog="Example: ipamctl status --watch")
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Show the ENIs and their slots, the room left, waiting pods and the last EC2 error."""
    if watch:
        picture.watch(output)
    elif output is Format.JSON:
        print_json(daemon.report())
    else:
        print("\n".join(picture.lines(daemon.report())))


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
        ("ADDRESS", "ENI", "POD"),
        *((pod["address"], pod["eni"], picture.pod_name(pod)) for pod in found),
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
