"""Replies and objects of an unexpected form. A proxy spoils what the real API server sends."""

import asyncio
import copy
import json
from ipaddress import ip_address

import pytest

from ipamd import config, metrics
from ipamd.agent.cluster.policy import Enforcer
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.kube import eniconfigs, listing, node, peers, pods, policies, version
from ipamd.kube.errors import ApiError
from ipamd.kube.events import Recorder
from ipamd.model import Pod, Sandbox
from ipamd.policy import kinds
from ipamd.policy.compiler import Compiler
from ipamd.policy.index import ClusterIndex, LocalSandbox
from ipamd.policy.needs import Scope
from tests.kube.in_process import fail_once, listed, running, until
from tests.policy.table import Table

pytestmark = pytest.mark.xdist_group("apiserver")

JUNK = [None, 7, -1, 1 << 70, 1.5, True, "x", "\ud800", [], [7], [None], {}, {"x": []}]
METADATA = {"name": "a", "namespace": "x", "uid": "u", "labels": {"app": "a"}, "annotations": {}}
SELECTOR = {
    "matchLabels": {"app": "a"},
    "matchExpressions": [{"key": "k", "operator": "NotIn", "values": ["v"]}],
}
PEERS = [{"podSelector": SELECTOR}, {"ipBlock": {"cidr": "10.1.0.0/16", "except": ["10.1.1.0/24"]}}]
POLICY = {
    "metadata": METADATA,
    "spec": {
        "podSelector": SELECTOR,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": PEERS, "ports": [{"protocol": "TCP", "port": 80, "endPort": 81}]}],
    },
}
CLUSTER_POLICY = {
    "metadata": {"name": "a", "uid": "u"},
    "spec": {
        "tier": "Admin",
        "priority": 1,
        "subject": {"pods": {"podSelector": {"matchLabels": {"app": "a"}}}},
        "egress": [
            {
                "action": "Accept",
                "to": [{"networks": ["10.1.0.0/16"]}, {"domainNames": ["a.org"]}, {"nodes": {}}],
                "protocols": [{"tcp": {"destinationPort": {"range": {"start": 1, "end": 2}}}}],
            }
        ],
    },
}
SERVICE = {
    "metadata": METADATA,
    "spec": {"clusterIPs": ["172.20.0.9"], "ports": [{"port": 80, "targetPort": "web"}]},
}
POD = {
    "metadata": METADATA,
    "spec": {"nodeName": "n", "containers": [{"ports": [{"name": "web", "containerPort": 80}]}]},
    "status": {"phase": "Running", "podIP": "10.0.0.5", "podIPs": [{"ip": "10.0.0.5"}]},
}
NODE = {
    "metadata": {"name": "n", "labels": {"a": "b"}},
    "spec": {"unschedulable": True, "taints": [{"key": "k"}]},
    "status": {"conditions": [{"type": node.CONDITION, "status": "True", "message": "m"}]},
}
CONFIG = {"metadata": {"name": "c", "annotations": {"a": "b"}}, "spec": {"subnet": "subnet-0a"}}
ADDRESS = ip_address("10.0.0.5")


def spoilt(value):
    """Copies of the value, each with one part of it replaced by junk."""
    yield from JUNK
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        for part in spoilt(value[key]):
            whole = copy.deepcopy(value)
            whole[key] = part
            yield whole


def page(*items):
    return json.dumps({"metadata": {"resourceVersion": "1"}, "items": items}).encode()


def read(cluster, watch, *items):
    """The watch, after a list of these items."""

    async def scenario():
        cluster.proxy.intercept = lambda _, handler: handler.answer(200, page(*items))
        listed = asyncio.Event()
        watch.on_list(listed.set)
        async with running(watch), asyncio.timeout(30):
            await listed.wait()

    asyncio.run(scenario())
    return watch


def each_spoilt(sample):
    """With names of their own, so that one list can hold them all."""
    for number, item in enumerate(spoilt(sample)):
        metadata = item.get("metadata") if isinstance(item, dict) else None
        if isinstance(metadata, dict) and metadata.get("name") == sample["metadata"]["name"]:
            yield item | {"metadata": metadata | {"name": f"n{number}"}}
        else:
            yield item


def errors():
    return next(
        sample.value
        for sample in metrics.ERRORS.collect()[0].samples
        if sample.labels == {"fn": "kubernetes"}
    )


@pytest.mark.parametrize(
    ("make", "sample"),
    [
        (policies.watch, POLICY),
        (lambda client: policies.watch(client, kinds.CLUSTER), CLUSTER_POLICY),
        (lambda client: peers.watch_local_pods(client, "n"), POD),
        (lambda client: peers.watch_scope(client, Scope("services"), peers.service, bool), SERVICE),
        (peers.watch_namespaces, CONFIG),
        (lambda client: pods.watch(client, "n"), POD),
        (lambda client: node.watch(client, "n"), NODE),
        (eniconfigs.watch, CONFIG),
    ],
)
def test_junk_in_any_field_holds_up_no_other_object(cluster, caplog, make, sample):
    key = sample["metadata"].get("namespace", ""), "good"
    good = sample | {"metadata": sample["metadata"] | {"name": "good"}}
    alone = read(cluster, make(cluster.client()), good).objects[key]
    metrics.ERRORS.labels("kubernetes")
    before = errors()
    caplog.clear()
    watch = read(cluster, make(cluster.client()), *each_spoilt(sample), good)
    assert watch.objects[key] == alone
    assert watch.nameless
    assert errors() - before > len(watch.unreadable) > 10
    assert sum("unexpected form" in record.message for record in caplog.records) == 1


