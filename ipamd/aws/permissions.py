"""Finds out which of a node's EC2 calls IAM allows, using calls that cannot change anything."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.config import Settings
from ipamd.errors import Ec2Error
from ipamd.model import Eni, Instance, Ownership

DENIED = "UnauthorizedOperation"


class Permissions(NamedTuple):
    allowed: list[str]
    denied: dict[str, Ec2Error]
    unknown: dict[str, str]  # with the reason


class _DryRun(Client):
    """Adds DryRun to each call, so that IAM sees the daemon's exact requests, with their tags."""

    def __init__(self, client: Client) -> None:
        self._real = client

    def call(self, action: str, **parameters: Any) -> dict[str, Any]:
        return self._real.call(action, **parameters, DryRun=True)


def probe(
    client: Client, settings: Settings, instance: Instance, enis: Sequence[Eni]
) -> Permissions:
    """`enis` are the node's ENIs from EC2, so DescribeNetworkInterfaces is known to be allowed."""
    dry = Ec2(_DryRun(client), instance, settings.cluster_name, settings.eni_tags)
    probes: dict[str, Callable[[], object]] = {
        "DescribeInstanceTypes": dry.limits,
        "DescribeSubnets": partial(dry.subnet_free, instance.subnet.id),
    }
    on_primary: set[str] = set()
    primary = next((eni for eni in enis if eni.is_primary), None)
    if settings.changes_ec2 and primary:
        probes["CreateNetworkInterface"] = partial(
            dry.create, 1, settings.prefix_delegation, str(uuid.uuid4()), datetime.now(UTC)
        )
        # These two have no DryRun. They name the subnet's router, which no ENI can get or have.
        for action in ("AssignPrivateIpAddresses", "UnassignPrivateIpAddresses"):
            probes[action] = partial(
                client.call,
                action,
                NetworkInterfaceId=primary.id,
                PrivateIpAddresses=[str(primary.subnet.gateway)],
            )
        made = [eni for eni in enis if eni.ownership is Ownership.CREATED]
        attached = next((eni for eni in made if eni.attachment), primary)
        target = made[0] if made else primary
        assert attached.attachment
        for action, eni, call in (
            ("AttachNetworkInterface", target, partial(dry.attach, target.id, 1)),
            ("DeleteNetworkInterface", target, partial(dry.delete, target.id)),
            ("DetachNetworkInterface", attached, partial(dry.detach, attached.attachment)),
            (
                "ModifyNetworkInterfaceAttribute",
                attached,
                partial(dry.set_delete_on_termination, attached.id, attached.attachment),
            ),
        ):
            probes[action] = call
            if eni is primary:
                on_primary.add(action)

    found = Permissions(["DescribeNetworkInterfaces"], {}, {})
    with ThreadPoolExecutor(len(probes)) as threads:
        for action, error in zip(probes, threads.map(_refusal, probes.values()), strict=True):
            if error is None or error.code in ("DryRunOperation", "InvalidParameterValue"):
                found.allowed.append(action)
            elif error.code != DENIED:
                found.unknown[action] = error.code
            elif action in on_primary:
                # A correct policy that requires our tags can refuse this for the primary ENI.
                found.unknown[action] = "refused for the primary ENI, and we have no other to try"
            else:
                found.denied[action] = error
    return found


def _refusal(call: Callable[[], object]) -> Ec2Error | None:
    try:
        call()
    except Ec2Error as error:
        return error
    return None
