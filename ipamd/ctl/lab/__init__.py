"""`ipamctl lab`: the commands that start, inspect and remove a VPC on this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from ipamd.ctl.lab import demo, faults, pods, programs
from ipamd.ctl.lab.options import Env, NodeName, example, running_lab, variables
from ipamd.ctl.output import Format, Output, show, table
from ipamd.lab.spec import MAX_NODES, SUBNET_SIZES, LabSpec, Latency, ProxyMode, RoleSource

if TYPE_CHECKING:
    from ipamd.lab.client import Lab

app = typer.Typer(
    help="A VPC on this machine, with real nodes and no AWS account. "
    "ROUTED_ENI_LAB_DIR chooses which lab.",
    epilog=example("demo"),
    no_args_is_help=True,
)
app.command("demo", epilog=example("demo"))(demo.run_demo)
app.add_typer(programs.app)
app.add_typer(pods.pod, name="pod")
app.add_typer(pods.daemon, name="daemon")
app.add_typer(faults.app, name="fault")


@app.command(epilog=example("up --instance-type t3.small --env WARM_IP_TARGET=2"))
def up(
    nodes: Annotated[int, typer.Option(min=1, max=MAX_NODES, help="How many nodes.")] = 2,
    instance_type: Annotated[str, typer.Option(help="Any EC2 instance type.")] = "m5.large",
    subnet_size: Annotated[
        int,
        typer.Option(
            min=SUBNET_SIZES[0], max=SUBNET_SIZES[-1], help="The prefix length of the subnet."
        ),
    ] = 20,
    ec2_latency: Annotated[
        Latency, typer.Option(help="Whether EC2 calls are as slow as real ones.")
    ] = "realistic",
    env: Env = None,
    daemons: Annotated[bool, typer.Option(help="Start each node's daemon.")] = True,
    kubernetes: Annotated[
        bool,
        typer.Option("--kubernetes", help="Run Kubernetes, with the daemon as its DaemonSet."),
    ] = False,
    kube_proxy: Annotated[
        ProxyMode | None, typer.Option(help="With --kubernetes, its mode: iptables unless given.")
    ] = None,
    ipv6_only: Annotated[
        bool, typer.Option("--ipv6-only", help="Put the nodes in a subnet that has no IPv4.")
    ] = False,
    role_from: Annotated[
        RoleSource | None, typer.Option(help="Give the daemons a service account's role.")
    ] = None,
    token_seconds: Annotated[
        int, typer.Option(min=1, help="With --role-from, how long a token lasts.")
    ] = 3600,
    output: Output = Format.TEXT,
) -> None:
    """Start a lab and leave it running. Returns when every node can serve an ADD."""
    from ipamd.lab.client import Lab

    if kube_proxy and not kubernetes:
        raise typer.BadParameter("it needs --kubernetes too", param_hint="--kube-proxy")
    spec = LabSpec(
        nodes,
        instance_type,
        subnet_size,
        ec2_latency,
        variables(env),
        daemons,
        kubernetes=kubernetes,
        kube_proxy=kube_proxy or "iptables",
        ipv6_only=ipv6_only,
        role_from=role_from,
        token_seconds=token_seconds,
    )
    _print_status(Lab.up(spec, detach=True), output)


@app.command(epilog=example("down"))
def down() -> None:
    """Remove the lab and stop everything in it. Safe to repeat."""
    from ipamd.lab.client import Lab
    from ipamd.lab.folder import default_folder

    Lab(default_folder()).down()


@app.command(epilog=example("status -o json"))
def status(output: Output = Format.TEXT) -> None:
    """Show the nodes, with their daemons and pods."""
    _print_status(running_lab(), output)


@app.command(epilog=example("logs node-1"))
def logs(node: NodeName) -> None:
    """Print what a node's daemon has logged, over all its starts."""
    print(running_lab().daemon_log(node), end="")


@app.command(epilog=example("calls --reset"))
def calls(
    reset: Annotated[bool, typer.Option("--reset", help="Then start again from zero.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Count the nodes' EC2 calls by action."""
    lab = running_lab()
    counts = lab.calls()
    if reset:
        lab.reset_calls()
    show(output, counts, table(("ACTION", "CALLS"), *sorted(counts.items())))


def _print_status(lab: Lab, output: Format) -> None:
    nodes = [
        vars(node)
        | {
            "daemon": "running" if lab.daemon_running(name) else "stopped",
            "pods": {pod.name: pod.address for pod in lab.pods(name)},
        }
        for name, node in lab.nodes.items()
    ]
    lines = table(
        ("NODE", "INSTANCE", "ADDRESS", "DAEMON", "PODS"),
        *((n["name"], n["instance_id"], n["address"], n["daemon"], len(n["pods"])) for n in nodes),
    )
    show(output, {"folder": lab.folder, "pid": lab.pid, "nodes": nodes}, lines)
