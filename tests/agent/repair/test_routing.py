"""Links, routes, rules and sysctls come back as declared, and follow the node's ENIs."""

import asyncio

import pytest

from ipamd import metrics
from ipamd.agent.addresses.events import EniReady
from ipamd.model import Ownership
from tests.agent.node import advance_clock, eni, sh, stop_clock, until

ENIS = eni(0, 1), eni(1, 1)


def repairs():
    samples = (each for family in metrics.REPAIRS.collect() for each in family.samples)
    return sum(sample.value for sample in samples)


def routing():
    return set(sh("ip rule | grep -v 'lookup default'; ip -4 route show table all").splitlines())


def states(node):
    return [each["state"] for each in node.report()["enis"]]


@pytest.mark.parametrize(
    "damage",
    [
        "ip rule flush",
        "ip route flush table 2",
        "ip route delete {address}",
        "ip link set ens1 down",
        "ip link set ens1 mtu 1400",
        "ip link set {veth} down",
        "ip link delete {veth}",
        "ip route add 10.9.0.0/16 dev ens1",
        "sysctl -w net.ipv4.ip_forward=0",
    ],
)
async def test_damage_is_repaired_and_counted(node, damage):
    node.plug_in(ENIS[1])
    await node.start(*ENIS)
    near, far = await node.pod("near").add(), await node.pod("far").add()
    before, counted = routing(), repairs()
    sh(damage.format(address=far.address, veth=far.veth))
    await until(lambda: repairs() > counted and routing() == before)
    assert near.reaches(far)
    assert far.reaches(near)


async def test_a_repair_that_fails_is_tried_again_later(node):
    await node.start()
    pod = await node.pod().add()
    stop_clock()
    with node.failing_request(1):
        sh(f"ip route delete {pod.address}")
        while not node.agent.routing.failures:
            await advance_clock(0.001)
    await advance_clock(2)
    await until(lambda: not node.agent.routing.failures)
    assert (await pod.check()).status == 0


async def test_a_sandbox_that_vanishes_without_a_del_is_freed(node):
    await node.start()
    before = node.kernel_state()
    (await node.pod().add()).vanish()
    await until(lambda: not node.report()["pods"])
    assert node.kernel_state() == before


async def test_an_eni_serves_once_its_link_is_there_which_is_no_repair(node):
    await node.start(ENIS[0])
    counted, ready = repairs(), []
    node.agent.state.events.subscribe(EniReady, lambda event: ready.append(event.eni_id))
    node.ec2_reports(*ENIS)
    await until(lambda: "lookup 2" in sh("ip rule"))
    assert (states(node), ready) == (["up", "no link"], [])
    node.plug_in(ENIS[1])
    await until(lambda: ready == ["eni-1"])
    assert "default via 10.0.0.1 dev ens1" in sh("ip route show table 2")
    assert repairs() == counted


async def test_an_eni_serves_only_while_its_link_has_carrier(node):
    node.plug_in(ENIS[1])
    node.set_carrier(ENIS[1], False)
    await node.start(eni(0, 0), ENIS[1])
    counted, add = repairs(), asyncio.create_task(node.pod().add())
    await until(lambda: node.report()["waiting"])
    assert states(node) == ["up", "no link"]
    node.set_carrier(ENIS[1], True)
    pod = await add
    assert ENIS[1].holds(pod.address)
    node.set_carrier(ENIS[1], False)
    await until(lambda: states(node) == ["up", "no link"])
    assert node.report()["pods"]
    assert repairs() == counted


async def test_the_daemon_starts_while_the_primary_eni_has_no_carrier_yet(node):
    node.set_carrier(ENIS[0], False)
    await node.start()
    assert states(node) == ["up"]


async def test_routing_follows_a_change_of_enis_without_any_timer(node):
    node.plug_in(ENIS[1])
    await node.start(ENIS[0])
    stop_clock()
    node.ec2_reports(*ENIS)
    await until(lambda: states(node) == ["up", "up"])


async def test_ec2_is_asked_when_the_link_of_an_eni_goes(node):
    node.plug_in(ENIS[1])
    await node.start(*ENIS)
    sh("ip link delete ens1")
    await until(lambda: node.agent.state.begin_steps({}, None) and "look" in under_way(node))
    assert states(node) == ["up", "no link"]


async def test_ec2_is_asked_when_the_host_gives_an_unknown_link_a_route_table(node):
    await node.start()
    node.plug_in(eni(2, 0, Ownership.UNMANAGED))
    sh("ip link set ens2 up; ip route add default via 10.0.0.1 dev ens2 onlink table 77")
    await until(lambda: node.agent.state.begin_steps({}, None) and "look" in under_way(node))


def under_way(node):
    return node.report()["pool"]["under_way"]
