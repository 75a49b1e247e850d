"""A DEL that overtakes its ADD, while that waits for a watch to say which pool the pod is in."""

import pytest

from tests.nodes import Sandbox, eventually

pytestmark = pytest.mark.xdist_group("apiserver")


def test_an_add_whose_sandbox_was_deleted_meanwhile_takes_nothing(join):
    member = join(IPAMD_NAMESPACE_POOLS=True)
    node = member.node
    sandbox = Sandbox(node, "web")
    adding = sandbox.begin("ADD")
    eventually(lambda: node.metric("awscni_add_ip_req_count") == 1)
    assert sandbox.call("DEL").status == 0
    member.schedule("web")

    answer = adding.answer()
    assert (answer.code, node.pod_state(), node.report()["pods"]) == (11, [], [])
    assert "the sandbox was deleted" in answer.text
    assert node.reachable(sandbox.name, sandbox.call("ADD").address)
