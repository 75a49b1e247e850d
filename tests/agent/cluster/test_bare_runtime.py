"""A runtime that passes no annotations, so that the daemon reads them from its watch of pods."""

import pytest

from tests.nodes import Sandbox, eventually

pytestmark = pytest.mark.xdist_group("apiserver")


def sandbox_of(node, name, uid):
    sandbox = Sandbox(node, name)
    sandbox.env["CNI_ARGS"] += f";K8S_POD_UID={uid}"
    return sandbox


def test_a_pod_that_is_sticky_in_the_api_server_gets_its_addresses_again(join):
    member = join(IP_COOLDOWN_PERIOD=0, MAX_ENI=1, ENABLE_IPv6=True)
    node = member.node

    def start(sticky):
        uid = member.schedule("db-0", {"routed-eni/sticky": sticky})
        # The watch keeps its order, so once a later pod is known, this one is.
        witness = member.schedule("witness", {"routed-eni/sticky": "never"})
        probe = sandbox_of(node, "witness", witness)
        eventually(lambda: probe.call("ADD").status or probe.call("DEL").status)
        member.delete("witness")
        sandbox = sandbox_of(node, "db-0", uid)
        return sandbox, sandbox.call("ADD").addresses

    def stop(sandbox):
        assert sandbox.call("DEL").status == 0
        member.delete("db-0")

    sandbox, addresses = start("true")
    stop(sandbox)
    others = node.add("a", "b")
    assert "1 cooling" in node.refused("c").text
    node.delete(*others)

    sandbox, again = start("true")
    assert again == addresses
    assert node.seen_by_internet(sandbox.name, family=6) == max(again, key=lambda a: a.version)
    assert all(node.reachable(sandbox.name, address) for address in addresses)
    stop(sandbox)

    _, other = start("false")
    assert set(other).isdisjoint(addresses)
