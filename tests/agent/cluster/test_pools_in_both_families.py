"""ENIConfigs with IPv6 and dual stack, under the policy that `ipamctl iam-policy` prints."""

import json
from ipaddress import IPv6Network

import pytest

from ipamd.aws import iam
from ipamd.model import POOL_TAG
from tests.ctl.on_node import as_json, check, doctor, ipamctl, named
from tests.nodes import INTERNET, eventually

pytestmark = pytest.mark.xdist_group("apiserver")

ANYBODY = ["0.0.0.0/0", "::/0"]
FAMILIES = {"ipv6": {"ENABLE_IPv4": False, "ENABLE_IPv6": True}, "dual": {"ENABLE_IPv6": True}}


def block6(lab, subnet_id):
    [found] = lab.ec2("DescribeSubnets", SubnetIds=[subnet_id])["Subnets"]
    return IPv6Network(found["Ipv6CidrBlockAssociationSet"][0]["Ipv6CidrBlock"])


def hold_to_policy(node, family):
    words = f"iam-policy --cluster blue --vpc {node.enis()[0]['VpcId']} --scope node --pools"
    node.lab.set_policy(json.loads(ipamctl(node, *words.split(), "--family", family).stdout))
    tags = iam.required_tags("blue", node.instance_id, "node")
    node.lab.ec2(
        "CreateTags",
        Resources=[node.instance_id, node.primary_eni],
        Tags=[{"Key": key, "Value": value} for key, value in tags.items()],
    )


def host_of(node, family):
    return node.address if family == 4 else node.address6


@pytest.mark.parametrize("family", FAMILIES)
def test_custom_networking_gives_each_family_from_the_eni_configs_subnet(
    join, admin, lab, subnet, group, family
):
    subnet_id, cidr = subnet(secondary=True)
    admin.config("default", subnet_id, [ours := group(admits=ANYBODY)])
    on = {"AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG": True, "CLUSTER_NAME": "blue"}
    member = join(start=False, **on, **FAMILIES[family])
    node = member.node
    hold_to_policy(node, family)
    member.start()
    node.add("web")

    addresses, blocks = node.addresses("web"), {4: cidr, 6: block6(lab, subnet_id)}
    assert sorted(addresses) == {"ipv6": [6], "dual": [4, 6]}[family]
    assert all(address in blocks[address.version] for address in addresses.values())
    assert all(node.reachable("web", address) for address in addresses.values())
    assert node.seen_by_internet("web", family=6) == addresses[6]
    assert node.seen_by_internet("web") == node.address
    assert 0 not in {*node.held().values(), *node.prefixes6().values()}
    assert [each["GroupId"] for each in node.enis()[1]["Groups"]] == [ours]
    assert "UnauthorizedOperation" not in {call["error"] for call in node.calls()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_namespaces_groups_govern_each_family(join, launch, admin, lab, subnet, group, family):
    (subnet_id, cidr), trusted = subnet(), group(admits=ANYBODY)
    admin.config("pay", subnet_id, [trusted], namespaces=(pay := admin.namespace("pay")))
    host = launch(start=False)
    guard = [group(admits=[trusted])]
    lab.ec2("ModifyNetworkInterfaceAttribute", NetworkInterfaceId=host.primary_eni, Groups=guard)
    on = {"IPAMD_NAMESPACE_POOLS": True, "CLUSTER_NAME": "blue"}
    member = join(start=False, WARM_IP_TARGET=1, **on, **FAMILIES[family])
    node = member.node
    hold_to_policy(node, family)
    member.start()
    node.add("pay", namespace=pay)
    node.add("plain")
    [_, eni] = node.enis()

    def seen_by_host(pod, version, timeout=2):
        return lab.connect(f"{node.name}/{pod}", host.name, host_of(host, version), timeout=timeout)

    addresses, blocks = node.addresses("pay"), {4: cidr, 6: block6(lab, subnet_id)}
    assert sorted(addresses) == {"ipv6": [6], "dual": [4, 6]}[family]
    for version, address in addresses.items():
        assert address in blocks[version]
        assert seen_by_host("pay", version) == address
        assert node.addresses("plain")[version] not in blocks[version]
        assert seen_by_host("plain", version, 0.3) is None
        _, found = as_json(node, "trace", "pay", host_of(host, version))
        assert (found["pool"], found["eni"]) == ("pay", eni["NetworkInterfaceId"])
        assert (found["verdict"], found["source"]) == ("passes", str(address))
    refused = {call["action"] for call in node.calls() if call["error"] == "UnauthorizedOperation"}
    assert refused <= {"DescribeSecurityGroups"}  # trace tries it, and does without


def test_an_idle_pool_gives_its_enis_back_and_a_pool_with_a_pod_keeps_its_own(join, admin, subnet):
    subnet_id, _ = subnet()
    spaces = {name: admin.namespace(name) for name in ("idle", "busy")}
    for name, space in spaces.items():
        admin.config(name, subnet_id, namespaces=space)
    on = {"IPAMD_NAMESPACE_POOLS": True, "IP_COOLDOWN_PERIOD": 0, "WARM_IP_TARGET": 1}
    members = {family: join(**on, **settings) for family, settings in FAMILIES.items()}

    def pools(node):
        tags = [tag for eni in node.tagged_enis() for tag in eni["TagSet"]]
        return {tag["Value"] for tag in tags if tag["Key"] == POOL_TAG}

    for member in members.values():
        for name, space in spaces.items():
            member.node.add(name, namespace=space)
        assert pools(member.node) == {"idle", "busy"}
        member.node.delete("idle")
    # Or it would keep a spare IPv4 address for 30 s more, for pods like the one that just came.
    members["dual"].node.stop()
    members["dual"].start()

    for family, member in members.items():
        node = member.node
        eventually(lambda node=node: pools(node) == {"busy"}, 90, every=0.5)
        words = f"plan t3.small --pods 1 --extra-pool 1 --family {family} -s WARM_IP_TARGET=1"
        [planned] = (each["node"] for each in as_json(node, *words.split())[1]["plans"])
        assert len(node.enis()) == planned["enis"] == 2
        assert len(node.prefixes6()) == planned["ipv6_prefixes"] == 2
        assert node.seen_by_internet("busy", family=6) == node.addresses("busy")[6]


def test_doctor_and_trace_name_an_eni_configs_pool(join, admin, subnet, group):
    subnet_id, _ = subnet()
    admin.config("pay", subnet_id, [group(admits=ANYBODY)], namespaces="*")
    admin.config("elsewhere", subnet(zone="us-east-1b")[0], namespaces="*")
    pay = admin.namespace("pay")
    member = join(IPAMD_NAMESPACE_POOLS=True, **FAMILIES["dual"])
    node = member.node
    node.add("web", namespace=pay)
    address = node.addresses("web")[6]

    said = " ".join(ipamctl(node, "trace", "web", INTERNET[6]).stdout.split())
    assert f"{pay}/web ({address}, of pool pay)" in said
    node.lab.fault("subnet-full", subnet=subnet_id)
    examined = doctor(node)
    assert len(examined["findings"]) == 1
    assert named(examined["findings"], "pool pay", subnet_id, "no free address")
    assert "pool pay gives IPv4 and IPv6" in str(check(examined, "pools"))

    admin.config("pay", far := subnet(zone="us-east-1b")[0], namespaces="*")
    member.is_refused("ENIConfig pay", far, namespace=pay)
    assert named(doctor(node)["findings"], "pool pay", far)
    assert node.reachable("web", address)
