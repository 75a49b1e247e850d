"""`ipamctl subnets`: the room in a cluster's subnets, and who holds the rest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from ipamd.ctl import account_options as options
from ipamd.ctl.output import Format, Output, coloured, print_json, table

if TYPE_CHECKING:
    from ipamd.aws.subnet_usage import Usage

app = typer.Typer()


@app.command(epilog="Example: ipamctl subnets --cluster prod --region us-east-1")
def subnets(
    cluster: options.Cluster,
    vpc: options.AnyVpc = None,
    region: options.Region = "",
    instance_role: options.InstanceRole = False,
    output: Output = Format.TEXT,
) -> None:
    """Show each subnet's free addresses and /28s, and who holds the rest.

    With --vpc, show all of its subnets, not only the cluster's.
    """
    from ipamd.aws.account import Account
    from ipamd.aws.subnet_usage import census

    usages = census(Account(region, instance_role), cluster, vpc)
    if output is Format.JSON:
        print_json([_document(usage) for usage in usages])
    else:
        print("\n\n".join("\n".join(_lines(usage)) for usage in usages))


def _document(usage: Usage) -> dict[str, Any]:
    holders = [vars(holder) for holder in usage.holders]
    rest = {key: value for key, value in vars(usage).items() if key != "subnet"}
    return vars(usage.subnet) | rest | {"holders": holders}


def _lines(usage: Usage) -> Iterator[str]:
    yield f"{usage.subnet}  {usage.zone}"
    room = f"{usage.free} of {usage.size} addresses free ({100 * usage.free // usage.size}%)"
    colour = "red" if usage.free * 10 < usage.size else "green"
    yield f"  {coloured(room, colour)}; free /28s: {usage.free_prefixes}"
    if usage.holders:
        rows = ((each.addresses, each.enis or None, each.name) for each in usage.holders)
        yield from (f"  {line}" for line in table(("ADDRESSES", "ENIS", "HELD BY"), *rows))
