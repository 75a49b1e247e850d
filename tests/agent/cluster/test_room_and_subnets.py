"""What status and metrics say about room and subnets, after the node's pool has changed."""

import pytest

from tests.ctl.on_node import ipamctl
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

KEY = "k8s.amazonaws.com/eniConfig"


def test_room_is_the_pods_that_still_start_and_each_subnet_is_counted(join, admin, subnet):
    (old, _), (new, cidr), (unused, _) = subnet(), subnet(), subnet()
    for name, subnet_id in (("default", old), ("new", new), ("unused", unused)):
        admin.config(name, subnet_id)
    member = join(instance_type="t3.small", AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=True)
    node = member.node
    node.add("earlier")
    member.mark(labels={KEY: "new"})
    eventually(lambda: node.report()["pools"][0]["subnets"] == [new], 60)

    # One ENI is the primary, and the earlier pod keeps another. The third has three addresses.
    assert node.metric("ipamd_room_pods") == 3
    assert "room for 3 more pods, of 4" in ipamctl(node, "status").stdout
    assert all(address in cidr for address in node.add("a", "b", "c").values())
    assert "the node is full" in node.refused("d").text
    assert node.report()["pool"]["room"] == node.metric("ipamd_room_pods") == 0

    def counts_agree_with_ec2():
        listed = node.lab.ec2("DescribeSubnets", SubnetIds=[old, new])["Subnets"]
        free = {each["SubnetId"]: each["AvailableIpAddressCount"] for each in listed}
        return free == {id: node.metric("ipamd_subnet_free_addresses", subnet=id) for id in free}

    eventually(counts_agree_with_ec2, 60, 0.3)
    text = ipamctl(node, "status").stdout
    assert (old in text, new in text, unused in text) == (True, True, False)
