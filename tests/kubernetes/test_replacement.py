"""Installing where amazon-vpc-cni-k8s runs, and going back to it, with a connection open.

The other aws-node is the stand-in of tests/packaging/upstream.py. The commands that these tests run
are those that `ipamctl preflight` prints.
"""

import itertools
import json
import re

import pytest

from ipamd.kube import CANARY_LABEL
from ipamd.kube.node import CONDITION, TAINT
from ipamd.lab.kubernetes import images
from ipamd.lab.kubernetes.cluster import RELEASE, VALUES
from ipamd.lab.spec import CONTROL_PLANE
from tests.kubernetes.workloads import ON_THE_CLUSTER, Space, is_ready
from tests.packaging import upstream
from tests.thorough import usually

pytestmark = ON_THE_CLUSTER

SYSTEM = "--namespace=kube-system"
ENDED = ("Succeeded", "Failed")
AT_ONCE = "--set updateStrategy.rollingUpdate.maxUnavailable=2"
TRACES = """
iptables-save; nft list ruleset; ip link; ip rule | grep -E '^102[1235]:' | sed 's/^/routed-eni /'
find /opt/cni /etc/cni /run/aws-node /var/log/aws-routed-eni
"""


class Administrator:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        (folder / "packaging").symlink_to(images.CHECKOUT / "packaging")

    def run(self, script):
        env = {"REPOSITORY": images.OURS.partition(":")[0], "NODE": "node-1"}
        command = ["bash", "-eo", "pipefail", "-c", f"cd {self.folder}; {script}"]
        return self.cluster.lab.run(CONTROL_PLANE, command, env=env, timeout=None)

    def succeed(self, *commands):
        done = self.run("\n".join(commands))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def begin_with(self, way):
        """Returns the commands for this install, by purpose, once its values are saved."""
        cluster = self.cluster
        remove_both(cluster)
        env = json.loads(cluster.lab.path(CONTROL_PLANE, VALUES).read_text())["env"]
        fields = {"securityContext": {"privileged": True}} if way == "kops" else {}
        upstream.install(cluster, way, self.folder / "theirs", env=env, **fields)
        result = json.loads(self.succeed("ipamctl preflight -o json"))
        assert {check["name"]: check["state"] for check in result["checks"]}["iam"] == "ok"
        self.succeed(result["commands"]["prepare"][0])
        wait_for(cluster, "theirs", "theirs")
        return result["commands"]


def daemons(cluster):
    """The pods of both DaemonSets that have a node and have not ended, by node."""
    selector = "-lk8s-app in (aws-node, routed-eni-canary)"
    found = {node: [] for node in cluster.lab.nodes}
    for pod in cluster.items("pods", SYSTEM, selector):
        if (node := pod["spec"].get("nodeName")) and pod["status"]["phase"] not in ENDED:
            found[node].append(pod)
    assert all(len(pods) < 2 for pods in found.values()), "a node has two daemons"
    return found


def kind(pod):
    if not is_ready(pod) or "deletionTimestamp" in pod["metadata"]:
        return None
    if upstream.PROBE in json.dumps(pod["spec"]):
        return "theirs"
    return "canary" if pod["metadata"]["name"].startswith("routed-eni-canary") else "ours"


def wait_for(cluster, *kinds):
    """Until each node has a ready pod of that kind. Returns those pods."""
    pods = []

    def arrived():
        pods[:] = [pod for found in daemons(cluster).values() for pod in found]
        return tuple(map(kind, pods)) == kinds

    cluster.wait(f"the nodes run {kinds}", arrived)
    return pods


def remove_both(cluster):
    cluster.kubectl(SYSTEM, "delete", "daemonsets", "--all")
    cluster.wait("the daemons are gone", lambda: not any(daemons(cluster).values()))
    upstream.remove_both(cluster)


def traces(cluster, node):
    lines = cluster.lab.run(node, ["sh", "-c", TRACES]).stdout.splitlines()
    ours = (
        r"(?i)(?<!aws-)routed.eni|aws-cni\.d|ipamd\.(db|sock)|settings\.json|pending-dels|overlap"
    )
    return [line for line in lines if re.search(ours, line)]


