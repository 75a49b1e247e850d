"""The daemon is killed after each step of an operation in turn, and must come out clean."""

import itertools
from pathlib import Path

import pytest

from tests.nodes import Sandbox, eventually

TRIPWIRE = str(Path(__file__).with_name("tripwire"))
UNASSIGN = "UnassignPrivateIpAddresses"
pytestmark = pytest.mark.timeout(900)


def arm(node, step):
    node.path("/run/tripwire.log").write_text("")
    node.path("/run/tripwire.new").write_text(str(step))
    node.path("/run/tripwire.new").rename(node.path("/run/tripwire"))


def tripped(node, finished, seconds=60):
    """Waits for the daemon's death, or for the operation's end if it had fewer steps than that."""
    eventually(lambda: not node.lab.daemon_running(node.name) or finished(), seconds)
    try:
        node.path("/run/tripwire").unlink()
    except FileNotFoundError:
        eventually(lambda: not node.lab.daemon_running(node.name))
        return True
    return False


def steps(node):
    return node.path("/run/tripwire.log").read_text().splitlines()


def on_a_secondary_eni(launch):
    """A node whose next pod needs the most steps, with neighbours that must come to no harm."""
    node = launch(PYTHONPATH=TRIPWIRE, TRIPWIRE="pod", WARM_ENI_TARGET=2, IP_COOLDOWN_PERIOD=0)
    neighbours = node.add_in_turn(4)
    node.settle(enis=3)
    node.restart()
    return node, neighbours, node.pod_state()


def assert_clean(node, neighbours, state):
    eventually(lambda: node.pod_state() == state)
    assert {pod["name"]: pod["address"] for pod in node.report()["pods"]} == {
        name: str(address) for name, address in neighbours.items()
    }
    assert all(node.reachable(name, address) for name, address in neighbours.items())


def test_killed_at_each_step_of_add(launch):
    node, neighbours, state = on_a_secondary_eni(launch)
    for step in itertools.count(1):
        sandbox = Sandbox(node)
        arm(node, step)
        adding = sandbox.begin("ADD")
        died = tripped(node, lambda call=adding: call.process.poll() is not None)
        if died and step % 2 == 0:
            adding.process.kill()  # the runtime gives up too, and sends its DEL
            adding.process.wait()
            node.start()
        else:
            if died:
                node.start()
            address = adding.answer().address
            assert address not in neighbours.values()
            assert node.reachable(sandbox.name, address)
        assert sandbox.call("DEL").status == 0
        assert_clean(node, neighbours, state)
        if not died:
            break
    assert steps(node)[0] == "store"
    assert step == len(steps(node)) + 1 > 10


def test_killed_at_each_step_of_del(launch):
    node, neighbours, state = on_a_secondary_eni(launch)
    for step in itertools.count(1):
        sandbox = Sandbox(node)
        assert sandbox.call("ADD").status == 0
        arm(node, step)
        assert sandbox.call("DEL").status == 0
        died = tripped(node, lambda: node.pod_state() == state)
        if not died:
            break
        node.start()
        assert_clean(node, neighbours, state)
    assert "unstore" in steps(node)
    assert step > 4


def assert_holds(node, enis, held):
    node.settle(enis, held, seconds=90)
    eventually(lambda: all(eni["Attachment"]["DeleteOnTermination"] for eni in node.enis()))
    eventually(lambda: len(node.tagged_enis()) == enis - 1)
    eventually(lambda: node.sh("ip rule").count("32765:") == enis - 1)


def test_killed_at_each_step_of_adding_an_eni(launch):
    """After each call, and after each note of its reply. Each round asks for one ENI more."""
    node = launch("m5.4xlarge", PYTHONPATH=TRIPWIRE, TRIPWIRE="eni", WARM_ENI_TARGET=1)
    node.settle(enis=1)
    calls = ("CreateNetworkInterface", "AttachNetworkInterface", "ModifyNetworkInterfaceAttribute")
    fatal_steps = [f"{call}{then}" for call in calls for then in ("", " note")]
    for enis, step in enumerate(fatal_steps, 2):
        node.stop()
        arm(node, step)
        node.start(wait=False, WARM_ENI_TARGET=enis)
        assert tripped(node, lambda: False)
        node.start(WARM_ENI_TARGET=enis)
        assert_holds(node, enis, 29 * enis)
    assert len(node.calls("CreateNetworkInterface")) == len(fatal_steps)


def test_killed_at_each_step_of_releasing_an_eni_and_an_address(launch):
    """The nodes go side by side, since each must first sit out the pool's hold-down."""
    nodes = {}
    for last_step in (1, "DetachNetworkInterface", "DeleteNetworkInterface", UNASSIGN):
        minimum = 3 if last_step == UNASSIGN else 6
        nodes[last_step] = node = launch(
            MINIMUM_IP_TARGET=minimum, PYTHONPATH=TRIPWIRE, TRIPWIRE="eni"
        )
        node.settle(held=minimum)
        node.restart(MINIMUM_IP_TARGET=2 if last_step == UNASSIGN else 3)
        arm(node, last_step)  # the first is the note that withdraws it
    for last_step, node in nodes.items():
        assert tripped(node, lambda: False, 90)
        held = 2 if last_step == UNASSIGN else 3
        node.start(MINIMUM_IP_TARGET=held)
        pods = node.add(*"abc"[:held])
        assert_holds(node, 1, held)
        assert set(pods.values()) == node.held().keys()
