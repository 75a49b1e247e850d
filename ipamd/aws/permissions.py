"""Finds out which of a node's EC2 calls IAM allows, using calls that cannot change anything."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.iam import Features
from ipamd.config import Settings
from ipamd.errors import DENIED, Ec2Error
from ipamd.model import Eni, Instance, Ownership, Place

# In the range that RFC 6666 sets aside for discarded traffic, so it is in no subnet.
NOBODYS_PREFIX6 = "100::/80"

_Probes = dict[str, Callable[[], object]]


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
    """Tries the actions that these settings need.

    `enis` are the node's ENIs from EC2, so DescribeNetworkInterfaces is known to be allowed.
    """
    dry, features = _dry(client, settings, instance), Features.of(settings)
    probes: _Probes = {"DescribeInstanceTypes": dry.limits, "DescribeSubnets": dry.subnets}
    if features.peered_vpcs:
        probes["DescribeVpcPeeringConnections"] = dry.peered_cidrs
    # A correct policy that requires our tags can refuse these for the primary ENI.
    on_primary: _Probes = {}
    primary = next(eni for eni in enis if eni.is_primary)
    made = sorted(
        (eni for eni in enis if eni.ownership is Ownership.CREATED),
        key=lambda eni: eni.attachment is None,
    )
    own = made[0] if made else None
    if features.changes_ec2:
        chosen = settings.custom_networking or settings.subnet_tags or settings.security_groups
        target = own if chosen else primary  # else pods may never use the primary ENI
        (probes if target else on_primary).update(_assigning(client, settings, target or primary))
    if features.makes_enis:
        like = own or primary
        probes["CreateNetworkInterface"] = partial(
            dry.create,
            int(settings.ipv4),
            settings.prefix_delegation,
            str(uuid.uuid4()),
            datetime.now(UTC),
            like.subnet.id,
            groups=like.groups,
        )
        (probes if own else on_primary).update(
            AttachNetworkInterface=partial(dry.attach, like.id, Place(card=0, device=1)),
            DeleteNetworkInterface=partial(dry.delete, like.id),
        )
        attached = like if like.attachment else primary
        assert attached.attachment
        (on_primary if attached is primary else probes).update(
            DetachNetworkInterface=partial(dry.detach, attached.attachment),
            ModifyNetworkInterfaceAttribute=partial(
                dry.set_delete_on_termination, attached.id, attached.attachment
            ),
        )
    probes |= on_primary

    found = Permissions(["DescribeNetworkInterfaces"], {}, {})
    with ThreadPoolExecutor(len(probes)) as threads:
        for action, error in zip(probes, threads.map(_refusal, probes.values()), strict=True):
            if error is None or error.code in ("DryRunOperation", "InvalidParameterValue"):
                found.allowed.append(action)
            elif error.code != DENIED:
                found.unknown[action] = error.code
            elif action in on_primary:
                found.unknown[action] = "refused for the primary ENI, and we have no other to try"
            else:
                found.denied[action] = error
    return found


def refuses_groups(client: Client, settings: Settings, instance: Instance, eni: Eni) -> bool:
    """Whether IAM lets the node modify this attached ENI, but not its security groups."""
    assert eni.attachment
    dry = _dry(client, settings, instance)
    return _is_denied(partial(dry.set_groups, eni.id, eni.groups)) and not _is_denied(
        partial(dry.set_delete_on_termination, eni.id, eni.attachment)
    )


def refuses_tags(client: Client, settings: Settings, instance: Instance, eni: Eni) -> bool:
    return _is_denied(partial(_dry(client, settings, instance).tag, eni.id))


def _dry(client: Client, settings: Settings, instance: Instance) -> Ec2:
    return Ec2(_DryRun(client), instance, settings.cluster_name, settings.eni_tags)


def _assigning(client: Client, settings: Settings, eni: Eni) -> _Probes:
    """These actions have no DryRun. So each probe names an address that EC2 must refuse."""
    named: dict[str, dict[str, list[str]]] = {}
    if settings.ipv4 and eni.subnet.cidr:
        router = {"PrivateIpAddresses": [str(eni.subnet.gateway)]}
        named |= {"AssignPrivateIpAddresses": router, "UnassignPrivateIpAddresses": router}
    if settings.ipv6:
        named["AssignIpv6Addresses"] = {"Ipv6Prefixes": [NOBODYS_PREFIX6]}
    return {
        action: partial(client.call, action, NetworkInterfaceId=eni.id, **what)
        for action, what in named.items()
    }


def _is_denied(call: Callable[[], object]) -> bool:
    return (error := _refusal(call)) is not None and error.code == DENIED


def _refusal(call: Callable[[], object]) -> Ec2Error | None:
    try:
        call()
    except Ec2Error as error:
        return error
    return None
