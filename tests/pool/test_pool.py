import math
from dataclasses import replace
from ipaddress import IPv4Network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipamd import config
from ipamd.model import NODE_POOL, Allocation, Attachment, Limits, Ownership, Place, Pod, Sandbox
from ipamd.pool.steps import (
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Describe,
    Remove,
    SetDeleteOnTermination,
    Unassign,
)
from ipamd.pool.targets import Targets
from tests import seeds
from tests.pool.world import DENIED, LOST, M5_4XLARGE, THROTTLED, World, error

CHANGES = (Assign, Attach, SetDeleteOnTermination, Create, Remove, Unassign)
PREFIXES = {"ENABLE_PREFIX_DELEGATION": "true"}


def targets(**env):
    return Targets.of(config.load({name: str(value) for name, value in env.items()}))


def settled(world, pods):
    world.wait(1)
    world.scale(pods)
    world.wait(3600)
    return world.shape()


@pytest.mark.parametrize(
    ("env", "shapes"),
    [
        ({"WARM_ENI_TARGET": 1}, {0: (1, 3), 5: (3, 9), 9: (3, 9)}),
        ({"WARM_IP_TARGET": 1, "MINIMUM_IP_TARGET": 1}, {0: (1, 1), 5: (2, 6), 9: (3, 9)}),
        ({"WARM_IP_TARGET": 2, "MINIMUM_IP_TARGET": 5}, {0: (2, 5), 5: (3, 7), 9: (3, 9)}),
        (
            PREFIXES | {"WARM_PREFIX_TARGET": 1},
            {0: (1, 16), 5: (1, 32), 16: (1, 32), 17: (1, 48), 58: (2, 80)},
        ),
        (
            PREFIXES | {"WARM_IP_TARGET": 1, "MINIMUM_IP_TARGET": 1},
            {0: (1, 16), 5: (1, 16), 17: (1, 32), 58: (2, 64)},
        ),
        ({"WARM_ENI_TARGET": 1, "MAX_ENI": 2}, {0: (1, 3), 5: (2, 6)}),
        ({"WARM_ENI_TARGET": 0}, {0: (1, 3), 3: (1, 3), 4: (2, 6)}),
        ({"MINIMUM_IP_TARGET": 4}, {0: (2, 4), 5: (2, 5)}),
    ],
)
def test_a_t3_small_settles_as_amazon_vpc_cni_k8s_does_going_up_and_coming_down(env, shapes):
    world = World(targets(**env))
    for pods in [*shapes, *reversed(shapes)]:
        assert settled(world, pods) == shapes[pods], pods


@settings(max_examples=seeds.scaled(40))
@given(
    enis=st.integers(1, 6),
    slots=st.integers(1, 14),
    warm=st.integers(1, 9),
    minimum=st.integers(0, 20),
    by_eni=st.booleans(),
    loads=st.lists(st.floats(0, 1), min_size=1, max_size=3),
)
def test_any_instance_type_settles_by_the_rule(enis, slots, warm, minimum, by_eni, loads):
    env = (
        {"WARM_ENI_TARGET": warm}
        if by_eni
        else {"WARM_IP_TARGET": warm, "MINIMUM_IP_TARGET": minimum}
    )
    world = World(targets(**env), Limits(enis, slots + 1, True))
    for load in loads:
        pods = int(load * enis * slots)
        wanted = (math.ceil(pods / slots) + warm) * slots if by_eni else max(pods + warm, minimum)
        held = min(wanted, enis * slots)
        attached, actual = settled(world, pods)
        in_use = sum(
            bool(entry.used) or entry.eni.is_primary for entry in world.pool.table.entries.values()
        )
        # Pods cannot be moved, so an ENI stays for as long as one is on it.
        assert attached == max(math.ceil(held / slots), in_use)
        assert actual == (attached * slots if by_eni else held)


def test_by_demand_it_keeps_few_when_quiet_and_more_while_pods_arrive():
    world = World(targets(), M5_4XLARGE)
    assert settled(world, 0) == (1, 7)
    world.scale(20)
    assert world.shape()[1] >= 20 + 10
    enis, held = settled(world, 20)
    assert enis == 1
    assert 20 + 4 <= held <= 20 + 9


