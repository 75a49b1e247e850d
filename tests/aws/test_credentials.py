"""The EC2 client and the metadata client in this process, against the lab's cloud on loopback."""

import contextlib
import os
import socket
from functools import partial

import botocore.utils
import pytest
from botocore import UNSIGNED
from botocore.config import Config

from ipamd import config
from ipamd.aws.client import Client, new_session
from ipamd.aws.metadata import Metadata, UnreadableMetadata
from ipamd.errors import Ec2Error
from ipamd.lab import environment
from ipamd.lab.cloud import Cloud
from ipamd.lab.cloud.identity import AGENT_AUDIENCE, AGENT_PATH, STS_AUDIENCE
from ipamd.lab.cloud.servers import Server
from tests.nodes import eventually


class Node:
    def __init__(self):
        self.cloud = Cloud(24, "none", lambda _: None)
        self.id = self.cloud.launch("t3.small").instance_id
        self.cloud.stand_in("127.0.0.1", self.id)
        ec2, self.metadata = self.cloud.serve("127.0.0.1")
        self.env = environment.aws(ec2, self.metadata, self.cloud.serve_sts("127.0.0.1"))
        self.agent = Server("127.0.0.1", 0, partial(self.cloud.identity.answer_as_agent, self.id))

    def token(self, audience, seconds=3600):
        return self.cloud.identity.new_token(self.id, audience, seconds)


@pytest.fixture(scope="module")
def running():
    node = Node()
    yield node
    node.agent.stop()
    node.cloud.close()


@pytest.fixture
def node(running, monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in running.env.items():
        monkeypatch.setenv(name, value)
    yield running
    running.cloud.clear_faults()


@pytest.fixture
def use(node, monkeypatch, tmp_path):
    """Sets the variables of a source, and returns the file with a valid token."""

    def use(source):
        file = tmp_path / "token"
        if source == "IRSA":
            monkeypatch.setenv("AWS_ROLE_ARN", node.cloud.identity.role)
            monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(file))
        else:
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", node.agent.url + AGENT_PATH)
            monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(file))
        file.write_text(node.token(STS_AUDIENCE if source == "IRSA" else AGENT_AUDIENCE))
        return file

    return use


def failure(client):
    with pytest.raises(Ec2Error) as raised:
        client.call("DescribeSubnets")
    return raised.value


IRSA, AGENT = "IRSA", "Pod Identity"
# What goes wrong, a part of the message, and whether it may end by itself.
FAILURES = [
    (IRSA, "AccessDenied", "its trust policy allows", False),
    (IRSA, "InvalidIdentityToken", "create the cluster's OIDC provider", False),
    (IRSA, "IDPCommunicationError", "reach the issuer's URL", True),
    (IRSA, "Throttling", "STS answered Throttling", True),
    (IRSA, "down", "a way to STS", True),
    (IRSA, "expired", "the kubelet renews the token", True),
    (IRSA, "audience", "the audience sts.amazonaws.com", False),
    (IRSA, "missing", "mount a readable token", True),
    (IRSA, "empty", "missing or malformed", True),
    (AGENT, "AccessDeniedException", "eks-auth:AssumeRoleForPodIdentity", False),
    (AGENT, "ResourceNotFoundException", "create a Pod Identity association", False),
    (AGENT, "InternalServerException", "read the log of eks-pod-identity-agent", True),
    (AGENT, "down", "eks-pod-identity-agent runs on this node", True),
    (AGENT, "expired", "the kubelet renews the token", True),
    (AGENT, "missing", "mount a readable token", True),
    (AGENT, "empty", "cannot be parsed", True),
]


@pytest.mark.parametrize(("source", "wrong", "words", "transient"), FAILURES)
def test_a_failure_names_its_source_and_remedy(node, use, source, wrong, words, transient):
    file = use(source)
    own, other = (STS_AUDIENCE, AGENT_AUDIENCE)[:: 1 if source == IRSA else -1]
    tokens = {"expired": node.token(own, -1), "audience": node.token(other), "empty": ""}
    if wrong in tokens:
        file.write_text(tokens[wrong])
    elif wrong == "missing":
        file.unlink()
    elif wrong == "down":
        node.cloud.fault("credentials-down")
    else:
        node.cloud.fault("credentials-error", code=wrong)
    node.cloud.reset_calls()
    error = failure(client := Client("us-east-1"))
    assert error.cause.startswith(f"{source} gave no credentials")
    assert words in str(error)
    assert "ec2:" not in error.cause
    assert (error.transient, error.uncertain, node.cloud.calls()) == (transient, False, {})

    node.cloud.clear_faults()
    use(source)
    # botocore repeats a lasting refusal of STS for a few seconds, without asking again.
    eventually(lambda: works(client))
    assert node.cloud.log()[-1]["role"] == node.cloud.identity.role


