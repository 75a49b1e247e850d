"""The chart, installed on nodes that look as amazon-vpc-cni-k8s leaves them, under traffic."""

import json

from ipamd.lab.kubernetes.cluster import RELEASE
from tests.e2e.test_takeover import CHECKPOINT, MARKS, SNAT
from tests.kubernetes.workloads import ON_THE_CLUSTER, call_the_internet, on_secondary_eni
from tests.nodes import eventually

pytestmark = ON_THE_CLUSTER

# Leaves what both plugins make alike: ENIs, veths, routes, rules and the checkpoint.
# The plugin stays too: the runtime cannot stop a sandbox on a node that has none.
FORGET_OURS = """
rm -r /run/aws-node/ipamd.db* /run/aws-node/settings.json
for link in /sys/class/net/eni*; do ip link set ${link##*/} alias ''; done
for table in filter mangle nat; do
    iptables -w -t $table -S | sed -n '/"AWS/s/^-A/-D/p' | xargs -rL1 iptables -w -t $table
done
iptables -w -t nat -X AWS-SNAT-CHAIN-0
for priority in 1021 1023 1025; do while ip rule delete priority $priority; do :; done; done
"""


def sh(cluster, node, script):
    done = cluster.lab.run(node, ["sh", "-ec", script])
    assert done.returncode == 0, done.stderr
    return done.stdout


def checkpointed(cluster, node):
    allocations = json.loads(cluster.lab.path(node, CHECKPOINT).read_text())["allocations"]
    return {each["ipv4"] for each in allocations}


def wiring(cluster, node):
    """The links, routes and rules that are there for pods."""
    lines = sh(cluster, node, "ip -o link; ip route; ip rule").splitlines()
    return [line for line in lines if " eni" in line or line.startswith(("512:", "1536:"))]


def test_nodes_are_adopted_under_running_pods_which_can_then_be_deleted(cluster, space):
    nodes = cluster.lab.nodes
    space.deploy("old", 8)
    old = space.ready("old", 8)
    near, far = (on_secondary_eni(cluster, old, node)[0] for node in nodes)
    for node in nodes:
        addresses = {pod.address for pod in old if pod.node == node}
        eventually(
            lambda node=node, addresses=addresses: checkpointed(cluster, node) == addresses, 120
        )

    try:
        cluster.helm("uninstall", RELEASE)
        daemons = ("pods", "--namespace=kube-system", "-lk8s-app=aws-node")
        cluster.wait("the daemons are gone", lambda: not cluster.items(*daemons))
        for node, marks in zip(nodes.values(), ("nftables", "iptables"), strict=True):
            sh(cluster, node.name, f"{FORGET_OURS}NODE={node.address}{SNAT}{MARKS[marks]}")
        across = space.converse(near, far.address)
        outward = [call_the_internet(space, pod) for pod in (near, far)]

        def talk():
            assert across.echoes()
            for conversation, server in outward:
                server.sendall(b"still here\n")
                assert conversation.hear() == b"still here\n"

        talk()
    finally:
        cluster.install()

    with outward[0][1], outward[1][1]:
        space.deploy("new", 4)
        cluster.wait("the new pods are ready", lambda: talk() or len(space.pods("new")) == 4)
        cluster.wait_for_daemons()
        talk()
    assert set(space.pods("old")) == set(old)
    assert len({pod.address for pod in old + space.pods("new")}) == 12
    assert "aws-cni" not in sh(cluster, "node-1", "nft list tables")

    space.kubectl("delete", "deployments", "old", "new", "--cascade=foreground")
    for node in nodes:
        eventually(
            lambda node=node: not wiring(cluster, node) and not checkpointed(cluster, node), 120
        )
    # On a busy machine, containerd sometimes fails to signal a container that is just ending.
    assert not [e for e in space.events("FailedKillPod") if "KillPodSandbox" in e["message"]]
