"""Other subnets, security groups, peered VPCs, sticky addresses and bandwidth."""

import json
from ipaddress import IPv4Network

from ipamd.lab.client import Lab, LabSpec
from tests.nodes import LabNode, eventually
from tests.vpc import Vpc

DISCOVERY = "kubernetes.io/role/cni"
STICKY = {"routed-eni/sticky": "true"}


def names(count):
    return [f"p{number}" for number in range(count)]


def test_a_burst_on_a_27_spills_into_a_tagged_subnet_with_no_failed_add(launch, subnet):
    _, small = subnet(27, {"tier": "pods"})
    node = launch("m5.4xlarge", IPAMD_SUBNET_TAGS="tier=pods")
    other = launch()
    _, roomy = subnet(24, {"tier": "pods"})  # after the daemon has listed the subnets
    pods = node.add(*names(60))
    assert {address in small for address in pods.values()} == {True, False}
    assert all(address in small or address in roomy for address in pods.values())
    for name, address in pods.items():
        assert node.lab.connect(f"{node.name}/{name}", other.name, other.address) == address


def test_when_the_nodes_own_27_fills_a_burst_goes_on_in_a_discovered_subnet():
    with Lab.up(LabSpec(nodes=0, subnet_size=27, ec2_latency="realistic")) as lab, Vpc(lab) as vpc:
        _, tagged = vpc.subnet(24, {DISCOVERY: "1"})
        vpc.subnet(22)
        vpc.subnet(22, {DISCOVERY: "0"})
        vpc.subnet(22, {DISCOVERY: "1"}, zone="us-east-1b")
        node = LabNode(lab, "m5.4xlarge", {})
        node.start()
        pods = node.add(*names(60))
        own = IPv4Network("10.0.0.0/27")
        assert {next(s for s in (own, tagged) if a in s) for a in pods.values()} == {own, tagged}
        assert all(node.reachable(name, address) for name, address in pods.items())
        node.remove()


def test_a_full_subnet_names_the_tag_and_a_subnet_tagged_then_is_used_at_once(launch, subnet):
    node = launch(WARM_IP_TARGET=1)
    node.settle(held=1)
    node.lab.fault("subnet-full")
    node.add("first")
    assert f"tag another subnet in us-east-1a with {DISCOVERY}=1" in node.refused("second").text
    _, cidr = subnet(24, {DISCOVERY: "1"}, secondary=True)
    address = node.add("second")["second"]
    assert address in cidr
    eventually(lambda: node.reachable("second", address), 3)
    assert node.seen_by_internet("second") == node.address


def test_with_discovery_off_or_not_allowed_a_node_stays_in_its_own_subnet(launch, subnet):
    subnet(19, {DISCOVERY: "1"})
    off = launch(ENABLE_SUBNET_DISCOVERY="false", WARM_ENI_TARGET=2)
    denied = launch(start=False, WARM_ENI_TARGET=2)
    denied.fault("deny", action="DescribeSubnets")
    denied.start()
    for node in (off, denied):
        node.settle(enis=2)
        assert len({eni["SubnetId"] for eni in node.enis()}) == 1


def test_a_node_whose_own_subnet_is_excluded_keeps_pods_off_its_primary_eni(launch, subnet):
    node = launch(start=False)
    _, cidr = subnet(24, {DISCOVERY: "1"})
    own = {"Resources": [node.enis()[0]["SubnetId"]], "Tags": [{"Key": DISCOVERY, "Value": "0"}]}
    node.lab.ec2("CreateTags", **own)
    try:
        node.start()
        assert all(address in cidr for address in node.add(*names(4)).values())
    finally:
        node.lab.ec2("DeleteTags", **own)


def test_pods_get_the_groups_of_the_settings_and_the_vpc_enforces_them(launch, group):
    clients = group()
    server = launch(IPAMD_SECURITY_GROUPS=group(admits=[clients]))
    allowed, stranger = launch(IPAMD_SECURITY_GROUPS=f" {clients},"), launch()
    address = server.add("db")["db"]
    source = allowed.add("web")["web"]
    stranger.add("web")
    lab, target = server.lab, f"{server.name}/db"
    assert lab.connect(f"{allowed.name}/web", target, address) == source
    assert lab.connect(f"{stranger.name}/web", target, address, timeout=0.5) is None

    # Without EC2 it still knows which ENIs may serve.
    allowed.kill()
    allowed.fault("outage")
    allowed.start()
    source = allowed.add("later")["later"]
    assert lab.connect(f"{allowed.name}/later", target, address) == source


def test_a_choice_that_cannot_be_met_is_named_and_works_once_it_can(launch, subnet):
    node = launch()
    old = node.add("old")["old"]
    node.restart(IPAMD_SECURITY_GROUPS="sg-0123456789abcdef0")
    text = node.refused("new").text
    assert "IPAMD_SECURITY_GROUPS=sg-0123456789abcdef0" in text
    assert "InvalidGroup.NotFound" in text
    node.restart(IPAMD_SUBNET_TAGS="team")
    assert "tag another subnet in us-east-1a with team" in node.refused("new").text
    _, cidr = subnet(24, {"team": "any"})
    assert node.add("new")["new"] in cidr
    assert node.reachable("old", old)


