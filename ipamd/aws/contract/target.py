"""The instance that the checks run on, and the subnet that they would create. It only reads."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Any, TypeVar

from ipamd.aws import descriptions
from ipamd.aws.account import Account
from ipamd.aws.ec2_errors import reading
from ipamd.errors import Ec2Error, Problem
from ipamd.model import CLUSTER_TAG, INSTANCE_TAG, Limits

# Its first and last /28 hold addresses that AWS keeps, which leaves two for prefixes.
_SUBNET_LENGTH = 26

_Network = TypeVar("_Network", IPv4Network, IPv6Network)


@dataclass(frozen=True)
class Target:
    id: str
    type: str
    zone: str
    vpc_id: str
    subnet_id: str
    limits: Limits
    free_places: int
    is_node: bool  # a network plugin seems to manage it
    # The blocks of the subnet to create. Without the first, ENIs go in the instance's subnet.
    cidr: IPv4Network | None
    cidr6: IPv6Network | None


def find(account: Account, instance_id: str, with_subnet: bool, running: bool) -> Target:
    """`running` requires that the instance runs."""
    try:
        reply = account.call("DescribeInstances", InstanceIds=[instance_id])
    except Ec2Error as error:
        if not error.code.startswith("InvalidInstanceID"):
            raise
        reply = {}
    if not reply.get("Reservations"):
        raise Problem(
            f"{account.region} has no instance {instance_id}", "check the ID and the region"
        )
    with reading("DescribeInstances"):
        instance = reply["Reservations"][0]["Instances"][0]
        if (state := instance["State"]["Name"]) != "running" and (
            running or "VpcId" not in instance
        ):
            raise Problem(f"{instance_id} is {state}", "start it, or name one that is running")
        return _target(account, instance, with_subnet)


def _target(account: Account, instance: dict[str, Any], with_subnet: bool) -> Target:
    instance_id = instance["InstanceId"]
    types = account.call("DescribeInstanceTypes", InstanceTypes=[instance["InstanceType"]])
    limits = descriptions.limits_from(types["InstanceTypes"][0])
    enis = list(account.describe("NetworkInterfaces", {"attachment.instance-id": instance_id}))
    keys = {key for each in (instance, *enis) for key in descriptions.tags_of(each)}
    cidr, cidr6 = _free_blocks(account, instance["VpcId"]) if with_subnet else (None, None)
    return Target(
        instance_id,
        instance["InstanceType"],
        instance["Placement"]["AvailabilityZone"],
        instance["VpcId"],
        instance["SubnetId"],
        limits,
        limits.enis - sum(not eni["Attachment"].get("NetworkCardIndex") for eni in enis),
        any(k in (INSTANCE_TAG, CLUSTER_TAG) or k.startswith("kubernetes.io/") for k in keys),
        cidr,
        cidr6 if cidr else None,
    )


def _free_blocks(account: Account, vpc_id: str) -> tuple[IPv4Network | None, IPv6Network | None]:
    [vpc] = account.call("DescribeVpcs", VpcIds=[vpc_id])["Vpcs"]
    subnets = list(account.describe("Subnets", {"vpc-id": vpc_id}))
    used = [IPv4Network(each["CidrBlock"]) for each in subnets if each.get("CidrBlock")]
    used6 = [IPv6Network(b) for each in subnets for b in _associated(each, "Ipv6CidrBlock")]
    blocks = [IPv4Network(block) for block in _associated(vpc, "CidrBlock")]
    blocks6 = [IPv6Network(block) for block in _associated(vpc, "Ipv6CidrBlock")]
    return _last_free(blocks, used, _SUBNET_LENGTH), _last_free(blocks6, used6, 64)


def _associated(resource: dict[str, Any], kind: str) -> list[str]:
    return [
        each[kind]
        for each in resource.get(f"{kind}AssociationSet", ())
        if each.get(f"{kind}State", {}).get("State", "associated").startswith("associat")
    ]


def _last_free(blocks: list[_Network], used: list[_Network], length: int) -> _Network | None:
    """The last, since people give out a VPC's addresses from the start."""
    for block in blocks:
        candidates = list(block.subnets(new_prefix=length)) if block.prefixlen <= length else []
        for candidate in reversed(candidates):
            if not any(map(candidate.overlaps, used)):
                return candidate
    return None