def enforced(policy, pod):
    index, table = ClusterIndex(), Table()
    index.put_policy(None, policy)
    index.put_pod(None, pod)
    sandbox = LocalSandbox(Pod("x", pod.name), "u", (ADDRESS.packed,), ("eni1",))
    index.put_sandbox(Sandbox("c", "eth0"), sandbox)
    table.apply(Compiler(index).advance())
    return table


def test_an_unreadable_policy_allows_nothing_to_the_pods_that_it_might_select(cluster):
    [pod] = read(cluster, peers.watch_local_pods(cluster.client(), "n"), POD).objects.values()
    watch = read(cluster, policies.watch(cluster.client()), POLICY, *each_spoilt(POLICY))
    friend = ip_address("10.1.0.1"), ADDRESS, "TCP", 80
    tables = {key: enforced(policy, pod) for key, policy in watch.objects.items()}
    assert [key for key in watch.unreadable if tables[key].passes(*friend)] == []
    assert len(watch.unreadable) > 100
    assert enforced(
        *read(cluster, policies.watch(cluster.client()), POLICY).objects.values(), pod
    ).passes(*friend)


def test_an_unreadable_policy_with_a_readable_selector_closes_no_other_pod(cluster):
    broken = POLICY | {"spec": POLICY["spec"] | {"ingress": [{"from": {}}]}}
    [whole] = read(cluster, policies.watch(cluster.client()), POLICY).objects.values()
    [closed] = read(cluster, policies.watch(cluster.client()), broken).objects.values()
    assert (closed.pods, closed.ingress, closed.egress) == (whole.pods, (), None)


def test_no_pod_starts_while_a_policy_has_no_readable_name(cluster):
    items = [{"spec": POLICY["spec"]}]

    def intercept(request, handler):
        listed = items if "networkpolicies" in request.path else ()
        return handler.answer(200, b"" if "watch" in request.query else page(*listed))

    async def scenario():
        settings = config.load({"IPAMD_NETWORK_POLICY": "true"})
        client = cluster.client()
        enforcer = Enforcer(settings, client, TableMonitor(), Recorder(client, "n"))
        watches = [
            asyncio.create_task(job()) for n, job in enforcer.tasks().items() if "watch" in n
        ]
        await until(lambda: "has not seen every policy" in str(enforcer.why_add_fails()))
        items[:] = [POLICY]
        await until(lambda: enforcer.why_add_fails() is None)
        assert not any(task.done() for task in watches)

    cluster.proxy.intercept = intercept
    asyncio.run(scenario())


def test_an_object_without_a_name_removes_nothing_until_a_list_is_whole(cluster):
    cluster.create("a")
    answers = [b"[]\n", page({"metadata": 7})]  # a watch that ends in junk, and the next list

    def intercept(_, handler):
        return answers and handler.answer(200, answers.pop(0))

    async def scenario():
        watch = cluster.watch(seconds=1)
        async with running(watch):
            await until(lambda: watch.objects)
            cluster.proxy.intercept = intercept
            await until(lambda: watch.nameless)
            assert list(watch.objects.values()) == ["a"]
            await until(lambda: not watch.nameless)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "answer",
    [
        b"null",
        b'{"kind": "Status", "metadata": {"resourceVersion": "1"}}',
        b'{"metadata": {"resourceVersion": "1"}, "items": {}}',
        b'{"metadata": {"resourceVersion": 1}, "items": []}',
        b'{"items": ' + b"[" * 5000,
    ],
    ids=lambda answer: answer[:50].decode(),
)
def test_another_reply_is_not_taken_for_an_empty_list(cluster, answer):
    cluster.create("a")
    fail_once(cluster, bool, 200, answer)
    assert listed(cluster.watch()) == ["a"]


def test_a_watch_recovers_from_each_kind_of_bad_event(cluster):
    events = [
        {"type": "ERROR", "object": {"code": "x"}},
        {"type": "RENAMED", "object": {"metadata": {"name": "a", "resourceVersion": "1"}}},
        {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "garbled"}}},
    ]

    async def recovers(event):
        watch = cluster.watch()
        async with running(watch):
            failed = fail_once(
                cluster, lambda r: "watch" in r.query, 200, json.dumps(event).encode() + b"\n"
            )
            lists = len(cluster.lists())
            await until(lambda: failed and len(cluster.lists()) > lists + 1 and watch.live)
            assert not watch.objects

    for event in events:
        asyncio.run(recovers(event))


def test_nesting_that_python_cannot_parse_spoils_only_itself():
    deep = '{"a": [' * 20_000 + '"]}\\""' + "]}" * 20_000
    text = f'{{"items": [{{"spec": {deep}, "name": "[a"}}, {{"name": "b"}}], "kind": "List"}}'
    items = []
    assert listing.read(bytearray(text.encode()), items.append) == {"kind": "List"}
    assert [item["name"] for item in items] == ["[a", "b"]


@pytest.mark.parametrize("answer", [b"[" * 5000, b"[]", b'{"spec": 7}', b"\xff"], ids=len)
def test_a_bad_reply_to_a_request_is_an_error_to_try_again(cluster, answer):
    cluster.proxy.intercept = lambda _, handler: handler.answer(200, answer)
    with pytest.raises(ApiError, match="about nodes has an unexpected form") as failure:
        asyncio.run(node.set_taint(cluster.client(), "n", tainted=True))
    assert failure.value.transient


def test_a_version_that_makes_no_sense_is_taken_as_unknown(caplog):
    version.check({"gitVersion": "v1." + "9" * 5000, "major": [], "minor": None})
    version.check({"gitVersion": 7})
    assert "does not say its version" in caplog.text
