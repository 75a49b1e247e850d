"""The generated policy, enforced by the lab: enough for the real daemon, and no more."""

import json

import pytest

from ipamd import config
from ipamd.aws import iam, permissions
from ipamd.aws.ec2 import ACTIONS, FEATURE_ACTIONS
from ipamd.errors import Ec2Error, Problem
from ipamd.model import CLUSTER_TAG, CREATED_TAG, INSTANCE_TAG, OWNER, OWNER_TAG, POOL_TAG
from tests.nodes import eventually

DENIED, ALLOWED = "UnauthorizedOperation", "allowed"
IPV6, PEERS = "AssignIpv6Addresses", "DescribeVpcPeeringConnections"
READS = {"DescribeInstanceTypes", "DescribeNetworkInterfaces", "DescribeSubnets"}
USUAL, TAGS = set(ACTIONS), {"CreateTags"}
# Makes calls with a node's own credentials, and prints how each went.
CALLER = """
import json, sys
import boto3, botocore
client = boto3.client("ec2", "us-east-1")
for action, parameters in json.load(sys.stdin):
    try:
        getattr(client, botocore.xform_name(action))(**parameters)
        print("allowed")
    except botocore.exceptions.ClientError as error:
        print(error.response["Error"]["Code"])
"""


def listed(tags):
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def creation(node, tags, **more):
    specification = {"ResourceType": "network-interface", "Tags": listed(tags)}
    return {"SubnetId": node.enis()[0]["SubnetId"], "TagSpecifications": [specification]} | more


def enrol(node, cluster, scope="cluster"):
    tags = listed(iam.required_tags(cluster, node.instance_id, scope))
    node.lab.ec2("CreateTags", Resources=[node.instance_id, node.primary_eni], Tags=tags)


def enforce(node, scope, **features):
    vpc = node.enis()[0]["VpcId"]
    node.lab.set_policy(iam.policy("blue", vpc, scope, iam.Features(**features)))


def made_by(node, cluster, attached=True):
    """An ENI as that node's daemon would have made it long ago: its ID and its attachment's."""
    tags = {
        CLUSTER_TAG: cluster,
        INSTANCE_TAG: node.instance_id,
        CREATED_TAG: "2020-01-01T00:00:00Z",
    }
    params = creation(node, tags, Description=f"aws-K8S-{node.instance_id}")
    eni = node.lab.ec2("CreateNetworkInterface", **params)["NetworkInterface"]["NetworkInterfaceId"]
    if not attached:
        return eni, None
    where = {"InstanceId": node.instance_id, "DeviceIndex": 1}
    reply = node.lab.ec2("AttachNetworkInterface", NetworkInterfaceId=eni, **where)
    return eni, reply["AttachmentId"]


def outcomes(node, *calls):
    done = node.run("python", "-c", CALLER, input=json.dumps(calls))
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def actions(scope="cluster", **features):
    statements = iam.policy("blue", "vpc-0a1b2c3d", scope, iam.Features(**features))["Statement"]
    return {action.removeprefix("ec2:") for each in statements for action in each["Action"]}


@pytest.mark.parametrize("scope", ["cluster", "node"])
@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({}, USUAL),
        ({"pools": True}, USUAL),
        ({"peered_vpcs": True}, USUAL | {PEERS}),
        ({"families": (4, 6)}, USUAL | {IPV6}),
        ({"families": (4, 6), "peered_vpcs": True}, USUAL | {*FEATURE_ACTIONS}),
        ({"families": (6,)}, READS | TAGS | {IPV6}),
        ({"families": (6,), "pools": True}, USUAL | {IPV6}),
        ({"families": (4, 6), "pools": True, "changes_ec2": False}, READS),
        ({"peered_vpcs": True, "changes_ec2": False}, READS | {PEERS}),
        ({"families": (4, 6), "calls_ec2": False}, set()),
    ],
)
def test_the_policy_names_just_the_actions_of_the_features_in_use(scope, features, expected):
    assert actions(scope, **features) == expected


@pytest.mark.parametrize(("scope", "neighbours"), [("cluster", ALLOWED), ("node", DENIED)])
def test_in_ipv6_alone_a_node_only_gets_prefixes_within_its_scope(launch, scope, neighbours):
    clusters = {launch(start=False): cluster for cluster in ("blue", "blue", "green")}
    for each, cluster in clusters.items():
        enrol(each, cluster, scope)
    node = next(iter(clusters))
    enforce(node, scope, families=(6,))
    own = {CLUSTER_TAG: "blue", INSTANCE_TAG: node.instance_id}
    one = {"NetworkInterfaceId": node.primary_eni, "SecondaryPrivateIpAddressCount": 1}
    assert outcomes(
        node,
        *((IPV6, {"NetworkInterfaceId": n.primary_eni, "Ipv6PrefixCount": 1}) for n in clusters),
        ("AssignPrivateIpAddresses", one),
        ("CreateNetworkInterface", creation(node, own)),
    ) == [ALLOWED, neighbours, DENIED, DENIED, DENIED]


