"""The HTTP ports under slow, large and many requests, and where introspection listens."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import pytest

from ipamd.errors import Problem
from ipamd.server.http_server import Reply, throttled
from scripts.benchmarks import nodes
from tests.nodes import eventually

METRICS, INTROSPECTION = 61678, 61679

# Sends one request again and again, on up to 200 connections at once, and reads no reply.
BUSY_CLIENT = """
import collections, contextlib, socket, sys
request, held = sys.stdin.buffer.read(), collections.deque(maxlen=200)
print(flush=True)
while True:
    with contextlib.suppress(OSError):
        held.append(socket.create_connection((sys.argv[1], 61678), timeout=1))
        held[-1].sendall(request)
"""


@pytest.fixture
def connect(lab):
    with contextlib.ExitStack() as stack:

        def connect(target, host, request=b"", port=METRICS, source=None):
            connection = stack.enter_context(lab.socket(target))
            connection.settimeout(10)
            if source:
                connection.bind((source, 0))
            connection.connect((str(host), port))
            connection.sendall(request)
            return connection

        yield connect


def reply(connection):
    """All that the server sends before it closes."""
    try:
        return connection.makefile("rb").read()
    except ConnectionResetError:
        return b""


def is_open(connection):
    connection.setblocking(False)
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return True
    except ConnectionResetError:
        return False


def is_quiet(node):
    return all(" INFO " in line for line in node.log().splitlines())


def test_odd_requests_are_refused_and_not_logged(launch, connect):
    node = launch()
    get = b"GET /livez HTTP/1.1\r\n"
    for request, status in [
        (b"GET /livez?verbose HTTP/1.1\r\n\r\n", b"200"),
        (get + b"Authorization: " + b"x" * 4000 + b"\r\n\r\n", b"200"),
        (get + b"Authorization: " + b"x" * 4100 + b"\r\n\r\n", b""),
        (b"GET /" + b"x" * 60_000, b""),
        (get + b"Content-Length: 999999999999\r\n\r\n", b"200"),
        (get + b"Content-Length: many\r\n\r\n", b"200"),
        (get + b"Transfer-Encoding: chunked\r\n\r\n\xff\r\n", b"200"),
        (get + b"\r\n" + get + b"\r\n", b"200"),
        (b"GET /nothing HTTP/1.0\r\n\r\n", b"404"),
        (b"POST /livez HTTP/1.1\r\n\r\n", b"501"),
        (b"HEAD /livez HTTP/1.1\r\n\r\n", b"501"),
        (get + b"no colon\r\n\r\n", b"400"),
        (b"\x16\x03\x01\xff\x00\r\n\r\n", b"400"),
        (b"\r\n\r\n", b"400"),
    ]:
        began = time.monotonic()
        answer = reply(connect(node.name, "127.0.0.1", request))
        assert (answer[9:12], answer.count(b"HTTP/1.1")) == (status, bool(status)), request[:60]
        assert time.monotonic() - began < 4
    assert is_quiet(node)


def test_a_connection_ends_after_five_seconds_even_if_it_keeps_sending(launch, connect):
    node = launch()
    began = time.monotonic()
    silent, slow = connect(node.name, "127.0.0.1"), connect(node.name, "127.0.0.1", b"GET /")

    def closed():
        with contextlib.suppress(OSError):
            slow.send(b"x")
        return not is_open(slow)

    eventually(closed, 8, every=0.2)
    assert time.monotonic() - began >= 5
    eventually(lambda: not is_open(silent), 5)
    assert is_quiet(node)


def test_slow_clients_lose_their_own_connections_and_keep_nobody_out(launch, connect):
    node = launch()
    node.add("a")
    pod, start = f"{node.name}/a", b"GET /metrics HTTP/1.1\r\n"
    scraper = connect("peer", node.address, start)
    of_pod = [connect(pod, node.address, start) for _ in range(30)]
    eventually(lambda: [*map(is_open, of_pod)] == [False] * 22 + [True] * 8, 3)

    sources = [f"127.0.1.{number}" for number in range(1, 21) for _ in range(5)]
    of_many = [connect(node.name, "127.0.0.2", start, source=source) for source in sources]
    local = [connect(node.name, "127.0.0.1", start) for _ in range(30)]
    eventually(lambda: sum(map(is_open, [*of_pod, *of_many])) <= 63, 3)
    assert node.get(METRICS, "/livez") == node.get(METRICS, "/readyz") == (200, "ok\n")
    assert sum(map(is_open, local)) <= 8
    assert b"awscni_" in reply(connect(pod, node.address, start + b"\r\n"))
    scraper.sendall(b"\r\n")
    assert b"awscni_" in reply(scraper)
    assert is_quiet(node)


def test_a_client_over_its_rate_is_made_to_wait_and_still_answered(launch, connect):
    node = launch()
    request, waits = b"GET /livez HTTP/1.0\r\n\r\n", []
    for _ in range(200):
        began = time.monotonic()
        assert reply(connect("peer", node.address, request)).endswith(b"ok\n")
        waits.append(time.monotonic() - began)
    assert max(waits) >= 1 > max(waits[:50])


def test_a_page_that_is_asked_for_without_pause_takes_a_fifth_of_the_cpu():
    renderings = []

    def render():
        renderings.append(began := time.thread_time())
        while time.thread_time() < began + 0.05:
            pass
        return Reply(200, b"%d" % len(renderings))

    page, end = throttled(render), time.monotonic() + 2
    assert (page().body, page().body) == (b"1", b"2")
    while time.monotonic() < end:
        assert page().body == b"%d" % len(renderings)
    assert 4 < len(renderings) <= 15  # two seconds touch three of the clock's, with 4 or 5 in each


@pytest.mark.parametrize("place", ["pod", "host network"])
@pytest.mark.parametrize("headers", [0, 500])
def test_probes_scrapes_and_adds_are_served_beside_a_busy_client(launch, connect, place, headers):
    node = launch()
    node.add("a")
    node.get(METRICS, "/metrics")
    before = nodes.resident_mib(node.lab, node)
    target, host = (f"{node.name}/a", node.address) if place == "pod" else (node.name, "127.0.0.1")
    fields = b"".join(b"h%d:\r\n" % number for number in range(headers))
    argv = [sys.executable, "-c", BUSY_CLIENT, str(host)]
    with node.lab.popen(target, argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as busy:
        try:
            busy.stdin.write(b"GET /metrics HTTP/1.1\r\n" + fields + b"\r\n")
            busy.stdin.close()
            busy.stdout.readline()
            waits, end = [], time.monotonic() + 4
            while (began := time.monotonic()) < end:
                assert node.get(METRICS, "/livez")[0] == 200
                waits.append(time.monotonic() - began)
            assert b"awscni_" in reply(connect("peer", node.address, b"GET /metrics HTTP/1.0\n\n"))
            node.add("b")
            growth = nodes.resident_mib(node.lab, node) - before
            assert busy.poll() is None
        finally:
            busy.kill()
    print(f"slowest of {len(waits)} probes: {max(waits):.2f} s; memory: {growth:+.1f} MiB")
    assert max(waits) < 5  # the probes' timeout
    assert growth < 5
    assert is_quiet(node)


def test_introspection_leaves_loopback_only_for_an_address_that_is_spelled_out(launch, connect):
    node = launch(start=False)
    for host, exposed in [
        *((host, False) for host in ("", ":", "*:", "0:", "[]:", "localhost:")),
        *((host, True) for host in ("0.0.0.0:", "[::]:", f"{node.address}:")),
    ]:
        node.start(INTROSPECTION_BIND_ADDRESS=f"{host}{INTROSPECTION}")
        request = b"GET /v1/enis HTTP/1.0\r\n\r\n"
        if exposed:
            assert b"TotalIPs" in reply(connect("peer", node.address, request, INTROSPECTION))
        else:
            assert node.get(INTROSPECTION, "/v1/enis")[0] == 200
            with pytest.raises(ConnectionRefusedError):
                connect("peer", node.address, request, INTROSPECTION)
        node.stop()
    assert node.log().count("names no host") == 5


def test_introspection_on_a_unix_socket_survives_a_restart(launch):
    node = launch(INTROSPECTION_BIND_ADDRESS="unix:/run/introspection.sock")
    node.restart()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(node.path("/run/introspection.sock")))
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        head, _, body = reply(connection).partition(b"\r\n\r\n")
    assert b"Content-Type: application/json" in head
    assert "/v1/enis" in json.loads(body)["AvailableCommands"]


def test_an_address_that_is_taken_stops_the_daemon(launch):
    node = launch(start=False)
    for host, port in [("0.0.0.0", METRICS), ("127.0.0.1", METRICS), ("0.0.0.0", INTROSPECTION)]:
        with node.lab.socket(node.name) as other:
            other.bind((host, port))
            other.listen()
            with pytest.raises(Problem, match=rf"cannot listen at \S*:{port} \(Address already"):
                node.start()
    node.sh("touch /run/file")
    with pytest.raises(Problem, match=r"not a socket.*change INTROSPECTION_BIND_ADDRESS"):
        node.start(INTROSPECTION_BIND_ADDRESS="unix:/run/file")
