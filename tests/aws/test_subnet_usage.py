"""What `ipamctl subnets` counts in a subnet with CIDR reservations."""

import pytest

from ipamd.aws import subnet_usage
from ipamd.aws.account import Account


@pytest.mark.parametrize("counted", [False, True])
def test_reservations_are_shown_whether_or_not_ec2_counts_them_as_free(
    region, monkeypatch, counted
):
    vpc = region.instance.vpc_id
    subnet = region.admin("CreateSubnet", VpcId=vpc, CidrBlock="10.0.9.0/26")["Subnet"]["SubnetId"]
    for cidr, kind in (("10.0.9.16/28", "prefix"), ("10.0.9.32/29", "explicit")):
        region.admin(
            "CreateSubnetCidrReservation", SubnetId=subnet, Cidr=cidr, ReservationType=kind
        )
    if counted:
        region.cloud.fault("count-reserved")
    monkeypatch.setenv("AWS_EC2_ENDPOINT", region.ec2_url)
    _, usage = subnet_usage.of_cluster(Account("us-east-1", False), "blue", vpc)
    assert (usage.free, usage.reserved, usage.free_prefixes) == (59 if counted else 35, 24, 1)
    assert [each.name for each in usage.holders] == ["CIDR reservations, unused"] * (not counted)
