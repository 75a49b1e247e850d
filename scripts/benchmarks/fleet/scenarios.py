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

NODES = 5000
_NODES_PER_SUBNET = 500


class Node(NamedTuple):
    pods: int  # running at the start
    subnet: int
    boots: float | None = None  # when it boots; None if it is already up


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
    nodes = _fleet(rng, scale)
    scheduler = _Scheduler(rng, range(len(nodes)))
    arrivals = [Arrival(at, scheduler.place(at)) for at in _times(rng, 50 * scale, 0, 600)]
    return Scenario(1800, scale, nodes, arrivals, scheduler.among, outage=(0, 600))


# From a new pod's start until the DEL of the one that it replaces: readiness, then shutdown.
HANDOVER_SECONDS = 20.0
SCENARIOS: dict[str, Callable[[random.Random, float], Scenario]] = {
    "join": join,
    "rolling update": rolling_update,
    "churn": churn,
    "full subnet": full_subnet,
    "outage": outage,
}


class _Scheduler:
    """Of two nodes taken at random, a pod goes to the one whose load has grown less."""

    def __init__(self, rng: random.Random, among: range) -> None:
        self.among = among
        self._chance = rng
        self._growth: Counter[int] = Counter()
        self._leaving: list[tuple[float, int]] = []

    def place(self, at: float) -> int:
        while self._leaving and self._leaving[0][0] <= at:
            self._growth[heapq.heappop(self._leaving)[1]] -= 1
        node = min(self._chance.choices(self.among, k=2), key=self._growth.__getitem__)
        self._growth[node] += 1
        return node

    def remove(self, node: int, at: float) -> None:
        heapq.heappush(self._leaving, (at, node))


def _fleet(rng: random.Random, scale: float) -> list[Node]:
    subnets = NODES // _NODES_PER_SUBNET
    return [Node(rng.randint(10, 30), 1 + n % subnets) for n in range(round(NODES * scale))]


def _times(rng: random.Random, rate: float, start: float, end: float) -> list[float]:
    return sorted(rng.uniform(start, end) for _ in range(round(rate * (end - start))))
