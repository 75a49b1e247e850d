"""The options of the commands that need no node, and how they are read."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ipamd.ctl.output import wrapped
from ipamd.errors import Problem

if TYPE_CHECKING:
    from ipamd.aws.instance_types import InstanceType


def _checked(read: Callable[[str], str], text: str) -> str:
    try:
        return read(text)
    except Problem as problem:
        raise typer.BadParameter(str(problem)) from None


def _cluster(text: str) -> str:
    from ipamd.aws.iam import cluster_name

    return _checked(cluster_name, text)


def _vpc(text: str) -> str:
    from ipamd.aws.iam import vpc_id

    return _checked(vpc_id, text)


def _type_name(text: str) -> str:
    if not (name := ".".join(text.lower().replace(".", " ").split())):
        raise typer.BadParameter("it is empty; write it like m5.large")
    return name


Cluster = Annotated[
    str,
    typer.Option("--cluster", metavar="NAME", parser=_cluster, help="The daemons' CLUSTER_NAME."),
]
Vpc = Annotated[str, typer.Option("--vpc", metavar="ID", parser=_vpc, help="The cluster's VPC.")]
AnyVpc = Annotated[
    str | None, typer.Option("--vpc", metavar="ID", parser=_vpc, help="Describe in this VPC.")
]
TypeName = Annotated[
    str, typer.Argument(metavar="INSTANCE_TYPE", callback=_type_name, help="Such as m5.large.")
]
Region = Annotated[
    str, typer.Option("--region", metavar="NAME", help="By default AWS_REGION, or the profile's.")
]
InstanceRole = Annotated[
    bool,
    typer.Option("--instance-role", help="Ask instance metadata for credentials and the region."),
]
Offline = Annotated[
    bool, typer.Option("--offline", help="Take the type's limits from moto's list, not from EC2.")
]


def note(text: str) -> None:
    """For people, beside the result, which may be going into a pipe."""
    print("\n".join(wrapped(text, "ipamctl: ")), file=sys.stderr)


def instance_type(name: str, region: str, instance_role: bool, offline: bool) -> InstanceType:
    from ipamd.aws import instance_types
    from ipamd.aws.account import Account, NoAccount

    record = instance_types.recorded_list()
    install = "install routed-eni[lab], which brings a list of instance types"
    if not offline:
        try:
            account = Account(region, instance_role)
            return instance_types.from_ec2(account, name)
        except NoAccount as lack:
            if record is None:
                raise Problem(lack.cause, f"{lack.remedy}; or {install}") from None
            note(f"{lack.cause}, so the limits are from moto's list, not from EC2")
    if record is None:
        raise Problem("--offline needs moto, which is not installed", install)
    return instance_types.from_record(record, name)


def no_prefixes(name: str) -> Problem:
    return Problem(
        f"{name} cannot take prefixes", "choose a Nitro or bare metal type, or do without them"
    )
