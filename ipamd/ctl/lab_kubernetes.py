"""`ipamctl lab kubectl` and `helm`: the tools of the lab cluster's administrator."""

from typing import Annotated, NoReturn

import typer

from ipamd.ctl.lab_options import example, running_lab
from ipamd.lab.spec import CONTROL_PLANE

app = typer.Typer()

_Arguments = Annotated[list[str] | None, typer.Argument(metavar="-- ARGS...", help="Passed on.")]
_PASS_ON = {"allow_interspersed_args": False}


@app.command(epilog=example("kubectl -- get pods -A -o wide"), context_settings=_PASS_ON)
def kubectl(arguments: _Arguments = None) -> None:
    """Run kubectl as the administrator of the lab's Kubernetes."""
    _run("kubectl", arguments or [])


@app.command(epilog=example("helm -- list -n kube-system"), context_settings=_PASS_ON)
def helm(arguments: _Arguments = None) -> None:
    """Run Helm as the administrator of the lab's Kubernetes."""
    _run("helm", arguments or [])


def _run(name: str, arguments: list[str]) -> NoReturn:
    from ipamd.lab.entry import enter_and_run
    from ipamd.lab.kubernetes.programs import find

    place = running_lab().locate(CONTROL_PLANE)
    raise typer.Exit(enter_and_run(place, [str(find(name)), *arguments]))
