"""Which pod the index finds at an address when pod status is late, conflicting or missing."""

from ipaddress import IPv4Address

import pytest

from ipamd import config
from ipamd.agent.cluster.policy import Enforcer
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.errors import Problem
from ipamd.kube.access import Access, Server, Stored
from ipamd.kube.client import Client
from ipamd.kube.events import Recorder
from ipamd.model import Allocation, Pod, Sandbox
from ipamd.policy import reading
from ipamd.policy.api import Namespace, Peer, Port, Term, Tier, Workload, selects
from ipamd.policy.index import ClusterIndex, LocalSandbox

AT = IPv4Address("10.0.0.1").packed
SANDBOX = Sandbox("c", "eth0")


def pod(uid, **fields):
    return Workload(**{"namespace": "x", "name": uid, "uid": uid, "labels": {}} | fields)


def policy(**spec):
    return reading.policy({"metadata": {"namespace": "x", "name": "p"}, "spec": spec})


@pytest.mark.parametrize(
    ("loser", "winner"),
    [
        ({"created": "2026-01-01"}, {"created": "2026-01-02"}),
        ({"created": "2026-01-02", "terminating": True}, {"created": "2026-01-01"}),
        (
            {"created": "2026-01-02", "from_annotation": True},
            {"created": "2026-01-01", "terminating": True},
        ),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_pods_that_claim_an_address_the_more_likely_one_has_it(loser, winner, order):
    index = ClusterIndex()
    pods = [pod("z-loser", addresses=(AT,), **loser), pod("winner", addresses=(AT,), **winner)]
    for each in pods[::order]:
        index.put_pod(None, each)
    assert index.endpoints[AT].pod.uid == "winner"
    index.put_pod(pods[1], None)
    assert index.endpoints[AT].pod.uid == "z-loser"


def test_on_this_node_only_a_sandbox_gives_a_pod_an_address():
    index = ClusterIndex()
    index.put_pod(None, pod("old", addresses=(AT,), local=True))
    assert index.endpoints == {}
    index.put_pod(None, pod("far", addresses=(AT,), created="9999"))
    index.put_pod(None, pod("new", local=True))
    index.put_sandbox(SANDBOX, LocalSandbox(Pod("x", "new"), "new", (AT,), ("veth",)))
    assert index.endpoints[AT].pod.uid == "new"


@pytest.mark.parametrize("name", [Pod("x", "web"), None])
@pytest.mark.parametrize("order", [1, -1])
def test_an_adopted_sandbox_finds_its_pod_and_is_not_taken_over_by_another_pod_of_that_name(
    name, order
):
    index, old = ClusterIndex(), pod("old", name="web", addresses=(AT,), local=True)
    for step in [
        lambda: index.put_sandbox(SANDBOX, LocalSandbox(name, "", (AT,), ("veth",))),
        lambda: index.put_pod(None, old),
    ][::order]:
        step()
    index.put_pod(old, pod("new", name="web", local=True))
    assert index.endpoints[AT].pod is old


def test_a_sandbox_without_a_pod_is_isolated_by_any_policy_of_its_namespace():
    index = ClusterIndex()
    index.put_sandbox(SANDBOX, LocalSandbox(Pod("x", "gone"), "uid", (AT,), ("veth",)))
    unknown = index.endpoints[AT]
    assert index.tiers(unknown, "ingress") == []
    absent = {"matchExpressions": [{"key": "k", "operator": "DoesNotExist"}]}
    index.put_policy(None, policy(podSelector=absent, ingress=[{}]))
    assert index.tiers(unknown, "ingress") == [Tier([], "deny")]
    assert index.tiers(unknown, "egress") == []


def test_a_namespace_that_has_not_been_seen_is_not_treated_as_one_without_labels():
    peer = Peer((Term("env", ("prod",), False),), ())
    assert peer.covers(Namespace("x", {}))
    assert not peer.covers(Namespace("x", None))


def test_what_cannot_be_understood_allows_nothing():
    odd = {"matchExpressions": [{"key": "k", "operator": "Like"}]}
    peers = [{"serviceSelector": {}}, {"ipBlock": {"cidr": "::/0", "except": ["?"]}}]
    rule = {"from": [*peers, {"podSelector": odd}], "ports": [{"protocol": "QUIC"}]}
    [rule] = policy(ingress=[rule]).ingress
    assert (rule.anyone, rule.blocks, rule.ports) == (False, (), ())
    assert [selects(peer.pods, {"k": ""}) for peer in rule.peers] == [False]


@pytest.mark.parametrize("text", ["10.0.100.7/24", "010.000.100.00/024", "::ffff:10.0.100.0/120"])
def test_a_cidr_is_read_as_leniently_as_the_api_server_takes_it(text):
    [rule] = policy(ingress=[{"from": [{"ipBlock": {"cidr": text}}]}]).ingress
    assert [str(block.cidr) for block in rule.blocks] == ["10.0.100.0/24"]


def test_a_sidecar_has_named_ports_and_another_init_container_has_none():
    def container(number, **more):
        return {"ports": [{"name": "web", "containerPort": number}], **more}

    spec = {
        "containers": [container(1)],
        "initContainers": [container(2), container(3, restartPolicy="Always")],
    }
    metadata = {"namespace": "x", "name": "p", "uid": "u"}
    read = reading.workload({"metadata": metadata, "spec": spec}, "node")
    assert read.numbers(Port(6, name="web")) == [1, 3]


def test_the_daemon_refuses_to_enforce_beside_a_pod_on_ipvlan():
    client = Client(Access(Server("127.0.0.1", 1), Stored()))  # never called
    settings = config.load({"IPAMD_NETWORK_POLICY": "true"})
    enforcer = Enforcer(settings, client, TableMonitor(), Recorder(client, "n"))
    running = Allocation(SANDBOX, IPv4Address(AT), "", Pod("x", "web"), datapath="ipvlan")
    with pytest.raises(Problem, match=r"ipvlan would bypass it: .x/web.; delete those pods"):
        enforcer.adopt({SANDBOX: running}, ())
