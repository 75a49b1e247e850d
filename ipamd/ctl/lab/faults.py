"""`ipamctl lab fault`: one command for each fault in `ipamd.lab.cloud.faults.FAULTS`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ipamd.ctl.lab.options import example, running_lab
from ipamd.ctl.output import Format, Output, show, table
from ipamd.lab.cloud.faults import FAULTS, Fault, Parameter

app = typer.Typer(
    help="Turn faults of EC2 and instance metadata on and off.",
    epilog=example("fault throttle --action AssignPrivateIpAddresses --count 3"),
    no_args_is_help=True,
)

_SAMPLES = {
    "action": "AssignPrivateIpAddresses",
    "address": "10.0.1.17",
    "cidr": "100.64.0.0/16",
    "eni": "eni-0123456789abcdef0",
    "node": "node-1",
    "seconds": "3",
}


@app.command("list", epilog=example("fault list -o json"))
def list_faults(output: Output = Format.TEXT) -> None:
    """Show the faults that are on."""
    active = running_lab().faults()
    lines = table(("FAULT", "ARGUMENTS"), *((each["name"], _words(each)) for each in active))
    show(output, active, lines if active else ["No fault is on."])


@app.command(epilog=example("fault clear throttle"))
def clear(name: Annotated[str | None, typer.Argument(help="Only this fault.")] = None) -> None:
    """Turn faults off."""
    running_lab().clear_faults(name)


def _words(fault: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in fault.items() if key != "name")


def _option_name(parameter: Parameter) -> str:
    # Users know the name of a node, not the ID of its instance.
    return "node" if parameter.name == "instance" else parameter.name


def _option(parameter: Parameter) -> inspect.Parameter:
    name = _option_name(parameter)
    meaning = parameter.help.replace("instance", "node") if name == "node" else parameter.help
    default = ... if parameter.required else parameter.default
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=typer.Option(default, f"--{name}", help=f"{meaning}."),
        annotation=parameter.type,
    )


def _command(fault: Fault) -> Callable[..., None]:
    def turn_on(**options: Any) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        running_lab().fault(fault.name, **given)

    # Typer learns a command's options from its signature.
    vars(turn_on)["__signature__"] = inspect.Signature(list(map(_option, fault.parameters)))
    return turn_on


def _example(fault: Fault) -> str:
    names = [name for name in map(_option_name, fault.parameters) if name in _SAMPLES]
    return example(" ".join(["fault", fault.name, *(f"--{n} {_SAMPLES[n]}" for n in names[:1])]))


for _fault in FAULTS.values():
    app.command(_fault.name, help=f"{_fault.help}.", epilog=_example(_fault))(_command(_fault))
