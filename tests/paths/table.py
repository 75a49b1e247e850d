"""Every way from a client to a server, and the source address that the server must see.

The sockets are the test's own, made in the network namespaces of the pods and hosts.
"""

import contextlib
import itertools
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import NamedTuple

from ipamd.lab import environment, kernel, traffic
from scripts.benchmarks import nodes
from tests.nodes import INTERNET, PEER

PORT = 8080
# By name: the node, whether it is on a secondary ENI in both families, and its host port.
PODS = {
    "near": ("node-1", False, 9001),
    "far": ("node-1", True, 9002),
    "far-too": ("node-1", True, None),
    "remote-near": ("node-2", False, None),
    "remote-far": ("node-2", True, None),
}
API = "the API server"
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_SECONDS = 3 * environment.TIMEOUT_FACTOR
_ENOUGH_FAILURES = 12
_ODD_MSS = 1111  # tells our connection from the API server's others


class End(NamedTuple):
    name: str
    addresses: dict  # by family
    namespace: object  # the path of its network namespace
    node: str | None = None  # None beyond the VPC
    is_pod: bool = False
    on_secondary: bool = False


class Row(NamedTuple):
    way: str
    client: End
    server: End
    dial: tuple
    source: object

    def __str__(self):
        return f"{self.client.name} to {self.server.name} by {self.way} at {self.dial}"


