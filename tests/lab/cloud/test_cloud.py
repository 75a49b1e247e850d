"""What the rest of the lab relies on: the layout, the administrator, the counts, the servers."""

import json
import subprocess
import sys
import time

import pytest
from botocore.exceptions import BotoCoreError

from ipamd.errors import Problem
from ipamd.lab.cloud import Cloud


def test_the_table_of_faults_is_read_without_loading_moto_or_botocore():
    script = (
        "import sys, ipamd.lab.cloud.faults; from ipamd.lab.cloud import Port; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"moto", "botocore"} & set(loaded)


def test_the_vpc_has_an_active_peering(site):
    (peering,) = site.ec2.describe_vpc_peering_connections()["VpcPeeringConnections"]
    assert peering["Status"]["Code"] == "active"
    assert peering["RequesterVpcInfo"]["VpcId"] == site.vpc
    assert peering["AccepterVpcInfo"]["CidrBlock"] == "10.1.0.0/16"


@pytest.mark.parametrize("size", [15, 29])
def test_a_subnet_size_that_ec2_lacks_is_refused(size):
    with pytest.raises(Problem, match="16 to 28"):
        Cloud(size, "none", print)


def test_an_unknown_instance_type_is_refused_with_the_nearest(site):
    with pytest.raises(Problem, match=r"nearest are .*m5\.large"):
        site.cloud.launch("m5.lage")


def test_a_full_subnet_takes_an_instance_only_when_another_has_gone(new_site):
    site = new_site(subnet_size=28)
    site.cloud.fault("subnet-full")
    with pytest.raises(Problem, match="no free address"):
        site.cloud.launch("t3.small")
    site.cloud.fault("terminate", instance=site.instance)
    port = site.cloud.launch("t3.small")
    assert port.primary_address == site.primary.primary_address
    assert site.ports == {port.eni_id: port}


def test_the_administrator_is_exempt_from_faults_policy_and_counting(site):
    site.cloud.fault("outage")
    site.cloud.set_policy({"Statement": {"Effect": "Deny", "Action": "*", "Resource": "*"}})
    assert site.instance in json.dumps(site.cloud.admin("DescribeInstances", {}))
    assert site.cloud.calls() == {}


def test_the_administrators_mistakes_are_named(site):
    for action, params, message in [
        ("DescribeSubnet", {}, "nearest are DescribeSubnets"),
        ("DescribeSubnets", {"Ids": []}, 'Unknown parameter in input: "Ids"'),
        ("DescribeSubnets", {"SubnetIds": ["subnet-1"]}, "InvalidSubnetID.NotFound"),
        ("CreateSubnet", {"VpcId": site.vpc, "CidrBlock": "10.0.9.0/30"}, "InvalidSubnet.Range"),
        ("DescribeByoipCidrs", {"MaxResults": 5}, "UnsupportedOperation"),
    ]:
        with pytest.raises(Problem, match=message):
            site.cloud.admin(action, params)


def test_calls_are_counted_and_logged_whatever_their_result(site, refused):
    start = time.monotonic()
    site.assign(1)
    with refused("PrivateIpAddressLimitExceeded"):
        site.assign(9)
    site.cloud.fault("throttle")
    with refused("RequestLimitExceeded"):
        site.find()
    assert site.cloud.calls() == {"AssignPrivateIpAddresses": 2, "DescribeNetworkInterfaces": 1}
    log = site.cloud.log()
    assert [e["error"] for e in log] == [
        None,
        "PrivateIpAddressLimitExceeded",
        "RequestLimitExceeded",
    ]
    assert all(
        e["instance"] == site.instance and start < e["start"] < time.monotonic() for e in log
    )
    site.cloud.reset_calls()
    assert (site.cloud.calls(), site.cloud.log()) == ({}, [])


def test_a_malformed_request_gets_an_ec2_error(site):
    for form, code in [
        ("", "InvalidAction"),
        ("Action=DeleteNetworkInterface", "MissingParameter"),
        ("Action=DescribeNetworkInterfaces&MaxResults=many", "InvalidParameterValue"),
    ]:
        status, xml = site.http("POST", site.ec2_url, body=form)
        assert status == 400
        assert f"<Code>{code}</Code>" in xml


def test_a_port_in_use_is_a_problem(site):
    with pytest.raises(Problem, match="cannot listen"):
        site.cloud.serve("127.0.0.1", int(site.ec2_url.rpartition(":")[2]))


def test_a_closed_cloud_answers_nobody_even_on_an_open_connection(site):
    site.find()
    site.cloud.close()
    with pytest.raises(BotoCoreError):
        site.find()
