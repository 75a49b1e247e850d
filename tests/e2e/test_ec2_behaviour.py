"""What real EC2 and amazon-vpc-cni-k8s do, and a node must cope with or do too."""

from ipamd.aws import iam
from ipamd.model import CLUSTER_TAG, INSTANCE_TAG, OWNER_TAG
from tests.aws.test_iam import enrol
from tests.ctl.on_node import doctor, named
from tests.nodes import eventually

MODIFY = "ModifyNetworkInterfaceAttribute"


def groups_of(node):
    return [[group["GroupId"] for group in eni["Groups"]] for eni in node.enis()]


def set_groups(node, *groups):
    change = {"NetworkInterfaceId": node.primary_eni, "Groups": list(groups)}
    node.lab.ec2(MODIFY, **change)


def test_the_primarys_groups_reach_the_other_enis_through_stale_and_failed_calls(launch, group):
    node = launch(WARM_IP_TARGET=1)
    _, far = node.on_both_enis()
    node.settle(enis=2)
    [[before], _] = groups_of(node)
    node.fault("stale-describe", seconds=60, count=1)
    node.fault("throttle", action=MODIFY, count=1)
    set_groups(node, closed := group())
    eventually(lambda: groups_of(node) == [[closed]] * 2, 60, every=0.2)
    assert not node.reachable("far", far, timeout=0.3)

    node.stop()
    set_groups(node, before)
    node.start()
    eventually(lambda: node.reachable("far", far, timeout=0.3))


def test_stored_groups_are_not_copied_before_ec2_has_confirmed_them(launch, group):
    node = launch(MINIMUM_IP_TARGET=4)
    node.settle(enis=2, held=4)
    [[before], _] = groups_of(node)
    node.stop()
    node.fault("deny", action=MODIFY)
    set_groups(node, group())
    node.start()
    eventually(lambda: "cannot update the security groups" in node.log())
    node.stop()

    node.lab.clear_faults()
    set_groups(node, before)  # the operator undoes a mistake
    node.fault("throttle", action="DescribeNetworkInterfaces")
    calls = len(node.calls(MODIFY))
    node.start()
    node.add("web")
    assert (len(node.calls(MODIFY)), groups_of(node)) == (calls, [[before]] * 2)


def test_under_the_policy_of_release_1dd0728_pods_start_and_doctor_names_the_rest(launch, group):
    node = launch(start=False, CLUSTER_NAME="blue", WARM_IP_TARGET=1)
    enrol(node, "blue")
    today = iam.policy("blue", node.enis()[0]["VpcId"])
    added = ("SetGroupsOfTheVpc", "AddTagsToTaggedEnis")
    earlier = [each for each in today["Statement"] if each["Sid"] not in added]
    node.lab.set_policy(today | {"Statement": earlier})
    node.start()
    node.on_both_enis()
    node.settle(enis=2)
    assert len(node.calls("CreateTags")) == 1
    found = doctor(node)["findings"]
    assert named(found, "the node", "security groups")
    assert named(found, node.primary_eni, OWNER_TAG, "ec2:CreateTags")
    assert len(found) == 2

    node.lab.set_policy(today)
    node.stop()
    set_groups(node, other := group())
    node.start()
    eventually(lambda: groups_of(node) == [[other]] * 2)
    wanted = {CLUSTER_TAG, INSTANCE_TAG, OWNER_TAG}
    eventually(lambda: wanted == {tag["Key"] for tag in node.enis()[0]["TagSet"]})
    assert doctor(node)["findings"] == []


def test_a_fragmented_subnet_that_answers_vaguely_gives_single_addresses(launch, subnet):
    small, _ = subnet(26, {"tier": "vague"})
    node = launch(start=False, ENABLE_PREFIX_DELEGATION="true", IPAMD_SUBNET_TAGS="tier=vague")
    node.lab.fault("subnet-fragmented", subnet=small)
    node.fault("vague-shortage")
    node.start()
    pods = node.add(*"abcd")
    assert all(node.reachable(name, address) for name, address in pods.items())


def test_prefixes_come_from_a_reservation_that_the_subnets_count_leaves_out(lab, launch, subnet):
    small, cidr = subnet(26, {"tier": "reserved"})
    reserved = list(cidr.subnets(new_prefix=28))[1]
    lab.ec2(
        "CreateSubnetCidrReservation", SubnetId=small, Cidr=str(reserved), ReservationType="prefix"
    )
    lab.fault("subnet-full", subnet=small, leave=1)
    node = launch(ENABLE_PREFIX_DELEGATION="true", IPAMD_SUBNET_TAGS="tier=reserved")
    assert node.add("web")["web"] in reserved


def test_odd_replies_are_logged_once_and_the_daemon_recovers(launch):
    node = launch(start=False, WARM_IP_TARGET=1)
    forms = {
        "DescribeInstanceTypes": "missing",
        "DescribeNetworkInterfaces": "empty",
        "DescribeSubnets": "mistyped",
        "AssignPrivateIpAddresses": "missing",
        "CreateNetworkInterface": "html",
    }
    for action, form in forms.items():
        node.fault("malformed", action=action, form=form, count=2)
    node.start()
    pods = node.add(*"abcd")
    assert all(node.reachable(name, address) for name, address in pods.items())
    node.settle(enis=2)
    for action in forms:
        assert node.log().count(f"ec2:{action} got a reply of an unexpected form") <= 1
        assert node.metric("awscni_aws_api_error_count", api=action, error="MalformedReply") >= 1
    assert len(node.tagged_enis()) == 1


def test_an_unknown_error_that_keeps_coming_reaches_the_pod_and_doctor(launch):
    node = launch(WARM_IP_TARGET=3)
    node.settle(held=3)
    node.fault("error", action="CreateNetworkInterface", code="Novel", message="Not today.")
    node.add("a", "b", "c")
    assert "Novel (Not today.), again and again" in node.refused("d").text
    assert named(doctor(node)["findings"], "the node", "Novel")
    node.lab.clear_faults()
    eventually(lambda: not node.lab.pod_add(node.name, "e")[0].error, every=0.5)


def test_a_node_whose_primary_eni_is_device_1_and_whose_subnet_is_not_listed(launch):
    node = launch(start=False, WARM_IP_TARGET=1)
    node.fault("shift-primary")
    node.lab.fault("hide-subnet")
    node.start()
    pods = node.add_in_turn(4)
    assert [node.held()[address] for address in pods.values()] == [1, 1, 1, 2]
    assert all(node.reachable(name, address) for name, address in pods.items())
    assert {node.seen_by_internet(name) for name in pods} == {node.address}
    assert doctor(node)["findings"] == []


def test_an_untagged_efa_serves_pods_and_is_tagged_but_never_removed(lab, launch):
    node = launch("m5.large", start=False, WARM_IP_TARGET=1, MAX_ENI=2)
    primary = node.enis()[0]
    made = lab.ec2(
        "CreateNetworkInterface",
        SubnetId=primary["SubnetId"],
        InterfaceType="efa",
        SecondaryPrivateIpAddressCount=1,
    )["NetworkInterface"]["NetworkInterfaceId"]
    where = {"InstanceId": node.instance_id, "DeviceIndex": 1}
    lab.ec2("AttachNetworkInterface", NetworkInterfaceId=made, **where)
    node.start()
    node.settle(enis=2, held=1)
    address = node.add("web")["web"]
    assert node.held()[address] == 1
    eventually(lambda: node.reachable("web", address, timeout=0.3))  # once it has the node's groups
    eventually(lambda: [eni["NetworkInterfaceId"] for eni in node.tagged_enis()] == [made])