def test_in_ipv6_alone_the_daemon_meets_no_refusal(launch):
    node = launch(start=False, CLUSTER_NAME="blue", ENABLE_IPv4="false", ENABLE_IPv6="true")
    enrol(node, "blue", "node")
    enforce(node, "node", families=(6,), peered_vpcs=True)
    node.start(IPAMD_EXCLUDE_SNAT_PEERED_VPCS="true")
    assert node.add("web")["web"].version == 6
    eventually(lambda: {call["action"] for call in node.calls()} == READS | TAGS | {IPV6, PEERS})
    assert DENIED not in {call["error"] for call in node.calls()}


def test_a_node_may_create_an_eni_with_its_pools_tag(launch):
    node = launch(start=False)
    enforce(node, "node", pools=True)
    tags = {CLUSTER_TAG: "blue", INSTANCE_TAG: node.instance_id, POOL_TAG: "web"}
    assert outcomes(node, ("CreateNetworkInterface", creation(node, tags))) == [ALLOWED]


@pytest.mark.parametrize("name", ["*", "a?", "${aws:userid}", "a\nb", 'a"', "", " ", "x" * 257])
def test_no_wildcard_or_variable_gets_into_the_policy(name):
    with pytest.raises(Problem, match="not a cluster name"):
        iam.policy(name, "vpc-0a1b2c3d")
    with pytest.raises(Problem, match="not a VPC"):
        iam.policy("blue", f"vpc-0a1b2c3{name}")


@pytest.mark.parametrize("scope", ["cluster", "node"])
def test_the_daemon_grows_and_shrinks_and_needs_every_action(launch, scope):
    node = launch(start=False, CLUSTER_NAME="blue", ADDITIONAL_ENI_TAGS='{"team": "web"}')
    enrol(node, "blue", scope)
    enforce(node, scope)
    node.start(MINIMUM_IP_TARGET=6)
    node.settle(enis=2, held=6)
    address = node.add("web")["web"]
    assert node.reachable("web", address)
    node.restart(MINIMUM_IP_TARGET=1)
    node.settle(enis=1, held=1, seconds=120)
    assert {call["action"] for call in node.calls()} == USUAL
    assert DENIED not in {call["error"] for call in node.calls()}


def test_the_daemon_sweeps_what_another_node_of_its_cluster_leaked(launch):
    node, dead = launch(start=False, CLUSTER_NAME="blue"), launch(start=False)
    made_by(dead, "blue", attached=False)
    enrol(node, "blue")
    enforce(node, "cluster")
    node.start(IPAMD_LEAK_SWEEP_PERIOD=1)
    eventually(lambda: not dead.tagged_enis(), every=0.3)


def test_with_an_untagged_primary_eni_pods_go_to_the_nodes_own_enis(lab, launch):
    node = launch(start=False, CLUSTER_NAME="blue")
    enrol(node, "blue", "cluster")  # all that a launch template can do
    enforce(node, "node")
    node.start()
    address = node.add("web")["web"]
    assert node.held()[address] == 1
    assert node.reachable("web", address)


@pytest.mark.parametrize(("scope", "neighbours"), [("cluster", ALLOWED), ("node", DENIED)])
def test_a_node_detaches_only_within_its_scope(launch, scope, neighbours):
    clusters = {launch(start=False): cluster for cluster in ("blue", "blue", "green")}
    for each, cluster in clusters.items():
        enrol(each, cluster, scope)
    enis = [made_by(each, cluster) for each, cluster in clusters.items()]
    node = next(iter(clusters))
    enforce(node, scope)
    one = {"SecondaryPrivateIpAddressCount": 1}
    assert (
        outcomes(
            node,
            *(("AssignPrivateIpAddresses", {"NetworkInterfaceId": eni, **one}) for eni, _ in enis),
            *(("DetachNetworkInterface", {"AttachmentId": attachment}) for _, attachment in enis),
            *(("DeleteNetworkInterface", {"NetworkInterfaceId": eni}) for eni, _ in enis),
        )
        == [ALLOWED, neighbours, DENIED] * 3
    )
    assert [len(each.enis()) for each in clusters] == [1, 1 + (neighbours == DENIED), 2]


