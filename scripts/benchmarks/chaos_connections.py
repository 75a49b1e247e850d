"""TCP connections that stay open through a chaos run, with a message each way every 20 ms.

One joins pods on secondary ENIs of two nodes. From each of those pods another goes to the internet,
through the SNAT of its node's back end. One breaks if it is reset, or a message takes two seconds.
"""

import socket
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from ipamd.lab.client import INTERNET_ADDRESS, Lab, Node
from ipamd.lab.spec import Address
from scripts.benchmarks.chaos_audit import Audit


class LongConnections:
    def __init__(self, lab: Lab, audit: Audit, by_backend: Mapping[str, Node]) -> None:
        self.breaks: Counter[str] = Counter()
        self._lab = lab
        self._stack = ExitStack()
        self._over = threading.Event()
        self._threads: list[threading.Thread] = []
        pods = []
        for backend, node in by_backend.items():
            fillers = [f"filler-{number}" for number in range(9)]  # they take the primary ENI
            lab.pod_add(node.name, *fillers)
            [pod] = lab.pod_add(node.name, "steady")
            lab.pod_del(node.name, *fillers)
            assert pod.address
            audit.added(node, "steady", "default", pod.addresses)
            audit.protected.add(pod.address)
            pods.append((f"{node.name}/steady", pod.address))
            self._open(f"through SNAT in {backend}", pods[-1][0], "internet", INTERNET_ADDRESS)
        self._open("between pods", pods[0][0], *pods[1])

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join()
        self._stack.close()

    def _open(self, name: str, source: str, target: str, address: Address) -> None:
        client, listener = (
            self._stack.enter_context(self._lab.socket(e)) for e in (source, target)
        )
        listener.listen()
        client.settimeout(2)
        client.connect((str(address), listener.getsockname()[1]))
        server = self._stack.enter_context(listener.accept()[0])
        server.settimeout(2)
        self.breaks[name] = 0
        self._threads.append(threading.Thread(target=self._exchange, args=(name, client, server)))

    def _exchange(self, name: str, client: socket.socket, server: socket.socket) -> None:
        while not self._over.wait(0.02):
            try:
                client.sendall(b"x")
                server.sendall(server.recv(1))
                self.breaks[name] += client.recv(1) != b"x"
            except OSError:
                self.breaks[name] += 1
