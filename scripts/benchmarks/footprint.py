"""The daemon's memory and idle CPU, on a node of a real API server, with its watches on."""

import importlib
import itertools
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ipamd.lab.client import Lab, LabSpec, Node
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, progress, wait_for

# The tests are not typed, and an import statement would bring them under mypy's strict rules.
_apiserver = importlib.import_module("tests.kube.apiserver")
_member = importlib.import_module("tests.kube.member")

_PODS = "/api/v1/namespaces/default/pods"
_BATCH = 100
# Pods come and go faster here than the node could replace addresses that cool for 30 s.
_SETTINGS = {"IP_COOLDOWN_PERIOD": "1"}


def run(options: Options) -> list[Figure]:
    with Lab.up(LabSpec(nodes=0, instance_type="m5.4xlarge", seed=options.seed)) as lab:
        return _measure(lab, options)


def _measure(lab: Lab, options: Options) -> list[Figure]:
    pods, churned, quiet = (5, 20, 1) if options.short else (110, 10_000, 120)
    with ExitStack() as stack:
        api = _apiserver.ApiServer(lab, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(api.remove)
        node = lab.add_node(env=_SETTINGS, start_daemon=False)
        handle = SimpleNamespace(lab=lab, name=node.name, path=partial(lab.path, node.name))
        member = _member.Member(api, handle, _member.rights({}))
        stack.callback(member.relay.close)
        service = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(_apiserver.PORT),
        }
        lab.daemon_start(node.name, service | {"MY_NODE_NAME": member.name})
        member.watches()

        residents = [f"resident-{number}" for number in range(pods)]
        _schedule(api, member.name, residents, "resident")
        nodes.stopwatch(lab, node, "settle", residents)
        wait_for(lambda: nodes.at_rest(lab, node), 60)
        memory = nodes.resident_mib(lab, node)
        time.sleep(quiet / 2)  # the pool gives back what the burst left over
        idle = _cpu_share(lab, node, quiet)

        during = []
        names = (f"job-{number}" for number in range(churned))
        while batch := list(itertools.islice(names, min(_BATCH, churned // 10))):
            _schedule(api, member.name, batch, "job")
            nodes.stopwatch(lab, node, "churn", batch)
            api.call("DELETE", f"{_PODS}?labelSelector=kind%3Djob&gracePeriodSeconds=0")
            during.append(nodes.resident_mib(lab, node))
            if not len(during) % 10:
                progress(f"after {batch[-1]}: {during[-1]:.1f} MiB")
    growth = during[-1] / during[len(during) // 10 - 1]
    return [
        Figure(f"resident memory at {pods} pods, with watches", memory, "MiB", 92),
        Figure(f"resident memory during {churned} pods of churn, most", max(during), "MiB", 92),
        Figure("resident memory after the churn against after its first tenth", growth, "x", 1.02),
        Figure("idle CPU", idle * 100, "%", 0.2),
    ]


def _schedule(api: Any, node_name: str, names: list[str], kind: str) -> None:
    spec = {"nodeName": node_name, "containers": [{"name": "c", "image": "i"}]}
    for name in names:
        api.call(
            "POST", _PODS, {"metadata": {"name": name, "labels": {"kind": kind}}, "spec": spec}
        )


def _cpu_share(lab: Lab, node: Node, seconds: float) -> float:
    before, began = nodes.cpu_seconds(lab, node), time.monotonic()
    time.sleep(seconds)
    return (nodes.cpu_seconds(lab, node) - before) / (time.monotonic() - began)