@pytest.fixture(scope="module")
def talk(running_cluster):
    """`talk()` uses a connection between the nodes that stays open through all these tests."""
    space = Space(running_cluster)
    space.deploy("web", 2)
    one, other = space.ready("web", 2)
    conversation = space.converse(one, other.address)

    def talk():
        assert conversation.echoes()

    talk()
    yield talk
    remove_both(running_cluster)
    running_cluster.install()
    running_cluster.wait_for_daemons()
    space.remove()


@pytest.fixture
def administrator(cluster, talk, tmp_path):
    return Administrator(cluster, tmp_path)


@pytest.mark.parametrize(
    ("way", "side"), usually(itertools.product(upstream.WAYS, ["client", "server"]), 0, 3)
)
def test_an_apply_goes_over_each_kind_of_install(cluster, administrator, talk, way, side):
    apply, wait, follow = administrator.begin_with(way)["apply"]
    if side == "client":
        apply = apply.replace("--server-side --force-conflicts", "")
    administrator.succeed(apply.replace(" | ", f" {AT_ONCE} | "), wait, f"{follow} --timeout=240s")
    for pod in wait_for(cluster, "ours", "ours"):
        [container] = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
        assert (container["image"], "command" in container) == (images.OURS, False)
        assert all("httpGet" in container[f"{name}Probe"] for name in ("liveness", "readiness"))
    talk()


def test_a_canary_moves_one_node_then_all_and_going_back_leaves_nothing(
    cluster, administrator, talk, space
):
    commands = administrator.begin_with("helm")
    before = wait_for(cluster, "theirs", "theirs")
    for node in cluster.lab.nodes:  # in a merged pod, the stand-in's script runs in our image
        cluster.lab.path(node, "/var/log/aws-routed-eni/overlap").unlink(missing_ok=True)
    make_room, install, label = commands["canary"]
    administrator.succeed(f"{install} --set env.ENABLE_V6_EGRESS=true", label)
    cluster.wait(
        "the canary waits", lambda: cluster.items("pods", SYSTEM, "-lk8s-app=routed-eni-canary")
    )
    assert kind(daemons(cluster)["node-1"][0]) == "theirs"
    administrator.succeed(make_room)
    wait_for(cluster, "canary", "theirs")
    space.deploy("new", node="node-1")
    [new] = space.ready("new")
    refused = administrator.run("ipamctl rollback --yes")
    assert (refused.returncode, f"{space.name}/{new.name}:" in refused.stdout) == (1, True)
    assert "web-" not in refused.stdout
    space.kubectl("delete", "deployment", "new", "--cascade=foreground")
    talk()

    cluster.kubectl("label", "node", "node-1", f"{CANARY_LABEL}-")
    wait_for(cluster, "theirs", "theirs")
    talk()
    administrator.succeed(label)
    untouched = wait_for(cluster, "canary", "theirs")[1]
    assert untouched["metadata"]["uid"] == before[1]["metadata"]["uid"]

    administrator.succeed(*commands["install"])
    wait_for(cluster, "ours", "ours")
    talk()

    # As on a node that is full.
    cluster.kubectl("taint", "node", "node-2", f"{TAINT}:NoSchedule")
    condition = json.dumps({"status": {"conditions": [{"type": CONDITION, "status": "False"}]}})
    cluster.kubectl("patch", "node", "node-2", "--subresource=status", f"--patch={condition}")
    assert traces(cluster, "node-2")
    administrator.succeed("ipamctl rollback --yes --node node-2")
    wait_for(cluster, "ours", "theirs")
    assert traces(cluster, "node-2") == []
    assert "helm uninstall routed-eni" in administrator.succeed(*commands["back"])
    after = wait_for(cluster, "theirs", "theirs")
    talk()
    assert traces(cluster, "node-1") == []
    assert after[0]["spec"]["containers"][0]["env"] == before[0]["spec"]["containers"][0]["env"]
    kinds = "daemonsets,pods,jobs,serviceaccounts,roles,clusterroles,clusterrolebindings,secrets"
    assert "routed-eni" not in cluster.kubectl("get", kinds, SYSTEM, "--output=name")
    [daemonset] = cluster.items("daemonsets", SYSTEM)
    assert daemonset["spec"]["updateStrategy"]["type"] == "RollingUpdate"
    assert "routed-eni/" not in json.dumps(daemonset).replace("aws-routed-eni/", "")
    for node in cluster.items("nodes"):
        del node["status"]["images"]
        assert not re.search(f"routed-eni|{CONDITION}", json.dumps(node))
    assert RELEASE not in cluster.helm("list")
