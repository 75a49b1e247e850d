"""An hour of pods that come and go on one node, to show that nothing in the daemon grows.

Each cycle has a busy part, in which the pool needs more ENIs, and a quiet part. A reading is taken
at its end, when only the resident pods are left.
"""

import itertools
import json
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from ipamd.config import STATE_FOLDER
from ipamd.store import database, history
from scripts.benchmarks import cluster_node, nodes
from scripts.benchmarks.cluster_node import ClusterNode
from scripts.benchmarks.figures import Figure, Options, progress, wait_for

_MIB = 1 << 20
_ENDS = ("src", "dst")  # of a routing rule
_HISTORY_FOLDER = "/var/log/aws-routed-eni"


class _Load(NamedTuple):
    residents: int
    cycles: int
    cycle_seconds: float
    batches: int  # in each cycle
    batch_seconds: float
    batch_pods: int
    live_batches: int


_FULL, _SHORT = _Load(78, 12, 300, 36, 5, 8, 4), _Load(5, 2, 8, 3, 1, 3, 2)


class _Reading(NamedTuple):
    resident_mib: float
    files: int
    threads: int
    tasks: int
    series: int  # without those of one ENI or one block of addresses
    database_mib: float
    history_mib: float
    strays: dict[str, int]


def run(options: Options) -> list[Figure]:
    load = _SHORT if options.short else _FULL
    readings, failed = [], 0
    with cluster_node.running(options.seed) as own:
        lab, name = own.lab, own.node.name
        residents = [f"resident-{number}" for number in range(load.residents)]
        own.schedule(residents, "resident")
        addresses = {str(pod.address) for pod in lab.pod_add(name, *residents)}
        numbers, began = itertools.count(), time.monotonic()
        for cycle in range(1, load.cycles + 1):
            failed += _churn(own, load, numbers)
            _sleep_until(began + cycle * load.cycle_seconds)
            wait_for(lambda: nodes.at_rest(lab, own.node), 60)
            readings.append(_read(own, addresses))
            progress(f"cycle {cycle} of {load.cycles}: {readings[-1]}")
        calls = nodes.calls(lab, own.node)
        tracebacks = lab.daemon_log(name).count("Traceback")
    return [
        Figure("pods started and deleted", load.cycles * load.batches * load.batch_pods),
        Figure("ENIs created", calls.count("CreateNetworkInterface")),
        Figure("ENIs deleted", calls.count("DeleteNetworkInterface")),
        Figure("failed ADDs and DELs", failed, "", 0),
        Figure("tracebacks in the log", tracebacks, "", 0),
        *_growth(readings),
    ]


def _churn(own: ClusterNode, load: _Load, numbers: Iterator[int]) -> int:
    """Returns how many ADDs and DELs failed."""
    lab, name, began = own.lab, own.node.name, time.monotonic()
    live: deque[tuple[str, list[str]]] = deque()
    results = []
    for step in range(load.batches + load.live_batches):
        _sleep_until(began + step * load.batch_seconds)
        if step >= load.live_batches:
            kind, pods = live.popleft()
            results += lab.pod_del(name, *pods)
            own.unschedule(kind)
        if step < load.batches:
            kind = f"job-{next(numbers)}"
            pods = [f"{kind}-{number}" for number in range(load.batch_pods)]
            own.schedule(pods, kind)
            results += lab.pod_add(name, *pods)
            live.append((kind, pods))
        if not step % load.live_batches:
            own.move_endpoint()
    return sum(bool(result.error) for result in results)


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))


def _growth(readings: list[_Reading]) -> Iterator[Figure]:
    """The first cycles fill caches and meet each kind of event, so the first third is the base."""
    early, last = readings[: max(len(readings) // 3, 1)], readings[-1]
    yield Figure("resident memory at the end", last.resident_mib, "MiB")
    base = max(each.resident_mib for each in early)
    yield Figure("that against the most in the first third", last.resident_mib / base, "x", 1.02)
    counts = {"open files": "files", "threads": "threads", "tasks": "tasks", "series": "series"}
    for label, field in counts.items():
        most = max(getattr(each, field) for each in early)
        yield Figure(
            f"{label} at the end; at most the first third's", getattr(last, field), "", most
        )
    yield Figure("database with its log, most", max(r.database_mib for r in readings), "MiB", 1)
    limit = 2 * history.FILE_BYTES / _MIB
    yield Figure("address history, most", max(r.history_mib for r in readings), "MiB", limit)
    for kind in last.strays:
        most = max(each.strays[kind] for each in readings)
        yield Figure(f"{kind} of no pod or ENI, most", most, "", 0)


def _read(own: ClusterNode, residents: set[str]) -> _Reading:
    lab, node = own.lab, own.node
    process = lab.path(node.name, f"/proc/{lab.daemon_pid(node.name)}")
    files = len(list((process / "fd").iterdir()))
    enis = nodes.attached(lab, node)
    families = text_string_to_metric_families(own.get("/metrics"))
    samples = [sample for family in families for sample in family.samples]
    subjects = [found for s in samples if (found := s.labels.get("eni") or s.labels.get("cidr"))]
    held = {eni["NetworkInterfaceId"] for eni in enis}
    held |= {str(block) for eni in enis for block in nodes.blocks(eni)}

    def mib(folder: object, name: str) -> float:
        found = lab.path(node.name, str(folder)).glob(f"{name}*")
        return sum(path.stat().st_size for path in found) / _MIB

    return _Reading(
        resident_mib=round(nodes.resident_mib(lab, node), 2),
        files=files,
        threads=len(list((process / "task").iterdir())),
        tasks=next(int(sample.value) for sample in samples if sample.name == "ipamd_tasks"),
        series=len(samples) - len(subjects),
        database_mib=round(mib(STATE_FOLDER, database.FILE_NAME), 2),
        history_mib=round(mib(_HISTORY_FOLDER, history.FILE_NAME), 2),
        strays=_in_kernel(own, residents, enis) | {"series": len(set(subjects) - held)},
    )


def _in_kernel(own: ClusterNode, pods: set[str], enis: list[dict[str, Any]]) -> dict[str, int]:
    """Counts what belongs neither to one of these pods' addresses nor to one of these ENIs."""

    def ip(*words: str) -> Any:
        return json.loads(own.lab.run(own.node.name, ["ip", "-json", *words]).stdout)

    tables = {"main", "local", "default", *(str(e["Attachment"]["DeviceIndex"] + 1) for e in enis)}
    known = pods | {eni["PrivateIpAddress"] for eni in enis} | {"all"}
    routes, rules = ip("-4", "route", "show", "table", "all"), ip("-4", "rule")
    return {
        "links": len(ip("link")) - len(["lo", *enis, *pods]),
        "routes": sum(
            route.get("table", "main") not in tables
            or (route["dev"].startswith("eni") and route["dst"] not in pods)
            for route in routes
        ),
        "rules": sum(
            rule.get("table", "main") not in tables
            or any(rule.get(end, "all") not in known and f"{end}len" not in rule for end in _ENDS)
            for rule in rules
        ),
    }
