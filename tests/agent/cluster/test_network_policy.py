"""NetworkPolicy through a daemon's life, with a real API server and real packets."""

import contextlib
import re
import select
import socket
import threading
from pathlib import Path

import pytest

from ipamd.lab.client import PEER_ADDRESS, PEER_ADDRESS6
from tests.kube.apiserver import RBAC
from tests.kube.tenancy import ON, having
from tests.nodes import eventually
from tests.server.test_metrics import families

pytestmark = pytest.mark.xdist_group("apiserver")

FROM_FRIENDS = [{"from": [{"podSelector": having(role="friend")}]}]


def test_an_ipvlan_pod_that_was_deleted_while_the_daemon_was_away_does_not_stop_it(tenancy):
    """Deleting them is the remedy that the refusal names. Only the guest could really wire one."""
    space = tenancy()
    old = space.start("old")
    space.node.stop()
    assert old.call("DEL") == (0, None)
    old.vanish()
    eventually(lambda: not space.node.veths())
    space.node.sh("""python3 -c "import sqlite3
with sqlite3.connect('/run/aws-node/ipamd.db') as stored:
    stored.execute('UPDATE allocations SET datapath = ?', ['ipvlan'])" """)
    space.member.start(watching=False)
    assert space.node.report()["pods"] == []


def test_a_new_pod_is_closed_to_strangers_and_open_to_friends_from_its_first_packet(tenancy):
    space = tenancy(ENABLE_IPv6="true")
    space.policy("db", having(role="db"), ingress=FROM_FRIENDS)
    space.policy("friends", having(role="friend"), egress=[{"to": [{"podSelector": {}}]}])
    stranger, db = (
        space.start("stranger"),
        space.sandbox("db", space.schedule("db", {"role": "db"})),
    )
    with besieged(space, db, space.node.held()):
        space.add(db)
        # Each of these gives the pod another chain.
        for name in "abc":
            space.policy(name, having(role="db"))
            space.repeal(name)
        space.node.stop()
        space.member.start(watching=False)
    assert not space.reaches(stranger, db)
    friend = space.start("friend", role="friend")
    for family in (0, 1):
        assert space.reaches(friend, db, family)
        assert space.reaches(space.node.name, db, family)
    assert not space.reaches(stranger, db, 1)
    assert not space.node.lab.connect(friend.target, "peer", PEER_ADDRESS, timeout=0.5)
    drops = {r: space.node.metric("ipamd_policy_drops", reason=r) for r in ("ingress", "egress")}
    assert drops["ingress"] > 100
    assert drops["egress"] >= 1
    assert space.node.metric("ipamd_policy_drops", reason="forged") == 0
    assert space.node.metric("ipamd_policy_isolated_pods", direction="ingress") == 2
    manual = (Path(__file__).parents[3] / "docs/policy.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+_policy_\S+)` \| (\w+) \|", manual, re.M))
    assert listed == {k: v for k, v in families(space.node).items() if "_policy_" in k}

    allowed = space.trace("friend", "db", 5432)
    assert [(r["direction"], r["allowed"], r["policies"]) for r in allowed["policy"]] == [
        ("egress", True, [f"{space.name}/friends"]),
        ("ingress", True, [f"{space.name}/db"]),
    ]
    denied = space.ipamctl("trace", "stranger", "db", "53/udp")
    assert denied.returncode == 1
    assert f"isolated by {space.name}/db" in " ".join(denied.stdout.split())
    space.elsewhere("far", PEER_ADDRESS, {"role": "db"})
    eventually(
        lambda: "on another node" in (space.trace("stranger", PEER_ADDRESS, 80)["reason"] or "")
    )
    assert "is not a port" in space.ipamctl("trace", "friend", "db", "70000").stderr


def test_an_add_waits_for_its_own_pod_and_is_refused_if_only_a_namesake_shows(tenancy):
    space = tenancy(IPAMD_ADD_TIMEOUT=3)
    space.policy("db", having(role="db"))
    space.schedule("db", {})
    refusal = space.sandbox("db", "another-uid").call("ADD")
    assert refusal.code == 11
    assert f"the NetworkPolicy of {space.name}/db is not known" in refusal.text
    assert space.node.pod_state() == []

    # The kubelet knows a static pod by another UID than the API server, and before it.
    static = space.sandbox("static", "hash")
    adding = static.begin("ADD")
    eventually(lambda: space.node.metric("awscni_add_ip_req_count") == 2)
    space.schedule("static", {"role": "db"}, {"kubernetes.io/config.mirror": "hash"})
    static.addresses = adding.answer().addresses
    assert not space.reaches("peer", static)


