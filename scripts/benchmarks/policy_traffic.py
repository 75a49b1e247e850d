"""Traffic for the policy benchmark: when a connection is allowed or denied, and throughput."""

import select
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from ipamd.errors import Problem
from ipamd.lab.client import Lab
from scripts.benchmarks.policy_cluster import TCP_PORT, UDP_PORT

_PROBE_SECONDS = 0.001
_PROBES_IN_A_ROW = 10
_TIMEOUT_SECONDS = 30


class End(NamedTuple):
    target: str  # a pod, as the lab names it
    address: str


class Probe:
    """Datagrams that are never answered, so that policy checks each as a new connection."""

    def __init__(self, lab: Lab, client: str, server: End) -> None:
        self._client = lab.socket(client, type=socket.SOCK_DGRAM)
        self._server = lab.socket(server.target, type=socket.SOCK_DGRAM)
        self._server.bind((server.address, UDP_PORT))

    def close(self) -> None:
        self._client.close()
        self._server.close()

    def arrives(self) -> bool:
        self._client.sendto(b"?", self._server.getsockname())
        time.sleep(_PROBE_SECONDS)
        arrived = False
        while select.select([self._server], [], [], 0)[0]:
            arrived = bool(self._server.recv(1))
        return arrived

    def seconds_until(self, opened: bool, act: Callable[[], object]) -> float:
        """The time from calling `act` to the first of several probes in a row with that result."""
        if self.arrives() == opened:
            raise Problem("the probe had its final result before the label changed", "report it")
        began, run = time.perf_counter(), list[float]()
        act()
        while len(run) < _PROBES_IN_A_ROW:
            run = [*run, time.perf_counter() - began] if self.arrives() == opened else []
            if time.perf_counter() - began > _TIMEOUT_SECONDS:
                raise Problem("a change of labels was not enforced", "read the daemon's log")
        return run[0] + _PROBE_SECONDS


def bits_per_second(lab: Lab, client: End, server: End, seconds: float) -> float:
    """Of one TCP stream. One thread runs both ends, so no idle core can hide the kernel's work."""
    with lab.socket(server.target) as listener, lab.socket(client.target) as sender:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((server.address, TCP_PORT))
        listener.listen()
        sender.connect(listener.getsockname())
        sender.setblocking(False)
        block, received, began = bytearray(1 << 18), 0, time.perf_counter()
        with listener.accept()[0] as receiver:
            while time.perf_counter() - began < seconds:
                left = sender.send(block)
                received += left
                while left:
                    left -= receiver.recv_into(block)
        return 8 * received / (time.perf_counter() - began)


def exchanges_per_second(lab: Lab, client: End, server: End, seconds: float) -> float:
    """Of one small datagram each way, where a packet's cost shows most."""
    udp = socket.SOCK_DGRAM
    with lab.socket(server.target, type=udp) as echo, lab.socket(client.target, type=udp) as asker:
        echo.bind((server.address, UDP_PORT + 1))
        asker.connect(echo.getsockname())
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            asker.send(b"?")
            echo.sendto(*echo.recvfrom(1))
            count += len(asker.recv(1))
        return count / (time.perf_counter() - began)


def flood(lab: Lab, servers: list[End], seconds: float) -> None:
    """Datagrams that policy denies, from the peered VPC. No two in a row are of one connection."""
    with lab.socket("peer", type=socket.SOCK_DGRAM) as client:
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            count += 1
            client.sendto(b"?", (servers[count % len(servers)].address, 10_000 + count % 50_001))
