"""`ipamctl lab kubectl`, `helm`, `exec` and `guest`: the commands that run another program."""

from typing import Annotated, NoReturn

import typer

from ipamd.ctl.lab.options import example, running_lab
from ipamd.lab.spec import CONTROL_PLANE

app = typer.Typer()

_Arguments = Annotated[list[str] | None, typer.Argument(metavar="-- ARGS...", help="Passed on.")]
_Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")]
_PASS_ON = {"allow_interspersed_args": False}


@app.command(epilog=example("kubectl -- get pods -A -o wide"), context_settings=_PASS_ON)
def kubectl(arguments: _Arguments = None) -> None:
    """Run kubectl as the administrator of the lab's Kubernetes."""
    _run("kubectl", arguments or [])


@app.command(epilog=example("helm -- list -n kube-system"), context_settings=_PASS_ON)
def helm(arguments: _Arguments = None) -> None:
    """Run Helm as the administrator of the lab's Kubernetes."""
    _run("helm", arguments or [])


@app.command("exec", epilog=example("exec node-1/web -- ip route"), context_settings=_PASS_ON)
def execute(
    target: Annotated[str, typer.Argument(help="NODE, NODE/POD, internet, peer or control-plane.")],
    command: _Command,
) -> None:
    """Run a program of this machine in the lab, passing streams, signals and status through."""
    from ipamd.lab.entry import enter_and_run

    argv = command[1:] if command[0] == "--" else command
    if not argv:
        raise typer.BadParameter("name a program after --", param_hint="CMD")
    raise typer.Exit(enter_and_run(running_lab().locate(target), argv))


@app.command(
    epilog=example("guest -- ipamctl lab demo --env IPAMD_DATAPATH=ipvlan"),
    context_settings=_PASS_ON,
)
def guest(command: _Command) -> None:
    """Run a program of this machine as root under an emulated kernel that has ipvlan and IPVS.

    It sees this machine's files, and what it writes is gone when it ends. It has no network.
    """
    from ipamd.lab.guest import machine

    raise typer.Exit(machine.run(command))


def _run(name: str, arguments: list[str]) -> NoReturn:
    from ipamd.lab.entry import enter_and_run
    from ipamd.lab.kubernetes.programs import find

    place = running_lab().locate(CONTROL_PLANE)
    raise typer.Exit(enter_and_run(place, [str(find(name)), *arguments]))
