"""`ipamctl lab pod` and `ipamctl lab daemon`: what a runtime and a kubelet would do on a node."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ipamd.ctl.lab.options import Env, NodeName, example, pairs, running_lab, variables
from ipamd.ctl.options import as_usage_error
from ipamd.ctl.output import Format, Output, print_json, print_table
from ipamd.errors import Problem
from ipamd.lab.bandwidth import bandwidth
from ipamd.lab.spec import PodResult, check_namespace, check_pod_name

pod = typer.Typer(
    help="Start and remove pods.", epilog=example("pod add node-1 web"), no_args_is_help=True
)
daemon = typer.Typer(
    help="Stop and start a node's daemon.",
    epilog=example("daemon kill node-1"),
    no_args_is_help=True,
)


def _valid_names(names: list[str]) -> list[str]:
    with as_usage_error():
        for name in names:
            check_pod_name(name)
    return names


PodNames = Annotated[
    list[str], typer.Argument(metavar="POD...", help="Pod names.", callback=_valid_names)
]


@pod.command("add", epilog=example("pod add node-1 web db"))
def add_pods(
    node: NodeName,
    names: PodNames,
    host_port: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:CONTAINER", help="Map a TCP port of the node. Repeatable."),
    ] = None,
    namespace: Annotated[str, typer.Option(help="The pods' Kubernetes namespace.")] = "default",
    annotation: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Annotate the pods. Repeatable.")
    ] = None,
    security_group: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Give each pod a branch ENI with this group. Repeatable."),
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Create sandboxes and run the node's plugins for them, in parallel."""
    ports = [_port_pair(text) for text in host_port or ()]
    annotations = pairs(annotation, "--annotation", "KEY=VALUE", "routed-eni/sticky=true")
    with as_usage_error():
        check_namespace(namespace)
        bandwidth(annotations)
    results = running_lab().pod_add(
        node,
        *names,
        host_ports=ports,
        namespace=namespace,
        annotations=annotations,
        security_groups=security_group or (),
    )
    if output is Format.TEXT:
        started = [each for each in results if each.error is None]
        print_table(*((each.name, " ".join(map(str, each.addresses))) for each in started))
    _finish(results, output)


@pod.command("del", epilog=example("pod del node-1 web db"))
def delete_pods(node: NodeName, names: PodNames, output: Output = Format.TEXT) -> None:
    """Run the plugins in reverse and remove the sandboxes. An unknown pod is ignored."""
    _finish(running_lab().pod_del(node, *names), output)


@daemon.command(epilog=example("daemon start node-1 --env WARM_IP_TARGET=2"))
def start(node: NodeName, env: Env = None) -> None:
    """Start the daemon and wait until it is ready. --env adds settings for this start only."""
    settings = variables(env)
    running_lab().daemon_start(node, settings)


@daemon.command(epilog=example("daemon stop node-1"))
def stop(node: NodeName) -> None:
    """Send the daemon SIGTERM and wait until it has ended."""
    lab = running_lab()
    if lab.daemon_running(node) and (status := lab.daemon_stop(node)) != 0:
        raise Problem(
            f"the daemon of {node} ended with status {status}", f"see `ipamctl lab logs {node}`"
        )


@daemon.command(epilog=example("daemon kill node-1"))
def kill(node: NodeName) -> None:
    """Send the daemon SIGKILL and wait until it has ended."""
    running_lab().daemon_kill(node)


def _port_pair(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5}):([0-9]{1,5})", text)
    if match is None or not all(0 < int(port) < 65536 for port in match.groups()):
        raise typer.BadParameter(
            f"{text!r} is not two ports from 1 to 65535; write it like 8080:80",
            param_hint="--host-port",
        )
    return int(match[1]), int(match[2])


def _finish(results: Sequence[PodResult], output: Format) -> None:
    if output is Format.JSON:
        print_json(
            [
                vars(each) | {"address": each.address, "addresses": each.addresses}
                for each in results
            ]
        )
    failed = [each for each in results if each.error is not None]
    for each in failed:
        print(f"{each.name}: {each.complaint}", file=sys.stderr)
    if failed:
        raise typer.Exit(1)
