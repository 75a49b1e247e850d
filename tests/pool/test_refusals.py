"""What the pool does when EC2 keeps refusing, or refuses for a reason that it does not give."""

from dataclasses import replace

import pytest

from ipamd.aws.ec2_errors import refusal
from ipamd.errors import SHORTAGES
from ipamd.model import Attachment, Place
from ipamd.pool import shortage
from ipamd.pool.steps import Assign, Attach, Create
from ipamd.pool.targets import Sizing, Targets
from tests.pool.world import DENIED, M5_4XLARGE, World, error

ONE_SPARE = Targets(Sizing.ADDRESSES, warm=1)


def answer_for(world, seconds, failure_of):
    """Lets time pass. `failure_of` gives each step's error, or None to carry it out."""
    end = world.now + seconds
    while world.now < end:
        for call in list(world.calls):
            world.answer(call, failure_of(call.step))
        world.now += 0.1
        world.turn()


@pytest.mark.parametrize(
    ("code", "told"),
    [("Novel", True), ("PrivateIpAddressLimitExceeded", True), ("Unavailable", False)],
)
def test_a_pod_is_told_of_an_error_that_keeps_coming_unless_it_is_known_to_pass(code, told):
    world, failure = World(ONE_SPARE), refusal("Any", code, "No.", 400)
    world.add()
    world.wait(2, failing={Assign: failure, Create: failure})
    assert not world.refused
    world.wait(50, failing={Assign: failure, Create: failure})
    assert [f"{code} (No.), again and again" in why.cause for why in world.refused] == [True] * told
    world.now += 2
    world.add()
    world.wait(10)
    assert not world.waiting
    assert len(world.pods) == 2 - told


@pytest.mark.parametrize("code", ["InvalidParameterValue", "UnsupportedOperation"])
def test_prefixes_that_are_refused_in_unknown_words_give_way_to_single_addresses(code):
    world, failure = World(replace(ONE_SPARE, prefixes=True)), refusal("Any", code, "New.", 400)
    world.add(2)
    answer_for(world, 40, lambda step: failure if getattr(step, "prefixes", False) else None)
    assert (len(world.pods), world.refused) == (2, [])


def test_a_device_index_that_an_unlisted_eni_has_is_passed_over():
    world = World(ONE_SPARE)
    message = "Instance 'i-1' already has an interface attached at device index '1'."
    taken = refusal("AttachNetworkInterface", "InvalidParameterValue", message, 400)
    world.add(4)
    answer_for(world, 5, lambda s: taken if isinstance(s, Attach) and s.place.device == 1 else None)
    assert len(world.pods) == 4
    assert {eni.device for eni in world.cloud.enis.values()} == {0, 2}


def test_a_count_that_includes_reserved_addresses_costs_few_calls():
    world = World(Targets(Sizing.ENIS, warm=1), M5_4XLARGE)
    world.answer(world.calls[0])
    asked = []
    while assigns := [call for call in world.calls if isinstance(call.step, Assign)]:
        world.calls.remove(call := assigns[0])
        asked.append(call.step.count)
        world.pool.failed(call.step, error(SHORTAGES[0], transient=False), world.now, 0.5, 200)
        world.turn()
    assert asked == [29, 14, 7, 3, 1]


def test_a_node_whose_primary_eni_is_device_1_has_one_place_less():
    world = World(ONE_SPARE)
    [primary] = world.cloud.enis.values()
    moved = Attachment("attach-0", Place(0, 1), deleted_on_termination=True)
    world.cloud.enis[primary.id] = replace(primary, attachment=moved, primary=True)
    world.scale(6)
    world.add()
    world.answer_all()
    assert "6 of 6 addresses" in str(*world.refused)


def test_a_refused_create_is_not_blamed_once_another_subnet_has_given_an_eni():
    world = World(ONE_SPARE)
    world.links_come_up = False
    world.add(pool="red")
    first = world.specs["red"].subnets[0]
    answer_for(world, 5, lambda s: DENIED if isinstance(s, Create) and s.subnet == first else None)
    [(arrived, _, _)] = world.waiting
    assert "no link with its MAC" in str(shortage.timeout_error(world.pool, 5, arrived, "red"))


def test_an_old_refused_create_is_not_blamed_when_the_node_is_full():
    world = World(ONE_SPARE)
    world.add(pool="blue")
    world.answer_all(failing={Create: DENIED})
    assert DENIED.cause in world.refused.pop().cause
    world.scale(7)
    world.add(pool="blue")
    world.answer_all()
    assert "the node is full" in str(*world.refused)


def test_a_stale_describe_does_not_bring_back_an_enis_old_groups():
    world = World(ONE_SPARE)
    world.answer_all()
    [primary] = world.cloud.enis.values()
    for shown in ("sg-new", "sg-old"):
        world.cloud.enis[primary.id] = replace(primary, groups=frozenset([shown]))
        world.pool.resync_at(world.now)
        world.turn()
        world.answer_all()
        assert world.pool.inventory.enis[primary.id].groups == {"sg-new"}
    world.wait(15)  # it was not stale after all
    assert world.pool.inventory.enis[primary.id].groups == {"sg-old"}
