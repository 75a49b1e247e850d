"""Counts who holds the addresses of a cluster's subnets, in one pass over the VPC's ENIs."""

from collections import Counter
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from itertools import islice
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import DESCRIPTION, tags_of
from ipamd.errors import Problem
from ipamd.model import CLUSTER_TAG, PREFIX_SIZE

ACTIONS = ("DescribeInstances", "DescribeNetworkInterfaces", "DescribeSubnets")
_RESERVED = 5  # EC2 keeps a subnet's first four addresses and its last
_OURS = "this cluster"
_OURS_DETACHED = "this cluster, detached"


@dataclass(frozen=True)
class Holder:
    name: str
    enis: int
    addresses: int


@dataclass(frozen=True)
class Usage:
    id: str
    cidr: IPv4Network
    zone: str
    size: int
    free: int
    free_prefixes: int
    holders: tuple[Holder, ...]  # the largest first


class _Count:
    def __init__(self, described: dict[str, Any]) -> None:
        self.described = described
        self.cidr = IPv4Network(described["CidrBlock"])
        self.enis: Counter[str] = Counter()
        self.addresses: Counter[str] = Counter()
        # The numbers of the /28s that are not free. AWS reserves addresses in the first and last.
        self.used_prefixes = {int(self.cidr[end]) // PREFIX_SIZE for end in (0, -1)}

    def add(self, holder: str, eni: dict[str, Any]) -> None:
        singles = [each["PrivateIpAddress"] for each in eni.get("PrivateIpAddresses", ())]
        prefixes = [each["Ipv4Prefix"].partition("/")[0] for each in eni.get("Ipv4Prefixes", ())]
        self.enis[holder] += 1
        self.addresses[holder] += len(singles) + len(prefixes) * PREFIX_SIZE
        self.used_prefixes.update(
            int(IPv4Address(each)) // PREFIX_SIZE for each in singles + prefixes
        )

    def usage(self) -> Usage:
        total, free = self.cidr.num_addresses, self.described["AvailableIpAddressCount"]
        holders = [Holder(name, self.enis[name], n) for name, n in self.addresses.items()]
        # In a shared VPC, other accounts' ENIs are not listed.
        if (unseen := total - _RESERVED - free - self.addresses.total()) > 0:
            holders.append(Holder("not visible to this account", 0, unseen))
        return Usage(
            self.described["SubnetId"],
            self.cidr,
            self.described["AvailabilityZone"],
            size=total - _RESERVED,
            free=free,
            free_prefixes=min(total // PREFIX_SIZE - len(self.used_prefixes), free // PREFIX_SIZE),
            holders=tuple(sorted(holders, key=lambda each: (-each.addresses, each.name))),
        )


def of_cluster(account: Account, cluster: str, vpc: str | None) -> list[Usage]:
    """The subnets that the cluster uses or that are tagged for it. With `vpc`, all its subnets."""
    cluster_key = f"kubernetes.io/cluster/{cluster}"
    nodes = {
        instance["InstanceId"]: instance["VpcId"]
        for filters in ({f"tag:{CLUSTER_TAG}": cluster}, {"tag-key": cluster_key})
        for reservation in account.describe("Instances", filters)
        for instance in reservation["Instances"]
        if instance.get("VpcId")  # a terminated one has none
    }
    tagged = list(account.describe("Subnets", {"tag-key": cluster_key}))
    vpcs = {vpc} if vpc else {*nodes.values(), *(subnet["VpcId"] for subnet in tagged)}
    if not vpcs:
        ours = {f"tag:{CLUSTER_TAG}": cluster}
        enis = account.describe("NetworkInterfaces", ours)
        vpcs = {eni["VpcId"] for eni in islice(enis, 1)}
    if not vpcs:
        raise Problem(
            f"no instance, subnet or ENI in {account.region} is tagged for cluster {cluster!r}",
            "check the name, whose case matters, and the region; or pass --vpc",
        )
    within = {"vpc-id": sorted(vpcs)}
    counts = {
        subnet["SubnetId"]: _Count(subnet)
        for subnet in account.describe("Subnets", within)
        if subnet.get("CidrBlock")  # else it is IPv6 only
    }
    if not counts:
        raise Problem(
            f"{account.region} has no IPv4 subnet in {', '.join(sorted(vpcs))}",
            "check the VPC's ID and the region",
        )
    for eni in account.describe("NetworkInterfaces", within):
        if count := counts.get(eni["SubnetId"]):
            on_a_node = eni.get("Attachment", {}).get("InstanceId") in nodes
            count.add(_OURS if on_a_node else _holder(eni, cluster), eni)
    wanted = {subnet["SubnetId"] for subnet in tagged}
    usages = [
        count.usage()
        for subnet_id, count in counts.items()
        if vpc or subnet_id in wanted or count.enis.keys() & {_OURS, _OURS_DETACHED}
    ]
    return sorted(usages, key=lambda usage: (usage.zone, usage.cidr))


def _holder(eni: dict[str, Any], cluster: str) -> str:
    detached = eni.get("Status") == "available"
    description = eni.get("Description", "")
    if (owner := tags_of(eni).get(CLUSTER_TAG)) == cluster:
        return _OURS_DETACHED if detached else _OURS
    if owner:
        return f"cluster {owner}"
    if description.startswith(DESCRIPTION):
        return "nodes with no CLUSTER_NAME"
    if description.startswith("ELB "):
        return "load balancers"
    if (kind := eni.get("InterfaceType", "interface")) != "interface":
        return f"{kind} ENIs"
    if eni.get("RequesterManaged"):
        return "AWS services"
    return "other detached ENIs" if detached else "other instances"
