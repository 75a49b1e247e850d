"""A sandbox without a veth keeps its address until there is proof that it is gone."""

import asyncio
import json

import pytest

from ipamd import metrics
from ipamd.datapath import namespace
from ipamd.errors import Problem
from tests.agent.node import advance_clock, sh, stop_clock, until

# How the daemon learns of the pod: the files that are left when it starts again.
SOURCES = {
    "our ADD": None,
    "the database": "ipamd.db*",
    "the kernel": "nothing",
    "upstream's checkpoint": "ipam.json",
}


@pytest.fixture(autouse=True)
def mounted(tmp_path, monkeypatch):
    """Stands for /var/run/netns, which is the machine's. Links in it lead to pods' namespaces."""
    monkeypatch.setattr(namespace, "MOUNTED", tmp_path / "netns")
    namespace.MOUNTED.mkdir()
    return namespace.MOUNTED


async def add(node, name="web"):
    pod = node.pod(name)
    pod.mount = namespace.MOUNTED / f"{name}-{len(node.pods)}"
    pod.mount.symlink_to(pod.path)
    pod.env["CNI_NETNS"] = str(pod.mount)
    return await pod.add()


async def restart(node, source, while_down=lambda: None):
    await node.stop()
    node.agent.checkpointer.write()
    for file in set(node.folder.glob("ipam*")) - set(node.folder.glob(SOURCES[source])):
        file.unlink()
    if source == "upstream's checkpoint":
        for link in json.loads(sh("ip -json link")):
            sh(f"ip link set {link['ifname']} alias ''")
    while_down()
    await node.start()


def replace_eth0(pod):
    pod.sh("ip link set eth0 down")
    pod.sh("ip link set eth0 name old")
    pod.sh("ip link add eth0 type veth peer name inner")
    pod.sh(f"ip address add {pod.address}/32 dev eth0")
    pod.sh("ip link delete old")


def vanish(pod):
    pod.mount.unlink(missing_ok=True)
    pod.vanish()


def unwired(node):
    return {pod["name"]: pod["unwired"] for pod in node.report()["pods"] if pod["unwired"]}


async def retried(condition):
    """Lets the clock run fast until the condition holds."""
    if asyncio.get_running_loop().stopped_at is None:
        stop_clock()
    while not condition():
        await advance_clock(1)
        await asyncio.to_thread(lambda: None)


async def assert_kept(node, pod):
    await until(lambda: "about to" not in unwired(node).get("web", {"cause": "about to"})["cause"])
    await node.agent.lost_veths.rewire_or_free()
    assert f"ipamctl free {pod.address}" in unwired(node)["web"]["remedy"]
    assert metrics.REGISTRY.get_sample_value("ipamd_unwired_pods") == 1
    assert pod.address not in [(await add(node, name)).address for name in "abc"]


@pytest.mark.parametrize("source", SOURCES)
async def test_a_pod_that_replaces_its_interface_keeps_its_address_until_it_is_gone(node, source):
    await node.start()
    pod = await add(node)
    if SOURCES[source]:
        await restart(node, source)
    replace_eth0(pod)
    await assert_kept(node, pod)
    assert "already has an interface named eth0" in unwired(node)["web"]["cause"]
    await node.start()
    assert "web" in unwired(node)
    vanish(pod)
    await retried(lambda: len(node.report()["pods"]) == 3)


@pytest.mark.parametrize("source", ["the database", "upstream's checkpoint"])
@pytest.mark.parametrize("has_path", [True, False], ids=["mounted", "kept by a process"])
async def test_an_interface_may_be_replaced_while_no_daemon_runs(node, source, has_path):
    await node.start()
    pod = await add(node)
    await restart(node, source, lambda: (replace_eth0(pod), has_path or pod.mount.unlink()))
    await assert_kept(node, pod)
    vanish(pod)
    await retried(lambda: len(node.report()["pods"]) == 3)


