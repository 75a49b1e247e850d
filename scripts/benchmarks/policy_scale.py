"""One daemon with NetworkPolicy in a cluster of 150,000 pods, and from that a rollout's load.

The API server is real. The pods are written straight to its etcd, which is much faster.
"""

import base64
import http.client
import importlib
import itertools
import json
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ipamd.agent.cluster.policy.peer_watches import list_delay
from ipamd.errors import Problem
from ipamd.lab.client import Lab, LabSpec
from scripts.benchmarks import nodes, policy_cluster
from scripts.benchmarks.figures import Figure, Options, progress, wait_for
from scripts.benchmarks.policy_cluster import PODS_PER_NAMESPACE, Json, PodId

# The tests are not typed, and an import statement would bring them under mypy's strict rules.
_apiserver = importlib.import_module("tests.kube.apiserver")
_member = importlib.import_module("tests.kube.member")
_nodes = importlib.import_module("tests.nodes")
_tenancy = importlib.import_module("tests.kube.tenancy")

_ON = {"IPAMD_NETWORK_POLICY": "true"}
_NODES, _AT_ONCE = 5000, 500  # the chart replaces a tenth of the daemons at a time
_LIMIT_MIB = 256  # the chart's
_PATIENCE_SECONDS = 900
_TEN = {"key": "kubernetes.io/metadata.name", "operator": "In"}
# Whom the policy of the node's pod admits.
_CASES: dict[str, Json | None] = {
    "no policy": None,
    "ten namespaces": {"matchExpressions": [_TEN | {"values": [f"ns-{n}" for n in range(10)]}]},
    "every pod": {},
}


def run(options: Options) -> list[Figure]:
    namespaces = 20 if options.short else 1500
    figures = []
    with Lab.up(LabSpec(nodes=0, seed=options.seed)) as lab, ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        api = _apiserver.ApiServer(lab, folder)
        stack.callback(api.remove)
        node = _nodes.LabNode(lab, "m5.large", _ON)
        space = _tenancy.Tenancy(_member.Member(api, node, _member.rights(_ON)))
        stack.callback(space.member.relay.close)
        space.member.start()
        space.start("server")
        node.stop()
        progress(f"storing {namespaces * PODS_PER_NAMESPACE} pods and {namespaces} policies")
        _populate(lab, api, namespaces)
        for name, admitted in _CASES.items():
            progress(f"starting the daemon: {name}")
            if admitted is not None:
                space.policy(
                    name.replace(" ", "-"), ingress=[{"from": [{"namespaceSelector": admitted}]}]
                )
            figures += _start(lab, space, name)
            node.stop()
    return [
        *figures,
        Figure("every pod: a rollout spreads each round over", list_delay(_NODES), "s"),
        Figure("daemons in a round", _AT_ONCE),
    ]


def _start(lab: Lab, space: Any, name: str) -> list[Figure]:
    node, api = space.node, space.member.api

    def received() -> int:
        """The API server's relay listens on the node's loopback link."""
        return int(node.ip("-s link show lo")[0]["stats64"]["rx"]["bytes"])

    before, cpu, began = received(), _cpu_seconds(api), time.perf_counter()
    space.member.start(watching=False, wait=False)
    _wait(lambda: _is_ready(node))
    seconds, cpu = time.perf_counter() - began, _cpu_seconds(api) - cpu
    fetched, peak = received() - before, nodes.peak_mib(lab, node)
    progress(f"ready after {seconds:.0f} s, with at most {peak:.0f} MiB")
    return [
        Figure(f"{name}: peers held", node.metric("ipamd_policy_peers")),
        Figure(f"{name}: peak memory", peak, "MiB", _LIMIT_MIB),
        Figure(f"{name}: time to ready", seconds, "s"),
        Figure(f"{name}: fetched", fetched / 2**20, "MiB"),
        Figure(f"{name}: API server's CPU", cpu, "s"),
        Figure(f"{name}: fetched by {_NODES} nodes", _NODES * fetched / 2**30, "GiB"),
        Figure(f"{name}: API server's CPU for {_NODES} nodes", _NODES * cpu / 3600, "h"),
    ]


def _is_ready(node: Any) -> bool:
    try:
        return bool(node.get(61678, "/readyz")[0] == 200)
    except (OSError, IndexError):
        return False


def _wait(condition: Any) -> None:
    if not wait_for(condition, _PATIENCE_SECONDS):
        raise Problem("the daemon did not finish its lists", "read the daemon's log")


def _cpu_seconds(api: Any) -> float:
    text = api.ask("GET", "/metrics")[1].decode()
    return float(re.findall(r"^process_cpu_seconds_total (\S+)", text, re.M)[0])


def _populate(lab: Lab, api: Any, namespaces: int) -> None:
    """Each pod is a copy of one that the API server has made, with its defaults."""
    with_one_policy = (itertools.islice(policy_cluster.namespace(n), 2) for n in range(namespaces))
    policy_cluster.send_all(api, with_one_policy)
    first = PodId(0, 0)
    policy_cluster.send_all(api, [policy_cluster.pod(first, "far-0", first.remote_address)])
    model = api.call("GET", first.path)
    del model["metadata"]["resourceVersion"]
    api.call("DELETE", f"{first.path}?gracePeriodSeconds=0")

    def pods() -> Iterator[tuple[str, str]]:
        for number in range(namespaces * PODS_PER_NAMESPACE):
            pod = PodId(*divmod(number, PODS_PER_NAMESPACE))
            address, node = str(pod.remote_address), f"far-{number % _NODES}"
            name = f"service-{pod.namespace}-{pod.name}"
            labels = next(policy_cluster.pod(pod, node, None)).body["metadata"]["labels"]
            model["metadata"] |= {
                "name": name,
                "labels": labels | {"statefulset.kubernetes.io/pod-name": name},
                "namespace": f"ns-{pod.namespace}",
                "uid": str(uuid.uuid4()),
                "creationTimestamp": time.strftime("%FT%TZ", time.gmtime(1_700_000_000 + number)),
            }
            model["spec"]["nodeName"] = node
            model["status"] |= {"podIP": address, "podIPs": [{"ip": address}]}
            yield f"/registry/pods/ns-{pod.namespace}/{name}", json.dumps(model)

    _store(lab, api, pods())
    last = f"{policy_cluster.namespace_path(namespaces - 1)}/pods?resourceVersion=0"  # cached
    _wait(lambda: len(api.call("GET", last)["items"]) == PODS_PER_NAMESPACE)


def _store(lab: Lab, api: Any, values: Iterator[tuple[str, str]]) -> None:
    def encoded(text: str) -> str:
        return base64.b64encode(text.encode()).decode()

    with closing(http.client.HTTPConnection("127.0.0.1")) as etcd:
        etcd.sock = connection = lab.socket(api.host)
        connection.connect(("127.0.0.1", 2379))
        while batch := list(itertools.islice(values, 128)):
            puts = [{"requestPut": {"key": encoded(k), "value": encoded(v)}} for k, v in batch]
            etcd.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
            policy_cluster.check(etcd)
