"""Which subnets discovery chooses."""

from ipaddress import IPv4Address, IPv4Network

import pytest

from ipamd import config
from ipamd.model import Instance, Subnet, SubnetInfo
from ipamd.pool import subnets

OWN, OTHER = (Subnet(f"subnet-{n}", IPv4Network(f"10.0.{n}.0/24")) for n in (0, 1))
NODE = Instance("i-1", "t", "r", "zone", "vpc-1", (), OWN, IPv4Address("10.0.0.9"), "mac", ())
CNI = {subnets.DISCOVERY_TAG: "1"}
BLUE, GREEN = ({subnets.CLUSTER_KEY + name: ""} for name in ("blue", "green"))


def resolved(tags_by_subnet, **env):
    settings = config.load(env)
    listed = [SubnetInfo(subnet, "zone", 9, tags, False) for subnet, tags in tags_by_subnet.items()]
    return subnets.resolve(subnets.from_settings(settings), listed, NODE, settings)


@pytest.mark.parametrize(
    ("cluster", "own", "other", "chosen"),
    [
        ("blue", {}, CNI | BLUE, (OWN, OTHER)),
        ("blue", {}, CNI | BLUE | GREEN, (OWN, OTHER)),
        ("blue", {}, CNI | GREEN, (OWN,)),
        ("blue", {}, BLUE, (OWN,)),
        ("blue", GREEN, CNI, (OWN, OTHER)),
        ("blue", CNI | GREEN, CNI, (OTHER,)),
        ("", {}, CNI | GREEN, (OWN, OTHER)),
    ],
)
def test_a_subnet_that_names_clusters_serves_only_those(cluster, own, other, chosen):
    assert resolved({OWN: own, OTHER: other}, CLUSTER_NAME=cluster).subnets == chosen


def test_a_node_in_another_clusters_subnet_is_told_which_tag_to_add():
    problem = resolved({OWN: CNI | GREEN}, CLUSTER_NAME="blue")
    assert "cni.networking.k8s.aws/cluster/blue" in problem.remedy


@pytest.mark.parametrize("discovery", ["true", "false"])
def test_the_nodes_subnet_is_used_although_ec2_does_not_list_it(discovery):
    assert resolved({OTHER: {}}, ENABLE_SUBNET_DISCOVERY=discovery).subnets == (OWN,)