@pytest.mark.parametrize("ticks_apart", [0, 1, 2, 4])
def test_a_burst_takes_few_calls_and_its_enis_come_side_by_side(ticks_apart):
    world = World(targets(), M5_4XLARGE)
    settled(world, 0)
    before = world.count(*CHANGES)
    began, most_at_once = {}, 0
    for tick in range(1000):
        world.add(sum(pod * ticks_apart == tick for pod in range(110)))
        world.now += 0.005
        for call in list(world.calls):
            if world.now - began.setdefault(call, world.now) >= 0.5:
                world.answer(call)
        most_at_once = max(
            most_at_once, sum(isinstance(c.step, Create | Attach) for c in world.calls)
        )
    assert len(world.pods) == 110
    assert world.count(*CHANGES) - before <= 16
    assert most_at_once >= 2


@pytest.mark.parametrize("period", [2, 20, 70, 200])
@pytest.mark.parametrize("env", [{"WARM_ENI_TARGET": 1}, {"WARM_IP_TARGET": 1}, {}])
def test_a_load_that_swings_around_a_threshold_does_not_attach_and_detach_in_a_loop(env, period):
    world = World(targets(IP_COOLDOWN_PERIOD=1, **env))
    settled(world, 2)
    for swing in range(900 // period + 8):
        if swing == 5:
            world.history.clear()  # the first few lengthen the release delay
        for pods in (4, 2):
            world.scale(pods)
            world.wait(period / 2)
    assert world.count(Attach, Remove) == 0


def test_new_pods_fill_the_fullest_prefix_so_that_whole_ones_go_back():
    world = World(targets(**PREFIXES, WARM_IP_TARGET=1))
    settled(world, 40)
    first, second, third = (list(world.pods)[start : start + 16] for start in (0, 16, 32))
    for sandbox in first[:14] + second[:6]:
        world.delete(sandbox)
    world.wait(60)
    world.scale(len(world.pods) + 13)
    for sandbox in first[14:]:
        world.delete(sandbox)
    world.wait(600)
    assert set(third) <= world.pods.keys()
    assert (len(world.pods), world.shape()) == (31, (1, 32))


def test_cooling_addresses_are_not_spare():
    world = World(targets(WARM_IP_TARGET=2), M5_4XLARGE)
    settled(world, 0)
    for _ in range(6):
        world.scale(1)
        world.scale(0)
    assert world.shape() == (1, 6 + 2)


def test_others_enis_take_up_slots_and_are_never_touched():
    world = World(targets(WARM_ENI_TARGET=3, MANAGE_UNTAGGED_ENI="false"))
    for device, ownership in ((1, Ownership.UNMANAGED), (2, Ownership.UNTAGGED)):
        eni = world.cloud.apply(Create(Place(0, device), 2, False, world.cloud.subnet))
        world.cloud.enis[eni.id] = replace(
            eni, ownership=ownership, attachment=Attachment("a", Place(0, device))
        )
    theirs = list(world.cloud.enis.values())[1:]
    settled(world, 3)
    world.add()
    assert "2 of them are not ours" in str(*world.refused)
    assert list(world.cloud.enis.values())[1:] == theirs


def test_a_refusal_to_assign_on_the_primary_eni_does_not_stop_new_enis():
    world = World(targets(WARM_IP_TARGET=2))
    world.wait(1, failing={Assign: DENIED})
    assert world.shape() == (2, 2)


def test_a_refusal_to_unassign_leaves_the_addresses_in_service():
    world = World(targets(WARM_IP_TARGET=1, MAX_ENI=1))
    settled(world, 3)
    world.scale(0)
    world.wait(600, failing={Unassign: DENIED})
    assert world.count(Unassign) > 0
    world.add(3)
    assert len(world.pods) == 3


def test_an_address_whose_release_is_uncertain_is_never_handed_out_even_after_a_restart():
    world = World(targets(WARM_IP_TARGET=1, MAX_ENI=1))
    settled(world, 3)
    world.scale(0)
    while not world.calls:
        world.now += 1
        world.turn()
    [late] = world.calls
    world.calls.clear()
    world.restart()
    world.answer(world.calls[0])  # a Describe that still shows them
    world.add(3)
    assert len(world.pods) == 1
    world.apply(late)
    world.wait(30)
    assert {pod.address for pod in world.pods.values()} == world.cloud.assigned()
    assert len(world.pods) == 3


def test_after_a_lost_reply_it_describes_before_it_repeats():
    world = World(targets(WARM_IP_TARGET=2))
    world.answer(world.calls[0])
    world.answer(world.calls[0], LOST)
    assert [type(call.step) for call in world.calls] == [Describe]
    world.wait(3600)
    assert (world.count(Assign), world.shape()) == (1, (1, 2))


def test_a_throttled_node_backs_off():
    world = World(targets())
    settled(world, 0)
    world.history.clear()
    world.add(2)
    world.wait(600, failing={Assign: THROTTLED, Create: THROTTLED})
    assert 3 < world.count(Assign, Create) < 20
    assert world.count(Describe) == 0


def test_a_node_with_no_address_to_give_keeps_trying_and_then_takes_all_that_a_call_can_get():
    world = World(targets(MAX_ENI=1), M5_4XLARGE)
    world.wait(600, failing={Assign: THROTTLED})
    assert 100 < world.count(Assign) < 140
    world.wait(6)
    assert world.shape() == (1, 29)
    assert settled(world, 0) == (1, 7)


def test_a_pod_gets_a_new_eni_while_only_assigns_are_throttled():
    world = World(targets(), M5_4XLARGE)
    world.add()
    world.wait(1, failing={Assign: THROTTLED})
    assert (len(world.pods), world.count(Create)) == (1, 1)
    world.scale(0)
    assert settled(world, 0) == (1, 7)


def test_a_throttled_node_starts_on_one_describe_and_lists_detached_enis_later():
    world = World(targets())
    detached = world.cloud.apply(Create(Place(0, 1), 0, False, world.cloud.subnet))
    world.answer(world.calls[0], THROTTLED)
    world.wait(5)
    assert world.history[:2] == [Describe(with_detached=True), Describe(with_detached=False)]
    assert world.pool.pick()
    world.wait(600)
    assert detached.id not in world.cloud.enis


def test_a_subnet_that_stays_full_is_asked_less_often_and_pods_are_still_told_at_once():
    world = World(targets(), M5_4XLARGE, "10.0.0.0/28")
    settled(world, 10)
    world.history.clear()
    for pod in range(1, 301):
        world.add()
        world.wait(1.01)
        assert len(world.refused) == pod
    assert world.count(*CHANGES) < 25


def test_a_cordoned_node_gets_no_more_enis_and_says_so():
    world = World(targets())
    world.pool.cordoned = True
    settled(world, 3)
    world.add()
    assert world.shape() == (1, 3)
    assert "cordoned" in str(*world.refused)


def test_pools_share_the_enis_and_give_them_back():
    world = World(targets(WARM_ENI_TARGET=3))
    assert settled(world, 1) == (3, 9)
    for name in ("red", "blue"):
        world.add(pool=name)
        world.wait(1)
    assert [eni.pool for eni in world.cloud.enis.values()] == ["", "red", "blue"]
    world.add(3, pool="red")
    world.wait(1)
    assert "3 of 3 addresses for red" in str(*world.refused)
    world.scale(1)
    world.wait(600)
    assert [eni.pool for eni in world.cloud.enis.values()] == [""] * 3


def test_a_pool_goes_on_in_its_next_subnet_when_one_is_full():
    world = World(targets(), M5_4XLARGE)
    world.add(40, pool="red")
    world.wait(5)
    assert (len(world.pods), world.refused) == (40, [])
    assert len({pod.address.packed[2] for pod in world.pods.values()}) == 2


def test_ipv6_pods_need_one_prefix_and_no_ipv4_address():
    world = World(targets(), families=(6,))
    assert settled(world, 300) == (1, 0)
    assert world.count(AssignPrefix6) == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_lost_ipv6_prefix_is_reclaimed_in_its_own_subnet(restarts):
    world = World(targets(), families=(6,))
    world.wait(1)
    primary, cloud = next(iter(world.cloud.enis.values())), world.cloud
    other = cloud.apply(Create(Place(0, 1), 0, False, cloud.subnets[2]))
    cloud.apply(Attach(other.id, Place(0, 1)))
    cloud.enis[other.id] = replace(cloud.enis[other.id], ownership=Ownership.ADOPTED)
    prefix = cloud.apply(AssignPrefix6(other.id))
    pod = Allocation(Sandbox("c", "eth0"), prefix[1], "veth")
    world.pods[pod.sandbox] = pod
    world.wait(30)
    world.restart()
    world.wait(30)
    cloud.enis[other.id] = replace(cloud.enis[other.id], prefixes6=frozenset())
    world.pool.resync_at(world.now)
    world.turn()
    if restarts:  # the next daemon never sees which ENI had it
        world.answer(world.calls[0])
        world.calls.clear()
        world.restart()
    world.wait(30)
    assert cloud.holder(pod.address).id == other.id
    assert restarts or AssignPrefix6(primary.id, prefix) not in world.history


def test_a_lost_ipv6_prefix_gets_a_new_eni_if_none_is_left_in_its_subnet():
    world = World(targets(), families=(6,))
    world.add(pool="red")
    world.wait(30)
    [pod] = world.pods.values()
    lost = world.cloud.enis.pop(world.cloud.holder(pod.address).id)
    red = world.specs["red"]
    world.pool.configure("red", replace(red, subnets=red.subnets[::-1]), world.now)
    world.turn()
    world.wait(30)
    assert world.cloud.holder(pod.address).subnet == lost.subnet


def test_an_eni_without_a_link_is_not_removed_while_its_ipv6_prefix_is_being_assigned():
    world = World(targets(), families=(6,))
    world.wait(1)
    world.links_come_up = False
    world.add(pool="red")
    for _ in range(400):
        for call in [call for call in world.calls if not isinstance(call.step, AssignPrefix6)]:
            world.answer(call)
        world.now += 1
        world.turn()
    assert ([type(call.step) for call in world.calls], world.count(Remove)) == ([AssignPrefix6], 0)


def test_a_dual_stack_pod_gets_both_addresses_or_neither():
    world = World(targets(), families=(4, 6))
    world.add()
    world.wait(5, failing={AssignPrefix6: DENIED})
    assert (world.pods, len(world.refused)) == ({}, 1)
    world.add()
    world.wait(5)
    assert [len(pod.addresses) for pod in world.pods.values()] == [2]


def test_a_refusal_to_attach_does_not_create_and_delete_enis_in_a_loop():
    world = World(targets())
    for _ in range(3):
        world.add()
        world.wait(1, failing={Attach: DENIED})
    world.wait(3600, failing={Attach: DENIED})
    assert world.count(Create) <= 2
    assert world.count(Attach) < 25
    world.add()
    world.wait(2)
    assert len(world.pods) == 4


@pytest.mark.parametrize("env", [{"WARM_ENI_TARGET": 1}, {}])
def test_an_address_that_is_gone_for_good_is_not_worth_making_room_for_twice(env):
    world = World(targets(**env))
    settled(world, 1)
    [pod] = world.pods.values()
    block, eni = IPv4Network(pod.address), world.cloud.holder(pod.address)
    world.cloud.enis[eni.id] = replace(eni, blocks=eni.blocks - {block})
    world.cloud.others.add(pod.address)
    world.taken_from_outside.add(block)
    world.pool.resync_at(world.now)
    world.turn()
    world.wait(600)
    world.history.clear()
    world.wait(7200)
    assert world.count(*CHANGES) == 0


def test_what_a_very_stale_describe_brings_back_is_not_handed_out():
    world = World(targets(WARM_IP_TARGET=1, MAX_ENI=1))
    settled(world, 3)
    stale = list(world.cloud.enis.values())
    world.scale(0)
    world.wait(120)
    world.restart()
    [describe] = world.calls
    describe.applied, describe.outcome = True, stale
    world.answer(describe)
    world.add(3)  # each address that it hands out is checked against EC2
    world.wait(60)
    assert len(world.pods) == 3


def test_lowering_max_eni_gives_idle_enis_back():
    world = World(targets(WARM_ENI_TARGET=3))
    assert settled(world, 0) == (3, 9)
    world.restart(targets(WARM_ENI_TARGET=3, MAX_ENI=1))
    assert settled(world, 0) == (1, 3)


def test_links_that_never_come_up_do_not_fill_the_node_or_churn_enis():
    world = World(targets(WARM_ENI_TARGET=1), M5_4XLARGE)
    world.links_come_up = False
    settled(world, 1)
    assert world.shape()[0] <= 3
    assert world.count(Create) < 10


def test_an_eni_that_no_longer_suits_its_pool_gives_way_at_once_to_a_waiting_pod():
    world = World(targets(WARM_ENI_TARGET=3))
    settled(world, 0)
    changed = replace(world.specs[NODE_POOL], groups=frozenset(["sg-new"]))
    world.specs[NODE_POOL] = changed
    world.pool.configure(NODE_POOL, changed, world.now)
    world.add()
    world.wait(1)
    assert len(world.pods) == 1


def test_a_subnet_that_refuses_enis_does_not_hold_up_the_pools_others():
    world = World(targets())
    settled(world, 0)
    world.add(pool="red")
    world.answer(world.calls[0], error("InvalidSubnetID.NotFound", transient=False))
    world.wait(1)
    [pod] = world.pods.values()
    assert pod.address in world.specs["red"].subnets[1].cidr


def test_a_pool_that_cannot_have_an_eni_does_not_cost_another_its_own_on_each_try():
    world = World(targets(WARM_ENI_TARGET=3))
    settled(world, 0)
    for _ in range(4):
        world.add(pool="blue")
        while world.calls:
            step = world.calls[0].step
            world.answer(world.calls[0], DENIED if isinstance(step, Create) and step.pool else None)
        world.wait(1.5)
    assert (len(world.refused), world.count(Remove)) == (4, 1)


def test_a_pod_is_told_at_once_that_the_only_eni_that_could_give_way_keeps_an_address():
    world = World(targets(MAX_ENI=2))
    settled(world, 4)
    sticky = list(world.pods)[-1]
    world.pool.table.allocations[sticky] = replace(world.pods.pop(sticky), pod=Pod("a", "db-0"))
    world.pool.table.release(sticky, world.now, world.now + 600)
    world.add(pool="blue")
    assert "the node is full" in str(*world.refused)


@pytest.mark.parametrize("stored", [Ownership.UNTAGGED, Ownership.UNMANAGED])
def test_an_eni_that_was_left_alone_is_taken_only_if_the_setting_is_given(stored):
    """Release 1dd0728 left untagged ENIs and EFAs alone, and had no such setting."""
    world = World(targets(WARM_IP_TARGET=1, MANAGE_UNTAGGED_ENI="false"))
    eni = world.cloud.apply(Create(Place(0, 1), 2, False, world.cloud.subnet))
    eni = replace(eni, ownership=stored, attachment=Attachment("a", Place(0, 1)))
    world.cloud.enis[eni.id] = eni
    settled(world, 0)
    world.cloud.enis[eni.id] = eni = replace(eni, ownership=Ownership.UNTAGGED)
    for _ in range(2):
        world.restart(targets(WARM_IP_TARGET=1))
        settled(world, 0)
        assert world.cloud.enis[eni.id] == eni
        assert not world.pool.inventory.enis[eni.id].is_managed
    world.restart(targets(WARM_IP_TARGET=1, MANAGE_UNTAGGED_ENI="true"))
    settled(world, 0)
    assert world.pool.inventory.enis[eni.id].is_managed
