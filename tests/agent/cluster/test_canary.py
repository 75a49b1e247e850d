"""A canary that stops because its node goes back leaves nothing that would harm the pods there."""

import pytest

from ipamd.kube import CANARY_LABEL
from tests.nodes import Sandbox, eventually

pytestmark = pytest.mark.xdist_group("apiserver")


def test_the_policy_rules_taint_and_condition_go_only_with_the_label(join):
    settings = {"IPAMD_NETWORK_POLICY": True, "IPAMD_TAINT_WHEN_FULL": True, "MAX_ENI": 1}
    member = join(IPAMD_CANARY=True, **settings)
    member.mark(labels={CANARY_LABEL: "true"})
    for name in "abc":
        pod = Sandbox(member.node, name)
        pod.env["CNI_ARGS"] += f";K8S_POD_UID={member.schedule(name)}"
        assert pod.call("ADD").addresses

    def left():
        has_table = "routed-eni-policy" in member.node.sh("nft list tables")
        return [has_table, bool(member.taints()), bool(member.condition())]

    eventually(lambda: all(left()))
    member.node.stop()
    assert all(left()), "an upgrade of the canary must not open its pods"
    member.start()
    member.mark(labels={CANARY_LABEL: None})
    member.node.stop()
    assert not any(left())
    assert member.node.seen_by_internet(pod.name) == member.node.address
