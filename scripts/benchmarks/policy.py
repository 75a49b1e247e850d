"""NetworkPolicy in a large cluster: time to enforce a label change, memory and throughput.

The API server and the daemons are real. Two nodes hold the same pods, and one of them enforces.
"""

import importlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from ipamd.lab.client import PEER_ADDRESS, Lab, LabSpec
from ipamd.policy.kinds import CLUSTER
from scripts.benchmarks import nodes, policy_cluster, policy_traffic
from scripts.benchmarks.figures import Figure, Options, median, percentile, progress
from scripts.benchmarks.policy_cluster import PODS_PER_NAMESPACE, TEAMS, PodId, relabel
from scripts.benchmarks.policy_traffic import End, Probe

# The tests are not typed, and an import statement would bring them under mypy's strict rules.
_apiserver = importlib.import_module("tests.kube.apiserver")
_member = importlib.import_module("tests.kube.member")
_nodes = importlib.import_module("tests.nodes")
_tenancy = importlib.import_module("tests.kube.tenancy")

_ON = {"IPAMD_NETWORK_POLICY": "true"}
# The server admits the front pods of team 1. The client is one, on the host in the peered VPC.
_SERVER, _NEIGHBOUR, _CLIENT = PodId(0, 1), PodId(0, 2), PodId(1, 0)


class _Node:
    def __init__(self, lab: Lab, api: Any, settings: dict[str, str], pods: list[PodId]) -> None:
        self.lab_node = _nodes.LabNode(lab, "m5.4xlarge", settings)
        self.member = _member.Member(api, self.lab_node, _member.rights(settings))
        self.pods = pods
        self.ends: list[End] = []
        self.add_seconds: list[float] = []

    def add(self, pod: PodId) -> None:
        api, sandbox = self.member.api, _nodes.Sandbox(self.lab_node)
        uid = api.call("GET", pod.path)["metadata"]["uid"]
        names = f"K8S_POD_NAMESPACE=ns-{pod.namespace};K8S_POD_NAME={pod.name};K8S_POD_UID={uid}"
        began = time.perf_counter()
        address = str(sandbox.call("ADD", CNI_ARGS=names).address)
        self.add_seconds.append(time.perf_counter() - began)
        api.call("PATCH", f"{pod.path}/status", {"status": {"phase": "Running", "podIP": address}})
        self.ends.append(End(sandbox.target, address))


