"""ipamctl on the administrator's machine, against the real image on real nodes."""

import json
import sys
import tarfile
import time
from functools import partial

import pytest

from ipamd.lab.kubernetes import programs
from ipamd.lab.spec import CONTROL_PLANE, PEER_ADDRESS
from tests.kubernetes.workloads import ON_THE_CLUSTER
from tests.nodes import eventually
from tests.thorough import thorough

pytestmark = ON_THE_CLUSTER


def run(cluster, *words, program="ipamctl"):
    done = cluster.lab.run(CONTROL_PLANE, [program, *map(str, words)], timeout=400)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def as_json(cluster, *words, status=0):
    done = run(cluster, *words, "-o", "json")
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def absent_node(cluster):
    """A Node that has no machine. Its aws-node pod never starts."""
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-9"}}
    node["metadata"]["labels"] = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    cluster.kubectl("create", "-f-", input=json.dumps(node))
    yield "node-9"
    cluster.kubectl("delete", "node", "node-9")
    daemons = ("pods", "-nkube-system", "-lk8s-app=aws-node")
    for pod in cluster.items(*daemons):
        if pod["spec"].get("nodeName") not in cluster.lab.nodes:
            cluster.kubectl("delete", "pod", "-nkube-system", "--force", pod["metadata"]["name"])
    cluster.wait_for_daemons()


def test_the_cluster_at_a_glance_with_a_node_that_does_not_answer(cluster, absent_node):
    found = as_json(cluster, "cluster", "status")
    assert (found["nodes"][0]["name"], found["nodes"][0]["room"]) == (absent_node, None)
    assert sorted(row["name"] for row in found["nodes"] if row["ready"]) == ["node-1", "node-2"]
    assert (found["subnets"][0]["size"], found["subnets"][0]["nodes"]) == (4091, 2)
    on_terminal = (
        "import os, pty, sys; os.environ.update(TERM='xterm', NO_COLOR='1'); "
        "pty.spawn(sys.argv[1:])"
    )
    as_plugin = programs.find("kubectl"), "routed-eni", "cluster", "status"
    shown = run(cluster, "-c", on_terminal, *as_plugin, program=sys.executable).stdout
    bar, _, table = shown.rpartition("3/3")
    assert "Asking the nodes" in bar
    assert next(row for row in table.splitlines() if "node-" in row).startswith("node-9  no answer")

    foreign = [cluster.lab.path(node, "/etc/cni/net.d/05-x.conf") for node in cluster.lab.nodes]
    try:
        for path in foreign:
            path.write_text('{"cniVersion": "0.4.0", "name": "x", "type": "uninstalled"}')
        causes = as_json(cluster, "cluster", "doctor", status=1)["causes"]
    finally:
        for path in foreign:
            path.unlink()
    assert [(cause["check"], cause["nodes"]) for cause in causes] == [
        ("plugin", ["node-1", "node-2"]),
        ("answer", [absent_node]),
    ]


def test_commands_reach_a_node_and_find_who_had_an_address(cluster, space, tmp_path):
    space.deploy("web", node="node-2")
    [pod] = space.ready("web")
    name, running = f"{space.name}/{pod.name}", time.time()
    instance = cluster.lab.nodes["node-2"].instance_id
    assert name in run(cluster, "pods", "--node", f" {instance.upper()}").stdout
    assert "did you mean node-2?" in run(cluster, "status", "--node", "nod-2").stderr
    archive = as_json(cluster, "bundle", tmp_path, "--node", "node-2")["path"]
    with tarfile.open(archive) as bundle:
        assert any(member.endswith("/doctor.json") for member in bundle.getnames())

    space.kubectl("delete", "deployment", "web", "--cascade=foreground")
    [holder] = as_json(cluster, "whois", pod.address, "--at", running)["holders"]
    assert (holder["pod"], holder["node"], holder["until_is_exact"]) == (name, "node-2", True)
    assert cluster.lab.path("node-2", "/var/log/aws-routed-eni/address-history.jsonl").exists()


def test_a_user_has_no_more_than_the_rights_of_their_kubeconfig(cluster, space, tmp_path):
    space.kubectl("create", "serviceaccount", "viewer")
    config = json.loads(cluster.kubectl("config", "view", "--raw", "-ojson"))
    config["users"][0]["user"] = {"token": space.kubectl("create", "token", "viewer").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    status = ("cluster", "status", "--kubeconfig", tmp_path / "config", "-ojson")

    def grant(role, *rule):
        cluster.kubectl("-nkube-system", "create", "role", role, *rule)
        binding = (role, f"--role={role}", f"--serviceaccount={space.name}:viewer")
        cluster.kubectl("-nkube-system", "create", "rolebinding", *binding)

    grant(f"{space.name}-list", "--verb=list", "--resource=pods")
    cluster.wait("exec is refused", lambda: "create pods/exec" in run(cluster, *status).stderr)
    grant(f"{space.name}-exec", "--verb=get,create", "--resource=pods/exec")
    cluster.wait("both answer", lambda: run(cluster, *status).stdout.count('"ready": true') == 2)


def test_the_account_commands_work_there_too(cluster):
    [subnet] = as_json(cluster, "subnets", "--cluster", "lab")
    assert subnet["size"] == 4091
    assert run(cluster, "cleanup", "--cluster", "lab").returncode == 0


@thorough
def test_trace_follows_a_service_to_the_other_node_beside_each_kube_proxy(cluster, space):
    space.deploy("web", 2)
    client, server = sorted(space.ready("web", 2), key=lambda pod: pod.node)
    (service, node_port), lab = space.expose(server), cluster.lab
    to_service = "trace", client.name, service, 80
    from_outside = "trace", PEER_ADDRESS, lab.nodes[client.node].address, node_port

    def firewall(script):
        lab.run(server.node, ["nft", script]).check_returncode()

    try:
        for mode in ("nftables", "iptables"):
            cluster.set_proxy(None)
            cluster.set_proxy(mode)
            for words, way in (
                ((*to_service, "--live"), (client, service)),
                (from_outside, ("peer", *from_outside[2:])),
            ):
                reply = eventually(partial(space.ask, *way), 120)
                [path] = as_json(cluster, *words)["paths"]
                assert (path["source"], path["destination"]) == (reply.source, server.address)
                assert path["next"]["node"] == server.node
                assert "security groups" not in path["not_examined"]
        firewall(
            "add table ip host; add chain ip host fw { type filter hook forward priority 5; }; "
            f"add rule ip host fw ip saddr {client.address} reject"
        )
        said = " ".join(run(cluster, *to_service).stdout.split())
        assert f"Dropped: on {server.node}, the rule with handle 2 (nftables table ip host" in said
        assert space.ask(client, service) is None
    finally:
        firewall("add table ip host; delete table ip host")
        cluster.set_proxy("iptables")
