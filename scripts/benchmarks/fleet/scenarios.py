"""What happens to the fleet, as data that is the same for every policy.

There are 5,000 nodes, each with 10 to 30 pods at first. A `scale` below 1 shrinks the nodes, the
pods and the account's rate alike.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scripts.benchmarks.fleet.account import INSTANCE_TYPE, INSTANCE_TYPES

NODES = 5000
_NODES_PER_SUBNET = 500
_MAX_PODS = 110  # the kubelet's default


class Node(NamedTuple):
    pods: int  # running at the start
    subnet: int
    boots: float | None = None  # when it boots; None if it is already up
    type: str = INSTANCE_TYPE


class Arrival(NamedTuple):
    at: float
    node: int
    lasts: float = math.inf
    replaces: tuple[int, int] | None = None  # a node, and one of the pods that it started with


@dataclass(frozen=True)
class Scenario:
    seconds: float
    scale: float
    nodes: list[Node]
    arrivals: list[Arrival]
    busy: range  # the nodes that get pods; only their idle addresses are counted
    outage: tuple[float, float] = (0, 0)
    room: dict[int, int] = field(default_factory=dict)  # the sizes of subnets smaller than a /16
    new_subnet_at: float = math.inf  # when another subnet is tagged beside subnet 0
    outage_every: float = math.inf
    prefixes: bool = False
    # When a pod that a node started with ends, that node, and the pod.
    departures: list[tuple[float, int, int]] = field(default_factory=list)

    def is_down(self, at: float) -> bool:
        return self.outage[0] <= at % self.outage_every < self.outage[1]


def join(rng: random.Random, scale: float) -> Scenario:
    """An autoscaler adds 1,000 nodes within a minute, for 20 to 60 pending pods each."""
    nodes = _fleet(rng, scale)
    busy = range(round(1000 * scale))
    arrivals = []
    for number in busy:
        boots = rng.uniform(0, 60)
        nodes[number] = Node(0, nodes[number].subnet, boots)
        arrivals += [Arrival(boots, number)] * rng.randint(20, 60)
    return Scenario(1200, scale, nodes, sorted(arrivals), busy)


def rolling_update(rng: random.Random, scale: float) -> Scenario:
    """50,000 pods are replaced at 100 a second. An old pod goes once its successor is ready."""
    nodes = _fleet(rng, scale)
    running = [(number, pod) for number, node in enumerate(nodes) for pod in range(node.pods)]
    scheduler = _Scheduler(rng, range(len(nodes)))
    arrivals = []
    for turn, old in enumerate(rng.sample(running, round(50_000 * scale))):
        at = turn / (100 * scale)
        arrivals.append(Arrival(at, scheduler.place(at), replaces=old))
        scheduler.remove(old[0], at + HANDOVER_SECONDS)
    return Scenario(1200, scale, nodes, arrivals, scheduler.among)


def churn(rng: random.Random, scale: float) -> Scenario:
    """For an hour, 30 jobs a second start on 1,000 of the nodes. Each lasts 20 s to 5 minutes."""
    nodes = _fleet(rng, scale)
    scheduler = _Scheduler(rng, range(round(1000 * scale)))
    arrivals = []
    for at in _times(rng, 30 * scale, 0, 3600):
        lasts = 20 * 15 ** rng.random()
        arrivals.append(Arrival(at, node := scheduler.place(at), lasts))
        scheduler.remove(node, at + lasts)
    return Scenario(3660, scale, nodes, arrivals, scheduler.among)


def full_subnet(rng: random.Random, scale: float) -> Scenario:
    """250 nodes share a /18, and get 12,500 more pods at 20 a second: a tenth more than fit.

    After 15 minutes an operator tags a second subnet.
    """
    nodes = _fleet(rng, scale)
    scheduler = _Scheduler(rng, range(round(250 * scale)))
    for number in scheduler.among:
        nodes[number] = nodes[number]._replace(subnet=0)
    arrivals = [Arrival(at, scheduler.place(at)) for at in _times(rng, 20 * scale, 0, 625)]
    scenario = Scenario(1500, scale, nodes, arrivals, scheduler.among)
    return replace(scenario, room={0: round(16_379 * scale)}, new_subnet_at=900)


def outage(rng: random.Random, scale: float) -> Scenario:
    """EC2 drops every connection for ten minutes, in which 30,000 pods are added."""
    return _outage(rng, scale, lasts=600, pods_a_second=50, watched=1800)


def mixed_types(rng: random.Random, scale: float) -> Scenario:
    """Four instance types in equal numbers, each a sixth to a half full, get a wave of pods."""
    kinds = list(INSTANCE_TYPES)
    nodes, sizes = _fleet(rng, scale), []
    for number, node in enumerate(nodes):
        limits = INSTANCE_TYPES[kind := kinds[number % len(kinds)]]
        sizes.append(most := min(limits.enis * limits.slots, _MAX_PODS))
        nodes[number] = node._replace(pods=rng.randint(most // 6, most // 2), type=kind)
    return _wave(rng, scale, nodes, _Scheduler(rng, range(len(nodes)), sizes))


def prefixes(rng: random.Random, scale: float) -> Scenario:
    """Nodes with prefix delegation get a wave of pods."""
    nodes = _fleet(rng, scale)
    return replace(_wave(rng, scale, nodes, _Scheduler(rng, range(len(nodes)))), prefixes=True)


def larger_outage(rng: random.Random, scale: float) -> Scenario:
    """EC2 drops every connection for 20 minutes, in which 75,000 pods are added: 15 on a node."""
    return _outage(rng, scale, lasts=1200, pods_a_second=62.5, watched=3000)


def to_zero_and_back(rng: random.Random, scale: float) -> Scenario:
    """All pods end within two minutes. From minute 15, as many start within five minutes."""
    nodes = _fleet(rng, scale)
    scheduler = _Scheduler(rng, range(len(nodes)))
    running = [(number, pod) for number, node in enumerate(nodes) for pod in range(node.pods)]
    departures = [(rng.uniform(0, 120), *old) for old in running]
    times = _times(rng, len(running) / 300, 900, 1200)
    arrivals = [Arrival(at, scheduler.place(at)) for at in times]
    return Scenario(2400, scale, nodes, arrivals, scheduler.among, departures=departures)


def hours_alike(rng: random.Random, count: int, hours: int) -> Scenario:
    """`count` nodes have the same kind of load each hour, and the whole account's rate.

    Each node runs 100 short jobs in the first 40 minutes, and gets 30 at once in minute 20. EC2 is
    down from minute 5 to minute 10.
    """
    nodes = _fleet(rng, count / NODES)
    arrivals = []
    for start in range(0, hours * 3600, 3600):
        for node in range(count):
            times = [*_times(rng, 100 / 2400, start, start + 2400), *[start + 1200] * 30]
            arrivals += [Arrival(at, node, 20 * 15 ** rng.random()) for at in times]
    scenario = Scenario(hours * 3600, 1, nodes, sorted(arrivals), range(count))
    return replace(scenario, outage=(300, 600), outage_every=3600)


def _outage(
    rng: random.Random, scale: float, lasts: float, pods_a_second: float, watched: float
) -> Scenario:
    """EC2 is down from the start, and pods are added for as long as that lasts."""
    nodes = _fleet(rng, scale)
    scheduler = _Scheduler(rng, range(len(nodes)))
    times = _times(rng, pods_a_second * scale, 0, lasts)
    arrivals = [Arrival(at, scheduler.place(at)) for at in times]
    return Scenario(watched, scale, nodes, arrivals, scheduler.among, outage=(0, lasts))


def _wave(rng: random.Random, scale: float, nodes: list[Node], scheduler: "_Scheduler") -> Scenario:
    """For ten minutes, 150 pods start each second. Each lasts 5 to 15 minutes."""
    arrivals = []
    for at in _times(rng, 150 * scale, 0, 600):
        lasts = rng.uniform(300, 900)
        arrivals.append(Arrival(at, node := scheduler.place(at), lasts))
        scheduler.remove(node, at + lasts)
    return Scenario(2400, scale, nodes, arrivals, scheduler.among)


# From a new pod's start until the DEL of the one that it replaces: readiness, then shutdown.
HANDOVER_SECONDS = 20.0
# The pool's rules were tuned with these in view, and the targets apply to them.
SCENARIOS: dict[str, Callable[[random.Random, float], Scenario]] = {
    "join": join,
    "rolling update": rolling_update,
    "churn": churn,
    "full subnet": full_subnet,
    "outage": outage,
}
# Do not tune the pool to these. They show how its rules do elsewhere.
UNTUNED: dict[str, Callable[[random.Random, float], Scenario]] = {
    "mixed types": mixed_types,
    "prefixes": prefixes,
    "larger outage": larger_outage,
    "to zero and back": to_zero_and_back,
}


class _Scheduler:
    """Of two nodes taken at random, a pod goes to the one whose load has grown less."""

    def __init__(self, rng: random.Random, among: range, sizes: list[int] | None = None) -> None:
        """`sizes` is the most pods of each node, if they differ. Load is then a share of that."""
        self.among = among
        self._sizes = sizes
        self._chance = rng
        self._growth: Counter[int] = Counter()
        self._leaving: list[tuple[float, int]] = []

    def place(self, at: float) -> int:
        while self._leaving and self._leaving[0][0] <= at:
            self._growth[heapq.heappop(self._leaving)[1]] -= 1
        node = min(self._chance.choices(self.among, k=2), key=self._load)
        self._growth[node] += 1
        return node

    def remove(self, node: int, at: float) -> None:
        heapq.heappush(self._leaving, (at, node))

    def _load(self, node: int) -> float:
        return self._growth[node] / (self._sizes[node] if self._sizes else 1)


def _fleet(rng: random.Random, scale: float) -> list[Node]:
    subnets = NODES // _NODES_PER_SUBNET
    return [Node(rng.randint(10, 30), 1 + n % subnets) for n in range(round(NODES * scale))]


def _times(rng: random.Random, rate: float, start: float, end: float) -> list[float]:
    return sorted(rng.uniform(start, end) for _ in range(round(rate * (end - start))))
