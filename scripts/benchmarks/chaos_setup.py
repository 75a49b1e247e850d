"""Sets up the chaos run: five subnets, and nodes with every kind of pool."""

from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Any

from ipamd.lab.client import Lab, Node
from ipamd.lab.cloud.model import PEER_CIDR, VPC_CIDR
from ipamd.lab.controller import Controller
from ipamd.model import ALL_NICS, NIC_CONFIG
from scripts.benchmarks import nodes
from scripts.benchmarks.chaos_cluster import Cluster

_DISCOVERED = IPv4Network("10.0.16.0/20")
_SECONDARY = IPv4Network("100.127.0.0/16")
_SEPARATE = IPv4Network("100.127.0.0/20")
_NAMED = {"pay": IPv4Network("100.127.16.0/20"), "web": IPv4Network("100.127.32.0/20")}
# Four ENIs of 14 addresses: one for each of three pools, and one for them to contend for.
_SHARED_TYPE = "m5.xlarge"
_TWO_CARDS = "c6in.32xlarge"
_NFTABLES = {"IPAMD_NAT_BACKEND": "nftables"}


@dataclass(frozen=True)
class Pool:
    subnets: frozenset[str]
    groups: frozenset[str]
    # One that an ENIConfig describes. With no pods it must hold no ENI.
    named: bool = False

    def has(self, eni: dict[str, Any]) -> bool:
        groups = {group["GroupId"] for group in eni["Groups"]}
        return eni["SubnetId"] in self.subnets and groups == self.groups


@dataclass(frozen=True)
class Expected:
    """Where a node's pods must get their addresses, and the most that it may hold with no pods."""

    pools: Mapping[str, Pool]  # by namespace
    idle_addresses: int
    idle_enis: int = 1
    families: tuple[int, ...] = (4,)
    cards: int = 1  # each pod asks for an interface on all of them

    @property
    def annotations(self) -> dict[str, str]:
        return {NIC_CONFIG: ALL_NICS} if self.cards > 1 else {}

    @property
    def subnets(self) -> list[str]:
        return sorted(subnet for pool in self.pools.values() for subnet in pool.subnets)


def build(lab: Lab, cluster: Cluster) -> dict[Node, Expected]:
    """Starts the nodes. The first two are for the long connections: one for each NAT back end."""
    first = lab.add_node(start_daemon=False)
    [primary] = nodes.attached(lab, first)
    vpc = primary["VpcId"]
    lab.ec2("AssociateVpcCidrBlock", VpcId=vpc, CidrBlock=str(_SECONDARY))
    discovered = _subnet(lab, vpc, _DISCOVERED, 1, "kubernetes.io/role/cni", "1")
    apart = _subnet(lab, vpc, _SEPARATE, 2, "pods", "apart")
    group = _group(lab, vpc, "apart")

    subnets = frozenset([primary["SubnetId"], discovered])
    groups = frozenset(each["GroupId"] for each in primary["Groups"])
    own = Pool(subnets, groups)
    plain = {"default": own}
    others = (
        ({"WARM_ENI_TARGET": "1"} | _NFTABLES, Expected(plain, 9)),
        ({"ENABLE_PREFIX_DELEGATION": "true", "WARM_PREFIX_TARGET": "1"}, Expected(plain, 16)),
        ({"ENABLE_IPv6": "true"} | _NFTABLES, Expected(plain, 5, families=(4, 6))),
        (
            {"IPAMD_SUBNET_TAGS": "pods=apart", "IPAMD_SECURITY_GROUPS": group},
            Expected({"default": Pool(frozenset([apart]), frozenset([group]))}, 5, idle_enis=2),
        ),
    )
    lab.daemon_start(first.name)
    expected = {first: Expected(plain, 5)} | {lab.add_node(env=env): its for env, its in others}
    # It has a trunk too, but no branch pod: most kernels that run this have no VLAN links.
    env = {"ENABLE_MULTI_NIC": "true", "ENABLE_POD_ENI": "true", "WARM_IP_TARGET": "2"}
    with_cards = lab.add_node(_TWO_CARDS, env)
    Controller(lambda action, params: lab.ec2(action, **params)).trunk(with_cards.instance_id)
    expected[with_cards] = Expected(plain, idle_addresses=3, idle_enis=3, cards=2)
    pools = {cluster.plain_namespace(): own} | _named_pools(lab, vpc, cluster)
    return expected | {
        cluster.join(_SHARED_TYPE, {"WARM_IP_TARGET": "2"} | _NFTABLES): Expected(pools, 2)
    }


def _named_pools(lab: Lab, vpc: str, cluster: Cluster) -> dict[str, Pool]:
    pools = {}
    for number, (name, cidr) in enumerate(_NAMED.items(), start=3):
        subnet, group = _subnet(lab, vpc, cidr, number, "pods", name), _group(lab, vpc, name)
        namespace = cluster.namespace_with_pool(name, subnet, group)
        pools[namespace] = Pool(frozenset([subnet]), frozenset([group]), named=True)
    return pools


def _subnet(lab: Lab, vpc: str, cidr: IPv4Network, number: int, key: str, value: str) -> str:
    [found] = lab.ec2("DescribeVpcs", VpcIds=[vpc])["Vpcs"]
    block = IPv6Network(found["Ipv6CidrBlockAssociationSet"][0]["Ipv6CidrBlock"])
    made = lab.ec2(
        "CreateSubnet",
        VpcId=vpc,
        CidrBlock=str(cidr),
        Ipv6CidrBlock=str(list(block.subnets(new_prefix=64))[number]),
        TagSpecifications=[{"ResourceType": "subnet", "Tags": [{"Key": key, "Value": value}]}],
    )
    return str(made["Subnet"]["SubnetId"])


def _group(lab: Lab, vpc: str, name: str) -> str:
    made = lab.ec2("CreateSecurityGroup", VpcId=vpc, GroupName=name, Description=f"Pods: {name}")
    ranges = [{"CidrIp": str(cidr)} for cidr in (VPC_CIDR, PEER_CIDR)]
    rules = [{"IpProtocol": "-1", "IpRanges": ranges}]
    lab.ec2("AuthorizeSecurityGroupIngress", GroupId=made["GroupId"], IpPermissions=rules)
    return str(made["GroupId"])
