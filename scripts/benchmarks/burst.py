"""Many pods at once on a fresh m5.4xlarge, with default settings and realistic EC2 latency."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ipamd.lab.client import Lab, LabSpec, Node
from ipamd.lab.cloud.timing import DELAYS
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, median, progress, wait_for

_PODS, _FEWER_PODS = 110, 50
_PACE = DELAYS["realistic"]
_ENI_SECONDS = _PACE.change + _PACE.attach + _PACE.link  # from a create until the link is up


class Burst(NamedTuple):
    seconds: float
    failed: int
    changes: int


class Waits(NamedTuple):
    median: float  # from an ADD's own start
    last: float  # from the first ADD's start to the last one's end
    failed: int


def run(options: Options) -> list[Figure]:
    cold, warm, waits = [], [], []
    spec = LabSpec(nodes=0, instance_type="m5.4xlarge", ec2_latency="realistic", seed=options.seed)
    with Lab.up(spec) as lab:
        for _ in range(1 if options.short else 5):
            cold.append(_burst(lab, {}))
            warm.append(_burst(lab, {"MINIMUM_IP_TARGET": str(_PODS)}))
            waits.append(_waits(lab))
            progress(
                f"fresh {cold[-1].seconds:.2f} s, warm {warm[-1].seconds:.2f} s; "
                f"{_FEWER_PODS} pods: median {waits[-1].median:.2f} s, last {waits[-1].last:.2f} s"
            )
    fresh, prefilled = (median([burst.seconds for burst in bursts]) for bursts in (cold, warm))
    wait = median([each.median for each in waits])
    failed = sum(burst.failed for burst in cold + warm) + sum(each.failed for each in waits)
    return [
        Figure("on a fresh node, median", fresh, "s"),
        Figure("on a node that holds enough, median", prefilled, "s"),
        Figure("against the floor", fresh / (prefilled + _ENI_SECONDS), "x", 1.25),
        Figure("changing EC2 calls, most in a run", max(burst.changes for burst in cold), "", 16),
        Figure(f"{_FEWER_PODS} pods: median wait", wait, "s"),
        Figure(f"{_FEWER_PODS} pods: that in assign latencies", wait / _PACE.assign, "x", 1.5),
        Figure(f"{_FEWER_PODS} pods: the last one's start", median([w.last for w in waits]), "s"),
        Figure("failed ADDs", failed, "", 0),
    ]


def _burst(lab: Lab, env: dict[str, str]) -> Burst:
    with _fresh_node(lab, env) as node:
        before = len(nodes.calls(lab, node))
        seconds, failures = nodes.stopwatch(lab, node, "at_once", "ours", _PODS)
        wait_for(lambda: nodes.at_rest(lab, node), 60)
        actions = nodes.calls(lab, node)[before:]
    return Burst(seconds, len(failures), sum(not each.startswith("Describe") for each in actions))


def _waits(lab: Lab) -> Waits:
    with _fresh_node(lab, {}) as node:
        spans, failures = nodes.stopwatch(lab, node, "each_at_once", _FEWER_PODS)
    starts, ends = zip(*spans, strict=True)
    wait = median([ended - began for began, ended in spans])
    return Waits(wait, max(ends) - min(starts), len(failures))


@contextmanager
def _fresh_node(lab: Lab, env: dict[str, str]) -> Iterator[Node]:
    node = lab.add_node(env=env)
    wait_for(lambda: nodes.at_rest(lab, node), 60)
    yield node
    lab.remove_node(node.name)
    time.sleep(3)  # the kernel takes the namespaces apart in the background