def test_a_replacement_pod_and_a_reused_address_inherit_nothing(tenancy):
    space = tenancy(IP_COOLDOWN_PERIOD=0, MAX_ENI=1)
    space.policy("db", having(role="db"), ingress=FROM_FRIENDS)
    db, old = space.start("db", role="db"), space.start("client", role="friend")
    space.delete("client")
    new = space.start("client")  # which takes the name of the old one's veth
    assert space.reaches(old, db)
    assert not space.reaches(new, db)
    with listening(space, db) as server:
        assert arrives(space, old.target, server)
        space.node.lab.run(new.target, ["ip", "address", "add", f"{old.address}/32", "dev", "lo"])
        assert not arrives(space, new.target, server, str(old.address))
        assert space.node.metric("ipamd_policy_drops", reason="forged") == 1
        assert old.call("DEL").status == 0
        heir = space.start("heir")
        assert heir.address == old.address
        assert not arrives(space, heir.target, server)


def test_a_peer_elsewhere_counts_while_it_runs_and_leaves_no_connection_behind(tenancy):
    space = tenancy(ANNOTATE_POD_IP="true")
    space.policy("db", ingress=FROM_FRIENDS, egress=[{"to": FROM_FRIENDS[0]["from"]}])
    db = space.start("db")
    space.elsewhere("host", PEER_ADDRESS, {"role": "friend"}, hostNetwork=True)
    space.elsewhere("marker", "10.0.99.1", {"role": "friend"})
    eventually(lambda: space.lists("10.0.99.1"))
    assert not space.reaches("peer", db)

    # An annotation is good for calling in, and no more.
    announced = {"vpc.amazonaws.com/pod-ips": str(PEER_ADDRESS)}
    space.schedule("far", {"role": "friend"}, announced, nodeName="another")
    eventually(lambda: space.reaches("peer", db))
    assert not space.node.lab.connect(db.target, "peer", PEER_ADDRESS, timeout=0.5)
    space.report("far", phase="Running", podIP=str(PEER_ADDRESS))
    eventually(lambda: space.node.lab.connect(db.target, "peer", PEER_ADDRESS, timeout=0.5))

    space.delete("far", seconds=600)
    space.label("marker", role="none")
    eventually(lambda: not space.lists("10.0.99.1"))
    with listening(space, db) as server:
        assert arrives(space, "peer", server)
        # The next pod at that address shows while the last is still terminating.
        space.elsewhere("heir", PEER_ADDRESS, {})
        eventually(lambda: not arrives(space, "peer", server))


def test_rules_outlast_the_daemon_and_the_api_server_and_go_with_the_feature(tenancy):
    space = tenancy(start=False, IPAMD_ADD_TIMEOUT=1)
    member, node = space.member, space.node
    member.start(IPAMD_NETWORK_POLICY="false", PYTHONPROFILEIMPORTTIME=1)
    space.policy("db", having(role="db"), ingress=FROM_FRIENDS)
    db, friend = space.start("db", role="db"), space.start("friend", role="friend")
    assert space.reaches("peer", db)
    assert len(member.watches()) == 2
    assert "ipamd.agent.cluster\n" in node.log()
    assert not re.search(
        r"ipamd\.(policy|\S*(cluster\.policy|policy\.table|kube\.policies))", node.log()
    )

    def in_force():
        return space.reaches(friend, db) and not space.reaches("peer", db)

    node.stop()
    member.start(**ON)
    assert in_force()
    node.kill()
    assert in_force()

    member.relay.cut()
    member.start(watching=False, wait=False, **ON)
    eventually(lambda: "cannot reach the API server" in node.log())
    refusal = space.sandbox("late", space.schedule("late", {})).call("ADD")
    assert "no pod's NetworkPolicy is known" in refusal.text
    assert node.get(61678, "/readyz")[0] == 503
    assert node.metric("ipamd_policy_current") == 0
    assert in_force()

    # A pod whose object went meanwhile might be one that a policy selects.
    space.delete("db")
    member.relay.repair()
    eventually(lambda: node.metric("ipamd_policy_current") == 1)
    assert not space.reaches("peer", db)
    assert node.metric("ipamd_policy_drops", reason="ingress") >= 4

    # The daemon does not listen to the kernel during a change so large, and must do so again.
    many = [{"ipBlock": {"cidr": f"240.0.{n // 100}.{n % 100 * 2}/32"}} for n in range(1500)]
    space.policy("many", ingress=[{"from": many}, *FROM_FRIENDS])
    eventually(lambda: space.lists("240.0.14.198"))
    node.sh("nft flush ruleset")
    eventually(lambda: node.metric("ipamd_repairs", kind="policy") == 1)
    assert not space.reaches("peer", db)

    node.stop()
    assert "nftables table" in space.ipamctl("uninstall", "--force", "--dry-run").stdout
    assert space.findings() == ""
    member.start(IPAMD_NETWORK_POLICY="false")
    assert space.table() == ""
    assert space.reaches("peer", db)


