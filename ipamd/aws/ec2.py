"""The EC2 calls that a node makes, with the model's types. They block, and do not retry.

Each raises only Ec2Error, also for a reply that lacks a field or makes no sense.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from typing import Any

from ipamd import model
from ipamd.aws import descriptions
from ipamd.aws.client import Client
from ipamd.aws.descriptions import DESCRIPTION, tags_of, text
from ipamd.aws.ec2_errors import reading
from ipamd.errors import Ec2Error, MetadataError
from ipamd.model import Attachment, Block, Eni, Instance, Limits, Ownership, Place, Subnet

ACTIONS = (
    "AssignPrivateIpAddresses",
    "AttachNetworkInterface",
    "CreateNetworkInterface",
    "CreateTags",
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
_MOST_TAGS = 50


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
        self.all_cards = False  # whether ENIs beyond the first network card may be managed
        self._ena_express: dict[str, Any] = {}
        self._instance = instance
        self._cluster = cluster
        cluster_tag = {model.CLUSTER_TAG: cluster} if cluster else {}
        self._tags = {**tags, model.INSTANCE_TAG: instance.id, **cluster_tag}
        self._subnets = {instance.subnet.id: instance.subnet}
        # A new ENI takes these from the primary ENI, as the last Describe showed it.
        self._groups = frozenset(instance.security_groups)
        self._timeouts: dict[str, int] = {}
        # By ENI, as the last Describe showed them.
        self._found_tags: dict[str, dict[str, str]] = {}

    def use_ena_express(self, for_udp: bool) -> None:
        """For the ENIs that are attached from now on."""
        udp = {"EnaSrdUdpSpecification": {"EnaSrdUdpEnabled": for_udp}}
        self._ena_express = {"EnaSrdSpecification": {"EnaSrdEnabled": True, **udp}}

    @reading("DescribeInstanceTypes")
    def limits(self) -> Limits:
        reply = self.client.call("DescribeInstanceTypes", InstanceTypes=[self._instance.type])
        return descriptions.limits_from(reply["InstanceTypes"][0])

    @reading("DescribeNetworkInterfaces")
    def describe_enis(self, with_detached: bool) -> list[Eni]:
        """The attached ENIs. `with_detached` adds the detached ones that this node created."""
        instance = self._instance
        found = self._described({"attachment.instance-id": instance.id})
        if not all(each["Attachment"] for each in found.values()):
            raise KeyError("Attachment")
        if not self._primary_in(found):
            # EC2 may not name an instance of another account, as a SageMaker HyperPod node is.
            by_mac = self._described({"mac-address": instance.mac})
            found |= {id: e for id, e in by_mac.items() if "InstanceId" not in e["Attachment"]}
            with_detached = True  # only their tag finds the other ENIs then
        if not (primary := self._primary_in(found)):
            raise ValueError("it does not list the primary ENI")
        if with_detached:
            found |= self._described(
                {f"tag:{model.INSTANCE_TAG}": instance.id, "vpc-id": instance.vpc_id}
            )
        enis = [
            self._eni(each)
            for each in found.values()
            if each.get("Attachment", {}).get("InstanceId", instance.id) == instance.id
        ]
        if not any(eni.is_primary for eni in enis):
            raise ValueError("it shows the primary ENI as detached")
        self._groups = descriptions.groups_of(primary) or self._groups
        self._timeouts = descriptions.timeouts_of(primary)
        self._found_tags = {id: tags_of(each) for id, each in found.items()}
        return [eni for eni in enis if eni.attachment or eni.ownership is Ownership.CREATED]

    @reading("DescribeNetworkInterfaces")
    def branches(self, macs: list[str]) -> dict[str, tuple[str, frozenset[str]]]:
        """The ID and the security groups of each of these branch ENIs, by its MAC."""
        filters = {"mac-address": macs, "vpc-id": [self._instance.vpc_id]}
        return {
            text(each, "MacAddress").lower(): (
                text(each, "NetworkInterfaceId"),
                descriptions.groups_of(each),
            )
            for each in self.client.describe("NetworkInterfaces", filters)
        }

    @reading("AssignPrivateIpAddresses")
    def assign(self, eni_id: str, count: int, prefixes: bool) -> frozenset[Block]:
        what = _by_count(count, prefixes)
        reply = self.client.call("AssignPrivateIpAddresses", NetworkInterfaceId=eni_id, **what)
        blocks = descriptions.blocks_from(
            reply.get("AssignedPrivateIpAddresses", ()), reply.get("AssignedIpv4Prefixes", ())
        )
        if not 0 < len(blocks) <= count:
            raise ValueError(f"it lists {len(blocks)} addresses or prefixes, not {count}")
        return blocks

    def reclaim(self, eni_id: str, block: Block) -> frozenset[Block]:
        """Assigns this exact address or prefix. Fails if another ENI has it."""
        blocks = frozenset([block])
        self._change("AssignPrivateIpAddresses", NetworkInterfaceId=eni_id, **_by_name(blocks))
        return blocks

    @reading("AssignIpv6Addresses")
    def assign_prefix6(self, eni_id: str, wanted: IPv6Network | None) -> IPv6Network:
        what = {"Ipv6Prefixes": [str(wanted)]} if wanted else {"Ipv6PrefixCount": 1}
        reply = self._change("AssignIpv6Addresses", NetworkInterfaceId=eni_id, **what)
        return wanted or IPv6Network(reply["AssignedIpv6Prefixes"][0])

    def unassign(self, eni_id: str, blocks: frozenset[Block]) -> None:
        self._change("UnassignPrivateIpAddresses", NetworkInterfaceId=eni_id, **_by_name(blocks))

    @reading("CreateNetworkInterface")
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
        tags = self._owner_tag(tags) | tags
        reply = self.client.call(
            "CreateNetworkInterface",
            SubnetId=subnet_id or self._instance.subnet.id,
            Description=DESCRIPTION + self._instance.id,
            Groups=sorted(groups or self._groups),
            ClientToken=token,
            TagSpecifications=[{"ResourceType": "network-interface", "Tags": _listed(tags)}],
            **({"ConnectionTrackingSpecification": self._timeouts} if self._timeouts else {}),
            **(_by_count(count, prefixes) if count else {}),
        )
        eni = self._eni(reply["NetworkInterface"])
        if eni.ownership is not Ownership.CREATED or eni.pool != pool:
            raise ValueError("it does not describe the ENI that was asked for")
        return eni

    def missing_tags(self, eni_id: str) -> dict[str, str]:
        """Our tags that the last Describe did not show on this ENI."""
        if (found := self._found_tags.get(eni_id)) is None:
            return {}  # it was created since, with its tags
        wanted = self._owner_tag(found | self._tags) | self._tags
        return {key: value for key, value in wanted.items() if found.get(key) != value}

    def tag(self, eni_id: str) -> None:
        """Sends all our tags, since the IAM policy requires those of cluster and instance."""
        tags = self._tags | self.missing_tags(eni_id)
        self._change("CreateTags", Resources=[eni_id], Tags=_listed(tags))
        self._found_tags.get(eni_id, {}).update(tags)

    def set_groups(self, eni_id: str, groups: frozenset[str]) -> None:
        self._change(
            "ModifyNetworkInterfaceAttribute", NetworkInterfaceId=eni_id, Groups=sorted(groups)
        )

    @reading("AttachNetworkInterface")
    def attach(self, eni_id: str, place: Place) -> Attachment:
        # Without the card, EC2 refuses a device index that is in use on any card.
        reply = self.client.call(
            "AttachNetworkInterface",
            NetworkInterfaceId=eni_id,
            InstanceId=self._instance.id,
            DeviceIndex=place.device,
            NetworkCardIndex=place.card,
            **self._ena_express,
        )
        return Attachment(text(reply, "AttachmentId"), place)

    def set_delete_on_termination(self, eni_id: str, attachment: Attachment) -> None:
        """Makes EC2 delete the ENI when the instance terminates."""
        self._change(
            "ModifyNetworkInterfaceAttribute",
            NetworkInterfaceId=eni_id,
            Attachment={"AttachmentId": attachment.id, "DeleteOnTermination": True},
        )

    def detach(self, attachment: Attachment) -> None:
        self._change("DetachNetworkInterface", AttachmentId=attachment.id)

    def delete(self, eni_id: str) -> None:
        self._change("DeleteNetworkInterface", NetworkInterfaceId=eni_id)

    @reading("DescribeSubnets")
    def subnets(self) -> list[model.SubnetInfo]:
        found = [
            model.SubnetInfo(
                Subnet(text(described, "SubnetId"), _cidr(described)),
                text(described, "AvailabilityZone"),
                described["AvailableIpAddressCount"] if described.get("CidrBlock") else 0,
                tags_of(described),
                ipv6=bool(described.get("Ipv6CidrBlockAssociationSet")),
            )
            for described in self.client.describe("Subnets", {"vpc-id": self._instance.vpc_id})
        ]
        self._subnets |= {info.subnet.id: info.subnet for info in found}
        return found

    @reading("DescribeVpcPeeringConnections")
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

    @reading("DescribeNetworkInterfaces")
    def leaked(self, now: datetime) -> list[str]:
        """The IDs of ENIs that other nodes of this cluster have left detached."""
        vpc_id = self._instance.vpc_id
        filters = {"status": "available", "vpc-id": vpc_id, "tag-key": model.INSTANCE_TAG}
        if self._cluster:
            filters[f"tag:{model.CLUSTER_TAG}"] = self._cluster
        return [
            text(described, "NetworkInterfaceId")
            for described in self.client.describe("NetworkInterfaces", filters)
            if tags_of(described).get(model.CLUSTER_TAG, "") == self._cluster
            and tags_of(described)[model.INSTANCE_TAG] != self._instance.id
            and not descriptions.why_spared(described, now)
        ]

    def _change(self, action: str, **parameters: Any) -> dict[str, Any]:
        """For a reply that has nothing else to check: a proxy's page can be well-formed XML too."""
        reply = self.client.call(action, **parameters)
        with reading(action):
            text(reply["ResponseMetadata"], "RequestId")
        return reply

    def _described(self, filters: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        found = self.client.describe("NetworkInterfaces", filters)
        return {text(e, "NetworkInterfaceId"): e for e in found if not descriptions.is_branch(e)}

    def _primary_in(self, found: Mapping[str, dict[str, Any]]) -> dict[str, Any] | None:
        return next((e for e in found.values() if descriptions.is_primary(e, self._instance)), None)

    def _owner_tag(self, others: Mapping[str, str]) -> dict[str, str]:
        """It is left out where the other tags fill the ENI."""
        fits = len({*others, model.OWNER_TAG}) <= _MOST_TAGS
        return {model.OWNER_TAG: model.OWNER} if self._cluster and fits else {}

    def _eni(self, described: dict[str, Any]) -> Eni:
        ownership = descriptions.ownership_of(described, self._instance, self.all_cards)
        address = (
            IPv4Address(described["PrivateIpAddress"]) if "PrivateIpAddress" in described else None
        )
        used = ownership is not Ownership.UNMANAGED
        if used and ("PrivateIpAddress" in described) != bool(described.get("PrivateIpAddresses")):
            raise KeyError("PrivateIpAddresses")
        subnet = self._subnet(described, address, ownership)
        if used and subnet.cidr and not address:
            raise KeyError("PrivateIpAddress")
        return Eni(
            id=text(described, "NetworkInterfaceId"),
            mac=text(described, "MacAddress").lower(),
            subnet=subnet,
            address=address,
            blocks=descriptions.blocks_of(described),
            ownership=ownership,
            attachment=descriptions.attachment_of(described),
            groups=descriptions.groups_of(described),
            pool=descriptions.pool_of(described),
            prefixes6=frozenset(
                IPv6Network(p["Ipv6Prefix"]) for p in described.get("Ipv6Prefixes", ())
            ),
            primary=descriptions.is_primary(described, self._instance),
            kind=described.get("InterfaceType") or "interface",
        )

    def _subnet(
        self, described: dict[str, Any], address: IPv4Address | None, ownership: Ownership
    ) -> Subnet:
        subnet_id = text(described, "SubnetId")
        if subnet_id not in self._subnets:
            if address is None:
                return Subnet(subnet_id, None)
            if ownership is Ownership.UNMANAGED:
                return Subnet(subnet_id, IPv4Network(address))  # we never use this ENI's subnet
            try:
                cidr: IPv4Network | None = self._cidr_of(subnet_id)
            except Ec2Error as error:
                if not self._subnet_by_mac:
                    raise
                try:
                    cidr = self._subnet_by_mac(described["MacAddress"].lower()).cidr
                except MetadataError:
                    unused = ownership is Ownership.UNTAGGED or not described.get("Attachment")
                    if unused and not error.transient:
                        return Subnet(subnet_id, IPv4Network(address))
                    raise error from None
            self._subnets[subnet_id] = Subnet(subnet_id, cidr)
        return self._subnets[subnet_id]

    @reading("DescribeSubnets")
    def _cidr_of(self, subnet_id: str) -> IPv4Network:
        reply = self.client.call("DescribeSubnets", SubnetIds=[subnet_id])
        return IPv4Network(reply["Subnets"][0]["CidrBlock"])


def _cidr(subnet: dict[str, Any]) -> IPv4Network | None:
    return None if subnet.get("Ipv6Native") else IPv4Network(subnet["CidrBlock"])


def _listed(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def _by_count(count: int, prefixes: bool) -> dict[str, Any]:
    return {"Ipv4PrefixCount" if prefixes else "SecondaryPrivateIpAddressCount": count}


def _by_name(blocks: frozenset[Block]) -> dict[str, Any]:
    names = {
        "PrivateIpAddresses": [str(b.network_address) for b in blocks if not model.is_prefix(b)],
        "Ipv4Prefixes": [str(block) for block in blocks if model.is_prefix(block)],
    }
    return {key: sorted(values) for key, values in names.items() if values}