def test_peered_vpcs_see_a_pods_own_address_from_the_start_even_without_a_database(launch):
    node = launch(start=False, IPAMD_EXCLUDE_SNAT_PEERED_VPCS="true")
    node.fault("slow", action="DescribeVpcPeeringConnections", seconds=2)
    node.start()
    address = node.add("web")["web"]
    assert node.seen_by_peer("web") == address
    node.kill()
    node.sh("rm /run/aws-node/ipamd.db*")
    node.start()
    assert node.seen_by_peer("web") == address
    assert len(node.calls("DescribeVpcPeeringConnections")) == 4  # two for each start


def test_a_node_that_may_not_list_peered_vpcs_starts_and_learns_them_later(launch):
    node = launch(start=False, IPAMD_EXCLUDE_SNAT_PEERED_VPCS="true")
    node.fault("deny", action="DescribeVpcPeeringConnections")
    node.start()
    address = node.add("web")["web"]
    assert node.seen_by_peer("web") == node.address
    node.lab.clear_faults()
    eventually(lambda: node.seen_by_peer("web") == address, 60)


def test_peered_vpcs_see_the_pods_own_address_when_asked(launch):
    node = launch(IPAMD_EXCLUDE_SNAT_PEERED_VPCS="true")
    near, far = node.on_both_enis()
    eventually(lambda: node.seen_by_peer("near") == near)
    node.kill()
    node.fault("outage")
    node.start()
    assert (node.seen_by_peer("far"), node.seen_by_internet("far")) == (far, node.address)


def test_a_sticky_pod_gets_its_address_again_and_nobody_else_does(launch):
    node = launch(IP_COOLDOWN_PERIOD=0, MAX_ENI=1, ENABLE_IPv6="true")
    node.add("db-0", annotations=STICKY)
    addresses = node.addresses("db-0")
    for restart in (False, True):
        node.delete("db-0")
        if restart:
            node.kill()
            node.start()
        node.add("a", "b")
        assert "1 cooling" in node.refused("c").text
        node.add("db-0", annotations=STICKY)
        assert node.addresses("db-0") == addresses
        assert all(node.reachable("db-0", address) for address in addresses.values())
        node.delete("a", "b")


def test_a_sticky_address_is_kept_only_for_its_time(launch):
    node = launch(IP_COOLDOWN_PERIOD=0, MAX_ENI=1)
    pods = node.add("db-0", annotations={"routed-eni/sticky": "2s"}) | node.add("a", "b")
    node.delete("db-0")
    assert node.add("c")["c"] == pods["db-0"]


def test_an_annotation_that_cannot_be_honoured_is_refused(launch):
    node = launch()
    for key, said in (("sticky", "such as 90s"), ("eni-config", "IPAMD_NAMESPACE_POOLS")):
        [pod] = node.lab.pod_add(node.name, "web", annotations={f"routed-eni/{key}": "db"})
        assert said in pod.error["details"]
    assert node.pod_state() == []


def test_bandwidth_annotations_shape_a_pods_traffic(launch):
    node = launch(ENABLE_BANDWIDTH_PLUGIN="true")
    limits = {f"kubernetes.io/{way}-bandwidth": "1M" for way in ("ingress", "egress")}
    address = node.add("slow", annotations=limits)["slow"]
    assert node.reachable("slow", address)
    assert node.seen_by_internet("slow") == node.address
    shapers = [q for q in json.loads(node.sh("tc -json -s qdisc")) if q["kind"] == "tbf"]
    assert [(q["options"]["rate"], q["packets"] > 0) for q in shapers] == [(125_000, True)] * 2
    node.restart()
    node.delete("slow")
    eventually(lambda: node.pod_state() == [])


def test_a_dual_stack_pod_gets_neither_address_while_one_cannot_be_had(launch):
    node = launch()
    old = node.add("old")["old"]
    node.fault("deny", action="AssignIpv6Addresses")
    node.restart(ENABLE_IPv6="true")
    assert "ec2:AssignIpv6Addresses" in node.refused("new").text
    assert [pod["address"] for pod in node.report()["pods"]] == [str(old)]
    node.lab.clear_faults()
    node.add("new")
    assert [node.reachable("new", address) for address in node.addresses("new").values()] == [
        True
    ] * 2


def test_a_dual_stack_pod_gets_both_addresses_back_after_its_eni_is_deleted(launch, group):
    node = launch(ENABLE_IPv6="true", IPAMD_SECURITY_GROUPS=group(admits=["0.0.0.0/0", "::/0"]))
    node.add("web")
    node.settle(enis=2)
    node.lab.fault("take-eni", eni=node.enis()[1]["NetworkInterfaceId"], delete=True)
    for address in node.addresses("web").values():
        eventually(lambda a=address: node.reachable("web", a, 0.3), 60)
