"""The options and arguments that the `ipamctl lab` commands share, and how they are read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ipamd.lab.client import Lab


NodeName = Annotated[str, typer.Argument(metavar="NODE", help="A node, such as node-1.")]
Env = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="NAME=VALUE", help="A setting for the daemon. Repeatable."),
]


def example(command: str) -> str:
    return f"Example: ipamctl lab {command}"


def variables(assignments: list[str] | None) -> dict[str, str]:
    return pairs(assignments, "--env", "NAME=VALUE", "WARM_IP_TARGET=2")


def pairs(assignments: list[str] | None, option: str, form: str, sample: str) -> dict[str, str]:
    found = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not name or not equals:
            message = f"{assignment!r} is not {form}; write it like {sample}"
            raise typer.BadParameter(message, param_hint=option)
        found[name] = value
    return found


def running_lab() -> Lab:
    from ipamd.lab.client import Lab

    return Lab.open()
