"""Cluster-wide policies from a real API server, with the cases of the community's test suite.

tests/policy/test_tiers.py covers each protocol, family and direction.
"""

import pytest

from ipamd.lab.client import PEER_ADDRESS
from ipamd.policy.kinds import ADMIN, BASELINE, CLUSTER, EKS_APPLICATION, EKS_CLUSTER
from tests.kube.tenancy import having
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

SERVER = {"pods": {"podSelector": having(role="server")}}
ANYONE = {"namespaces": {}}


def tcp(port):
    return {"protocols": [{"tcp": {"destinationPort": {"number": port}}}]}


def rule(action, **fields):
    return {"action": action, "from": [ANYONE]} | fields


class Pair:
    def __init__(self, space):
        self.space = space
        containers = [{"name": "c", "image": "i", "ports": [{"name": "web", "containerPort": 81}]}]
        uid = space.schedule("server", {"role": "server"}, containers=containers)
        self.server, self.client = space.add(space.sandbox("server", uid)), space.start("client")

    def comes_to_admit(self, *ports, why=""):
        """Until, of ports 80 and 81, the client reaches just these. `why` explains port 80."""
        space, client, server = self.space, self.client, self.server
        eventually(lambda: why in space.explain(client.address, server.address, 80))
        eventually(
            lambda: all(
                space.connects(client, server, server.address, port) == (port in ports)
                for port in (80, 81)
            )
        )


def test_every_kind_applies_in_its_order_from_when_its_definition_is_installed(tenancy):
    space = tenancy()
    pair = Pair(space)
    pair.comes_to_admit(80, 81)
    space.define(CLUSTER)

    def write(name, priority, *rules, tier="Admin"):
        return space.write(
            CLUSTER, name, tier=tier, priority=priority, subject=SERVER, ingress=list(rules)
        )

    write("a", 50, rule("Accept", **tcp(80), name="web"), rule("Deny"))
    pair.comes_to_admit(80, why="allowed by the rule 'web' of ClusterNetworkPolicy/a, in the admin")
    named = {"protocols": [{"destinationNamedPort": "web"}]}
    write("a", 50, rule("Accept", **named), rule("Deny"), rule("Accept"))
    space.policy("np", having(role="server"), ingress=[{"ports": [{"port": 80}]}])
    pair.comes_to_admit(81, why="denied by ClusterNetworkPolicy/a, in the admin tier")

    # A Pass counts only before the Deny. Then NetworkPolicy decides, and without it Baseline.
    write("base", 1, rule("Deny", **tcp(80)), tier="Baseline")
    write("pass", 60, rule("Pass"))
    eventually(lambda: "ClusterNetworkPolicy/pass" in space.table())
    pair.comes_to_admit(81)
    write("pass", 40, rule("Pass"))
    pair.comes_to_admit(80, why=f"{space.name}/np, after a Pass by ClusterNetworkPolicy/pass")
    space.repeal("np")
    pair.comes_to_admit(81, why="denied by ClusterNetworkPolicy/base, in the baseline tier")

    uid = write("pass", 40, rule("Accept", during="night"), rule("Pass", **{"from": [{"new": {}}]}))
    pair.comes_to_admit(why="routed-eni does not know the field")
    [event] = eventually(lambda: space.member.events(uid))
    assert event["reason"] == "PolicyFailsClosed"
    assert "rule 1 matches nothing" in event["message"]
    assert "rule 2 denies everything" in event["message"]
    space.undefine(CLUSTER)
    pair.comes_to_admit(80, 81, why="no policy selects")

    # The older kinds are there when the daemon starts.
    space.node.stop()
    for kind in (ADMIN, BASELINE, EKS_CLUSTER, EKS_APPLICATION):
        space.define(kind)
    only = [{"ports": [{"portNumber": {"port": port}}]} for port in (80, 81)]
    space.write(ADMIN, "a", priority=5, subject=SERVER, ingress=[rule("Allow", **only[1])])
    space.write(BASELINE, "default", subject=SERVER, ingress=[rule("Deny")])
    space.member.start(watching=False)
    assert not space.reaches(pair.client, pair.server, port=80)
    pair.comes_to_admit(81, why="denied by BaselineAdminNetworkPolicy/default")
    space.write(EKS_APPLICATION, "app", podSelector=having(role="server"), ingress=[{}])
    pair.comes_to_admit(80, 81, why=f"allowed by ApplicationNetworkPolicy/{space.name}/app")
    unordered = [rule("Accept"), rule("Deny", **only[0])]
    space.write(EKS_CLUSTER, "e", tier="Admin", priority=1, subject=SERVER, ingress=unordered)
    pair.comes_to_admit(81, why="denied by ClusterNetworkPolicy.networking.k8s.aws/e")
    assert not space.member.warnings()[1:]


def test_egress_to_networks_and_nodes_follows_their_labels(tenancy):
    space = tenancy(start=False)
    space.define(CLUSTER)
    space.member.start()
    pair, node, api = Pair(space), space.node, space.member.api
    status = {"addresses": [{"type": "InternalIP", "address": str(node.address)}]}
    api.call("PATCH", f"{space.member.path}/status", {"status": status})
    chosen = {space.name: "chosen"}
    egress = [
        {"action": "Accept", "to": [{"namespaces": having(**chosen)}, {"nodes": having(**chosen)}]},
        {"action": "Accept", "to": [{"networks": [f"{PEER_ADDRESS}/32"]}]},
        {"action": "Deny", "to": [{"networks": ["0.0.0.0/0", "::/0"]}]},
    ]
    space.write(CLUSTER, "out", tier="Admin", priority=1, egress=egress)
    pair.comes_to_admit(why="denied by ClusterNetworkPolicy/out")
    assert not space.connects(pair.client, node.name, node.address)
    eventually(lambda: space.connects(pair.client, "peer", PEER_ADDRESS))

    api.call("PATCH", f"/api/v1/namespaces/{space.name}", {"metadata": {"labels": chosen}})
    pair.comes_to_admit(80, 81)
    space.member.mark(labels=chosen)
    eventually(lambda: space.connects(pair.client, node.name, node.address))
    space.member.mark(labels={space.name: None})
    eventually(lambda: not space.connects(pair.client, node.name, node.address))
