"""Subnets and security groups that a test adds to the lab's VPC, and that go when it ends."""

import secrets
from contextlib import ExitStack
from ipaddress import IPv4Network, IPv6Network

from ipamd.lab.cloud.model import VPC_CIDR, ZONE

SECONDARY_CIDR = IPv4Network("100.64.0.0/16")


def permission(peers, protocol="-1", ports=None):
    """An entry of IpPermissions, for group IDs and CIDRs of either family."""
    peers = [str(peer) for peer in peers]
    return {
        "IpProtocol": protocol,
        **({"FromPort": ports[0], "ToPort": ports[1]} if ports else {}),
        "UserIdGroupPairs": [{"GroupId": peer} for peer in peers if peer.startswith("sg-")],
        "IpRanges": [{"CidrIp": peer} for peer in peers if "." in peer],
        "Ipv6Ranges": [{"CidrIpv6": peer} for peer in peers if ":" in peer],
    }


class Vpc(ExitStack):
    def __init__(self, lab):
        super().__init__()
        self._ec2 = lab.ec2

    @property
    def id(self):
        return self._describe()["VpcId"]

    def subnet(self, size=24, tags=None, zone=ZONE, secondary=False):
        vpc = self._describe()
        blocks = [
            each["CidrBlock"]
            for each in vpc["CidrBlockAssociationSet"]
            if each["CidrBlockState"]["State"] == "associated"
        ]
        if secondary and str(SECONDARY_CIDR) not in blocks:
            added = self._ec2("AssociateVpcCidrBlock", VpcId=self.id, CidrBlock=str(SECONDARY_CIDR))
            association = added["CidrBlockAssociation"]["AssociationId"]
            self.callback(self._disassociate, association)
        others = self._ec2("DescribeSubnets", Filters=_where("vpc-id", self.id))["Subnets"]
        used = [IPv4Network(other["CidrBlock"]) for other in others if other.get("CidrBlock")]
        used6 = [block for other in others for block in _ipv6_blocks(other)]
        # From the top, clear of the low blocks that tests name themselves.
        cidr = _last_free(SECONDARY_CIDR if secondary else VPC_CIDR, size, used)
        listed = [{"Key": key, "Value": value} for key, value in (tags or {}).items()]
        made = self._ec2(
            "CreateSubnet",
            VpcId=self.id,
            AvailabilityZone=zone,
            CidrBlock=str(cidr),
            Ipv6CidrBlock=str(_last_free(_ipv6_blocks(vpc)[0], 64, used6)),
            TagSpecifications=[{"ResourceType": "subnet", "Tags": listed}] if listed else [],
        )["Subnet"]["SubnetId"]
        self.callback(self._delete_subnet, made)
        return made, cidr

    def group(self, admits=()):
        name = f"test-{secrets.token_hex(4)}"
        made = self._ec2("CreateSecurityGroup", VpcId=self.id, GroupName=name, Description=name)
        if admits:
            rules = [permission(admits)]
            self._ec2("AuthorizeSecurityGroupIngress", GroupId=made["GroupId"], IpPermissions=rules)
        self.callback(self._delete_group, made["GroupId"])
        return made["GroupId"]

    def _describe(self):
        return self._ec2("DescribeVpcs", Filters=_where("cidr", str(VPC_CIDR)))["Vpcs"][0]

    def _delete_subnet(self, subnet):
        for found in self._ec2("DescribeSubnets", Filters=_where("subnet-id", subnet))["Subnets"]:
            if tags := found.get("Tags"):
                self._ec2("DeleteTags", Resources=[subnet], Tags=tags)
            if self._vacate("subnet-id", subnet):
                self._ec2("DeleteSubnet", SubnetId=subnet)

    def _disassociate(self, association):
        subnets = self._ec2("DescribeSubnets", Filters=_where("vpc-id", self.id))["Subnets"]
        if not any(
            IPv4Network(each["CidrBlock"]).overlaps(SECONDARY_CIDR)
            for each in subnets
            if each.get("CidrBlock")
        ):
            self._ec2("DisassociateVpcCidrBlock", AssociationId=association)

    def _delete_group(self, group):
        groups = self._ec2("DescribeSecurityGroups")["SecurityGroups"]
        others = [each for each in groups if each["GroupId"] != group]
        exists, is_named = len(others) < len(groups), group in str(others)
        if exists and not is_named and self._vacate("group-id", group):
            self._ec2("DeleteSecurityGroup", GroupId=group)

    def _vacate(self, name, value):
        """Deletes the loose ENIs that match. False if a node that outlives the test has one."""
        found = self._ec2("DescribeNetworkInterfaces", Filters=_where(name, value))
        loose = [eni for eni in found["NetworkInterfaces"] if "Attachment" not in eni]
        for eni in loose:
            self._ec2("DeleteNetworkInterface", NetworkInterfaceId=eni["NetworkInterfaceId"])
        return len(loose) == len(found["NetworkInterfaces"])


def _where(name, value):
    return [{"Name": name, "Values": [value]}]


def _ipv6_blocks(resource):
    associations = resource.get("Ipv6CidrBlockAssociationSet", ())
    return [IPv6Network(each["Ipv6CidrBlock"]) for each in associations]


def _last_free(block, length, used):
    candidates = reversed(list(block.subnets(new_prefix=length)))
    return next(each for each in candidates if not any(map(each.overlaps, used)))
