"""Nine pods in three namespaces on two nodes, and who reaches whom among them.

The sockets are the test's, made in the pods' network namespaces, so all pairs are tried at once.
"""

import contextlib
import itertools
import json
import selectors
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from ipamd.lab import kernel
from ipamd.lab.kubernetes import images
from tests.kubernetes.workloads import is_ready
from tests.policy.wire import transport

PODS = [namespace + name for namespace in "xyz" for name in "abc"]
SERVICES = ("tcp80", "tcp81", "tcp82", "udp80", "udp81", "sctp80")
FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
NAMESPACE_LABELS = {"x": {"team": "one"}, "y": {"team": "one", "env": "prod"}, "z": {}}
HOST_PORT = 8080  # of xa, to its port 80

_POD_LABELS = {"a": {"tier": "back"}, "b": {"tier": "front"}, "c": {}}
_NAMED_PORTS = {
    "a": [("web", "TCP", 80), ("dns", "UDP", 81)],
    "b": [("web", "TCP", 81)],
    "c": [],
}
_QUIET_SECONDS = 0.2
_RESET = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def manifest(namespace, name, node, labels, command, ports=()):
    container = {
        "name": "main",
        "image": images.BUSYBOX,
        "imagePullPolicy": "Never",
        "command": command,
        "ports": list(ports),
    }
    spec = {
        "containers": [container],
        "nodeName": node,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
    }
    metadata = {"namespace": namespace, "name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class Matrix:
    """`xa` is pod `a` of namespace `x`. Pods alternate between the nodes."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.nodes = dict(zip(PODS, itertools.cycle(cluster.lab.nodes)))
        self.addresses = {}  # by pod and family
        self._namespaces = {}
        self._servers = {}
        self._thread = ThreadPoolExecutor(1)
        # Never used twice, so that no probe is taken for a connection that an earlier one opened.
        self._ports = itertools.count(10000)

    def create(self, *documents):
        listed = {"apiVersion": "v1", "kind": "List", "items": documents}
        self.cluster.kubectl("create", "--validate=false", "-f-", input=json.dumps(listed))

    def start(self):
        for name, labels in NAMESPACE_LABELS.items():
            metadata = {"name": name, "labels": labels}
            self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.cluster.wait("z takes pods", lambda: self.cluster.items("serviceaccounts", "-nz"))
        self.create(*map(self._manifest, PODS))

    def connect(self):
        self.cluster.wait("the pods are ready", lambda: sum(map(is_ready, self._pods())) == 9)
        for pod in self._pods():
            key = pod["metadata"]["namespace"] + pod["metadata"]["name"]
            self.addresses[key] = dict(
                zip(FAMILIES, (e["ip"] for e in pod["status"]["podIPs"]), strict=True)
            )
        lab = self.cluster.lab
        for node in lab.nodes:
            listing = lab.run(node, ["ip", "-all", "netns", "exec", "ip", "-o", "-4", "address"])
            for part in listing.stdout.split("netns: ")[1:]:
                for pod in PODS:
                    if f" {self.addresses[pod][4]}/" in part:
                        self._namespaces[pod] = lab.path(node, f"/run/netns/{part.split()[0]}")
        for pod in PODS:
            self._servers |= self._inside(pod, self._listen, pod)

    def remove(self):
        for server in self._servers:
            server.close()
        self._thread.shutdown()
        self.cluster.kubectl("delete", "pods,services,netpol", "-A", "-lmatrix")
        self.cluster.kubectl("delete", "namespace", *NAMESPACE_LABELS, "--wait=false")

    def probe(self):
        """Each (client, server, service, family) that works. Only SCTP is not answered."""
        worked, total = set(), len(PODS) * (len(PODS) - 1) * len(SERVICES) * len(FAMILIES)
        port = next(self._ports)
        owners = {address: pod for pod, both in self.addresses.items() for address in both.values()}
        with selectors.DefaultSelector() as waiting, contextlib.ExitStack() as clients:
            for server, key in self._servers.items():
                waiting.register(server, selectors.EVENT_READ, (None, *key))
            for pod in PODS:
                for client, key in self._inside(pod, self._call_all, pod, port).items():
                    clients.enter_context(client)
                    tcp = client.type == socket.SOCK_STREAM
                    waiting.register(
                        client, selectors.EVENT_WRITE if tcp else selectors.EVENT_READ, key
                    )
            while len(worked) < total and (events := waiting.select(_QUIET_SECONDS)):
                for (ready, _, _, (client, server, service, family)), _ in events:
                    if client:
                        waiting.unregister(ready)
                        if not ready.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                            worked.add((client, server, service, family))
                    elif sender := _serve(ready, service, family, port):
                        worked.add((owners[sender], server, service, family))
        return worked

    def callers(self, address, port):
        """The pods that can open a TCP connection to that address."""

        def call():
            client = socket.socket(FAMILIES[6 if ":" in address else 4])
            client.setblocking(False)
            client.bind(("", next(self._ports)))
            client.connect_ex((address, port))
            return client

        clients = {pod: self._inside(pod, call) for pod in PODS}
        time.sleep(2 * _QUIET_SECONDS)
        connected = set()
        for pod, client in clients.items():
            with client, contextlib.suppress(OSError):
                client.getpeername()
                connected.add(pod)
        return connected

    def _pods(self):
        return self.cluster.items("pods", "-A", "-lmatrix=pod")

    def _manifest(self, pod):
        namespace, name = pod
        ports = [
            {"name": title, "protocol": protocol, "containerPort": number}
            for title, protocol, number in _NAMED_PORTS[name]
        ]
        if pod == "xa":
            ports[0]["hostPort"] = HOST_PORT
        labels = {"matrix": "pod", "pod": name} | _POD_LABELS[name]
        command = ["httpd", "-f", "-p", "8000"]
        return manifest(namespace, name, self.nodes[pod], labels, command, ports)

    def _inside(self, pod, function, *arguments):
        def run():
            kernel.join(self._namespaces[pod])
            return function(*arguments)

        return self._thread.submit(run).result()

    def _listen(self, pod):
        servers = {}
        for service, family in itertools.product(SERVICES, FAMILIES):
            server = _socket(service, family)
            server.bind(
                (self.addresses[pod][family], 0 if "sctp" in service else int(service[-2:]))
            )
            if "tcp" in service:
                server.listen(256)
            servers[server] = pod, service, family
        return servers

    def _call_all(self, pod, port):
        clients = {}
        for other, service, family in itertools.product(PODS, SERVICES, FAMILIES):
            if other == pod:
                continue
            own, target = self.addresses[pod][family], self.addresses[other][family]
            client = _socket(service, family)
            if "sctp" in service:
                with client:
                    client.sendto(transport(b"", "SCTP", (port, 80), False), (target, 0))
                continue
            client.bind((own, port))
            client.connect_ex((target, int(service[-2:])))
            if "udp" in service:
                client.send(b"?")
            else:
                client.setsockopt(*_RESET)
            clients[client] = pod, other, service, family
        return clients


def _socket(service, family):
    """A kernel may lack SCTP, so its first packet is sent and received raw."""
    kind = {
        "tcp": (socket.SOCK_STREAM,),
        "udp": (socket.SOCK_DGRAM,),
        "sctp": (socket.SOCK_RAW, socket.IPPROTO_SCTP),
    }[service[:-2]]
    made = socket.socket(FAMILIES[family], *kind)
    made.setblocking(False)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return made


def _serve(server, service, family, port):
    """Returns the sender of an SCTP packet that is from this port."""
    with contextlib.suppress(OSError):  # a client that has gone
        if "tcp" in service:
            server.accept()[0].close()
        elif "udp" in service:
            server.sendto(*server.recvfrom(1))
        else:
            packet, (sender, *_) = server.recvfrom(99)
            if packet[20 if family == 4 else 0 :][:2] == port.to_bytes(2, "big"):
                return sender
    return None
