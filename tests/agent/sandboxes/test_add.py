"""ADD: its result, its waits, and what it leaves behind when it fails."""

import asyncio
import itertools
import socket
import struct
import threading
from dataclasses import replace

import pytest
from pyroute2.netlink.rtnl import RTM_DELLINK

from ipamd.agent.wakeup import now
from ipamd.model import Placement
from tests.agent.node import advance_clock, eni, sh, stop_clock, until

FAMILIES = [{}, {"ENABLE_IPv6": "true"}, {"ENABLE_IPv4": "false", "ENABLE_IPv6": "true"}]


@pytest.mark.parametrize("env", FAMILIES, ids=["IPv4", "dual stack", "IPv6"])
async def test_two_pods_reach_each_other_from_the_first_packet(node, env):
    await node.start(**env)
    a, b = await node.pod("a").add(), await node.pod("b").add()
    for index in range(len(a.added.addresses)):
        assert a.reaches(b, index)
        assert b.reaches(a, index)
    host_end, pod_end = a.added.document["interfaces"]
    assert host_end["mac"] in sh(f"ip link show {a.veth}")
    assert pod_end["mac"] in a.sh("ip link show eth0")
    assert {ip["interface"] for ip in a.added.document["ips"]} == {1}


async def test_a_new_pod_gets_its_first_packet_while_other_pods_come_and_go(node):
    """Deleting links and namespaces delays the kernel's work on a new link."""
    await node.start(eni(0, 8))
    client = await node.pod("client").add()
    for number in range(100):
        pod = await node.pod(f"server-{number}").add()
        assert client.reaches(pod), number
        await pod.call("DEL")
        pod.vanish()
        await asyncio.sleep(0.02)


async def test_a_repeated_add_gives_the_same_result_and_repairs_the_pod(node):
    await node.start()
    pod, other = await node.pod().add(), await node.pod("other").add()
    assert await pod.call("ADD") == pod.added
    pod.sh("ip route flush default")
    assert (await pod.call("ADD")).address == pod.address
    assert pod.reaches(other)


async def test_adds_of_one_sandbox_at_once_get_one_address(node):
    await node.start(eni(0, 0))
    pod = node.pod()
    adds = [asyncio.create_task(pod.call("ADD")) for _ in range(3)]
    await until(lambda: node.report()["waiting"])
    node.ec2_assigns(3)
    assert len({answer.address for answer in await asyncio.gather(*adds)}) == 1


async def test_two_interfaces_that_wait_together_get_different_veths(node):
    await node.start(eni(0, 0))
    pod = node.pod()
    adds = [asyncio.create_task(pod.call("ADD", CNI_IFNAME=name)) for name in ("eth0", "net1")]
    await until(lambda: len(node.report()["waiting"]) == 2)
    node.ec2_assigns(2)
    for answer in await asyncio.gather(*adds):
        host_end = answer.document["interfaces"][0]
        assert host_end["mac"] in sh(f"ip link show {host_end['name']}")


async def test_waiting_pods_are_served_in_the_order_of_their_arrival(node):
    await node.start(eni(0, 0))
    adds = [asyncio.create_task(node.pod(name).call("ADD")) for name in "abc"]
    await until(lambda: len(node.report()["waiting"]) == 3)
    node.ec2_assigns(2)
    assert [answer.status for answer in await asyncio.gather(*adds[:2])] == [0, 0]
    assert [each["pod"] for each in node.report()["waiting"]] == ["default/c"]


async def test_a_del_ends_a_waiting_add_even_if_an_address_has_just_come(node):
    await node.start(eni(0, 0))
    pod = node.pod()
    add = asyncio.create_task(pod.call("ADD"))
    await until(lambda: node.report()["waiting"])
    node.ec2_assigns(1)
    assert (await pod.call("DEL")).status == 0
    assert "the sandbox was deleted" in (await add).text
    assert (node.report()["pods"], node.report()["waiting"]) == ([], [])
    assert (await pod.call("ADD")).status == 0


