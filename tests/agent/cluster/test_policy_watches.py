"""A daemon holds only the peers that its own pods' policies need, up to a ceiling."""

import pytest

from ipamd.lab.client import PEER_ADDRESS
from ipamd.policy.kinds import NETWORK_POLICY
from tests.kube.tenancy import Tenancy, having
from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")


def test_a_node_holds_what_its_policies_need_and_keeps_its_rules_past_the_ceiling(tenancy, request):
    space = tenancy(IPAMD_POLICY_MAX_PEERS=10, IPAMD_ADD_TIMEOUT=2)
    node, other, label = space.node, Tenancy(space.member), {space.name: "friend"}
    request.addfinalizer(other.remove)
    space.elsewhere("near", PEER_ADDRESS, {"role": "friend"})
    for number in range(12):
        other.elsewhere(f"p{number}", f"10.0.99.{number}", label if number < 3 else {})

    def admit(*peers):
        ingress = [{"from": [{"podSelector": having(role="friend")}, *peers]}]
        space.write(NETWORK_POLICY, "db", podSelector=having(role="db"), ingress=ingress)

    def held():
        return node.metric("ipamd_policy_peers")

    admit()
    space.start("plain")
    assert held() == 0
    db = space.start("db", role="db")
    assert space.reaches("peer", db)
    assert held() == 1
    admit({"namespaceSelector": {}, "podSelector": having(**label)})
    eventually(lambda: held() == 4 and space.lists("10.0.99.2"))
    other.label("p2", **{space.name: None})
    eventually(lambda: held() == 3 and not space.lists("10.0.99.2"))

    admit({"namespaceSelector": other.whole["namespaces"]})
    events = eventually(lambda: space.member.events(space.member.name))
    assert [event["reason"] for event in events] == ["PolicyTooLarge"]
    assert "more than 10 pods, Services and Nodes, so the last rules stay" in node.log()
    assert node.metric("ipamd_policy_current") == 0
    assert (space.lists("10.0.99.1"), space.lists("10.0.99.5")) == (True, False)
    assert space.reaches("peer", db)
    refused = space.sandbox("db2", space.schedule("db2", {"role": "db"})).call("ADD")
    assert "raise IPAMD_POLICY_MAX_PEERS" in refused.text
    space.start("plain2")

    for number in range(6, 12):
        other.delete(f"p{number}")
    eventually(lambda: space.lists("10.0.99.5") and node.metric("ipamd_policy_current"), 90, 0.3)
    space.repeal("db")
    eventually(lambda: held() == 0, every=0.5)