class Site:
    """For a lab in which PODS run.

    `api` is the API server's host, address, port and cluster IP. `proxied` nodes run kube-proxy.
    """

    def __init__(self, lab, pod_addresses, api, proxied, udp_host_ports=True):
        self.lab = lab
        self._nodes = lab.nodes
        self._proxied = proxied
        self._tcp_only = () if udp_host_ports else ("host port",)
        self._api_host, api_address, api_port, api_service = api
        self._api = End(API, {4: api_address}, None), api_port, api_service
        self._thread = ThreadPoolExecutor(1)
        self._listeners = {}
        self._services = {}
        self.ends = {}
        self._secondary_address = {}
        for name, addresses in ("peer", PEER), ("internet", INTERNET):
            self.ends[name] = End(name, addresses, lab.path(name, "/proc/1/ns/net"))
        for name, node in lab.nodes.items():
            own = {4: node.address, 6: node.address6}
            self.ends[name] = End(name, own, lab.path(name, "/proc/1/ns/net"), name)
        for name, addresses in pod_addresses.items():
            self._find_pod(name, {address.version: address for address in addresses})
        for end, family in itertools.product(self.ends.values(), _FAMILIES):
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                listener = self._socket(end, family, kind)
                listener.bind((str(end.addresses[family]), PORT))
                if kind == socket.SOCK_STREAM:
                    listener.listen()
                self._listeners[end.name, family, kind] = listener

    def close(self):
        for listener in self._listeners.values():
            listener.close()
        self._thread.shutdown()

    def expose(self, create):
        """`create(document)` makes an object in the cluster, and returns it as stored."""
        ports = [{"name": p.lower(), "protocol": p, "port": PORT} for p in ("TCP", "UDP")]
        for end in self.ends.values():
            for policy in ("Cluster", "Local") if end.node else ("Cluster",):
                name = f"{end.name}-{policy.lower()}"
                spec = {"type": "NodePort", "ports": ports, "externalTrafficPolicy": policy}
                spec["ipFamilyPolicy"] = "RequireDualStack"
                service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}}
                self._services[end.name, policy] = create(service | {"spec": spec})["spec"]
                for family, address in end.addresses.items():
                    labels = {"kubernetes.io/service-name": name}
                    place = {"nodeName": end.node} if end.node else {}
                    create(
                        {
                            "apiVersion": "discovery.k8s.io/v1",
                            "kind": "EndpointSlice",
                            "metadata": {"name": f"{name}-{family}", "labels": labels},
                            "addressType": f"IPv{family}",
                            "ports": ports,
                            "endpoints": [{"addresses": [str(address)], **place}],
                        }
                    )

    def rows(self, without_snat):
        """`without_snat` names the nodes whose SNAT is external."""
        primaries = [node.address for node in self._nodes.values()]
        for family in _FAMILIES:
            with_snat = self._nodes.keys() - set(without_snat) if family == 4 else ()
            for row in self._rows(family, with_snat):
                # Without a NAT gateway, the internet has IPv4 only with a node's primary address.
                unreachable = (row.server.name == "internet" and row.source not in primaries) or (
                    row.client.name == "internet" and row.dial[0] not in primaries
                )
                if family == 6 or not unreachable:
                    yield row

    def failures(self, rows):
        """Each row is tried once, with TCP and with UDP."""
        found = (
            f"{kind.name}, {row}: saw {seen}, not {row.source}"
            for row in rows
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
            if kind == socket.SOCK_STREAM
            or not (row.server.name == API or row.way in self._tcp_only)
            if (seen := self.source_seen(row, kind)) != row.source
        )
        return list(itertools.islice(found, _ENOUGH_FAILURES))

    def wrong_traces(self, rows):
        """Traces one IPv4 row of each way between two pods, from the first node."""
        chosen = {
            row.way: row
            for row in rows
            if (row.client.name, row.dial[0].version) == ("far", 4)
            if row.server.name == ("near" if row.way == "host port" else "remote-far")
            if row.dial[0] != self._secondary_address["node-1"]
        }
        wrong = []
        for row in chosen.values():
            [path, *_] = self._trace(row.client, *row.dial)["paths"]
            said = path["verdict"], path["source"], path["destination"]
            if said != ("passes", str(row.source), str(row.server.addresses[4])):
                wrong.append(f"trace, {row}: {path}")
        service = chosen["ClusterIP"]
        if (found := self._trace(service.client, service.dial[0], 81))["verdict"] != "dropped":
            wrong.append(f"trace to a port that the Service lacks: {found['paths']}")
        return wrong

    def _trace(self, client, address, port):
        words = ["ipamctl", "trace", client.addresses[4], address, port, "-ojson"]
        done = self.lab.run(client.node, list(map(str, words)), timeout=100 * _SECONDS)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def proxies_work(self):
        """Except in IPVS mode, kube-proxy writes all Services of a family at once."""
        rows = (
            Row("", self.ends[node], self.ends[pod], self._cluster_ip(pod, family), None)
            for node, pod in (("node-1", "remote-near"), ("node-2", "near"))
            for family in _FAMILIES
            if node in self._proxied
        )
        return all(self.source_seen(row, socket.SOCK_STREAM, _SECONDS / 10) for row in rows)

    def source_seen(self, row, kind, seconds=_SECONDS):
        dial = str(row.dial[0]), row.dial[1]
        family = row.dial[0].version
        with self._socket(row.client, family, kind) as client, contextlib.suppress(OSError):
            client.settimeout(seconds)
            if row.server.name == API:
                return self._seen_by_api(client, dial)
            listener = self._listeners[row.server.name, family, kind]
            _drain(listener)
            if kind == socket.SOCK_STREAM:
                return traffic.source_seen(client, listener, dial, seconds)
            listener.settimeout(seconds)
            client.connect(dial)
            for _ in range(2):  # a later packet is marked by other rules than the first
                client.send(b"?")
                source = listener.recvfrom(1)[1]
                listener.sendto(b"!", source)
                client.recv(1)
            return ip_address(source[0])
        return None

    def _rows(self, family, with_snat):
        ends = self.ends
        pods = [end for end in ends.values() if end.is_pod]
        clients = [end for end in ends.values() if end.name not in ("far-too", "remote-near")]

        def source(client, server):
            snat = client.node in with_snat and not server.node
            return (ends[client.node] if snat else client).addresses[family]

        def masqueraded(client, server, node):
            """The address of the link that it leaves by. Secondary ENIs have none of IPv6."""
            if server.name == node:
                return client.addresses[family]
            by_own_eni = client.on_secondary and client.node == node != server.node
            if family == 4 and by_own_eni and (server.node or node not in with_snat):
                return self._secondary_address[node]
            return ends[node].addresses[family]

        for client, server in itertools.product(clients, ends.values()):
            seen, hairpin = source(client, server), client == server and client.is_pod
            if client != server and (client.is_pod or server.is_pod):
                yield Row("its address", client, server, (server.addresses[family], PORT), seen)
            if client.node in self._proxied and (hairpin or client != server):
                seen = masqueraded(client, server, client.node) if hairpin else seen
                yield Row("ClusterIP", client, server, self._cluster_ip(server.name, family), seen)

        for pod in pods if family == 4 else ():
            api, port, service = self._api
            yield Row("its address", pod, api, (api.addresses[4], port), source(pod, api))
            if pod.node in self._proxied:
                yield Row("ClusterIP", pod, api, (service, 443), source(pod, api))

        entrances = [ends["node-1"].addresses[family]]
        entrances += [self._secondary_address["node-1"]] if family == 4 else []
        for client, server, address in itertools.product(clients, ends.values(), entrances):
            if client == server or (client.name == "node-1" and address != entrances[0]):
                continue
            port = self._services[server.name, "Cluster"]["ports"][0]["nodePort"]
            seen = masqueraded(client, server, "node-1")
            yield Row("NodePort", client, server, (address, port), seen)
            if server.node == "node-1":
                port = self._services[server.name, "Local"]["ports"][0]["nodePort"]
                seen = client.addresses[family]
                yield Row("a Local NodePort", client, server, (address, port), seen)
                if server.is_pod and (port := PODS[server.name][2]):
                    yield Row("host port", client, server, (address, port), seen)

    def _cluster_ip(self, name, family):
        addresses = map(ip_address, self._services[name, "Cluster"]["clusterIPs"])
        return next(address for address in addresses if address.version == family), PORT

    def _find_pod(self, name, addresses):
        node, on_secondary, _ = PODS[name]
        for address in addresses.values():
            eni = nodes.holder(nodes.attached(self.lab, self._nodes[node]), address)
            assert bool(eni["Attachment"]["DeviceIndex"]) == on_secondary, (name, address)
            if on_secondary:
                self._secondary_address[node] = ip_address(eni["PrivateIpAddress"])
        listing = self.lab.run(node, ["ip", "-all", "netns", "exec", "ip", "-o", "-4", "address"])
        [part] = (p for p in listing.stdout.split("netns: ")[1:] if f" {addresses[4]}/" in p)
        namespace = self.lab.path(node, f"/run/netns/{part.split()[0]}")
        self.ends[name] = End(name, addresses, namespace, node, True, on_secondary)

    def _socket(self, end, family, kind):
        def make():
            kernel.join(end.namespace)
            return socket.socket(_FAMILIES[family], kind)

        return self._thread.submit(make).result()

    def _seen_by_api(self, client, dial):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _ODD_MSS)
        client.connect(dial)
        client.sendall(b"\x16")  # the first byte of a TLS record, whose rest the server waits for
        command = ["ss", "-HOtin", "state", "established", "sport", "=", f":{self._api[1]}"]
        listed = self.lab.run(self._api_host, command).stdout
        mss = _ODD_MSS - 12  # less the timestamps
        sources = re.findall(rf"([\d.]+)\]?:\d+\s+\S+ wscale.* mss:{mss} ", listed)
        return ip_address(sources[0]) if len(sources) == 1 else None


def _drain(listener):
    """An attempt that failed may have left a connection or a datagram behind."""
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            if listener.type == socket.SOCK_STREAM:
                listener.accept()[0].close()
            else:
                listener.recv(1)
