"""The `ipamctl` command: lists the subcommands, and turns a failure into an exit status."""

import gc
import signal
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from ipamd import __version__
from ipamd.ctl import (
    cleanup,
    cluster,
    flows,
    iam,
    max_pods,
    migration,
    node,
    plan,
    subnets,
    trace,
    verify_ec2,
    whois,
)
from ipamd.errors import Problem

app = typer.Typer(
    help="Look at a node or a cluster of routed-eni, plan its addresses, or try it out in a lab.",
    epilog="Example: ipamctl status",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_OF_A_NODE = (node, trace, flows, whois)
for _module in (*_OF_A_NODE, migration, max_pods, plan, subnets, iam, cleanup, verify_ec2):
    app.add_typer(_module.app)
app.add_typer(cluster.app, name="cluster")
if find_spec("ipamd.lab"):  # the image has no lab
    from ipamd.ctl import lab

    app.add_typer(lab.app, name="lab")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(program: str | None = None) -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage, so collect rarely
    try:
        app(prog_name=program)
    except Problem as problem:
        print(f"ipamctl: {problem}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def kubectl_plugin() -> None:
    """kubectl runs the program `kubectl-routed_eni` for `kubectl routed-eni`."""
    main("kubectl routed-eni")