def works(client):
    with contextlib.suppress(Ec2Error):
        return client.call("DescribeSubnets")


@pytest.mark.parametrize(("source", "role"), [(IRSA, "role/aws-node"), (AGENT, "Pod Identity")])
def test_a_missing_permission_is_not_blamed_on_the_nodes_role(node, use, source, role):
    use(source)
    node.cloud.fault("deny")
    assert f"{role} may not call ec2:DescribeSubnets" in failure(Client("us-east-1")).cause


@pytest.mark.parametrize("source", [IRSA, AGENT])
def test_credentials_that_ec2_rejects_are_replaced_at_once(node, use, source):
    use(source)
    client = Client("us-east-1")
    node.cloud.fault("error", code="AuthFailure", count=1)
    assert client.call("DescribeSubnets")["Subnets"]
    node.cloud.fault("error", code="AuthFailure")
    node.cloud.reset_calls()
    assert failure(client).code == "AuthFailure"
    assert node.cloud.calls() == {"DescribeSubnets": 2}


def test_the_instances_role_that_cannot_be_read_is_blamed_on_metadata(node):
    client = Client("us-east-1")
    for text, words in {
        '{"Code": "AssumeRoleUnauthorizedAccess"}': "that it trusts ec2.amazonaws.com",
        '{"SecretAccessKey": "s3cret"': "credentials have an unexpected form",
    }.items():
        node.cloud.fault("metadata-garbled", key="lab-node", text=text)
        error = failure(client)
        assert (words in str(error), "s3cret" in str(error), error.transient) == (True, False, True)
    node.cloud.clear_faults()
    assert works(client)


def test_a_proxy_that_is_wrong_or_away_is_named(node, monkeypatch):
    client = Client("us-east-1", "http://ec2.invalid")
    monkeypatch.setenv("HTTP_PROXY", "socks5://127.0.0.1:1")
    assert "HTTP_PROXY is not the URL of an HTTP" in failure(client).cause
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("HTTP_PROXY", f"me:s3cret@{address}")
        error = failure(client)
    assert f"check the proxy http://{address} of HTTP_PROXY" in error.remedy
    assert "s3cret" not in str(error)


@pytest.mark.parametrize(
    ("ipv6_only", "setting", "suffix"),
    [
        (False, None, "amazonaws.com"),
        (True, None, "api.aws"),
        (False, "true", "api.aws"),
        (True, "false", "amazonaws.com"),
    ],
)
def test_an_ipv6_only_node_uses_the_names_that_have_ipv6(monkeypatch, ipv6_only, setting, suffix):
    """The clients make no call."""
    monkeypatch.delenv("AWS_USE_DUALSTACK_ENDPOINT", raising=False)
    if setting:
        monkeypatch.setenv("AWS_USE_DUALSTACK_ENDPOINT", setting)
    session = new_session("us-east-1", ipv6_only)
    unsigned = Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=True)
    for service in ("ec2", "sts"):
        url = session.create_client(service, config=unsigned).meta.endpoint_url
        assert url == f"https://{service}.us-east-1.{suffix}"


def test_the_mode_chooses_the_address_of_metadata_unless_one_is_given():
    mode = {"AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE": "IPv6"}
    assert config.load(mode).metadata_endpoint == botocore.utils.METADATA_BASE_URL_IPv6.rstrip("/")
    given = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://[::1]:1"}
    assert config.load(mode | given).metadata_endpoint == "http://[::1]:1"


KEYS = """token mac instance-id instance-type region availability-zone vpc-id vpc-ipv4-cidr-blocks
subnet-id subnet-ipv4-cidr-block local-ipv4 security-group-ids ipv6s macs local-ipv4s ipv4-prefix
ipv6-prefix device-number network-card interface-id"""


@pytest.mark.parametrize("key", KEYS.split())
def test_no_garbled_value_of_metadata_is_believed(node, key):
    metadata = Metadata(node.metadata)
    for text in ("<html>It works!</html>", "é\x00\r\nx: y", "9" * 70_000):
        node.cloud.fault("metadata-garbled", key=key, text=text)
        with pytest.raises(UnreadableMetadata) as raised:
            _ = metadata.instance(), metadata.enis()
        assert str(raised.value).isprintable()
    node.cloud.clear_faults()
    assert (metadata.instance().id, len(metadata.enis())) == (node.id, 1)
