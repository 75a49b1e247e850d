"""What the daemon writes: events, the node's condition and taint, and pods' annotations."""

import pytest

from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

OURS, THEIRS = "routed-eni/no-address:NoSchedule", "team:NoExecute"


def test_events_and_a_condition_say_why_a_pod_gets_no_address(join):
    member = join(MAX_ENI=1, IP_COOLDOWN_PERIOD=0)
    ready = {"type": "Ready", "status": "True"}
    member.api.call("PATCH", f"{member.path}/status", {"status": {"conditions": [ready]}})
    uid = member.schedule("late")
    member.node.add("a", "b", "c")
    for _ in range(8):
        member.node.refused("late")

    subjects = uid, member.name
    eventually(lambda: [e["count"] for each in subjects for e in member.events(each)] == [8, 8], 90)
    for subject in subjects:
        [event] = member.events(subject)
        assert (event["type"], event["reason"]) == ("Warning", "NoAddress")
        assert "the node is full" in event["message"]
        assert "raise MAX_ENI" in event["message"]
    eventually(lambda: member.condition().get("status") == "True")
    assert "raise MAX_ENI" in member.condition()["message"]
    assert member.relay.accepted < 20  # a write for each refusal would make 5 + 16
    assert member.taints() == set()

    member.node.delete("a")
    eventually(lambda: member.condition()["status"] == "False")
    assert len(member.read()["status"]["conditions"]) == 2


def test_a_full_node_is_tainted_until_it_has_room_even_across_a_restart(join):
    member = join(MAX_ENI=1, IP_COOLDOWN_PERIOD=0, IPAMD_TAINT_WHEN_FULL=True)
    theirs = [{"key": "team", "effect": "NoExecute"}]
    member.api.call("PATCH", member.path, {"spec": {"taints": theirs}})
    member.node.add("a", "b", "c")
    eventually(lambda: member.taints() == {OURS, THEIRS})
    member.node.delete("a")
    eventually(lambda: member.taints() == {THEIRS})
    member.node.add("d")
    eventually(lambda: member.taints() == {OURS, THEIRS})

    member.node.stop()
    member.start(MAX_ENI=2)
    eventually(lambda: member.taints() == {THEIRS})
    eventually(lambda: member.condition()["status"] == "False")


def test_a_tainted_node_that_keeps_no_spare_finds_out_when_ec2_relents(join):
    member = join(WARM_ENI_TARGET=0, IPAMD_TAINT_WHEN_FULL=True)
    member.node.add("a", "b", "c")
    everything = {"Effect": "Allow", "Action": "ec2:*", "Resource": "*"}
    growth = ["ec2:AssignPrivateIpAddresses", "ec2:CreateNetworkInterface"]
    no_growth = {"Effect": "Deny", "Action": growth, "Resource": "*"}
    member.node.lab.set_policy({"Version": "2012-10-17", "Statement": [everything, no_growth]})
    member.node.refused("d")
    eventually(lambda: member.taints() == {OURS})
    assert "ec2:" in member.condition()["message"]
    member.node.lab.set_policy(None)
    eventually(lambda: member.taints() == set(), 120, every=0.5)


def test_a_pod_is_annotated_with_its_own_address_and_never_a_forerunners(join):
    member = join(ANNOTATE_POD_IP=True, WARM_IP_TARGET=1)
    node = member.node

    def run(name):
        held = node.report()["pool"]["held"]
        member.schedule(name)
        eventually(lambda: node.report()["pool"]["held"] > held)  # the daemon has seen it
        address = str(node.add(name)[name])
        eventually(lambda: member.annotation(name) == address)
        return address

    member.report_status("web", podIP=run("web"))
    member.delete("web")
    member.schedule("web")  # while the old sandbox is still there
    run("later")
    assert member.annotation("web") is None

    node.delete("web")
    address = str(node.add("web")["web"])
    eventually(lambda: member.annotation("web") == address)
    node.delete("web")
    eventually(lambda: member.annotation("web") is None)


def test_an_annotation_that_the_api_server_missed_is_written_later(join):
    member = join(ANNOTATE_POD_IP=True)
    member.relay.cut()
    member.schedule("web")
    address = str(member.node.add("web")["web"])
    member.report_status("web", podIP=address)
    member.relay.repair()
    eventually(lambda: member.annotation("web") == address, 60)
