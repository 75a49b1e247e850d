"""The client and its watches in this process, against the API server behind a proxy."""

import asyncio
import base64
import json
import socket
import subprocess
import time

import pytest

from ipamd import config
from ipamd.kube import kubeconfig
from ipamd.kube.admin import Admin
from ipamd.kube.client import Resource
from ipamd.kube.connection import connect
from ipamd.kube.errors import ApiError
from ipamd.kube.watch import Watch
from ipamd.lab.kubernetes import programs
from tests.forward_proxy import ForwardProxy
from tests.kube.in_process import EVENTS, fail_once, listed, running, until
from tests.kube.pki import Authority, Pair

pytestmark = pytest.mark.xdist_group("apiserver")

VERSION = Resource("version", root="")


@pytest.mark.parametrize("source", ["list", "watch"])
def test_a_listeners_error_is_not_blamed_on_the_server_and_loses_no_change(cluster, caplog, source):
    before, failing, after, errors = [], [], [], [KeyError("a bug")]

    def fail_once(_, new):
        if errors:
            raise errors.pop()
        failing.append(new)

    async def scenario():
        watch = cluster.watch()
        watch.on_change(lambda _, new: before.append(new))
        watch.on_change(fail_once)
        watch.on_change(lambda _, new: after.append(new))
        if source == "list":
            cluster.create("a", "b")
        async with running(watch) as task:
            if source == "watch":
                await until(lambda: watch.synced)
                cluster.create("a", "b")
            await until(lambda: task.done() or len(before) == 2)
            assert "unexpected form" not in caplog.text
            assert task.exception().args == ("a bug",)
            assert not watch.live
        async with running(watch):
            await until(lambda: len(after) == 2)

    asyncio.run(scenario())
    assert sorted(before) == sorted(failing) == sorted(after) == ["a", "b"]


def test_an_object_that_cannot_be_read_is_reported_and_the_watch_goes_on(cluster, caplog):
    async def scenario():
        watch = cluster.watch(lambda event: int(event["message"]))
        async with running(watch):
            await until(lambda: watch.synced)
            cluster.create("no number")
            await until(lambda: len(cluster.lists()) >= 2 and watch.live)
            cluster.create("7")
            await until(lambda: list(watch.objects.values()) == [7])
            [(key, error)] = watch.unreadable.items()
            assert f"{'/'.join(key)}, one of the events, has an unexpected form" in error.cause
            cluster.api.call("PATCH", f"{EVENTS.path}/{key[1]}", {"message": "8"})
            await until(lambda: watch.objects.get(key) == 8 and not watch.unreadable)

    asyncio.run(scenario())
    assert caplog.text.count("unexpected form") == 1


def test_a_unicode_line_break_in_an_object_does_not_split_its_event(cluster):
    text = "one\x85two\u2028three"

    async def scenario():
        watch = cluster.watch()
        async with running(watch):
            await until(lambda: watch.synced)
            cluster.create(text)
            await until(lambda: watch.objects)
        return list(watch.objects.values())

    assert asyncio.run(scenario()) == [text]
    assert len(cluster.proxy.requests) == 2


ROOT = Authority("root")
MIDDLE, SHORT = Authority("middle", ROOT), Authority("short", rsa_bits=1024)
LEAF, NAMED = MIDDLE.issue("server"), ROOT.issue("server", host="api.example")
CHAIN = Pair(LEAF.certificate + MIDDLE.pem, LEAF.key)
DAMAGED = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
# What the server presents, the kubeconfig's CA, its other fields, and whether that is trusted.
TRUST = {
    "a root": (CHAIN, ROOT.pem, {}, True),
    "an intermediate alone": (LEAF, MIDDLE.pem, {}, True),
    "an intermediate that the server sends too": (CHAIN, MIDDLE.pem, {}, True),
    "the server's own certificate": (LEAF, LEAF.certificate, {}, True),
    "a short RSA key": (SHORT.issue("server"), SHORT.pem, {}, True),
    "an untidy bundle": (
        CHAIN,
        f"# Zürich\n{SHORT.pem}{DAMAGED}{NAMED.key}{ROOT.pem}".replace("\n", "\r\n"),
        {},
        True,
    ),
    "tls-server-name": (NAMED, ROOT.pem, {"tls-server-name": "api.example"}, True),
    "a name with a final dot": (NAMED, ROOT.pem, {"tls-server-name": "api.example."}, True),
    "no check": (NAMED, "", {"insecure-skip-tls-verify": True}, True),
    "another name": (NAMED, ROOT.pem, {}, False),
    "another CA": (CHAIN, Authority("root").pem, {}, False),
    "a sibling intermediate": (CHAIN, Authority("sibling", ROOT).pem, {}, False),
    "a missing intermediate": (LEAF, ROOT.pem, {}, False),
    "an expired certificate": (ROOT.issue("server", seconds=-1), ROOT.pem, {}, False),
    "the system's CAs": (CHAIN, "", {}, False),
}


