"""Counts who holds the addresses of a cluster's subnets, in one pass over the VPC's ENIs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from itertools import islice
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import DESCRIPTION, tags_of
from ipamd.errors import DENIED, Ec2Error, Problem
from ipamd.model import CLUSTER_TAG, PREFIX_SIZE

ACTIONS = (
    "DescribeInstances",
    "DescribeNetworkInterfaces",
    "DescribeSubnets",
    "GetSubnetCidrReservations",
)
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
    cidr: IPv4Network | IPv6Network  # an IPv6-only subnet has its ENIs, and 0 for each count
    zone: str
    size: int
    free: int
    free_prefixes: int
    holders: tuple[Holder, ...]  # the largest first
    reserved: int = 0  # unused addresses in subnet CIDR reservations


class _Count:
    def __init__(self, described: dict[str, Any]) -> None:
        self.described = described
        self.cidr = IPv4Network(described["CidrBlock"])
        self.enis: Counter[str] = Counter()
        self.addresses: Counter[str] = Counter()
        # A byte for each address. AWS keeps the first four and the last.
        self._used = bytearray(self.cidr.num_addresses)
        self._used[:4], self._used[-1] = b"\1" * 4, 1

    def add(self, holder: str, eni: dict[str, Any]) -> None:
        singles = [each["PrivateIpAddress"] for each in eni.get("PrivateIpAddresses", ())]
        prefixes = [each["Ipv4Prefix"].partition("/")[0] for each in eni.get("Ipv4Prefixes", ())]
        self.enis[holder] += 1
        self.addresses[holder] += len(singles) + len(prefixes) * PREFIX_SIZE
        for starts, size in ((singles, 1), (prefixes, PREFIX_SIZE)):
            for start in starts:
                at = int(IPv4Address(start)) - int(self.cidr[0])
                self._used[at : at + size] = b"\1" * size

    def usage(self, reservations: dict[IPv4Network, str]) -> Usage:
        total, free = self.cidr.num_addresses, self.described["AvailableIpAddressCount"]
        holders = [Holder(name, self.enis[name], n) for name, n in self.addresses.items()]
        unseen = total - _RESERVED - free - self.addresses.total()
        # EC2's count may or may not leave out the unused addresses of reservations.
        reserved = sum(self._unused_in(block) for block in reservations)
        if left_out := reserved if reserved <= unseen else 0:
            holders.append(Holder("CIDR reservations, unused", 0, left_out))
        # In a shared VPC, other accounts' ENIs are not listed.
        if unseen > left_out:
            holders.append(Holder("not visible to this account", 0, unseen - left_out))
        taken = {at // PREFIX_SIZE for at in self._taken()}
        for block, kind in reservations.items():
            if kind == "explicit":  # EC2 never chooses from it
                taken.update(range(int(block[0]) // PREFIX_SIZE, int(block[-1]) // PREFIX_SIZE + 1))
        return Usage(
            self.described["SubnetId"],
            self.cidr,
            self.described["AvailabilityZone"],
            size=total - _RESERVED,
            free=free,
            free_prefixes=min(total // PREFIX_SIZE - len(taken), (free + left_out) // PREFIX_SIZE),
            holders=tuple(sorted(holders, key=lambda each: (-each.addresses, each.name))),
            reserved=reserved,
        )

    def _unused_in(self, block: IPv4Network) -> int:
        first = int(block[0]) - int(self.cidr[0])
        return self._used.count(0, first, first + block.num_addresses)

    def _taken(self) -> Iterator[int]:
        return (at for at, used in enumerate(self._used, int(self.cidr[0])) if used)


def _reservations(account: Account, subnet_id: str) -> dict[IPv4Network, str]:
    """The subnet's IPv4 CIDR reservations with their types. None if the caller may not ask."""
    found: dict[IPv4Network, str] = {}
    query = {"SubnetId": subnet_id}
    while True:
        try:
            page = account.call("GetSubnetCidrReservations", **query)
        except Ec2Error as error:
            if error.code == DENIED or error.code.endswith(".NotFound"):
                return found
            raise
        listed = page.get("SubnetIpv4CidrReservations", ())
        found |= {IPv4Network(each["Cidr"]): each["ReservationType"] for each in listed}
        if not page.get("NextToken"):
            return found
        query["NextToken"] = page["NextToken"]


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
    listed = {subnet["SubnetId"]: subnet for subnet in account.describe("Subnets", within)}
    counts = {id: _Count(subnet) for id, subnet in listed.items() if subnet.get("CidrBlock")}
    ipv6_only = {id: Counter[str]() for id in listed if id not in counts}
    if not listed:
        raise Problem(
            f"{account.region} has no subnet in {', '.join(sorted(vpcs))}",
            "check the VPC's ID and the region",
        )
    for eni in account.describe("NetworkInterfaces", within):
        on_a_node = eni.get("Attachment", {}).get("InstanceId") in nodes
        holder = _OURS if on_a_node else _holder(eni, cluster)
        if count := counts.get(eni["SubnetId"]):
            count.add(holder, eni)
        elif eni["SubnetId"] in ipv6_only:
            ipv6_only[eni["SubnetId"]][holder] += 1
    wanted = {subnet["SubnetId"] for subnet in tagged}
    usages = [
        count.usage(_reservations(account, subnet_id))
        for subnet_id, count in counts.items()
        if vpc or subnet_id in wanted or count.enis.keys() & {_OURS, _OURS_DETACHED}
    ]
    usages += (_without_ipv4(listed[id], enis) for id, enis in ipv6_only.items() if _OURS in enis)
    return sorted(usages, key=lambda usage: (usage.zone, usage.cidr.version, usage.cidr))


def _without_ipv4(subnet: dict[str, Any], enis: Counter[str]) -> Usage:
    cidr = IPv6Network(subnet["Ipv6CidrBlockAssociationSet"][0]["Ipv6CidrBlock"])
    holders = tuple(Holder(name, count, 0) for name, count in enis.most_common())
    return Usage(subnet["SubnetId"], cidr, subnet["AvailabilityZone"], 0, 0, 0, holders)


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
