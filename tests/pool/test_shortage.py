"""What a pod is told when it gets no address."""

from ipamd.pool import shortage
from ipamd.pool.backoff import Backoff
from ipamd.pool.steps import Assign, Create, SetDeleteOnTermination, Unassign
from ipamd.pool.targets import Sizing, Targets
from tests.pool.world import DENIED, THROTTLED, World, error

ONE_SPARE = Targets(Sizing.ADDRESSES, warm=1)


def told(world):
    arrived, name, _ = world.waiting[0]
    return str(shortage.timeout_error(world.pool, world.now - arrived, arrived, name))


def test_a_refusal_from_before_the_pod_arrived_is_not_blamed_for_a_slow_call():
    world = World(ONE_SPARE)
    world.wait(1, failing={Assign: DENIED, Create: DENIED})
    world.now += 2
    world.add()  # the permission has been granted, and the next call gets no answer
    assert world.calls
    world.now += 5
    assert "EC2 is slow to answer" in told(world)


def test_an_old_refusal_to_unassign_is_not_blamed_for_a_missing_link():
    world = World(ONE_SPARE)
    world.scale(2)
    world.scale(0)
    world.wait(600, failing={Unassign: DENIED})
    world.links_come_up = False
    world.add(4)
    world.wait(5, failing={Unassign: DENIED})
    assert "no link with its MAC" in told(world)


def test_a_refusal_that_holds_up_no_address_is_not_blamed_for_a_missing_link():
    world = World(ONE_SPARE)
    world.links_come_up = False
    world.add(4)
    world.wait(5, failing={SetDeleteOnTermination: DENIED})
    assert "no link with its MAC" in told(world)


def test_a_refusal_in_another_pool_is_not_blamed():
    world = World(ONE_SPARE)
    world.add(pool="red")
    world.answer(world.calls[0])  # the first Describe
    [assign] = [call for call in world.calls if isinstance(call.step, Assign)]
    world.answer(assign, THROTTLED)
    assert "EC2 is slow to answer" in told(world)


def test_a_refusal_during_the_wait_is_the_reason():
    world = World(ONE_SPARE)
    world.add()
    world.wait(20, failing={Assign: THROTTLED, Create: THROTTLED})
    assert THROTTLED.cause in told(world)


def test_an_earlier_refusal_is_the_reason_while_its_backoff_lasts():
    world = World(ONE_SPARE)
    world.answer_all(failing={Assign: THROTTLED})
    world.now += 0.1
    world.add()
    assert not world.calls
    assert THROTTLED.cause in told(world)


def test_only_a_shortage_that_goes_on_makes_new_pods_fail_without_another_try():
    backoff, full = Backoff(), error("InsufficientFreeAddressesInSubnet", transient=False)

    def next_pod_fails_at_once(now):
        backoff.ran_out("subnet-a", False, 0, full, now, jitter=0.5)
        return backoff.shortages["subnet-a", False].applies_to(now + 2)

    assert [next_pod_fails_at_once(now) for now in (0, 50, 86_400)] == [False, True, False]
