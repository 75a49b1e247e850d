"""The ipvlan datapath, IPVS and VLAN links. One guest runs all the scenarios."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ipamd import config
from ipamd.errors import Problem
from tests.ctl.on_node import doctor, named
from tests.datapath.guest_main import in_guest
from tests.nodes import Sandbox, eventually

ROOT = Path(__file__).parents[2]
GUEST = [str(Path(sys.executable).with_name("ipamctl")), "lab", "guest", "--"]
DATABASE = "/run/aws-node/ipamd.db"
# Nothing listens there, on the node's own loopback.
KUBECONFIG = """
current-context: it
contexts: [{name: it, context: {cluster: it, user: it}}]
clusters: [{name: it, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: it, user: {token: none}}]
"""


@pytest.fixture(scope="module")
def outcome_of():
    command = [*GUEST, sys.executable, "-m", "tests.datapath.guest_main"]
    outcomes = {}
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as guest:

        def outcome_of(name):
            while name not in outcomes:
                line = guest.stdout.readline()
                assert line, "the guest ended before it came to this"
                outcomes.update([json.loads(line)])
            return outcomes[name]

        yield outcome_of
        guest.kill()


@pytest.mark.emulated
@pytest.mark.xdist_group("ipvlan")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", [scenario.__name__ for scenario, _ in in_guest.SCENARIOS])
def test_in_the_guest(outcome_of, name):
    failure = outcome_of(name)
    assert failure is None, failure


def test_a_kernel_without_ipvlan_gives_pods_veths_unless_that_weakens_security_groups(launch):
    node = launch(start=False, IPAMD_DATAPATH="ipvlan")
    has_ipvlan = not node.run("ip", "link", "add", "x", "link", "ens5", "type", "ipvlan").returncode
    node.run("ip", "link", "delete", "x")
    if not has_ipvlan:
        node.path("/run/kubeconfig").write_text(KUBECONFIG)
        with pytest.raises(Problem, match=r"this kernel has no ipvlan .* security groups"):
            node.start(IPAMD_NAMESPACE_POOLS="true", IPAMD_KUBECONFIG="/run/kubeconfig")
        assert not node.path("/etc/cni/net.d/10-aws.conflist").exists()
        assert [link["ifname"] for link in node.ip("link")] == ["lo", "ens5"]
    node.start()
    assert node.reachable("web", node.add("web")["web"])
    assert node.report()["pods"][0]["datapath"] == ("ipvlan" if has_ipvlan else "veth")
    assert named(doctor(node)["findings"], "the node", "IPAMD_DATAPATH") != has_ipvlan


def test_ipvlan_is_refused_with_the_bandwidth_plugin(launch):
    node = launch(start=False, IPAMD_DATAPATH="ipvlan", ENABLE_BANDWIDTH_PLUGIN="true")
    with pytest.raises(Problem, match="the bandwidth plugin cannot shape"):
        node.start()


def test_network_policy_is_refused_until_every_ipvlan_pod_is_deleted(launch):
    """The pods are veth ones with an ipvlan pod's records, so that any kernel will do."""
    node = launch()
    pods = [Sandbox(node, name) for name in ("a", "b", "c")]
    assert [pod.call("ADD").status for pod in pods] == [0, 0, 0]
    veths = {pod["name"]: pod["veth"] for pod in node.report()["pods"]}
    node.stop()
    update = "UPDATE allocations SET datapath = 'ipvlan'"
    program = f"import sqlite3; sqlite3.connect('{DATABASE}').executescript({update!r})"
    node.run(sys.executable, "-c", program).check_returncode()
    alias = node.ip(f"link show {veths['a']}")[0]["ifalias"].replace("/1 ", "/1+ipvlan ", 1)
    node.sh(f"ip link set {veths['a']} alias '{alias}'")
    node.sh(f"ip link delete {veths['b']}; ip link delete {veths['c']}")
    pods[2].vanish()
    node.path("/run/kubeconfig").write_text(KUBECONFIG)
    policy = {
        "IPAMD_NETWORK_POLICY": "true",
        "IPAMD_KUBECONFIG": "/run/kubeconfig",
        "MY_NODE_NAME": node.name,
    }
    with pytest.raises(Problem, match=r"would bypass it: 'default/a', 'default/b'"):
        node.start(**policy)
    assert [pod.call("DEL").status for pod in pods] == [0, 0, 0]
    node.start(wait=False, **policy)
    eventually(lambda: node.log().count("freed ") == 3)


def test_ipvlan_is_refused_with_network_policy():
    with pytest.raises(Problem, match="would bypass NetworkPolicy"):
        config.load({"IPAMD_DATAPATH": "ipvlan", "IPAMD_NETWORK_POLICY": "true"})
