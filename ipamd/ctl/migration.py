"""`ipamctl preflight` and `rollback`: the way from amazon-vpc-cni-k8s, and the way back to it."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any

import typer

from ipamd.ctl import options, where
from ipamd.ctl.output import Format, Output, coloured, note, show, with_state, wrapped
from ipamd.ctl.where import SYSTEM, Where
from ipamd.errors import printable

app = typer.Typer()

_COLOURS = {"ok": "green", "skipped": "yellow", "warning": "yellow", "blocker": "red"}
_PURPOSES = {
    "prepare": "First, with the image that you pushed in $REPOSITORY:",
    "canary": "To try one node (removing the label moves it back):",
    "install": "To install on all nodes:",
    "apply": "Or, as Argo CD does:",
    "after_apply": "Then remove takeOver from the values, apply again, and end the Job's rights:",
    "back": "To go back:",
}


def _role(text: str) -> str:
    if text and not re.fullmatch(r"arn:[\w-]+:iam::\d+:(role|user)/\S+", text.strip()):
        raise typer.BadParameter("write it like arn:aws:iam::123456789012:role/NAME")
    return text.strip()


@app.command(epilog="Example: ipamctl preflight --context prod")
def preflight(
    values: Annotated[
        bool, typer.Option("--values", help="Print only the chart values that keep this install.")
    ] = False,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    region: options.Region = "",
    instance_role: options.InstanceRole = False,
    role: Annotated[
        str, typer.Option(metavar="ARN", callback=_role, help="The daemon's, with Pod Identity.")
    ] = "",
    output: Output = Format.TEXT,
) -> None:
    """Check whether routed-eni can replace what runs. Changes nothing. Exits 1 on a blocker."""
    from ipamd.diagnose.preflight import checks
    from ipamd.diagnose.preflight.values import as_yaml

    target = checks.Target(kubeconfig, context, namespace)
    if values:
        found = checks.chart_values(target)
        show(output, found, [as_yaml(found)])
        return
    result = checks.run(target, region, instance_role, role)
    show(output, result, _preflight_lines(result))
    raise typer.Exit(0 if result["ready"] else 1)


@app.command(epilog="Example: ipamctl rollback --yes")
def rollback(
    yes: Annotated[bool, typer.Option("--yes", help="Go back. Without it, only check.")] = False,
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this node. May be repeated.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Go on although a check fails.")] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long to wait for the next node.")
    ] = 300,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """Give the nodes back to amazon-vpc-cni-k8s, and remove all that routed-eni put there.

    It first checks each node in a short-lived pod, and names the pods that cannot stay.
    """
    from ipamd.diagnose.preflight.commands import Target
    from ipamd.rollback.procedure import Rollback

    target, nodes = Target(kubeconfig, context, namespace), [name.strip() for name in node or ()]
    result = Rollback(target, nodes, timeout, note).run(yes, force)
    show(output, result, _rollback_lines(result))
    stopped = result["obstacles"] and not result["rolled_back"]
    raise typer.Exit(1 if stopped or result["unfinished"] else 0)


@app.command("rollback-check", epilog="Example: ipamctl rollback-check")
def rollback_check(
    node: where.NodeName = None,
    kubeconfig: where.Kubeconfig = "",
    context: where.Context = "",
    namespace: where.Namespace = SYSTEM,
    output: Output = Format.TEXT,
) -> None:
    """On a node, list what amazon-vpc-cni-k8s could not take over. Exits 1 if there is any."""

    def here() -> dict[str, Any]:
        from ipamd.diagnose.node_snapshot import NodeSnapshot
        from ipamd.diagnose.portability import obstacles

        return {"obstacles": list(obstacles(NodeSnapshot.of_this_node()))}

    place = Where(node, kubeconfig, context, namespace)
    found = place.answer(here, "rollback-check", needs_daemon=False)
    lines = [line for each in found["obstacles"] for line in _obstacle_lines(each, "")]
    show(output, found, lines or ["amazon-vpc-cni-k8s can take over every pod."])
    raise typer.Exit(1 if found["obstacles"] else 0)


def _preflight_lines(result: dict[str, Any]) -> Iterator[str]:
    for check in result["checks"]:
        state, notes = check["state"], "; ".join(check["notes"])
        yield from with_state(state, _COLOURS[state], notes, f"{state:<9}{check['name']:<10}")
    for finding in result["findings"]:
        level = finding["level"]
        yield from ("", coloured(f"{level.capitalize()}: {finding['check']}", _COLOURS[level]))
        yield from wrapped(finding["cause"], "  Cause   ")
        yield from wrapped(finding["remedy"], "  Remedy  ")
    yield ""
    yield "routed-eni can be installed." if result["ready"] else "Remove the blockers first."
    for purpose, commands in result["commands"].items():
        # A command stays on one line, so that it can be copied.
        yield from ("", _PURPOSES[purpose], *(f"  {printable(each)}" for each in commands))


def _rollback_lines(result: dict[str, Any]) -> Iterator[str]:
    for node, found in groupby(result["obstacles"], itemgetter("node")):
        yield printable(node)
        yield from (line for each in found for line in _obstacle_lines(each, "  "))
    if not result["rolled_back"]:
        yield from wrapped(
            "Nothing was changed. Drain these nodes, and move each back with --node; or pass "
            "--force, and delete these pods at once afterwards."
            if result["obstacles"]
            else f"All pods of the {len(result['nodes'])} nodes can stay. To go back, pass --yes."
        )
        return
    if result["obstacles"]:
        yield "Delete these pods now."
    for node, paths in result["kept"].items():
        yield from wrapped(f"{node}: kept {', '.join(paths)}, since the host has no others.")
    for node, why in result["unfinished"].items():
        yield from wrapped(f"{node} is not finished: {why}", rest="  ")
    if result["unfinished"]:
        yield "Remove those causes, and run this again."
    else:
        yield "amazon-vpc-cni-k8s serves the nodes again."
    if command := result["last_step"]:
        yield from ("To remove Helm's record of routed-eni, run:", f"  {printable(command)}")


def _obstacle_lines(obstacle: dict[str, str], indent: str) -> list[str]:
    return wrapped(f"{obstacle['subject']}: {obstacle['cause']}", indent, f"{indent}  ")