async def test_an_add_whose_plugin_has_gone_stops_waiting(node):
    await node.start(eni(0, 0))
    add = asyncio.create_task(node.pod().call("ADD"))
    await until(lambda: node.report()["waiting"])
    add.cancel()
    with pytest.raises(asyncio.CancelledError):
        await add
    assert node.report()["waiting"] == []


async def test_all_waits_of_an_add_share_one_deadline(node):
    async def place_slowly(*_):
        await asyncio.sleep(8)
        return Placement()

    await node.start(eni(0, 0), IPAMD_ADD_TIMEOUT=10)
    node.agent = replace(node.agent, adder=replace(node.agent.adder, place=place_slowly))
    stop_clock()
    add, began = asyncio.create_task(node.pod().call("ADD")), now()
    await advance_clock(0)
    while not add.done():
        await advance_clock(1.001)
    assert "no address came within 10 s" in add.result().text
    assert "WARM_IP_TARGET keeps more addresses" in add.result().text
    assert round(now() - began) == 10


@pytest.mark.parametrize("replaces", [False, True], ids=["new pod", "replacement"])
async def test_an_add_leaves_nothing_behind_whichever_request_fails(node, replaces):
    await node.start(ENABLE_IPv6="true")
    running, pod = await node.pod("running").add(), node.pod("running" if replaces else "new")
    before = node.kernel_state(), node.report()["pods"], node.addresses()
    for number in itertools.count(1):
        with node.failing_request(number):
            answer = await pod.call("ADD")
        if answer.status == 0:
            break
        assert (node.kernel_state(), node.report()["pods"], node.addresses()) == before, number
        assert "eth0" not in pod.sh("ip link")
        assert "No buffer space" in answer.text
    assert number > 4
    assert (await running.check()).status == 0


async def test_a_failed_add_keeps_the_reservation_of_a_sticky_pod(node):
    await node.start()
    first = await node.pod(sticky="10m").add()
    await first.call("DEL")
    second = node.pod(sticky="10m")
    second.sh("ip link add eth0 type veth peer name other")
    assert "already has an interface" in (await second.call("ADD")).text
    for _ in "now", "after a restart":
        entry = node.addresses()[first.address]
        assert (entry.get("kept_for"), entry.get("seconds_left", 0) > 500) == ("default/web", True)
        await node.start()
    assert (await node.pod(sticky="10m").add()).address == first.address


@pytest.fixture
def deleting_threads(monkeypatch):
    """The threads that have asked the kernel to delete a link."""
    threads, send = set(), socket.socket.send

    def spy(self, data):
        if (self.family, self.proto) == (
            socket.AF_NETLINK,
            socket.NETLINK_ROUTE,
        ) and struct.unpack_from("=H", data, 4)[0] == RTM_DELLINK:
            threads.add(threading.current_thread())
        return send(self, data)

    monkeypatch.setattr(socket.socket, "send", spy)
    return threads


async def test_links_are_deleted_outside_the_event_loop(node, deleting_threads):
    await node.start()
    pod = node.pod()
    with node.failing_request(3):
        assert (await pod.call("ADD")).status == 1
    pod = await node.pod().add()
    await pod.call("DEL")
    await node.pod().add()  # its veth has the same name
    assert deleting_threads
    assert threading.current_thread() not in deleting_threads


async def test_other_calls_are_answered_while_an_ipv6_address_is_not_usable_yet(node):
    await node.start(ENABLE_IPv6="true")
    pod = node.pod()
    # Without the rule at 0, the lookup for the pod's own address never ends in the local table.
    pod.sh("ip -6 rule add priority 5 table 9")
    pod.sh("ip -6 rule delete priority 0")
    stop_clock()
    add = asyncio.create_task(pod.call("ADD"))
    await until(lambda: node.report()["pods"])
    assert (await node.call("STATUS")).status == 0
    assert not add.done()
    await advance_clock(1.5)
    assert (await add).status == 0
