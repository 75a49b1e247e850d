"""One small scenario, played both in the simulation and by real daemons in the lab.

It has bursts, pods that end, an outage with pods waiting, and the release of what is left over.
"""

import math
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ipamd.lab.client import Lab, LabSpec
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, progress, wait_for
from scripts.benchmarks.fleet.account import INSTANCE_TYPE
from scripts.benchmarks.fleet.scenarios import Arrival, Node, Scenario
from scripts.benchmarks.fleet.simulation import OURS, simulate

# How far the simulation may be from the lab. The lab runs once, with different jitter.
_TOLERANCE = 0.25
_WAIT_TOLERANCE_SECONDS = 1.0
_SEEDS = 10


class Counts(NamedTuple):
    changes: float  # every attempt, as with reads
    reads: float
    held: float
    wait: float
    failed: float


def run(options: Options) -> list[Figure]:
    scenario = _scenario(1 if options.short else 3)
    runs = [_simulated(scenario, options.seed + n) for n in range(_SEEDS)]
    simulated = Counts(*map(statistics.mean, zip(*runs, strict=True)))
    progress(f"{scenario.seconds:g} s in the lab")
    real = _in_the_lab(scenario, options.seed)
    figures = []
    names = ("changing calls", "reads", "addresses held at the end", "mean wait", "failed ADDs")
    for name, ours, theirs in zip(names, simulated, real, strict=True):
        unit = "s" if name == "mean wait" else ""
        margin = _WAIT_TOLERANCE_SECONDS if unit else _TOLERANCE * theirs
        most, least = round(theirs + margin, 2), round(max(theirs - margin, 0), 2)
        figures.append(Figure(f"lab check: {name}, lab", theirs, unit))
        figures.append(Figure(f"lab check: {name}, simulation", ours, unit, most, least))
    return figures


def _scenario(count: int) -> Scenario:
    arrivals = []
    for node in range(count):
        late = node / 12
        arrivals += [Arrival(late + n / 4, node, 15 if n % 2 else math.inf) for n in range(40)]
        arrivals += [Arrival(late + 20 + n / 4, node) for n in range(50)]
    return Scenario(120, 1, [Node(0, 1)] * count, sorted(arrivals), range(count), outage=(19, 35))


def _simulated(scenario: Scenario, seed: int) -> Counts:
    outcome = simulate(scenario, OURS, seed)
    reads = sum(count for action, count in outcome.calls.items() if action.startswith("Describe"))
    wait = statistics.mean(outcome.waits)
    return Counts(outcome.calls.total() - reads, reads, outcome.held, wait, outcome.failed_adds)


def _in_the_lab(scenario: Scenario, seed: int) -> Counts:
    spec = LabSpec(nodes=0, instance_type=INSTANCE_TYPE, ec2_latency="realistic", seed=seed)
    with Lab.up(spec) as lab, ThreadPoolExecutor(len(scenario.arrivals)) as threads:
        members = [lab.add_node() for _ in scenario.nodes]
        wait_for(lambda: all(nodes.at_rest(lab, node) for node in members), 60)
        time.sleep(6)  # for the listing of subnets that follows a change
        lab.reset_calls()

        def live(number: int, arrival: Arrival) -> tuple[float, bool]:
            node, name = members[arrival.node].name, f"pod-{number}"
            [result] = lab.pod_add(node, name)
            if arrival.lasts < math.inf:
                time.sleep(arrival.lasts)
                lab.pod_del(node, name)
            return result.seconds, bool(result.error)

        began = time.monotonic()
        threading.Timer(scenario.outage[0], lab.fault, ["outage"]).start()
        threading.Timer(scenario.outage[1], lab.clear_faults).start()
        pods = []
        for number, arrival in enumerate(scenario.arrivals):
            time.sleep(max(began + arrival.at - time.monotonic(), 0))
            pods.append(threads.submit(live, number, arrival))
        time.sleep(max(began + scenario.seconds - time.monotonic(), 0))
        actions = [action for node in members for action in nodes.calls(lab, node)]
        held = sum(len(nodes.held(lab, node)) for node in members)
        waits, failures = zip(*(pod.result() for pod in pods), strict=True)
    reads = sum(action.startswith("Describe") for action in actions)
    return Counts(len(actions) - reads, reads, held, statistics.mean(waits), sum(failures))
