"""The commands for one node: this machine, or the one that --node names.

Commands import the node's libraries only when they run here. A laptop may not be able to load them.
"""

from collections.abc import Iterator
from functools import partial
from ipaddress import ip_interface
from pathlib import Path
from typing import Annotated, Any

import typer

from ipamd.ctl import doctor, status, where
from ipamd.ctl.output import Format, Output, show, table, wrapped
from ipamd.ctl.where import SYSTEM, Where, flags
from ipamd.diagnose import daemon
from ipamd.errors import printable

app = typer.Typer()


@app.command("status", epilog="Example: ipamctl status --watch")
def show_status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Show the ENIs and their slots, the room left, waiting pods and the last EC2 error."""
    read = partial(Where(node, kubeconfig, context, namespace).answer, daemon.report, "status")
    if watch:
        status.watch(read, output)
    else:
        report = read()
        show(output, report, status.lines(report))


@app.command(epilog="Example: ipamctl enis -o json")
def enis(
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """List the ENIs that are attached to the node."""
    found = Where(node, kubeconfig, context, namespace).answer(daemon.report, "status")["enis"]
    keys = ("id", "device", "address", "state", "used", "warm", "cooling")
    heading = ("ENI", *map(str.upper, keys[1:]))
    show(output, found, table(heading, *(tuple(eni[key] for key in keys) for eni in found)))


@app.command(epilog="Example: ipamctl pods -o json")
def pods(
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """List the pods that have an address from the node."""
    found = Where(node, kubeconfig, context, namespace).answer(daemon.report, "status")["pods"]
    show(output, found, status.pod_lines(found))


@app.command(epilog="Example: ipamctl free 10.0.3.7")
def free(
    address: Annotated[str, typer.Argument(help="An address that `status` lists as unwired.")],
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Free the address of a pod that has lost its veth. Do this only if the pod is gone."""
    try:
        parsed = ip_interface(address.strip()).ip
    except ValueError:
        raise typer.BadParameter(
            f"{address!r} is not an IP address", param_hint="ADDRESS"
        ) from None
    place = Where(node, kubeconfig, context, namespace)
    freed = place.answer(partial(daemon.free, str(parsed)), "free", str(parsed))
    show(output, freed, wrapped(f"Freed {' and '.join(freed['addresses'])} of {freed['pod']}."))


@app.command("doctor", epilog="Example: ipamctl doctor --fix")
def run_doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="Repair what can be repaired on the node.")
    ] = False,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Check the node, even with the daemon down. Exits 1 on a finding."""

    def here() -> dict[str, Any]:
        from ipamd.diagnose.doctor import checks
        from ipamd.diagnose.node_snapshot import NodeSnapshot

        run = checks.run_and_fix if fix else checks.run
        return checks.document(run(NodeSnapshot.of_this_node()))

    place = Where(node, kubeconfig, context, namespace)
    document = place.answer(here, "doctor", *flags(fix=fix), needs_daemon=False)
    show(output, document, doctor.lines(document))
    raise typer.Exit(0 if document["healthy"] else 1)


@app.command(epilog="Example: ipamctl bundle /tmp/node.tar.gz")
def bundle(
    path: Annotated[
        Path | None, typer.Argument(help="A new file, or a folder. By default, the current one.")
    ] = None,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Write one archive for a bug report, with no credentials or tokens in it."""
    place = Where(node, kubeconfig, context, namespace)
    if remote := place.node():
        from ipamd.diagnose.cluster.bundle import fetch

        written = fetch(place.cluster, remote, path)
    else:
        from ipamd.diagnose.bundle import write
        from ipamd.diagnose.node_snapshot import NodeSnapshot

        written = write(NodeSnapshot.of_this_node(), path)
    show(output, written, [printable(written["path"])])


@app.command(epilog="Example: ipamctl uninstall --dry-run")
def uninstall(
    force: Annotated[bool, typer.Option("--force", help="Cut off pods that still run.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be removed.")] = False,
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Remove the plugin, its rules and its state from the node. ENIs stay attached."""

    def here() -> dict[str, Any]:
        from ipamd.diagnose.node_snapshot import NodeSnapshot
        from ipamd.uninstall import remove_from_node

        return remove_from_node(NodeSnapshot.of_this_node(), force, dry_run)

    place = Where(node, kubeconfig, context, namespace)
    words = flags(force=force, dry_run=dry_run)
    result = place.answer(here, "uninstall", *words, needs_daemon=False)
    show(output, result, _uninstall_lines(result))


def _uninstall_lines(result: dict[str, Any]) -> Iterator[str]:
    for what in result["removed"]:
        yield from wrapped(what, "Would remove " if result["dry_run"] else "Removed ", "  ")
    if result["kept"]:
        yield from wrapped(
            f"Kept {', '.join(result['kept'])}: pods started by {', '.join(result['kept_for'])} "
            "may need these plugins and the libraries that they run on. Once the host has its "
            "own, or no network configuration remains, run this again."
        )
    elif not result["removed"]:
        yield "Nothing of routed-eni is on this node."
    if result["taken_over"]:
        yield from wrapped(
            "Another aws-cni has taken the node over, so its network configuration, "
            "checkpoint, pods and the rules that it uses stay."
        )
    if unfiltered := result["unfiltered"]:
        yield from wrapped(
            f"aws-eks-nodeagent does not filter {', '.join(unfiltered)}. Without our rules, no "
            "policy applies to these pods until it does, or until they are replaced."
        )
    if enis := result["enis_left_attached"]:
        yield from wrapped(
            f"Still attached, with their addresses: {', '.join(enis)}. Those that ipamd made are "
            "deleted when the instance terminates."
        )
