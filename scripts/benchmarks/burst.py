"""110 pods at once on a fresh m5.4xlarge, with default settings and realistic EC2 latency."""

import time
from typing import NamedTuple

from ipamd.lab.client import Lab, LabSpec
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, median, progress, wait_for

_PODS = 110
# In the lab: one create, one attach, and the wait for the link.
_ENI_SECONDS = 0.4 + 0.75 + 0.5


class Burst(NamedTuple):
    seconds: float
    failed: int
    changes: int


def run(options: Options) -> list[Figure]:
    cold, warm = [], []
    spec = LabSpec(nodes=0, instance_type="m5.4xlarge", ec2_latency="realistic", seed=options.seed)
    with Lab.up(spec) as lab:
        for _ in range(1 if options.short else 5):
            cold.append(_burst(lab, {}))
            warm.append(_burst(lab, {"MINIMUM_IP_TARGET": str(_PODS)}))
            progress(f"fresh {cold[-1].seconds:.2f} s, warm {warm[-1].seconds:.2f} s")
    fresh, prefilled = (median([burst.seconds for burst in bursts]) for bursts in (cold, warm))
    return [
        Figure("on a fresh node, median", fresh, "s"),
        Figure("on a node that holds enough, median", prefilled, "s"),
        Figure("against the floor", fresh / (prefilled + _ENI_SECONDS), "x", 1.25),
        Figure("changing EC2 calls, most in a run", max(burst.changes for burst in cold), "", 16),
        Figure("failed ADDs", sum(burst.failed for burst in cold + warm), "", 0),
    ]


def _burst(lab: Lab, env: dict[str, str]) -> Burst:
    node = lab.add_node(env=env)
    wait_for(lambda: nodes.at_rest(lab, node), 60)
    before = len(nodes.calls(lab, node))
    seconds, failures = nodes.stopwatch(lab, node, "at_once", "ours", _PODS)
    wait_for(lambda: nodes.at_rest(lab, node), 60)
    changes = sum(not action.startswith("Describe") for action in nodes.calls(lab, node)[before:])
    lab.remove_node(node.name)
    time.sleep(3)  # the kernel takes the namespaces apart in the background
    return Burst(seconds, len(failures), changes)
