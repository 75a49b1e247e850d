"""The options that several commands share, and how they are read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from ipamd.ctl.output import note
from ipamd.errors import Problem

if TYPE_CHECKING:
    from ipamd.aws.instance_types import InstanceType


class Family(StrEnum):
    IPV4 = "ipv4"
    IPV6 = "ipv6"
    DUAL = "dual"

    @property
    def versions(self) -> tuple[int, ...]:
        return {Family.IPV4: (4,), Family.IPV6: (6,), Family.DUAL: (4, 6)}[self]


@contextlib.contextmanager
def as_usage_error(option: str | None = None) -> Iterator[None]:
    """Reports a Problem as wrong usage, which exits with status 2."""
    try:
        yield
    except Problem as problem:
        raise typer.BadParameter(str(problem), param_hint=option) from None


def _cluster(text: str) -> str:
    from ipamd.aws.iam import cluster_name

    with as_usage_error():
        return cluster_name(text)


def _vpc(text: str) -> str:
    from ipamd.aws.iam import vpc_id

    with as_usage_error():
        return vpc_id(text)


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
    str | None, typer.Option("--vpc", metavar="ID", parser=_vpc, help="Look only in this VPC.")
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
FamilyOption = Annotated[
    Family,
    typer.Option("--family", case_sensitive=False, help="As ENABLE_IPv4 and ENABLE_IPv6 choose."),
]
CustomNetworking = Annotated[
    bool, typer.Option("--custom-networking", help="With no pod on the primary ENI.")
]


def instance_type(name: str, region: str, instance_role: bool, offline: bool) -> InstanceType:
    """Asks EC2, or reads moto's list with --offline or when there is no AWS account."""
    from ipamd.aws import instance_types
    from ipamd.aws.account import Account, NoAccount

    moto_list = instance_types.moto_list()
    install = "install routed-eni[lab], which brings a list of instance types"
    if not offline:
        try:
            return instance_types.from_ec2(Account(region, instance_role), name)
        except NoAccount as problem:
            if moto_list is None:
                raise Problem(problem.cause, f"{problem.remedy}; or {install}") from None
            note(f"{problem.cause}, so the limits are from moto's list, not from EC2")
    if moto_list is None:
        raise Problem("--offline needs moto, which is not installed", install)
    return instance_types.from_moto(moto_list, name)
