"""How many calls a pool that sizes itself by demand makes, and what it holds in between."""

from dataclasses import replace

from ipamd.model import Pod
from ipamd.pool.steps import Assign, Create, Describe, Remove, Unassign
from ipamd.pool.targets import Targets
from tests.pool.world import LOST, M5_4XLARGE, THROTTLED, World

CHANGES = (Assign, Create, Remove, Unassign)


def quiet_node(pods, cidr="10.0.0.0/24"):
    world = World(Targets(), M5_4XLARGE, cidr)
    world.wait(1)
    world.scale(pods)
    world.wait(3600)
    world.history.clear()
    return world


def add_slowly(world, pods, failing=None):
    for _ in range(pods):
        world.add()
        world.wait(40, failing)


def spare(world):
    return world.shape()[1] - len(world.pods)


def test_the_first_call_of_a_burst_fills_the_primary_eni_before_any_pod_waits():
    world = quiet_node(0)
    while not world.calls:
        world.add()
    [assign] = world.calls
    assert (assign.step.count, world.waiting) == (22, [])
    world.add(50 - len(world.pods))
    assert world.count(Create) > 0
    world.answer(assign)
    assert len(world.pods) == 29


def test_what_a_small_burst_does_not_take_is_released_within_a_minute():
    world = quiet_node(0)
    world.scale(10)
    world.wait(60)
    assert (world.shape(), world.count(*CHANGES)) == ((1, 17), 2)


def test_pods_that_replace_each_other_cause_no_call():
    world = quiet_node(15)
    for pods in (11, 17, 12, 16, 11, 15):
        add_slowly(world, pods - len(world.pods))
        world.scale(pods)
        world.wait(120)
    world.wait(3600)
    assert world.history == []


def test_a_small_surplus_goes_five_minutes_after_the_last_pod_left_and_a_large_one_at_once():
    small, large = quiet_node(20), quiet_node(20)
    small.scale(15)
    large.scale(5)
    for world in (small, large):
        world.wait(60)
    assert (spare(small), spare(large)) == (12, 7)
    small.wait(270)
    assert spare(small) == 7


def test_a_node_whose_last_pod_has_left_keeps_no_surplus():
    world = quiet_node(5)
    world.scale(0)
    world.wait(60)
    assert spare(world) == 7


def test_cooling_addresses_spare_a_call_until_few_warm_ones_are_left():
    world = quiet_node(10)
    world.scale(4)
    for _ in range(5):
        world.add()
        world.wait(2)
    assert world.history == []
    world.add()
    assert world.count(Assign) == 1


def test_addresses_that_are_kept_for_sticky_pods_spare_no_call():
    world = quiet_node(10)
    table = world.pool.table
    for number, sandbox in enumerate(list(world.pods)[:6]):
        table.amend(replace(world.pods.pop(sandbox), pod=Pod("a", f"db-{number}")))
        table.release(sandbox, world.now, world.now + 600)
    add_slowly(world, 4)
    assert world.count(Assign) == 1


def test_no_eni_is_added_while_an_assign_brings_enough():
    world = quiet_node(19)
    for _ in range(3):
        world.add()
        world.wait(2)
    assert (world.count(Assign), world.count(Create)) == (1, 0)


def test_refused_adds_do_not_count_as_demand_when_the_subnet_has_room_again():
    world = quiet_node(10)
    world.cloud.others = set(world.cloud.free())
    world.scale(17)
    for _ in range(100):
        world.add()
        world.wait(0.6)
    assert len(world.refused) == 100
    world.cloud.others.clear()
    while len(world.pods) == 17:
        world.add()
        world.wait(0.6)
    assert world.shape()[0] == 1


def test_a_throttled_release_is_repeated_less_and_less_often():
    world = quiet_node(20)
    world.scale(0)
    world.wait(600, failing={Unassign: THROTTLED})
    assert 2 < world.count(Unassign) < 6
    world.wait(900)
    assert spare(world) == 7


def test_in_an_outage_a_node_seldom_retries_until_a_pod_waits():
    world, outage = quiet_node(10), {Assign: THROTTLED, Describe: LOST, Create: THROTTLED}
    add_slowly(world, 7, outage)
    world.wait(300, outage)
    assert (world.pool.pick(), world.waiting) == (None, [])
    assert 3 < len(world.history) < 12
    world.add()
    world.wait(6)
    assert len(world.pods) == 18
