"""`ipamctl subnets`: the free addresses in a cluster's subnets, and who holds the others."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import typer

from ipamd.ctl import options
from ipamd.ctl.output import Format, Output, coloured, show, table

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
    from ipamd.aws import subnet_usage
    from ipamd.aws.account import Account

    usages = subnet_usage.of_cluster(Account(region, instance_role), cluster, vpc)
    found = [dataclasses.asdict(usage) for usage in usages]
    show(output, found, ["\n\n".join("\n".join(_lines(usage)) for usage in found)])


def _lines(usage: dict[str, Any]) -> Iterator[str]:
    free, size = usage["free"], usage["size"]
    yield f"{usage['id']} ({usage['cidr']})  {usage['zone']}"
    if not size:
        yield "  IPv6 only: it has no IPv4 addresses to run out of"
        rows6 = ((holder["enis"], holder["name"]) for holder in usage["holders"])
        yield from (f"  {line}" for line in table(("ENIS", "HELD BY"), *rows6))
        return
    room = f"{free} of {size} addresses free ({100 * free // size}%)"
    colour = "red" if free * 10 < size else "green"
    yield f"  {coloured(room, colour)}; free /28s: {usage['free_prefixes']}"
    if usage["reserved"]:
        yield f"  {usage['reserved']} unused addresses are in CIDR reservations"
    if rows := [(h["addresses"], h["enis"] or None, h["name"]) for h in usage["holders"]]:
        yield from (f"  {line}" for line in table(("ADDRESSES", "ENIS", "HELD BY"), *rows))
