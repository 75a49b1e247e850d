"""Pools that a namespace or a pod names: who gets which, and that nobody gets another."""

import pytest

from tests.ctl.on_node import ipamctl
from tests.nodes import Sandbox, eventually

pytestmark = pytest.mark.xdist_group("apiserver")

ON = {"IPAMD_NAMESPACE_POOLS": True, "IP_COOLDOWN_PERIOD": 0}


def choosing(name):
    return {"routed-eni/eni-config": name}


def as_bare_runtime(node, name, uid):
    """An ADD that carries no annotations."""
    arguments = f"K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID={uid}"
    return Sandbox(node).begin("ADD", CNI_ARGS=arguments)


def test_one_namespace_reaches_a_host_that_another_cannot(join, launch, admin, subnet, group):
    (subnet_id, cidr), trusted, untrusted = subnet(), group(), group()
    admin.config("pay-us-east-1a", subnet_id, [trusted], namespaces="*")
    admin.config("pay-us-east-1b", subnet(zone="us-east-1b")[0], [trusted], namespaces="*")
    admin.config("pay", subnet_id, [untrusted], namespaces="*")
    admin.config("web", subnet_id, [untrusted], namespaces="*")
    pay, web = admin.namespace("pay"), admin.namespace("web")
    host = launch(start=False)
    guard = group(admits=[trusted])
    host.lab.ec2(
        "ModifyNetworkInterfaceAttribute", NetworkInterfaceId=host.primary_eni, Groups=[guard]
    )
    member = join(**ON)
    node = member.node
    pods = node.add("pay", namespace=pay) | node.add("web", namespace=web) | node.add("plain")

    def seen_by_host():
        return {
            name: node.lab.connect(f"{node.name}/{name}", host.name, host.address, timeout=1)
            for name in pods
        }

    assert [address in cidr for address in pods.values()] == [True, True, False]
    assert seen_by_host() == {"pay": pods["pay"], "web": None, "plain": None}
    assert node.seen_by_internet("web") == node.address

    node.stop()
    member.start()
    assert seen_by_host() == {"pay": pods["pay"], "web": None, "plain": None}
    address = node.add("pay2", namespace=pay)["pay2"]
    assert node.lab.connect(f"{node.name}/pay2", host.name, host.address) == address


def test_pools_share_the_slots_for_enis_and_give_them_back(join, admin, subnet):
    cidrs, spaces = {}, {}
    for name in "abc":
        subnet_id, cidrs[name] = subnet()
        spaces[name] = admin.namespace(name)
        admin.config(name, subnet_id, namespaces=spaces[name])
    member = join(instance_type="t2.small", WARM_IP_TARGET=1, **ON)  # not even Nitro
    node = member.node
    for name in "ab":
        assert node.add(name, namespace=spaces[name])[name] in cidrs[name]

    assert "the node is full" in node.refused("c", namespace=spaces["c"]).text
    assert node.held()[node.add("plain")["plain"]] == 0
    assert member.condition() == {}
    most = int(ipamctl(node, "max-pods", "t2.small", "--extra-pools", 2).stdout)
    assert most == node.report()["pool"]["capacity"] + 2

    node.delete("a")
    address = node.add("c", namespace=spaces["c"])["c"]
    assert address in cidrs["c"]
    assert node.reachable("c", address)
    assert not any(held in cidrs["a"] for held in node.held())


def test_the_eni_config_says_who_may_use_it(join, admin, subnet):
    (first, first_cidr), (second, second_cidr) = subnet(), subnet()
    team, lost = admin.namespace("team"), admin.namespace("nowhere")
    admin.config("team", first)
    admin.config("extra", second, namespaces=f"default, {team},")
    member = join(instance_type="m5.4xlarge", **ON)
    node = member.node

    def refusal(**options):
        return node.refused("pod", **options).text

    assert f"namespace {team} may not use ENIConfig team" in refusal(namespace=team)
    assert "ENIConfig 'nowhere', which does not exist" in refusal(namespace=lost)
    assert "may not choose ENIConfig extra" in refusal(annotations=choosing("extra"))
    eventually(lambda: any("extra" in event["message"] for event in member.events(member.name)))
    assert member.condition() == {}

    admin.config("team", first, namespaces=team)
    assert member.starts("one", namespace=team) in first_cidr
    assert node.add("two", namespace=team, annotations=choosing("team"))["two"] in first_cidr
    assert "may not choose" in refusal(namespace=team, annotations=choosing("extra"))

    admin.config("extra", second, namespaces=team, pods_may_choose="true")
    chosen = member.starts("three", namespace=team, annotations=choosing("extra"))
    assert chosen in second_cidr
    assert node.reachable("three", chosen)
    assert "default may not use ENIConfig extra" in refusal(annotations=choosing("extra"))

    admin.config("team", first, ["sg-0123456789abcdef0"], namespaces=team)
    member.is_refused("ENIConfig team", "sg-0123456789abcdef0", namespace=team)
    admin.config("team", subnet(zone="us-east-1b")[0], namespaces=team)
    member.is_refused("ENIConfig team", "us-east-1b", namespace=team)
    admin.config("team", first, namespaces=team)
    assert member.starts("four", namespace=team) in first_cidr


def test_a_pool_is_never_guessed_while_the_api_server_is_away(join, admin, subnet):
    subnet_id, cidr = subnet()
    admin.config("web", subnet_id, namespaces="*", pods_may_choose="true")
    known = admin.namespace("web")
    member = join(IPAMD_ADD_TIMEOUT=2, **ON)
    node = member.node
    forerunner = member.schedule("web", choosing("web"))
    eventually(lambda: any(address in cidr for address in node.held()))  # before any ADD
    assert as_bare_runtime(node, "web", forerunner).answer().address in cidr

    member.relay.cut()
    unknown = admin.namespace("web")
    member.delete("web")
    uid = member.schedule("web")
    replacement = as_bare_runtime(node, "web", uid)
    assert f"has not seen namespace {unknown}" in node.refused("a", namespace=unknown).text
    assert "has not seen the pod" in replacement.answer().text
    assert member.starts("b", namespace=known) in cidr

    node.stop()
    member.start(watching=False)
    assert "is not known" in node.refused("c", namespace=known).text
    member.relay.repair()
    assert member.starts("d", namespace=unknown) in cidr
    assert as_bare_runtime(node, "web", uid).answer().address not in cidr


def test_a_namespace_that_names_the_nodes_own_eni_config_shares_its_enis(join, admin, subnet):
    admin.config("default", subnet()[0])
    member = join(AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=True, **ON)
    member.node.add("a", namespace=admin.namespace("default"))
    assert [pod["pool"] for pod in member.node.report()["pods"]] == [""]


def test_without_the_setting_a_pod_that_names_a_pool_is_refused_and_told_why(join):
    member = join(WARM_IP_TARGET=1)
    uid = member.schedule("web", choosing("web"))
    member.schedule("later")
    eventually(lambda: member.node.report()["pool"]["held"] == 2)  # the daemon has seen both
    assert "IPAMD_NAMESPACE_POOLS" in as_bare_runtime(member.node, "web", uid).answer().text
    [event] = eventually(lambda: member.events(uid))
    assert "IPAMD_NAMESPACE_POOLS" in event["message"]