@pytest.mark.parametrize("scope", ["cluster", "node"])
def test_a_node_cannot_tag_or_create_its_way_round(lab, launch, scope):
    node, other = launch(start=False), launch(start=False)
    enrol(node, "blue", scope)
    enrol(other, "green" if scope == "cluster" else "blue", scope)
    mine, _ = made_by(node, "blue", attached=False)
    theirs, _ = made_by(other, "green" if scope == "cluster" else "blue", attached=False)
    [peer] = lab.ec2("DescribeVpcs", Filters=[{"Name": "cidr", "Values": ["10.1.0.0/16"]}])["Vpcs"]
    abroad = lab.ec2("CreateSubnet", VpcId=peer["VpcId"], CidrBlock="10.1.99.0/24")["Subnet"]
    enforce(node, scope)
    own = {CLUSTER_TAG: "blue", INSTANCE_TAG: node.instance_id}
    forged = {CLUSTER_TAG: "green"} if scope == "cluster" else {INSTANCE_TAG: other.instance_id}
    in_peer = [{"Name": "vpc-id", "Values": [peer["VpcId"]]}]
    group = lab.ec2("DescribeSecurityGroups", Filters=in_peer)["SecurityGroups"][0]["GroupId"]

    def attach(eni, to):
        where = {"InstanceId": to.instance_id, "DeviceIndex": 1}
        return "AttachNetworkInterface", {"NetworkInterfaceId": eni, **where}

    refused = [
        ("CreateTags", {"Resources": [theirs], "Tags": listed(own)}),
        ("CreateTags", {"Resources": [other.instance_id], "Tags": listed(own)}),
        ("CreateTags", {"Resources": [mine], "Tags": listed(forged)}),
        ("CreateTags", {"Resources": [mine], "Tags": listed(own | forged)}),
        ("DeleteTags", {"Resources": [theirs]}),
        ("CreateNetworkInterface", {"SubnetId": node.enis()[0]["SubnetId"]}),
        ("CreateNetworkInterface", creation(node, own | forged)),
        ("CreateNetworkInterface", creation(node, own, SubnetId=abroad["SubnetId"])),
        ("ModifyNetworkInterfaceAttribute", {"NetworkInterfaceId": mine, "Groups": [group]}),
        attach(theirs, node),
        attach(mine, other),
    ]
    allowed = [("CreateNetworkInterface", creation(node, own)), attach(mine, node)]
    found = outcomes(node, *refused, *allowed)
    lab.ec2("DeleteSubnet", SubnetId=abroad["SubnetId"])
    assert found == [DENIED] * len(refused) + [ALLOWED] * len(allowed)


@pytest.mark.parametrize("scope", ["cluster", "node"])
def test_only_the_rollback_policy_allows_what_upstream_calls_at_start(region, scope):
    node, primary = region.instance_id, region.primary
    other = region.cloud.launch("t3.small")
    region.admin("CreateTags", Resources=[other.eni_id], Tags=listed({CLUSTER_TAG: "green"}))
    own = iam.required_tags("blue", node, scope)
    region.admin("CreateTags", Resources=[node, primary], Tags=listed(own))
    missing = {OWNER_TAG: OWNER} | ({} if INSTANCE_TAG in own else {INSTANCE_TAG: node})
    forged = {CLUSTER_TAG: "green"} if scope == "cluster" else {INSTANCE_TAG: other.instance_id}

    def allowed(action, **parameters):
        with pytest.raises(Ec2Error) as caught:
            region.client.call(action, DryRun=True, **parameters)
        return caught.value.code == "DryRunOperation"

    for rollback in (False, True):
        features = iam.Features(rollback=rollback)
        region.cloud.set_policy(iam.policy("blue", region.instance.vpc_id, scope, features))
        assert allowed("CreateTags", Resources=[primary], Tags=listed(missing)) == rollback
        assert allowed("DescribeInstances", InstanceIds=[node]) == rollback
        assert not allowed("CreateTags", Resources=[primary], Tags=listed(own | forged))
        assert not allowed("CreateTags", Resources=[other.eni_id], Tags=listed(own))
    untagged = region.attach_new(1)
    assert allowed("CreateTags", Resources=[untagged], Tags=listed(own)) == (scope == "cluster")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, USUAL),
        ({"ENABLE_IPv6": "true", "IPAMD_EXCLUDE_SNAT_PEERED_VPCS": "true"}, USUAL | {IPV6, PEERS}),
        ({"ENABLE_IPv6": "true", "ENABLE_IPv4": "false"}, READS | {IPV6}),
        ({"DISABLE_NETWORK_RESOURCE_PROVISIONING": "true"}, READS),
    ],
)
def test_doctor_asks_only_for_the_actions_that_the_settings_need(region, env, expected):
    settings, node = config.load(env | {"CLUSTER_NAME": "blue"}), region.instance_id
    region.admin("CreateTags", Resources=[node, region.primary], Tags=listed({CLUSTER_TAG: "blue"}))
    features = iam.Features.of(settings)
    region.cloud.set_policy(iam.policy("blue", region.instance.vpc_id, features=features))
    before, enis = region.enis(), region.ec2().describe_enis(True)
    found = permissions.probe(region.client, settings, region.instance, enis)
    assert (set(found.allowed), found.denied, found.unknown) == (expected - TAGS, {}, {})
    assert region.enis() == before
