"""The pool in the real daemon: filling, waiting, cooling, refusing and giving back."""

import socket
from ipaddress import IPv4Network

import pytest

from ipamd.lab.client import PEER_ADDRESS
from tests.nodes import Sandbox, eventually

PREFIXES = {"ENABLE_PREFIX_DELEGATION": "true"}


def names(count, prefix="p"):
    return [f"{prefix}{number}" for number in range(count)]


def prefixes(node):
    return [p["Ipv4Prefix"] for eni in node.enis() for p in eni.get("Ipv4Prefixes", ())]


def test_an_m5_large_takes_27_pods_tells_the_28th_why_not_and_keeps_nothing_of_them(launch):
    node = launch("m5.large")
    pods = node.add(*names(27))
    assert len(set(pods.values())) == 27
    assert set(pods.values()) == node.held().keys()
    assert all(node.reachable(name, address) for name, address in pods.items())
    refusal = node.refused("one-more")
    assert refusal.code == 11
    for part in ("node is full", "27 of 27", "3 ENIs with 9", "ENABLE_PREFIX_DELEGATION", "29"):
        assert part in refusal.text
    assert "node is full" in node.cni("STATUS", {"cniVersion": "1.1.0"}).text
    assert node.get(61678, "/readyz")[0] == 200, "a full node must not block a rollout"
    node.delete(*pods)
    eventually(lambda: node.pod_state() == [])


def test_fifty_pods_on_seven_free_addresses_all_wait_and_succeed_with_few_calls(launch):
    node = launch("m5.4xlarge")
    node.settle(held=7)
    node.fault("slow", seconds=0.5)
    before = len(node.calls())
    assert len(set(node.add(*names(50)).values())) == 50
    changes = [call for call in node.calls()[before:] if not call["action"].startswith("Describe")]
    assert len(changes) <= 14


def test_waiting_pods_are_served_in_the_order_they_came_and_the_hopeless_told_at_once(launch):
    node = launch(MAX_ENI=1, IP_COOLDOWN_PERIOD=0, WARM_IP_TARGET=1)
    node.fault("throttle", action="AssignPrivateIpAddresses")
    node.add("running")
    waiting = []
    for name in ("first", "second"):
        waiting.append(Sandbox(node, name).begin("ADD"))
        eventually(lambda: len(node.report()["waiting"]) == len(waiting))
    assert "2 more pods are waiting" in node.refused("third").text
    node.delete("running")
    assert waiting[0].answer().status == 0
    assert [w["pod"] for w in node.report()["waiting"]] == ["default/second"]
    node.lab.clear_faults()
    assert waiting[1].answer().status == 0


def test_a_wait_is_bounded_and_ends_with_the_reason(launch):
    node = launch(WARM_IP_TARGET=1, IPAMD_ADD_TIMEOUT=3)
    node.fault("throttle")
    node.add("first")
    refusal = node.refused("second")
    assert refusal.code == 11
    assert "within 3 s" in refusal.text
    assert "RequestLimitExceeded" in refusal.text


def test_short_jobs_make_the_pool_grow_past_the_cooling_addresses(launch):
    node = launch(WARM_IP_TARGET=1, IP_COOLDOWN_PERIOD=600)
    used = set()
    for name in names(6):
        used.add(node.add(name)[name])
        node.delete(name)
    assert len(used) == 6
    node.settle(held=7)


def test_at_the_limit_an_add_waits_for_a_cooldown_that_fits_and_a_restart_keeps_it(launch):
    node = launch(MAX_ENI=1, IP_COOLDOWN_PERIOD=600)
    pods = node.add("a", "b", "c")
    node.delete("a")
    for _ in ("before the restart", "after it"):
        text = node.refused("d").text
        assert "1 cooling" in text
        assert "IP_COOLDOWN_PERIOD" in text
        node.kill()
        node.start()
    node.restart(IP_COOLDOWN_PERIOD=5)
    adding = Sandbox(node).begin("ADD")
    eventually(lambda: node.report()["waiting"])
    assert adding.answer().address == pods["a"]


def test_conntrack_has_forgotten_an_address_before_its_next_pod_gets_it(launch):
    node = launch(MAX_ENI=1, IP_COOLDOWN_PERIOD=0)
    pods = node.add("a", "b", "c")
    node.sh(f"iptables -t nat -I PREROUTING -p udp --dport 53 -j DNAT --to {pods['a']}")
    for source, destination in (("a", PEER_ADDRESS), ("b", PEER_ADDRESS), ("c", pods["a"])):
        with node.lab.socket(f"{node.name}/{source}", type=socket.SOCK_DGRAM) as udp:
            udp.sendto(b"x", (str(destination), 9))
    with node.lab.socket(f"{node.name}/b", type=socket.SOCK_DGRAM) as udp:
        udp.sendto(b"x", ("172.20.0.10", 53))

    def entries(pod):
        return sum(f"={pods[pod]} " in line for line in node.sh("conntrack -L -p udp").splitlines())

    assert (entries("a"), entries("b")) == (3, 2)
    node.delete("a")
    assert node.add("d")["d"] == pods["a"]
    assert (entries("a"), entries("b")) == (0, 1)