def test_strict_mode_closes_a_pod_that_no_policy_selects_even_on_a_new_veth(tenancy):
    space = tenancy(NETWORK_POLICY_ENFORCING_MODE="strict", ENABLE_V6_EGRESS="true")
    lab, pod = space.node.lab, space.start("pod")
    [veth] = space.node.veths()
    space.node.sh(f"ip link delete {veth}")
    eventually(lambda: space.reaches(space.node.name, pod))
    assert not space.reaches("peer", pod)
    for address in (PEER_ADDRESS, PEER_ADDRESS6):
        assert not lab.connect(pod.target, "peer", address, timeout=0.5)

    space.policy("out", policyTypes=["Egress"], egress=[{"to": [{"ipBlock": {"cidr": "::/0"}}]}])
    eventually(lambda: lab.connect(pod.target, "peer", PEER_ADDRESS6, timeout=0.5))
    assert not lab.connect(pod.target, "peer", PEER_ADDRESS, timeout=0.5)
    assert not space.reaches("peer", pod)

    space.node.stop()
    space.node.sh("nft flush ruleset")
    assert "so every pod is open" in space.findings()


def test_a_pod_that_came_while_policies_could_not_be_watched_does_not_start(tenancy):
    space = tenancy(IPAMD_ADD_TIMEOUT=3)
    member, role = space.member, f"{RBAC}/clusterroles/{space.member.name}"
    known = space.sandbox("known", space.schedule("known", {}))
    space.start("later")
    rules = member.api.call("GET", role)["rules"]
    others = [rule for rule in rules if rule["resources"] != ["networkpolicies"]]
    member.api.call("PATCH", role, {"rules": others})
    member.relay.cut()
    space.add(known)
    member.relay.repair()
    space.policy("all")
    new = space.sandbox("new", space.schedule("new", {}))
    eventually(lambda: "let its ClusterRole watch networkpolicies" in new.call("ADD").text)

    member.api.call("PATCH", role, {"rules": rules})
    eventually(lambda: new.call("ADD").status == 0, 60)
    assert not space.reaches("peer", space.add(new))


@contextlib.contextmanager
def besieged(space, pod, addresses):
    """The host in the peered VPC sends to these addresses without a pause, and never gets in."""
    lab, udp, done = space.node.lab, socket.SOCK_DGRAM, threading.Event()
    with lab.socket(pod.target, type=udp) as server, lab.socket("peer", type=udp) as client:

        def send():
            while not done.is_set():
                for address in addresses:
                    client.sendto(b"?", (str(address), 53))

        server.bind(("", 53))
        (sender := threading.Thread(target=send)).start()
        try:
            yield
        finally:
            done.set()
            sender.join()
        assert pod.address in addresses
        assert not select.select([server], [], [], 0)[0]


def listening(space, pod):
    server = space.node.lab.socket(pod.target, type=socket.SOCK_DGRAM)
    server.bind((str(pod.address), 53))
    server.settimeout(0.5)
    return server


def arrives(space, target, server, source=""):
    """Always from one port, and answered, so that conntrack takes it for one connection."""
    with space.node.lab.socket(target, type=socket.SOCK_DGRAM) as client:
        client.bind((source, 5353))
        client.sendto(b"?", server.getsockname())
        try:
            server.sendto(*server.recvfrom(1))
        except TimeoutError:
            return False
    return True
