"""5,000 nodes on one account's EC2 rate, in virtual time, beside a model of amazon-vpc-cni-k8s."""

import math
import multiprocessing
import os
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from ipamd.lab.cloud.timing import CHANGES
from scripts.benchmarks.figures import Figure, Options, median, percentile, progress
from scripts.benchmarks.fleet import crosscheck, day
from scripts.benchmarks.fleet.account import INSTANCE_TYPE, INSTANCE_TYPES
from scripts.benchmarks.fleet.scenarios import SCENARIOS, UNTUNED, Scenario
from scripts.benchmarks.fleet.simulation import (
    BY_ADDRESS,
    BY_ENI,
    OURS,
    POLICIES,
    Outcome,
    simulate,
)

_SHORT_SCALE = 0.04
_UNTUNED_SHARE = 0.2  # these scenarios have 1,000 nodes, and a fifth of the account's rate
_DAY_NODES = 20
_MOST_CALLS = 1.25  # of the model with WARM_ENI_TARGET=1
_MOST_PROCESSES = 4  # each takes about 600 MiB


def run(options: Options) -> list[Figure]:
    return [
        *compare(options.seed, _SHORT_SCALE if options.short else 1),
        *day.run(options.seed, _DAY_NODES // 4 if options.short else _DAY_NODES),
        *crosscheck.run(options),
    ]


def compare(seed: int, scale: float) -> list[Figure]:
    began = time.monotonic()
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context) as workers:
        runs = {
            (name, policy): workers.submit(_play, name, policy, seed, scale)
            for policy in POLICIES
            for name in SCENARIOS | UNTUNED
        }
        figures = []
        for name in SCENARIOS | UNTUNED:
            outcomes = {policy: runs[name, policy].result() for policy in POLICIES}
            figures += judge(name, _scenario(name, seed, scale), outcomes)
    return [*figures, Figure("time to simulate", time.monotonic() - began, "s")]


def judge(name: str, scenario: Scenario, outcomes: dict[str, Outcome]) -> list[Figure]:
    """Each figure for each policy. The limits on our figures come from the upstream models.

    A scenario that the pool was not tuned to has only one limit: every pod must start.
    """
    figures = []
    for what, unit, measure, bound in (
        ("median wait", "s", lambda o: median(o.waits), min),
        ("p99 wait", "s", lambda o: percentile(o.waits, 99), min),
        ("mean wait", "s", lambda o: statistics.fmean(o.waits), None),
        ("failed ADDs", "", lambda o: o.failed_adds, None),
        ("EC2 calls", "", lambda o: o.calls.total(), _most_calls),
        ("throttled calls", "", lambda o: o.throttled.total(), None),
        ("idle addresses", "per node", lambda o: o.idle, lambda by_eni, _: by_eni / 3),
        ("pods never started", "", lambda o: o.unstarted, lambda *_: 0),
    ):
        values = {policy: measure(outcome) for policy, outcome in outcomes.items()}
        at_most = None
        if bound and (name in SCENARIOS or what == "pods never started"):
            at_most = round(bound(values[BY_ENI], values[BY_ADDRESS]), 6)
        figures += [
            Figure(f"{name}: {what}, {policy}", value, unit, at_most if policy == OURS else None)
            for policy, value in values.items()
        ]
    if name == "join":
        floor = bucket_floor(scenario)
        figures.append(Figure("join: last pod's start, token buckets", floor, "s"))
        figures += [
            Figure(
                f"join: last pod's start, {policy}",
                outcome.last_start,
                "s",
                round(1.2 * floor, 6) if policy == OURS else None,
            )
            for policy, outcome in outcomes.items()
        ]
    return figures


def bucket_floor(scenario: Scenario) -> float:
    """The earliest finish that the rate limits allow, if every call fills an ENI at once.

    An assign can fill only the primary ENI, since any other is filled by the call that creates it.
    The two actions have a bucket each.
    """
    pods = Counter(arrival.node for arrival in scenario.arrivals).values()
    fills = sum(math.ceil(count / INSTANCE_TYPES[INSTANCE_TYPE].slots) for count in pods)
    size, refill = (number * scenario.scale for number in CHANGES)
    return (max(fills / 2, fills - len(pods)) - size) / refill


def _most_calls(by_eni: float, by_address: float) -> float:
    return min(_MOST_CALLS * by_eni, by_address / 2)


def _scenario(name: str, seed: int, scale: float) -> Scenario:
    if name in UNTUNED:
        return UNTUNED[name](random.Random(seed), scale * _UNTUNED_SHARE)
    return SCENARIOS[name](random.Random(seed), scale)


def _play(name: str, policy: str, seed: int, scale: float) -> Outcome:
    began = time.process_time()
    outcome = simulate(_scenario(name, seed, scale), policy, seed)
    progress(f"{name}, {policy}: {time.process_time() - began:.0f} s of CPU")
    return outcome
