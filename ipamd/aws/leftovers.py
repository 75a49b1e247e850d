"""The detached ENIs that a cluster's nodes made and never deleted."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import blocks_of, created_at, tags_of, why_spared
from ipamd.errors import Ec2Error
from ipamd.model import CLUSTER_TAG, INSTANCE_TAG

ACTIONS = ("DeleteNetworkInterface", "DescribeNetworkInterfaces")


@dataclass(frozen=True)
class Leftover:
    id: str
    subnet_id: str
    instance_id: str | None
    addresses: int
    created: datetime | None
    spared: str | None  # why it must stay


def find(account: Account, cluster: str, vpc: str | None, now: datetime) -> list[Leftover]:
    """Every detached ENI that has the cluster's tag, those that must stay too."""
    filters = {"status": ["available"], f"tag:{CLUSTER_TAG}": [cluster]}
    filters |= {"vpc-id": [vpc]} if vpc else {}
    enis = account.each("DescribeNetworkInterfaces", "NetworkInterfaces", filters)
    return sorted((_leftover(eni, now) for eni in enis), key=lambda leftover: leftover.id)


def delete(account: Account, leftover: Leftover) -> bool:
    """False if a node has attached it since. Nothing is ever detached."""
    try:
        account.call("DeleteNetworkInterface", NetworkInterfaceId=leftover.id)
    except Ec2Error as error:
        if error.code == "InvalidNetworkInterface.InUse":
            return False
        if error.code != "InvalidNetworkInterfaceID.NotFound":  # a node's sweep got there first
            raise
    return True


def _leftover(eni: dict[str, Any], now: datetime) -> Leftover:
    addresses = 1 + sum(block.num_addresses for block in blocks_of(eni))
    return Leftover(
        eni["NetworkInterfaceId"],
        eni["SubnetId"],
        tags_of(eni).get(INSTANCE_TAG),
        addresses,
        created_at(eni),
        why_spared(eni, now),
    )
