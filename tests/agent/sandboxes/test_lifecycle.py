"""CHECK, DEL, GC, spooled DELs, and restarts."""

import random

import pytest

from cni import spool
from tests import seeds
from tests.agent.node import eni, sh, until


def running(node):
    return {pod["name"] for pod in node.report()["pods"]}


def gc(node, *valid):
    listed = [{"containerID": pod.env["CNI_CONTAINERID"], "ifname": "eth0"} for pod in valid]
    return node.call("GC", {"cni.dev/valid-attachments": listed})


async def test_a_del_stops_traffic_at_once_and_leaves_nothing(node):
    await node.start(IP_COOLDOWN_PERIOD=30)
    other = await node.pod("other").add()
    before = node.kernel_state()
    pod = await node.pod().add()
    assert [(await pod.call("DEL")).status for _ in range(2)] == [0, 0]
    assert not other.reaches(pod)
    assert node.addresses()[pod.address]["state"] == "cooling"
    await until(lambda: node.kernel_state() == before)


async def test_a_late_del_of_an_older_sandbox_leaves_its_replacement_alone(node):
    await node.start()
    old, other = await node.pod().add(), await node.pod("other").add()
    new = await node.pod().add()
    assert new.veth == old.veth
    assert other.reaches(old)
    await old.call("DEL")
    assert other.reaches(new)
    assert (await new.check()).status == 0


@pytest.mark.parametrize(
    ("damage", "named"),
    [("route flush default", "is missing"), ("link set eth0 down", "eth0 is down")],
)
async def test_check_names_what_is_wrong_inside_the_pod(node, damage, named):
    await node.start()
    pod = await node.pod().add()
    assert (await pod.check()).status == 0
    pod.sh(f"ip {damage}")
    assert named in (await pod.check()).text


async def test_gc_frees_the_other_sandboxes_when_one_fails(node):
    await node.start()
    *_, kept = [await node.pod(name).add() for name in "abcd"]
    with node.failing_request(1):
        answer = await gc(node, kept)
    assert running(node) == {"a", "d"}
    assert "default/a" in answer.text
    assert (await gc(node, kept)).status == 0
    assert running(node) == {"d"}


async def test_spooled_dels_are_finished_when_one_fails(node):
    await node.start()
    folder = str(node.folder / "pending-dels")
    for name in "abc":
        spool.put((await node.pod(name).add()).env["CNI_CONTAINERID"], "eth0", folder)
    with node.failing_request(1):
        node.agent.sandboxes.finish_spooled_dels()
    assert len(running(node)) == len(spool.pending(folder)) == 1
    await until(lambda: not running(node) and not spool.pending(folder))


async def test_a_spooled_del_does_not_undo_a_later_add(node):
    await node.start()
    pod = await node.pod().add()
    spool.put(pod.env["CNI_CONTAINERID"], "eth0", str(node.folder / "pending-dels"))
    await pod.add()
    await node.start()
    assert (await pod.check()).status == 0


@pytest.mark.parametrize("seed", seeds.some(3))
async def test_after_any_calls_and_restarts_each_pod_has_its_own_working_address(node, seed):
    choose, enis = random.Random(seed), (eni(0, 9), eni(1, 9), eni(2, 9))
    for each in enis[1:]:
        node.plug_in(each)
    await node.start(*enis)
    empty, pods = node.kernel_state(), []
    for _ in range(30):
        action = choose.choice(["add"] * 4 + ["fail", "del", "del", "gc", "restart", "forget"])
        if action == "add":
            pods.append(await node.pod(choose.choice("abcdef")).add())
        elif action == "fail":
            with node.failing_request(choose.randint(1, 4)):
                assert (await node.pod(choose.choice("abcdef")).call("ADD")).status == 1
        elif action == "del" and pods:
            assert (await pods.pop(choose.randrange(len(pods))).call("DEL")).status == 0
        elif action == "gc":
            pods = [pod for pod in pods if choose.random() < 0.7]
            assert (await gc(node, *pods)).status == 0
        elif action in ("restart", "forget"):
            for file in node.folder.glob("ipam*") if action == "forget" else ():
                file.unlink()
            await node.start(*enis)
        listed = sorted(each["address"] for each in node.report()["pods"])
        assert listed == sorted({str(pod.address) for pod in pods})
        assert len(listed) == len(pods)
        assert [(await pod.check()).status for pod in pods] == [0] * len(pods)
    await gc(node)
    await until(lambda: node.kernel_state() == empty)
    assert "eni" not in sh("ip link")
