"""The daemon's memory and idle CPU at 110 pods, with its watches on and kube-proxy running."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from scripts.benchmarks import cluster_node, nodes
from scripts.benchmarks.cluster_node import ClusterNode
from scripts.benchmarks.figures import Figure, Options, progress, wait_for

_BATCH = 100
# Pods come and go faster here than the node could replace addresses that cool for 30 s.
_SETTINGS = {"IP_COOLDOWN_PERIOD": "1"}
_ENDPOINT_SECONDS = 10
# How the names of grpcio's own threads begin.
_GRPC_THREADS = ("grpc_", "event_engine", "lifeguard")
# No daemon that is built on these libraries can be smaller than this program.
_LIBRARIES = """
import asyncio, sqlite3
import boto3, grpc.aio, grpc_health.v1.health, prometheus_client, pyroute2
from pydantic import BaseModel, Field, TypeAdapter
print(open("/proc/self/status").read())
"""


def run(options: Options) -> list[Figure]:
    pods, churned, seconds = (5, 20, 2) if options.short else (110, 10_000, 120)
    with cluster_node.running(options.seed, _SETTINGS) as own:
        lab, node = own.lab, own.node
        residents = [f"resident-{number}" for number in range(pods)]
        own.schedule(residents, "resident")
        nodes.stopwatch(lab, node, "settle", residents)
        wait_for(lambda: nodes.at_rest(lab, node), 60)
        progress(f"{seconds} s to become quiet, then twice {seconds} s of watching")
        _idle(own, seconds)
        idle, in_grpc = _idle(own, seconds)
        probed, _ = _idle(own, seconds, _probe)
        resident, anonymous = nodes.resident_mib(lab, node), nodes.anonymous_mib(lab, node)
        during = list(_churn(own, churned))
    growth = during[-1] / during[len(during) // 10 - 1]
    least = subprocess.check_output([sys.executable, "-c", _LIBRARIES], text=True)
    return [
        Figure(f"resident memory at {pods} pods, with watches", resident, "MiB", 75),
        Figure("of that anonymous", anonymous, "MiB", 42),
        Figure("resident memory of the libraries alone", nodes.mib_in(least, "VmRSS"), "MiB"),
        Figure("of that anonymous, in the libraries", nodes.mib_in(least, "RssAnon"), "MiB"),
        Figure(f"resident memory during {churned} pods of churn, most", max(during), "MiB", 92),
        Figure("resident memory after the churn against after its first tenth", growth, "x", 1.02),
        Figure("idle CPU, with kube-proxy running", idle, "%", 0.03),
        Figure("of that in grpcio's own threads", in_grpc, "%"),
        Figure("idle CPU with the chart's probes too", probed, "%"),
    ]


def _idle(
    own: ClusterNode, seconds: int, each_second: Callable[[ClusterNode, int], None] | None = None
) -> tuple[float, float]:
    """The daemon's percent of a core: in all, and in grpcio's threads.

    Meanwhile kube-proxy keeps changing its rules, as it does in any cluster that is in use.
    """
    before, began = nodes.cpu_by_thread(own.lab, own.node), time.monotonic()
    for second in range(seconds):
        if not second % _ENDPOINT_SECONDS:
            own.move_endpoint()
        if each_second:
            each_second(own, second)
        time.sleep(max(began + second + 1 - time.monotonic(), 0))
    used = nodes.cpu_by_thread(own.lab, own.node) - before
    in_grpc = sum(value for name, value in used.items() if name.startswith(_GRPC_THREADS))
    percent = 100 / 1e9 / (time.monotonic() - began)
    return used.total() * percent, in_grpc * percent


def _probe(own: ClusterNode, second: int) -> None:
    for path, period in (("/readyz", 2), ("/livez", 10)):
        if not second % period:
            own.get(path)


def _churn(own: ClusterNode, pods: int) -> Iterator[float]:
    """Yields the resident memory after each batch."""
    names = (f"job-{number}" for number in range(pods))
    while batch := list(itertools.islice(names, min(_BATCH, pods // 10))):
        own.schedule(batch, "job")
        nodes.stopwatch(own.lab, own.node, "churn", batch)
        own.unschedule("job")
        yield nodes.resident_mib(own.lab, own.node)
