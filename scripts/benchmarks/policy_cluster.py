"""The cluster of the policy benchmark: namespaces of 100 pods, in ten apps with a policy each."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from ipamd.errors import Problem

Json = dict[str, Any]

APPS = TEAMS = 10
PODS_PER_NAMESPACE = 100
UDP_PORT, TCP_PORT = 5000, 8080

_FIRST_REMOTE = IPv4Address("10.128.0.1")
_WRITERS = 4


class Request(NamedTuple):
    method: str
    path: str
    body: Json


class PodId(NamedTuple):
    """A pod, by its place in the cluster."""

    namespace: int
    number: int

    @property
    def app(self) -> int:
        return self.number % APPS

    @property
    def name(self) -> str:
        return f"app-{self.app}-{self.number}"

    @property
    def path(self) -> str:
        return f"{namespace_path(self.namespace)}/pods/{self.name}"

    @property
    def remote_address(self) -> IPv4Address:
        return _FIRST_REMOTE + self.namespace * PODS_PER_NAMESPACE + self.number


def namespace_path(number: int) -> str:
    return f"/api/v1/namespaces/ns-{number}"


def relabel(path: str, **labels: str) -> Request:
    return Request("PATCH", path, {"metadata": {"labels": labels}})


def namespace(number: int) -> Iterator[Request]:
    metadata = {"name": f"ns-{number}", "labels": {"team": f"team-{number % TEAMS}"}}
    yield Request("POST", "/api/v1/namespaces", {"metadata": metadata})
    for app in range(APPS):
        path = f"/apis/networking.k8s.io/v1/namespaces/ns-{number}/networkpolicies"
        policy = {"metadata": {"name": f"app-{app}"}, "spec": _policy(number, app)}
        yield Request("POST", path, policy)


def pod(pod_id: PodId, node: str, address: IPv4Address | None) -> Iterator[Request]:
    """As a StatefulSet makes it, so no two in a namespace have the same labels."""
    labels = {
        "app": f"app-{pod_id.app}",
        "tier": ("front", "back", "data")[pod_id.number // APPS % 3],
        "app.kubernetes.io/managed-by": "Helm",
        "controller-revision-hash": f"app-{pod_id.app}-{pod_id.namespace:08x}",
        "statefulset.kubernetes.io/pod-name": pod_id.name,
    }
    container = {
        "name": "main",
        "image": "registry.example/team/app:1.2.3",
        "ports": [
            {"name": "http", "containerPort": TCP_PORT},
            {"name": "metrics", "containerPort": 9090},
        ],
        "env": [{"name": f"SETTING_{n}", "value": "x" * 30} for n in range(10)],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    }
    body = {
        "metadata": {"name": pod_id.name, "labels": labels},
        "spec": {"nodeName": node, "containers": [container]},
    }
    yield Request("POST", f"{namespace_path(pod_id.namespace)}/pods", body)
    if address:
        status = {"phase": "Running", "podIP": str(address)}
        yield Request("PATCH", f"{pod_id.path}/status", {"status": status})


def cluster_policies() -> Iterator[tuple[str, Json]]:
    """Names and specs. Each selects every pod, and none decides the benchmark's own traffic."""
    everyone: Json = {"namespaces": {}}

    def on(port: int) -> Json:
        return {"protocols": [{"tcp": {"destinationPort": {"number": port}}}]}

    for priority, tier in enumerate(["Admin"] * 4 + ["Baseline"] * 2):
        team = {"namespaces": {"matchLabels": {"team": f"team-{priority}"}}}
        data = {"pods": {"podSelector": {"matchLabels": {"tier": "data"}}}}
        ingress = [
            {"action": "Deny", "from": [data]} | on(22),
            {"action": "Accept", "from": [team]} | on(9100),
            {"action": "Pass", "from": [team]} | on(TCP_PORT),
        ]
        egress = [
            {"action": "Deny", "to": [{"networks": [f"192.0.2.{priority}/32"]}]},
            {"action": "Accept", "to": [{"domainNames": [f"*.s{priority}.example"]}]} | on(443),
            {"action": "Accept", "to": [{"nodes": {}}]} | on(10250),
        ]
        spec = {"tier": tier, "priority": priority, "subject": everyone}
        yield f"{tier.lower()}-{priority}", spec | {"ingress": ingress, "egress": egress}


def send_all(api: Any, sequences: Iterable[Iterable[Request]]) -> None:
    """Each sequence in its own order, and several at once."""

    def write(share: list[Iterable[Request]]) -> None:
        with closing(api.connect()) as connection:
            for request in (request for sequence in share for request in sequence):
                api.send(connection, *request)
                check(connection)

    listed = list(sequences)
    with ThreadPoolExecutor(_WRITERS) as threads:
        list(threads.map(write, (listed[n::_WRITERS] for n in range(_WRITERS))))


def check(connection: Any) -> None:
    answer = connection.getresponse()
    text = answer.read()
    if answer.status >= 300:
        raise Problem(f"the API server answered {text[:300]!r}", "run the benchmark again")


def _policy(namespace: int, app: int) -> Json:
    team = {"namespaceSelector": {"matchLabels": {"team": f"team-{(namespace + app) % TEAMS}"}}}
    fronts = team | {"podSelector": {"matchLabels": {"tier": "front"}}}
    echo = {"protocol": "UDP", "port": UDP_PORT + 1}
    ingress: list[Json] = [
        {"from": [{"podSelector": {}}], "ports": [{"port": "http"}, echo]},
        {"from": [fronts], "ports": [{"protocol": "UDP", "port": UDP_PORT}]},
    ]
    if app == 0:  # nearly every pod of the cluster, in a set that no other policy shares
        others = {"key": "kubernetes.io/metadata.name", "operator": "NotIn"}
        selector = {"matchExpressions": [others | {"values": [f"ns-{namespace}"]}]}
        ingress.append({"from": [{"namespaceSelector": selector}], "ports": [{"port": "metrics"}]})
    outside = {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", "192.168.0.0/16"]}}
    egress = [
        {"to": [{"podSelector": {}}, team], "ports": [{"port": "http"}]},
        {"to": [{"podSelector": {}}], "ports": [echo]},
        {"to": [outside], "ports": [{"port": 443}, {"port": 8000, "endPort": 8999}]},
    ]
    own = {"matchLabels": {"app": f"app-{app}"}}
    return {"podSelector": own, "ingress": ingress, "egress": egress}