async def test_an_entry_of_the_checkpoint_is_kept_while_a_namespace_lacks_its_veth(node):
    await node.start()
    pod = await add(node)
    sh(f"ip link add other type veth peer name net1 netns {pod.path}")
    await restart(node, "upstream's checkpoint", lambda: sh(f"ip link delete {pod.veth}"))
    await assert_kept(node, pod)
    assert (await pod.call("DEL")).status == 0
    assert not unwired(node)


@pytest.mark.parametrize("source", list(SOURCES)[1:])
async def test_a_deleted_veth_is_made_again_however_the_pod_became_known(node, source):
    await node.start()
    pod, other = await add(node), await add(node, "other")
    await restart(node, source)
    pod.sh("ip link delete eth0")
    await until(lambda: "eth0" in pod.sh("ip link") and other.reaches(pod))


@pytest.mark.parametrize("source", list(SOURCES)[1:])
async def test_a_sandbox_that_vanished_while_no_daemon_ran_is_freed_at_once(node, source):
    await node.start()
    pod, _ = await add(node), await add(node, "other")

    def while_down():
        vanish(pod)
        sh(f"while ip link show {pod.veth}; do sleep 0.02; done")

    await restart(node, source, while_down)
    assert [each["name"] for each in node.report()["pods"]] == ["other"]


async def test_a_namespace_that_outlives_its_path_and_its_veth_keeps_the_address(node):
    await node.start()
    pod = await add(node)
    await until(lambda: node.agent.wiring.nsid_of(*node.agent.state.allocations.values()))
    pod.mount.unlink()
    pod.sh("ip link delete eth0")
    await assert_kept(node, pod)


async def test_a_namespace_of_other_software_that_gets_the_same_id_keeps_no_address(node):
    await node.start()
    pod = await add(node)
    replace_eth0(pod)
    await until(lambda: unwired(node))
    stop_clock()
    before = sh("ip netns list-id")
    vanish(pod)
    await until(lambda: sh("ip netns list-id") != before)
    sh(f"ip link add other type veth peer name eth0 netns {node.pod('container').path}")
    assert sh("ip netns list-id") == before
    await retried(lambda: not node.report()["pods"])


async def test_the_veth_comes_back_once_the_pod_makes_room_even_if_its_name_is_taken(node):
    await node.start()
    old = await add(node)
    replace_eth0(old)
    await until(lambda: unwired(node))
    new = await add(node)
    old.sh("ip link delete eth0")
    await retried(lambda: not unwired(node))
    assert new.reaches(old)
    assert (await new.check()).status == 0


async def test_a_repeated_add_that_fails_does_not_free_the_address(node):
    await node.start()
    pod = await add(node)
    replace_eth0(pod)
    assert "already has an interface" in (await pod.call("ADD")).text
    await assert_kept(node, pod)


async def test_an_operator_can_free_only_an_address_without_a_veth(node):
    await node.start()
    pod = await add(node)
    with pytest.raises(Problem, match="default/web uses"):
        node.agent.lost_veths.free(pod.address)
    replace_eth0(pod)
    await until(lambda: unwired(node))
    node.agent.lost_veths.free(pod.address)
    with pytest.raises(Problem, match="no pod of this node has"):
        node.agent.lost_veths.free(pod.address)


async def test_a_checkpoint_that_missed_the_last_del_brings_no_pod_back(node):
    await node.start()
    pod = await add(node)
    await node.stop()
    node.agent.checkpointer.write()
    await pod.call("DEL")
    await node.start()
    assert node.report()["pods"] == []


async def test_a_pod_that_fills_its_namespace_is_not_read_and_can_be_deleted(node):
    await node.start()
    pod = await add(node)
    routes = (f"route add 100.64.{n >> 8}.{n & 255} dev eth0\n" for n in range(5001))
    (node.folder / "routes").write_text("".join(routes))
    pod.sh(f"ip -batch {node.folder}/routes")
    assert "more than 5000 routes" in (await pod.check()).text
    assert (await pod.call("DEL")).status == 0
