"""Policies that were written for EKS's agent, and taking its pods over and handing them back."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ipamd.kube import CANARY_LABEL
from ipamd.lab.client import PEER_ADDRESS
from ipamd.policy.kinds import EKS_CLUSTER, NETWORK_POLICY
from tests.agent.cluster import eks_filters
from tests.kube.apiserver import RBAC
from tests.kube.tenancy import having
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")


def allow_out(space, peer, port):
    egress = [{"to": [peer], "ports": [{"port": port}]}]
    spec = {"podSelector": having(role="client"), "policyTypes": ["Egress"], "egress": egress}
    space.write(NETWORK_POLICY, "out", **spec)


def block(cidr):
    return {"ipBlock": {"cidr": cidr}}


def test_by_default_only_a_block_inside_the_service_range_allows_a_service(tenancy):
    space = tenancy()
    client = space.start("client", role="client")
    service = space.service("web", PEER_ADDRESS, 443, 8443)

    def connects():
        return space.connects(client, "peer", PEER_ADDRESS, 8443, via=(service, 443))

    def only_the_narrow_block_allows():
        allow_out(space, block(f"{service}/32"), 443)
        eventually(lambda: space.lists(service) and connects())
        assert not space.connects(client, "peer", PEER_ADDRESS, 8443)
        allow_out(space, block("0.0.0.0/0"), 443)
        eventually(lambda: not space.lists(service) and not connects())

    only_the_narrow_block_allows()
    assert space.node.metric("ipamd_policy_peers") == 0

    # As on a cluster that is too old for ServiceCIDRs, and with a role that lacks the definitions.
    api, role = space.member.api, f"{RBAC}/clusterroles/{space.member.name}"
    lacking = (["servicecidrs"], ["customresourcedefinitions"])
    rules = [rule for rule in api.call("GET", role)["rules"] if rule["resources"] not in lacking]
    api.call("PATCH", role, {"rules": rules})
    space.node.stop()
    space.member.start(watching=False)
    only_the_narrow_block_allows()
    assert space.node.metric("ipamd_policy_peers") >= 2


def test_the_eks_dialect_gives_the_verdicts_that_workloads_rely_on(tenancy):
    space = tenancy(IPAMD_POLICY_DIALECT="eks", NETWORK_POLICY_ENFORCING_MODE="strict")
    node, client = space.node, space.start("client", role="client")
    service = space.service("web", PEER_ADDRESS, 443, 8443, selector={"role": "web"})

    def by_service():
        return space.connects(client, "peer", PEER_ADDRESS, 8443, via=(service, 443))

    def directly():
        return space.connects(client, "peer", PEER_ADDRESS, 8443)

    # Strict mode closes both directions, until any NetworkPolicy selects the pod.
    assert not space.connects("peer", client, client.address)
    assert not by_service()
    allow_out(space, block("0.0.0.0/0"), 443)
    eventually(lambda: by_service() and space.connects("peer", client, client.address))
    assert not directly()

    # A selector allows the Services that fit it, by their target port, and host-network pods.
    allow_out(space, {"podSelector": having(role="other")}, 8443)
    eventually(lambda: not by_service())
    allow_out(space, {"podSelector": having(role="web")}, 8443)
    eventually(by_service)
    [ruling] = space.trace("client", service, 443)["policy"]
    assert ruling["reason"] == f"is allowed by {space.name}/out"
    assert not directly()
    space.elsewhere("web", PEER_ADDRESS, {"role": "web"}, hostNetwork=True)
    eventually(directly)

    # The node's primary address stays open against any Deny. Its other addresses do not.
    space.define(EKS_CLUSTER)
    denial = {"action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}]}
    space.write(EKS_CLUSTER, "closed", tier="Admin", priority=0, egress=[denial])
    eventually(lambda: "is denied" in space.explain(client.address, PEER_ADDRESS, 8443))
    eventually(lambda: not directly())
    node.sh("ip address add 198.18.0.1/32 dev lo")
    assert node.lab.connect(client.target, node.name, node.address, timeout=0.9)
    assert not space.connects(client, node.name, "198.18.0.1")
    assert "reaches its node's primary address" in space.explain(client.address, node.address, 80)


def test_no_pod_is_open_or_cut_off_while_the_agents_filters_go_and_come_back(tenancy):
    space = tenancy(start=False, IPAMD_POLICY_DIALECT="eks", IPAMD_CANARY="true")
    node, member = space.node, space.member
    member.mark(labels={CANARY_LABEL: "true"})
    member.start(IPAMD_NETWORK_POLICY="false")
    space.policy("db", having(role="db"), ingress=[{"from": [{"podSelector": having(ok="yes")}]}])
    db, friend, stranger = space.start("db", role="db"), space.start("friend", ok="yes"), "peer"
    newer = space.start("newer", ok="yes")
    of_db, of_friend, of_newer = (
        node.ip(f"route get {pod.address}")[0]["dev"] for pod in (db, friend, newer)
    )
    eks_filters.attach_agent(node, of_db, [PEER_ADDRESS, newer.address])
    eks_filters.attach_agent(node, of_friend)
    # Others' filters: at the agent's priority, of another kind, and with its name on another hook.
    eks_filters.attach(node, of_friend, "egress", "observer", handle=2)
    node.sh(f"tc filter add dev {of_friend} ingress prio 5 u32 match u8 0 0")
    eks_filters.attach(node, of_newer, "ingress", "handle_ingress")

    def filters(veth):
        return node.sh(f"tc filter show dev {veth} ingress; tc filter show dev {veth} egress")

    assert "handle_egress" in filters(of_db)
    assert not space.connects(newer, db, db.address)
    with (
        node.connection(friend.name, db.name, db.address) as exchange,
        only_one_gets_through(space, friend, stranger, db),
    ):
        node.stop()
        member.start()
        eventually(lambda: "filters of aws-eks-nodeagent from 2 pods" in node.log())
        assert filters(of_db) == ""
        left = filters(of_friend)
        assert [word in left for word in ("observer", "u32", "handle_")] == [True, True, False]
        assert "handle_ingress" in filters(of_newer)
        assert space.reaches(newer, db)
        exchange()

        # The node goes back. Our rules stay until the agent has attached its filters.
        member.mark(labels={CANARY_LABEL: None})
        node.stop()
        assert "in-force" in space.table()
        node.sh("rm /opt/cni/bin/aws-cni; cp /bin/true /opt/cni/bin/aws-cni")
        said = space.ipamctl("uninstall", "--dry-run").stdout
        assert f"does not filter {space.name}/db." in " ".join(said.split())
        command = [sys.executable, "-c", "from ipamd.ctl.main import main; main()", "uninstall"]
        with node.lab.popen(node.name, command, stdout=subprocess.PIPE, text=True) as uninstall:
            with pytest.raises(subprocess.TimeoutExpired):
                uninstall.wait(3)
            eks_filters.attach_agent(node, of_db, [PEER_ADDRESS])
            assert "does not filter" not in uninstall.communicate()[0]
        assert (uninstall.returncode, space.table()) == (0, "")
        exchange()


@contextlib.contextmanager
def only_one_gets_through(space, friend, stranger, pod):
    """Both send datagrams all the time. None is answered, so policy checks each of them."""
    lab, udp, done = space.node.lab, socket.SOCK_DGRAM, threading.Event()
    with (
        lab.socket(pod.target, type=udp) as server,
        lab.socket(friend.target, type=udp) as allowed,
        lab.socket(stranger, type=udp) as denied,
        ThreadPoolExecutor() as threads,
    ):

        def send():
            count = 0
            while not done.wait(0.001):
                denied.sendto(b"denied", server.getsockname())
                allowed.sendto(b"allowed", server.getsockname())
                assert server.recv(9) == b"allowed"
                count += 1
            return count

        server.bind((str(pod.address), 5000))
        server.settimeout(10)
        sending = threads.submit(send)
        try:
            yield
        finally:
            done.set()
        assert sending.result() > 50
