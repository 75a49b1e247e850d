"""What the daemon learns from the API server, and how it does without."""

import json
import subprocess
import sys

import pytest

from tests.kube.member import URL
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

WATCH_EVENTS = f"""
import asyncio, json, sys
from ipamd.config import load
from ipamd.kube import access, client, watch

way = access.service_account(load({{"CLUSTER_ENDPOINT": "{URL}"}}))

async def main():
    events = watch.Watch(
        client.Client(way), client.Resource("events"), lambda event: event["message"],
        labels="set=" + sys.argv[1], seconds=1,
    )
    events.on_list(lambda: print(len(events.objects), flush=True))
    events.on_change(lambda *change: events.synced and print(json.dumps(change), flush=True))
    await events.run()

asyncio.run(main())
"""


def test_the_pool_grows_for_scheduled_pods_before_any_add(join):
    member = join(WARM_IP_TARGET=1)
    before = member.read()
    member.schedule("elsewhere", nodeName="another")
    member.schedule("on-the-host", hostNetwork=True)
    for name in ("a", "b", "c"):
        member.schedule(name)
    member.node.settle(enis=2, held=4)

    for name, address in member.node.add("a", "b", "c").items():
        member.report_status(name, podIP=str(address))
    member.node.settle(held=4)
    assert member.node.metric("ipamd_add_wait_seconds_count") == 0
    assert member.read() == before
    assert member.events(member.name) == []
    assert member.warnings() == []


def test_pods_that_need_no_address_are_not_expected(join):
    member = join(start=False, WARM_IP_TARGET=1)
    for name in ("failed", "running", "ending", "pending"):
        member.schedule(name)
    member.report_status("failed", phase="Failed")
    member.report_status("running", podIP="10.0.9.9")
    member.api.call("DELETE", "/api/v1/namespaces/default/pods/ending?gracePeriodSeconds=600")
    member.start()
    member.node.settle(held=2)


def test_pods_get_addresses_without_the_api_server_and_the_watch_resumes(join):
    member = join(start=False, WARM_IP_TARGET=1)
    member.relay.cut()
    member.start(watching=False)
    member.node.add("early")
    eventually(lambda: member.relay.accepted >= 3)
    [loss] = member.warnings()
    assert f"cannot reach the API server at {URL}" in loss
    member.relay.repair()
    eventually(lambda: member.lists("pods") and member.lists("nodes"), 60)
    member.watches()

    member.relay.cut()
    tries = member.relay.accepted
    member.schedule("missed")
    eventually(lambda: member.relay.accepted >= tries + 4)
    member.relay.repair()
    member.node.settle(held=3)
    assert member.lists("pods") == 1
    assert len(member.warnings()) == 2
    assert member.node.log().count("answers again") == 2


def test_a_watch_that_is_too_far_behind_lists_again(join):
    member = join(WARM_IP_TARGET=1)
    member.schedule("gone")
    member.node.settle(held=2)
    member.relay.cut()
    member.delete("gone")
    member.schedule("a")
    member.schedule("b")
    member.api.kill()  # its next life knows of no change before its own start
    member.api.start()
    member.relay.repair()
    eventually(lambda: member.lists("pods") == 2, 120)
    assert "answered 410 to watch pods" in member.node.log()
    member.node.settle(held=3)


def test_a_watch_reads_every_page_and_leaves_a_silent_connection(join):
    member = join(start=False, granted={"events": ["list", "watch"]})
    events = "/api/v1/namespaces/default/events"  # not cached, so the server does page them

    def create(message):
        metadata = {"name": f"{member.name}.{message}", "labels": {"set": member.name}}
        event = {"metadata": metadata, "message": message, "involvedObject": {"kind": "Node"}}
        member.api.call("POST", events, event)

    for number in range(105):
        create(str(number))
    argv = [sys.executable, "-c", WATCH_EVENTS, member.name]
    with member.node.lab.popen(member.node.name, argv, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline()) == 105
            create("new")
            assert json.loads(watcher.stdout.readline()) == [None, "new"]
            member.relay.silence()
            member.api.call("DELETE", f"{events}/{member.name}.7")
            assert json.loads(watcher.stdout.readline()) == ["7", None]
        finally:
            watcher.kill()


def test_a_cordoned_node_gets_no_more_enis_unless_told_to(join):
    member = join(WARM_IP_TARGET=3)
    node = member.node
    member.api.call("PATCH", member.path, {"spec": {"unschedulable": True}})
    eventually(lambda: "the node is cordoned" in node.log())
    node.add("a", "b", "c")
    assert "uncordon the node" in node.refused("d").text
    assert len(node.enis()) == 1

    member.api.call("PATCH", member.path, {"spec": {"unschedulable": False}})
    eventually(lambda: len(node.enis()) >= 2)

    member.api.call("PATCH", member.path, {"spec": {"unschedulable": True}})
    node.stop()
    member.start(AWS_MANAGE_ENIS_NON_SCHEDULABLE=True)
    node.add("d", "e", "f", "g")
    assert len(node.enis()) == 3


def test_a_missing_right_is_logged_once_by_verb_and_resource(join):
    member = join(start=False, granted={"nodes": ["list", "watch"]})
    member.start(watching=False)
    eventually(lambda: member.node.log().count("ipamd may not list pods") >= 5)
    [warning] = member.warnings()
    assert "let its ClusterRole list pods" in warning
    member.node.add("a")
