"""The daemon with a service account's role, behind a proxy, and with metadata that is garbled."""

from urllib.parse import urlsplit

import pytest

from ipamd.errors import Problem
from tests.forward_proxy import ForwardProxy
from tests.nodes import eventually

GROWS = {"WARM_IP_TARGET": 1}
NAMES = {"irsa": "IRSA", "pod-identity": "Pod Identity"}


def token(node):
    [file] = (value for name, value in node.lab.locate(node.name).env.items() if "TOKEN" in name)
    return node.path(file).read_text()


def rotations(node, count):
    seen = {token(node)}
    eventually(lambda: seen.add(token(node)) or len(seen) > count)


@pytest.mark.parametrize("source", NAMES)
def test_the_role_outlives_its_first_tokens_and_a_stale_one_is_named(launch, source):
    node = launch("m5.large", role_from=source, token_seconds=2, **GROWS)
    node.settle(held=1)
    rotations(node, 4)  # the first token and its credentials have expired
    node.add("a")
    node.settle(held=2)

    node.fault("token-stale")

    def grow_until_it_fails():
        name = f"p{len(node.lab.pods(node.name))}"
        if node.report()["pool"]["warm"]:
            node.add(name)
            node.delete(name)  # its address cools down, so the pool needs another
        error = node.report()["last_ec2_error"]
        return error and "the kubelet renews the token" in error["remedy"] and error

    error = eventually(grow_until_it_fails, 60, every=0.5)
    assert error["cause"].startswith(f"{NAMES[source]} gave no credentials")
    node.lab.clear_faults()
    assert node.reachable("b", node.add("b")["b"])
    # The lab notes a call's role a moment after the call's start.
    eventually(lambda: all(call["error"] or "role" in call for call in node.calls()))
    assert token(node) not in node.log()


def test_a_first_start_waits_for_the_pod_identity_agent(launch):
    node = launch(start=False, role_from="pod-identity")
    node.fault("credentials-down")
    node.start(wait=False)
    eventually(lambda: "check that eks-pod-identity-agent runs" in node.log())
    assert not node.calls()
    node.lab.clear_faults()
    eventually(lambda: "serves" in node.log())


def test_a_refused_role_stops_only_a_node_that_has_never_served(launch):
    node = launch(start=False, role_from="irsa", **GROWS)
    node.fault("credentials-error", code="AccessDenied")
    with pytest.raises(Problem, match=r"IRSA gave no credentials: .*its trust policy"):
        node.start()
    node.lab.clear_faults()
    node.start()
    node.settle(held=1)
    node.fault("credentials-error", code="AccessDenied")
    node.restart(IPAMD_ADD_TIMEOUT=15)
    assert node.reachable("a", node.add("a")["a"])
    assert "IRSA gave no credentials" in node.refused("b").text


@pytest.mark.parametrize(
    ("source", "no_proxy", "proxied"),
    [(None, "", {"EC2"}), ("irsa", "{EC2},10.0.0.0/8", {"STS"}), ("irsa", "192.0.2.0/24", set())],
)
def test_each_service_goes_through_the_proxy_unless_it_is_spared(launch, source, no_proxy, proxied):
    node = launch(start=False, role_from=source)
    env = node.lab.locate(node.name).env
    urls = {name: urlsplit(env[f"AWS_ENDPOINT_URL_{name}"]) for name in ("EC2", "STS")}
    listener = node.lab.socket(node.name)
    listener.bind(("127.0.0.1", 0))
    with ForwardProxy(listener, lambda: node.lab.socket(node.name)) as proxy:
        node.start(HTTP_PROXY=proxy.address, NO_PROXY=no_proxy.format(EC2=urls["EC2"].netloc))
        assert node.held()
    assert set(proxy.ports) == {urls[name].port for name in proxied}


def test_garbled_metadata_is_waited_out_at_start_and_changes_nothing_later(launch):
    node = launch(start=False, WARM_ENI_TARGET=1)
    node.fault("metadata-garbled", key="instance-id")
    node.start(wait=False, AWS_VPC_K8S_CNI_LOGLEVEL="DEBUG")
    eventually(lambda: node.log().count("instance-id has '<html>It'") >= 2)
    node.lab.clear_faults()
    eventually(lambda: "serves" in node.log())
    assert node.log().count("WARNING instance metadata") == 1

    before = node.metric("awscni_ipamd_error_count", fn="metadata")
    node.fault("metadata-garbled", key="security-group-ids")
    eventually(lambda: node.metric("awscni_ipamd_error_count", fn="metadata") > before)
    node.on_both_enis()
    primary, *others = node.enis()
    assert [eni["Groups"] for eni in others] == [primary["Groups"]] * len(others)
