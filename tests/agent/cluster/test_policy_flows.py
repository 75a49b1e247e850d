"""The flow log, `ipamctl flows` and the audit."""

import json
import socket
import subprocess
import sys
import time

import pytest

from ipamd.datapath.policy.to_daemon import LOGGED_FOR_A_POD
from ipamd.lab.client import PEER_ADDRESS
from ipamd.policy.kinds import CLUSTER
from tests.kube.tenancy import having
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

FOLLOW = [sys.executable, "-c", "from ipamd.ctl.main import main; main()", "flows", "-f", "-ojson"]


def test_flows_name_both_pods_and_what_decided_and_an_audit_lets_them_pass(tenancy):
    space = tenancy(start=False)
    node, name = space.node, space.name
    space.define(CLUSTER)
    ports = [{"tcp": {"destinationPort": {"number": 22}}}]
    no_ssh = {"name": "ssh\x1b[2J", "action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}]}
    space.write(CLUSTER, "guard", tier="Admin", priority=1, egress=[no_ssh | {"protocols": ports}])
    space.policy("db", having(role="db"), ingress=[{"ports": [{"port": 5432}]}])
    space.elsewhere("far", PEER_ADDRESS, {})  # which no watch of this node holds
    space.member.start()
    db, web = space.start("db", role="db"), space.start("web")

    def logged(port, direction):
        def find():
            return [f for f in space.flows() if (f["port"], f["direction"]) == (port, direction)]

        keys = ("verdict", "audit", "source_pod", "destination_pod", "tier", "policies")
        return tuple(eventually(find)[0][key] for key in keys)

    assert space.reaches(web, db, port=5432)
    assert not space.connects("peer", db, db.address, 80)
    assert not space.connects(web, db, db.address, 22)
    far, by_db, guard = f"{name}/far", [f"{name}/db"], ["ClusterNetworkPolicy/guard"]
    assert logged(80, "ingress") == ("denied", False, far, *by_db, "network-policy", by_db)
    assert logged(22, "egress") == ("denied", False, f"{name}/web", *by_db, "admin", guard)
    in_the_log = [json.loads(line) for line in node.log().splitlines() if line.startswith("{")]
    assert [line["port"] for line in in_the_log] == [80, 22]
    assert in_the_log[0].items() > space.flows()[0].items()
    text = " ".join(space.ipamctl("flows", "web").stdout.split())
    assert text[9:] == (
        f"denied {name}/web ({web.address}) -> {name}/db ({db.address}) 22/TCP "
        r"egress, tier admin: ClusterNetworkPolicy/guard, rule 'ssh\x1b[2J'"
    )
    for direction in ("ingress", "egress"):
        packets = node.metric("network_policy_drop_count_total", direction=direction)
        assert (
            node.metric("network_policy_drop_bytes_total", direction=direction) == 60 * packets > 0
        )

    # A flood is counted in full, and only a part of it is logged.
    began, before = time.monotonic(), node.metric("ipamd_policy_drops", reason="ingress")
    with node.lab.socket(web.target, type=socket.SOCK_DGRAM) as client:
        for port in range(10_000, 15_000):
            client.sendto(b"?", (str(db.address), port))
    rate, burst = LOGGED_FOR_A_POD
    most = burst + rate * (time.monotonic() - began + 1)
    eventually(lambda: node.metric("ipamd_policy_drops", reason="ingress") - before == 5000)
    eventually(lambda: len(space.flows()) > burst / 2)
    assert len(space.flows()) < most

    with node.lab.popen(node.name, FOLLOW, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert json.loads(follower.stdout.readline())["port"] == 80
            node.stop()
            space.member.start(watching=False, IPAMD_POLICY_AUDIT="true", IPAMD_POLICY_LOG="all")
            assert space.reaches(web, db, port=5432)
            assert space.reaches(web, db, port=81)
            ends = f"{name}/web", f"{name}/db"
            assert logged(5432, "ingress") == ("allowed", False, *ends, "network-policy", by_db)
            assert logged(5432, "egress") == ("allowed", False, *ends, "default", [])
            assert logged(81, "ingress") == ("denied", True, *ends, "network-policy", by_db)
            assert any(json.loads(line)["audit"] for line in follower.stdout)
        finally:
            follower.kill()
    assert node.metric("ipamd_policy_audited", reason="ingress") == 1
    assert "only because IPAMD_POLICY_AUDIT is on" in space.explain(web.address, db.address, 81)
    [flow] = json.loads(space.ipamctl("flows", db.address, "--denied", "-ojson").stdout)
    assert flow["port"] == 81