@pytest.mark.parametrize("case", TRUST)
def test_a_server_is_trusted_exactly_when_kubectl_trusts_it(cluster, case):
    presented, authorities, fields, trusted = TRUST[case]
    cluster.proxy.present(presented)
    cluster.trust(authorities, **fields)
    argv = [programs.find("kubectl"), f"--kubeconfig={cluster.config}", "get", "--raw=/version"]
    kubectl = subprocess.run(argv, capture_output=True, text=True)
    request = cluster.client().call("get", VERSION)
    if trusted:
        assert kubectl.returncode == 0, kubectl.stderr
        assert asyncio.run(request) == json.loads(kubectl.stdout)
    else:
        assert "x509" in kubectl.stderr
        with pytest.raises(ApiError, match=r"is not trusted \(.+\); use an address"):
            asyncio.run(request)


def test_a_request_that_gets_no_answer_says_why(cluster):
    async def attempt():
        async with cluster.client().open("get", VERSION, seconds=1) as exchange:
            await exchange.body()

    def fails(reason):
        with pytest.raises(ApiError, match=rf"cannot reach the API server at \S+ \({reason}\)"):
            asyncio.run(attempt())

    fail_once(cluster, bool, 200, b"{", {"Content-Length": "9"})
    fails("the connection broke")
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        cluster.trust(ROOT.pem, server=f"localhost:{other.getsockname()[1]}")
        fails("Connection refused")
        other.listen()
        fails("no answer in time")
    cluster.trust(ROOT.pem, server="192.0.2.1")  # this namespace has no route at all
    fails("Network is unreachable")


def test_the_server_is_reached_through_a_proxy_unless_no_proxy_spares_it(cluster, monkeypatch):
    # This namespace is the test's own. Go would never use a proxy for a loopback address.
    subprocess.run(["ip", "address", "add", "192.0.2.7/32", "dev", "lo"], check=True)
    fields = {"server": f"192.0.2.7:{cluster.proxy.server_port}", "tls-server-name": "127.0.0.1"}

    def asks_proxy(**more):
        before = len(proxy.ports)
        cluster.trust(cluster.api.authority.pem, **fields | more)
        assert "gitVersion" in asyncio.run(cluster.client().call("get", VERSION))
        return proxy.ports[before:] == [cluster.proxy.server_port]

    with ForwardProxy(socket.create_server(("127.0.0.1", 0))) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"me:s3cret@{proxy.address}")
        monkeypatch.setenv("NO_PROXY", "10.0.0.0/8")
        assert asks_proxy()
        assert base64.b64encode(b"me:s3cret").decode() in proxy.heads[0]
        assert "Bearer" not in proxy.heads[0]
        proxy.refusing = True
        with pytest.raises(ApiError, match=r"answered 403.*add 192.0.2.7 to NO_PROXY") as failure:
            asks_proxy()
        assert "s3cret" not in str(failure.value)
        daemon = connect(
            config.load({"IPAMD_KUBECONFIG": str(cluster.config), "MY_NODE_NAME": "n"})
        )
        assert "gitVersion" in asyncio.run(daemon.call("get", VERSION))  # it goes directly
        proxy.refusing = False
        monkeypatch.setenv("NO_PROXY", "10.0.0.0/8,192.0.2.0/24")
        assert not asks_proxy()
        assert asks_proxy(**{"proxy-url": proxy.address})


