"""`ipamctl lab`: a VPC on this machine. The commands only read options and print."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from ipamd.ctl import lab_demo, lab_faults, lab_kubernetes, lab_pods
from ipamd.ctl.lab_options import Env, NodeName, example, running_lab, variables
from ipamd.ctl.output import Format, Output, print_json, print_table
from ipamd.lab.spec import MAX_NODES, SUBNET_SIZES, LabSpec

if TYPE_CHECKING:
    from ipamd.lab.client import Lab

app = typer.Typer(
    help="A VPC on this machine, with real nodes and no AWS account. "
    "ROUTED_ENI_LAB_DIR chooses which lab.",
    epilog=example("demo"),
    no_args_is_help=True,
)
app.command("demo", epilog=example("demo"))(lab_demo.run_demo)
app.add_typer(lab_kubernetes.app)
app.add_typer(lab_pods.pod, name="pod")
app.add_typer(lab_pods.daemon, name="daemon")
app.add_typer(lab_faults.app, name="fault")


class Latency(StrEnum):
    REALISTIC = "realistic"
    NONE = "none"


class Proxy(StrEnum):
    IPTABLES = "iptables"
    NFTABLES = "nftables"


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
        Latency, typer.Option(help="Whether EC2 takes its time.")
    ] = Latency.REALISTIC,
    env: Env = None,
    daemons: Annotated[bool, typer.Option(help="Start each node's daemon.")] = True,
    kubernetes: Annotated[
        bool,
        typer.Option("--kubernetes", help="Run Kubernetes, with the daemon as its DaemonSet."),
    ] = False,
    kube_proxy: Annotated[
        Proxy | None, typer.Option(help="With --kubernetes, its mode: iptables unless given.")
    ] = None,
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
        ec2_latency.value,
        variables(env),
        daemons,
        kubernetes=kubernetes,
        kube_proxy=(kube_proxy or Proxy.IPTABLES).value,
    )
    _print_status(Lab.up(spec, detach=True), output)


@app.command(epilog=example("down"))
def down() -> None:
    """Remove the lab and end everything in it. Safe to repeat."""
    from ipamd.lab.client import Lab
    from ipamd.lab.folder import default_folder

    Lab(default_folder()).down()


@app.command(epilog=example("status -o json"))
def status(output: Output = Format.TEXT) -> None:
    """Show the nodes, with their daemons and pods."""
    _print_status(running_lab(), output)


@app.command(
    "exec",
    epilog=example("exec node-1/web -- ip route"),
    context_settings={"allow_interspersed_args": False},
)
def execute(
    target: Annotated[str, typer.Argument(help="NODE, NODE/POD, internet, peer or control-plane.")],
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")],
) -> None:
    """Run a program of this machine in the lab, passing streams, signals and status through."""
    from ipamd.lab.entry import enter_and_run

    argv = command[1:] if command[0] == "--" else command
    if not argv:
        raise typer.BadParameter("name a program after --", param_hint="CMD")
    raise typer.Exit(enter_and_run(running_lab().locate(target), argv))


@app.command(
    epilog=example("guest -- ipamctl lab demo --env IPAMD_DATAPATH=ipvlan"),
    context_settings={"allow_interspersed_args": False},
)
def guest(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")],
) -> None:
    """Run a program of this machine as root under an emulated kernel that has ipvlan and IPVS.

    It sees this machine's files, and what it writes is gone when it ends. It has no network.
    """
    from ipamd.lab.guest import machine

    raise typer.Exit(machine.run(command))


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
    if output is Format.JSON:
        print_json(counts)
    else:
        print_table(("ACTION", "CALLS"), *sorted(counts.items()))


def _print_status(lab: Lab, output: Format) -> None:
    nodes = [
        vars(node)
        | {
            "daemon": "running" if lab.daemon_running(name) else "stopped",
            "pods": {pod.name: pod.address for pod in lab.pods(name)},
        }
        for name, node in lab.nodes.items()
    ]
    if output is Format.JSON:
        print_json({"folder": lab.folder, "pid": lab.pid, "nodes": nodes})
        return
    print_table(
        ("NODE", "INSTANCE", "ADDRESS", "DAEMON", "PODS"),
        *((n["name"], n["instance_id"], n["address"], n["daemon"], len(n["pods"])) for n in nodes),
    )