def test_spare_addresses_prefixes_and_enis_go_back(launch):
    by_eni = launch(WARM_ENI_TARGET=1, IP_COOLDOWN_PERIOD=0)
    by_address = launch(WARM_IP_TARGET=2, MINIMUM_IP_TARGET=5, IP_COOLDOWN_PERIOD=0)
    by_prefix = launch(WARM_PREFIX_TARGET=1, IP_COOLDOWN_PERIOD=0, **PREFIXES)
    shapes = {
        by_eni: (5, (1, 3), (3, 9)),
        by_address: (5, (2, 5), (3, 7)),
        by_prefix: (17, (1, 16), (1, 48)),
    }
    for node, (count, empty, loaded) in shapes.items():
        node.settle(*empty)
        pods = node.add_in_turn(count)
        node.settle(*loaded)
        node.delete(*pods)
    for node, (_, empty, _) in shapes.items():
        node.settle(*empty, seconds=120)
        assert len(node.tagged_enis()) == empty[0] - 1
        assert node.sh("ip rule").count("32765") == empty[0] - 1
        assert node.metric("ipamd_repairs_total") == 0


def test_an_add_that_races_with_a_release_never_gets_the_released_address(launch):
    node = launch(WARM_IP_TARGET=1, MAX_ENI=1, IP_COOLDOWN_PERIOD=0)
    node.delete(*node.add("a", "b", "c"))
    node.fault("slow", action="UnassignPrivateIpAddresses", seconds=4)
    eventually(lambda: "unassign" in node.report()["pool"]["under_way"], 60)
    pods = node.add("d", "e", "f")
    node.settle()
    assert set(pods.values()) == node.held().keys()


def test_a_short_subnet_gives_what_it_has_and_a_full_one_is_named(launch):
    node = launch("m5.large", start=False, WARM_ENI_TARGET=1)
    node.lab.fault("subnet-full", leave=5)
    node.start()
    node.settle(enis=1, held=5)
    node.add(*names(5))
    refusal = node.refused("sixth")
    assert refusal.code == 11
    assert f"{node.enis()[0]['SubnetId']} (10.0.0.0/20) has no free address" in refusal.text
    node.lab.clear_faults()
    node.add("seventh")


def test_without_a_free_prefix_it_takes_single_addresses_and_warns(launch):
    node = launch(start=False, WARM_IP_TARGET=2, **PREFIXES)
    node.lab.fault("subnet-fragmented")
    node.start()
    pods = node.add(*names(5))
    assert all(node.reachable(name, address) for name, address in pods.items())
    assert prefixes(node) == []
    assert "using single addresses instead" in node.log()


def test_pods_keep_their_addresses_when_prefixes_are_turned_on_and_off(launch):
    node = launch("m5.large", WARM_IP_TARGET=2)
    pods = node.add("single")
    node.restart(**PREFIXES)
    node.settle(held=1 + 16)
    pods |= node.add("in-prefix")
    [prefix] = map(IPv4Network, prefixes(node))
    assert pods["in-prefix"] in prefix
    node.restart()
    node.settle(held=1 + 16 + 2)
    pods |= node.add("single-again")
    assert pods["single-again"] not in prefix
    assert all(node.reachable(name, address) for name, address in pods.items())


@pytest.mark.parametrize("mode", ["DISABLE_NETWORK_RESOURCE_PROVISIONING", "ENABLE_IMDS_ONLY_MODE"])
def test_the_modes_that_change_nothing_use_what_is_attached(launch, mode):
    node = launch(start=False, **{mode: "true"})
    node.attach_by_hand(device=1, addresses=2)
    node.start()
    pods = node.add("a", "b")
    assert all(node.reachable(name, address) for name, address in pods.items())
    assert mode in node.refused("c").text
    node.lab.ec2(
        "AssignPrivateIpAddresses",
        NetworkInterfaceId=node.primary_eni,
        SecondaryPrivateIpAddressCount=1,
    )
    node.settle(held=3)
    node.add("c")
    assert node.calls() == ([] if "IMDS" in mode else node.calls("Describe"))


def test_enis_that_are_not_ours_are_left_alone_and_take_up_slots(launch):
    node = launch("m5.xlarge", start=False, WARM_ENI_TARGET=4, MANAGE_UNTAGGED_ENI="false")
    node.attach_by_hand(1, 2, tags={"node.k8s.amazonaws.com/no_manage": "true"})
    node.attach_by_hand(2, 2)
    theirs = node.enis()[1:]
    node.start()
    eventually(lambda: node.report()["pool"]["held"] == 28)
    assert node.enis()[1:3] == theirs
    assert all("UP" not in node.ip(f"link show {node.link_of(eni)}")[0]["flags"] for eni in theirs)