def run(options: Options) -> list[Figure]:
    namespaces, local, rounds = (10, 12, 4) if options.short else (100, 110, 100)
    # Spread so that nearly each has a policy of its own to compile.
    spread = [PodId(1 + n % (namespaces - 1), 10 + (n + n // 99) % 40) for n in range(local - 2)]
    pods = [_SERVER, _NEIGHBOUR, *spread]
    with Lab.up(LabSpec(nodes=0, seed=options.seed)) as lab, ExitStack() as stack:
        api = _apiserver.ApiServer(lab, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(api.remove)
        on = _Node(lab, api, _ON, pods)
        off = _Node(lab, api, {}, [pod._replace(number=pod.number + 50) for pod in pods])
        progress(f"making {namespaces * PODS_PER_NAMESPACE} pods and their policies")
        _populate(api, namespaces, {p: node.member.name for node in (on, off) for p in node.pods})
        space = _tenancy.Tenancy(on.member)
        space.define(CLUSTER)
        for name, spec in policy_cluster.cluster_policies():
            space.write(CLUSTER, name, **spec)
        progress(f"starting {local} pods on each of two nodes")
        for node in (on, off):
            stack.callback(node.member.relay.close)
            node.member.start()
        for index in range(local):
            for node in (on, off):
                node.add(node.pods[index])
        progress(f"changing labels {6 * rounds} times")
        delays = _delays(lab, api, on.ends[0], rounds)
        more = nodes.resident_mib(lab, on.lab_node) - nodes.resident_mib(lab, off.lab_node)
        progress("sending traffic, and restarting the daemon")
        ratio = partial(_ratio, lab, on, off, rounds)
        stream = ratio(policy_traffic.bits_per_second)
        exchanges = ratio(policy_traffic.exchanges_per_second)
        flooded = _flood(lab, on, rounds / 5)
        on.lab_node.stop()
        began = time.perf_counter()
        on.member.start(watching=False)
        start = time.perf_counter() - began
        again = nodes.resident_mib(lab, on.lab_node) - nodes.resident_mib(lab, off.lab_node)
    every = [delay for kind in delays.values() for delay in kind]
    return [
        Figure("label change enforced, median", median(every), "ms"),
        Figure("label change enforced, 99th", percentile(every, 99), "ms", 200),
        *(Figure(f"of {kind}, 99th", percentile(delays[kind], 99), "ms") for kind in delays),
        Figure("daemon's memory beyond that without policy", max(more, again), "MiB", 60),
        Figure("TCP without policy", stream[1] / 1e9, "Gbit/s"),
        Figure("TCP with policy against without", stream[0], "x", at_least=0.9),
        Figure("small UDP exchanges, with against without", exchanges[0], "x"),
        *flooded,
        Figure("ADD with policy, median", 1000 * median(on.add_seconds), "ms"),
        Figure("ADD without, median", 1000 * median(off.add_seconds), "ms"),
        Figure("daemon's start until it serves", start, "s"),
    ]


def _populate(api: Any, namespaces: int, local: dict[PodId, str]) -> None:
    def pods() -> Iterator[Iterator[policy_cluster.Request]]:
        for namespace in range(namespaces):
            for number in range(PODS_PER_NAMESPACE):
                pod = PodId(namespace, number)
                if pod in local:
                    yield policy_cluster.pod(pod, local[pod], None)
                else:
                    address = PEER_ADDRESS if pod == _CLIENT else pod.remote_address
                    yield policy_cluster.pod(pod, f"far-{number}", address)

    policy_cluster.send_all(api, map(policy_cluster.namespace, range(namespaces)))
    policy_cluster.send_all(api, pods())


def _delays(lab: Lab, api: Any, server: End, rounds: int) -> dict[str, list[float]]:
    """In ms. Each kind of change first blocks the client's traffic, and then allows it again."""
    home = policy_cluster.namespace_path(_CLIENT.namespace)
    kinds = {
        "a peer on another node": [relabel(_CLIENT.path, tier=t) for t in ("back", "front")],
        "a peer's namespace": [relabel(home, team=f"team-{n}") for n in (TEAMS - 1, 1)],
        # App 0's policy has the largest set, which has to be made each time.
        "the pod itself": [relabel(_SERVER.path, app=f"app-{n}") for n in (0, _SERVER.app)],
    }
    delays: dict[str, list[float]] = {kind: [] for kind in kinds}
    with closing(Probe(lab, "peer", server)) as probe, closing(api.connect()) as connection:
        for _ in range(rounds):
            for kind, requests in kinds.items():
                for opened, request in zip((False, True), requests, strict=True):
                    act = partial(api.send, connection, *request)
                    delays[kind].append(1000 * probe.seconds_until(opened, act))
                    policy_cluster.check(connection)
    return delays


def _flood(lab: Lab, on: _Node, seconds: float) -> list[Figure]:
    node = on.lab_node
    logged = node.log().count('"flow"')
    drops, cpu = node.metric("ipamd_policy_drops"), nodes.cpu_seconds(lab, node)
    policy_traffic.flood(lab, on.ends, seconds)
    cpu, drops = nodes.cpu_seconds(lab, node) - cpu, node.metric("ipamd_policy_drops") - drops
    logged = node.log().count('"flow"') - logged
    return [
        Figure("a flood: packets dropped", drops / seconds, "a second"),
        Figure("a flood: flows logged", logged / seconds, "a second"),
        Figure("a flood: the daemon's CPU", 100 * cpu / seconds, "%", 5),
    ]


def _ratio(
    lab: Lab, on: _Node, off: _Node, rounds: int, rate: Callable[[Lab, End, End, float], float]
) -> tuple[float, float]:
    """The ratio of the median rates with and without policy, and the rate without."""
    samples: dict[_Node, list[float]] = {on: [], off: []}
    for turn in range(rounds):
        for node in (on, off) if turn % 2 else (off, on):
            samples[node].append(rate(lab, node.ends[1], node.ends[0], 0.1))
    return median(samples[on]) / median(samples[off]), median(samples[off])
