"""The EC2 calls that a node makes, with the model's types. They block, and do not retry."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from typing import Any

from ipamd import model
from ipamd.aws import descriptions
from ipamd.aws.client import Client
from ipamd.aws.descriptions import DESCRIPTION, tags_of
from ipamd.errors import Ec2Error, MetadataError
from ipamd.model import Attachment, Block, Eni, Instance, Limits, Ownership, Place, Subnet

ACTIONS = (
    "AssignPrivateIpAddresses",
    "AttachNetworkInterface",
    "CreateNetworkInterface",
    "DeleteNetworkInterface",
    "DescribeInstanceTypes",
    "DescribeNetworkInterfaces",
    "DescribeSubnets",
    "DetachNetworkInterface",
    "ModifyNetworkInterfaceAttribute",
    "UnassignPrivateIpAddresses",
)
# Only optional features call these.
FEATURE_ACTIONS = ("AssignIpv6Addresses", "DescribeVpcPeeringConnections")


class Ec2:
    def __init__(
        self,
        client: Client,
        instance: Instance,
        cluster: str,
        tags: Mapping[str, str],
        subnet_by_mac: Callable[[str], Subnet] | None = None,
    ) -> None:
        """`subnet_by_mac` asks metadata, for a node that may not describe subnets."""
        self._subnet_by_mac = subnet_by_mac
        self.client = client
        self._instance = instance
        self._cluster = cluster
        cluster_tag = {model.CLUSTER_TAG: cluster} if cluster else {}
        self._tags = {**tags, model.INSTANCE_TAG: instance.id, **cluster_tag}
        self._subnets = {instance.subnet.id: instance.subnet}
        self._groups = instance.security_groups

    def limits(self) -> Limits:
        reply = self.client.call("DescribeInstanceTypes", InstanceTypes=[self._instance.type])
        return descriptions.limits_from(reply["InstanceTypes"][0])

    def describe_enis(self, with_detached: bool) -> list[Eni]:
        """The attached ENIs. `with_detached` adds the detached ones that this node created."""
        queries = [{"attachment.instance-id": self._instance.id}]
        if with_detached:
            queries.append({f"tag:{model.INSTANCE_TAG}": self._instance.id})
        found = {
            described["NetworkInterfaceId"]: described
            for filters in queries
            for described in self.client.describe("NetworkInterfaces", filters)
        }
        enis = []
        for described in found.values():
            owner = described.get("Attachment", {}).get("InstanceId", self._instance.id)
            if owner != self._instance.id:
                continue
            eni = self._eni(described)
            if eni.is_primary:
                self._groups = tuple(group["GroupId"] for group in described.get("Groups", ()))
            if eni.attachment or eni.ownership is Ownership.CREATED:
                enis.append(eni)
        return enis

    def assign(self, eni_id: str, count: int, prefixes: bool) -> frozenset[Block]:
        return self._assign(eni_id, _by_count(count, prefixes))

    def reclaim(self, eni_id: str, block: Block) -> frozenset[Block]:
        """Assigns this exact address or prefix. Fails if another ENI has it."""
        try:
            self._assign(eni_id, _by_name(frozenset([block])))
        except Ec2Error as error:
            error.transient &= error.code != "InvalidParameterValue"
            raise
        return frozenset([block])

    def assign_prefix6(self, eni_id: str, wanted: IPv6Network | None) -> IPv6Network:
        what = {"Ipv6Prefixes": [str(wanted)]} if wanted else {"Ipv6PrefixCount": 1}
        try:
            reply = self.client.call("AssignIpv6Addresses", NetworkInterfaceId=eni_id, **what)
        except Ec2Error as error:
            error.transient &= error.code != "InvalidParameterValue"
            raise
        return wanted or IPv6Network(reply["AssignedIpv6Prefixes"][0])

    def unassign(self, eni_id: str, blocks: frozenset[Block]) -> None:
        self.client.call(
            "UnassignPrivateIpAddresses", NetworkInterfaceId=eni_id, **_by_name(blocks)
        )

    def create(
        self,
        count: int,
        prefixes: bool,
        token: str,
        at: datetime,
        subnet_id: str = "",
        pool: str = model.NODE_POOL,
        groups: frozenset[str] = frozenset(),
    ) -> Eni:
        """`token` makes this idempotent: a repeat with the same arguments returns the same ENI."""
        tags = self._tags | {model.CREATED_TAG: at.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
        tags |= {model.POOL_TAG: pool} if pool != model.NODE_POOL else {}
        reply = self.client.call(
            "CreateNetworkInterface",
            SubnetId=subnet_id or self._instance.subnet.id,
            Description=DESCRIPTION + self._instance.id,
            Groups=sorted(groups or self._groups),
            ClientToken=token,
            TagSpecifications=[
                {
                    "ResourceType": "network-interface",
                    "Tags": [{"Key": key, "Value": value} for key, value in tags.items()],
                }
            ],
            **(_by_count(count, prefixes) if count else {}),
        )
        return self._eni(reply["NetworkInterface"])

    def set_default_groups(self, groups: tuple[str, ...]) -> None:
        """Sets the default security groups of new ENIs, which are those of the primary ENI."""
        self._groups = groups

    def attach(self, eni_id: str, device: int) -> Attachment:
        reply = self.client.call(
            "AttachNetworkInterface",
            NetworkInterfaceId=eni_id,
            InstanceId=self._instance.id,
            DeviceIndex=device,
        )
        return Attachment(reply["AttachmentId"], Place(card=0, device=device))

    def set_delete_on_termination(self, eni_id: str, attachment: Attachment) -> None:
        """Makes EC2 delete the ENI when the instance terminates."""
        self.client.call(
            "ModifyNetworkInterfaceAttribute",
            NetworkInterfaceId=eni_id,
            Attachment={"AttachmentId": attachment.id, "DeleteOnTermination": True},
        )

    def detach(self, attachment: Attachment) -> None:
        self.client.call("DetachNetworkInterface", AttachmentId=attachment.id)

    def delete(self, eni_id: str) -> None:
        self.client.call("DeleteNetworkInterface", NetworkInterfaceId=eni_id)

    def subnet_free(self, subnet_id: str) -> int:
        return int(self._describe_subnet(subnet_id)["AvailableIpAddressCount"])

    def subnets(self) -> list[model.SubnetInfo]:
        """The VPC's subnets that have an IPv4 CIDR."""
        found = [
            model.SubnetInfo(
                Subnet(described["SubnetId"], IPv4Network(described["CidrBlock"])),
                described["AvailabilityZone"],
                described["AvailableIpAddressCount"],
                tags_of(described),
                ipv6=bool(described.get("Ipv6CidrBlockAssociationSet")),
            )
            for described in self.client.describe("Subnets", {"vpc-id": self._instance.vpc_id})
            if described.get("CidrBlock")
        ]
        self._subnets |= {facts.subnet.id: facts.subnet for facts in found}
        return found

    def peered_cidrs(self) -> tuple[IPv4Network, ...]:
        cidrs = set()
        for ours, theirs in (("requester", "AccepterVpcInfo"), ("accepter", "RequesterVpcInfo")):
            filters = {f"{ours}-vpc-info.vpc-id": self._instance.vpc_id, "status-code": "active"}
            for peering in self.client.describe("VpcPeeringConnections", filters):
                blocks = (peering[theirs], *peering[theirs].get("CidrBlockSet", ()))
                cidrs |= {
                    IPv4Network(block["CidrBlock"]) for block in blocks if "CidrBlock" in block
                }
        return tuple(sorted(cidrs))

    def leaked(self, now: datetime) -> list[str]:
        """The IDs of ENIs that other nodes of this cluster have left detached."""
        vpc_id = self._instance.vpc_id
        filters = {"status": "available", "vpc-id": vpc_id, "tag-key": model.INSTANCE_TAG}
        if self._cluster:
            filters[f"tag:{model.CLUSTER_TAG}"] = self._cluster
        return [
            described["NetworkInterfaceId"]
            for described in self.client.describe("NetworkInterfaces", filters)
            if tags_of(described).get(model.CLUSTER_TAG, "") == self._cluster
            and tags_of(described)[model.INSTANCE_TAG] != self._instance.id
            and not descriptions.why_spared(described, now)
        ]

    def _assign(self, eni_id: str, what: dict[str, Any]) -> frozenset[Block]:
        reply = self.client.call("AssignPrivateIpAddresses", NetworkInterfaceId=eni_id, **what)
        return descriptions.blocks_from(
            reply.get("AssignedPrivateIpAddresses", ()), reply.get("AssignedIpv4Prefixes", ())
        )

    def _eni(self, described: dict[str, Any]) -> Eni:
        ownership = descriptions.ownership_of(described, self._instance.id)
        address = IPv4Address(described.get("PrivateIpAddress", 0))  # none if it is IPv6-only
        return Eni(
            id=described["NetworkInterfaceId"],
            mac=described["MacAddress"].lower(),
            subnet=self._subnet(described, address, ownership),
            address=address,
            blocks=descriptions.blocks_of(described),
            ownership=ownership,
            attachment=descriptions.attachment_of(described),
            groups=frozenset(group["GroupId"] for group in described.get("Groups", ())),
            pool=tags_of(described).get(model.POOL_TAG, model.NODE_POOL),
            prefixes6=frozenset(
                IPv6Network(p["Ipv6Prefix"]) for p in described.get("Ipv6Prefixes", ())
            ),
        )

    def _subnet(
        self, described: dict[str, Any], address: IPv4Address, ownership: Ownership
    ) -> Subnet:
        subnet_id = described["SubnetId"]
        if subnet_id not in self._subnets:
            if ownership is Ownership.UNMANAGED:
                return Subnet(subnet_id, IPv4Network(address))  # we never use this ENI's subnet
            try:
                cidr = IPv4Network(self._describe_subnet(subnet_id)["CidrBlock"])
            except Ec2Error as error:
                if error.transient or not self._subnet_by_mac:
                    raise
                try:
                    cidr = self._subnet_by_mac(described["MacAddress"].lower()).cidr
                except MetadataError:
                    if ownership is Ownership.UNTAGGED or not described.get("Attachment"):
                        return Subnet(subnet_id, IPv4Network(address))
                    raise error from None
            self._subnets[subnet_id] = Subnet(subnet_id, cidr)
        return self._subnets[subnet_id]

    def _describe_subnet(self, subnet_id: str) -> dict[str, Any]:
        return dict(self.client.call("DescribeSubnets", SubnetIds=[subnet_id])["Subnets"][0])


def _by_count(count: int, prefixes: bool) -> dict[str, Any]:
    return {"Ipv4PrefixCount" if prefixes else "SecondaryPrivateIpAddressCount": count}


def _by_name(blocks: frozenset[Block]) -> dict[str, Any]:
    names = {
        "PrivateIpAddresses": [str(b.network_address) for b in blocks if not model.is_prefix(b)],
        "Ipv4Prefixes": [str(block) for block in blocks if model.is_prefix(block)],
    }
    return {key: sorted(values) for key, values in names.items() if values}
