"""Finds and deletes the detached ENIs that a cluster's nodes created and never deleted."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import blocks_of, created_at, tags_of, why_spared
from ipamd.errors import ENI_IN_USE, ENI_NOT_FOUND, Ec2Error
from ipamd.model import CLUSTER_TAG, INSTANCE_TAG

ACTIONS = ("DeleteNetworkInterface", "DescribeNetworkInterfaces")


@dataclass(frozen=True)
class DetachedEni:
    id: str
    subnet_id: str
    instance_id: str | None
    addresses: int
    created: datetime | None
    spared: str | None  # the reason to keep it; None if it has leaked


def find(account: Account, cluster: str, vpc: str | None) -> list[DetachedEni]:
    """Every detached ENI that has the cluster's tag, including those that must be kept."""
    filters = {"status": "available", f"tag:{CLUSTER_TAG}": cluster}
    filters |= {"vpc-id": vpc} if vpc else {}
    enis = account.describe("NetworkInterfaces", filters)
    return sorted(map(_detached, enis), key=lambda eni: eni.id)


def delete(account: Account, eni: DetachedEni) -> bool:
    """Returns False if a node has attached the ENI meanwhile. It never detaches an ENI."""
    try:
        account.call("DeleteNetworkInterface", NetworkInterfaceId=eni.id)
    except Ec2Error as error:
        if error.code == ENI_IN_USE:
            return False
        if error.code != ENI_NOT_FOUND:  # a node has already deleted it
            raise
    return True


def _detached(eni: dict[str, Any]) -> DetachedEni:
    addresses = 1 + sum(block.num_addresses for block in blocks_of(eni))
    return DetachedEni(
        eni["NetworkInterfaceId"],
        eni["SubnetId"],
        tags_of(eni).get(INSTANCE_TAG),
        addresses,
        created_at(eni),
        why_spared(eni, datetime.now(UTC)),
    )