def test_a_path_in_the_servers_url_is_kept(cluster):
    cluster.trust(cluster.api.authority.pem, server=f"{cluster.proxy.url}/api/v1/")
    answer = asyncio.run(cluster.client().call("list", Resource("events", root="")))
    assert answer["kind"] == "EventList"


def test_requests_and_watches_share_one_connection_in_turn(cluster):
    async def scenario():
        client = cluster.client()
        await client.call("get", VERSION)
        with pytest.raises(ApiError, match="may not list pods"):
            await client.call("list", Resource("pods"))
        async with running(Watch(client, EVENTS, bool, seconds=1)):
            await until(lambda: sum("watch" in r.query for r in cluster.proxy.requests) == 2)

    asyncio.run(scenario())
    assert len({request.port for request in cluster.proxy.requests}) == 1


def test_a_large_list_comes_compressed(cluster):
    messages = [f"{number:02}" + "x" * 4000 for number in range(50)]
    cluster.create(*messages)
    assert listed(cluster.watch()) == messages
    assert [request.encoding for request in cluster.lists()] == ["gzip"]


TOO_MANY = {"type": "ERROR", "object": {"code": 429, "details": {"retryAfterSeconds": 2}}}


@pytest.mark.parametrize(
    ("watching", "answer"),
    [
        (False, (429, b"Too many requests", {"Retry-After": "2"})),
        (True, (503, b"", {"Retry-After": "2"})),
        (True, (200, json.dumps(TOO_MANY).encode() + b"\n")),
    ],
)
def test_retry_after_delays_that_request_and_no_other(cluster, watching, answer):
    def picked(request):
        return request.path == EVENTS.path and ("watch" in request.query) == watching

    failed = fail_once(cluster, picked, *answer)

    async def scenario():
        client = cluster.client()
        watch = Watch(client, EVENTS, bool)
        async with running(watch):
            await until(lambda: watch.failure)
            await client.call("get", VERSION)
            assert time.monotonic() - failed[0].at < 2
            await until(lambda: sum(map(picked, cluster.proxy.requests)) == 2)

    asyncio.run(scenario())
    first, second = filter(picked, cluster.proxy.requests)
    assert second.at - first.at >= 2


def test_the_client_of_ipamctl_obeys_retry_after_too(cluster):
    fail_once(cluster, bool, 429, b"", {"Retry-After": "2"})
    assert Admin(kubeconfig.load(cluster.config)).get(VERSION.path)["major"] == "1"
    first, second = cluster.proxy.requests
    assert second.at - first.at >= 2


@pytest.mark.parametrize("value", ["soon", "-1", "Fri, 31 Dec 1999 23:59:59 GMT", "\xb2"])
def test_a_retry_after_that_is_no_number_leaves_the_usual_backoff(cluster, value):
    cluster.create("a")
    fail_once(cluster, bool, 429, b"", {"Retry-After": value})
    assert listed(cluster.watch()) == ["a"]


@pytest.mark.parametrize(
    ("answer", "first_pages"),
    [
        ((500, b"etcdserver: leader changed"), 1),
        ((429, b"", {"Retry-After": "1"}), 1),
        ((200, b'{"items": [', {"Content-Length": "999"}), 1),
        ((200, b"<html>"), 1),
        ((200, b"no gzip", {"Content-Encoding": "gzip"}), 1),
        ((410, b'{"message": "the continue token is too old"}'), 2),
    ],
)
def test_a_failed_page_is_asked_for_again_unless_the_list_has_expired(cluster, answer, first_pages):
    messages = [f"{number:03}" for number in range(105)]
    cluster.create(*messages)
    failed = fail_once(cluster, lambda request: "continue" in request.query, *answer)
    assert listed(cluster.watch()) == messages
    assert failed
    assert sum("continue" not in request.query for request in cluster.lists()) == first_pages
