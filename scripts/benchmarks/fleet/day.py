"""A day on a few nodes, in virtual time, to show that nothing in the daemon's pool grows."""

import asyncio
import gc
import random
import sys
from collections import deque
from statistics import mean
from types import FunctionType, ModuleType
from typing import NamedTuple

from scripts.benchmarks.figures import Figure
from scripts.benchmarks.fleet.account import Account, Machine
from scripts.benchmarks.fleet.clock import VirtualLoop
from scripts.benchmarks.fleet.daemon import Daemon
from scripts.benchmarks.fleet.scenarios import hours_alike
from scripts.benchmarks.fleet.simulation import OURS, simulate
from scripts.benchmarks.fleet.upstream import Upstream

HOURS = 24
_COMPARED_HOURS = 6
_MOST_GROWTH = 1.1  # the load is random, so two spans of hours differ a little
# Code, and the simulation around the daemon.
_NOT_THE_DAEMONS = (type, ModuleType, FunctionType, VirtualLoop, Account, Machine)


class Hour(NamedTuple):
    """For one node, at the end of an hour."""

    calls: float  # in that hour
    held: float
    entries: float
    kib: float
    tasks: float


_NAMES = ("EC2 calls an hour", "addresses held", "entries in collections", "memory in KiB", "tasks")


def run(seed: int, nodes: int) -> list[Figure]:
    hours = play(seed, nodes, HOURS)
    # The first hour is left out, because the daemon has not met every kind of event before it.
    early, late = hours[1 : 1 + _COMPARED_HOURS], hours[-_COMPARED_HOURS:]
    figures = []
    for index, name in enumerate(_NAMES):
        before, after = (mean(hour[index] for hour in span) for span in (early, late))
        figures.append(Figure(f"day: {name}, early", before, "per node"))
        most = round(_MOST_GROWTH * before, 2)
        figures.append(Figure(f"day: {name}, late", after, "per node", most))
    return figures


def play(seed: int, nodes: int, hours: int) -> list[Hour]:
    found: list[Hour] = []
    counted = 0

    def observe(account: Account, daemons: dict[Machine, Daemon | Upstream]) -> None:
        nonlocal counted
        calls, counted = account.calls.total() - counted, account.calls.total()
        held = sum(machine.idle + len(machine.pods) for machine in daemons)
        entries, size = footprint(*daemons.values())
        totals = calls, held, entries, size / 1024, len(asyncio.all_tasks()) - 1
        found.append(Hour(*(total / nodes for total in totals)))

    simulate(hours_alike(random.Random(seed), nodes, hours), OURS, seed, observe)
    return found


def footprint(*roots: object) -> tuple[int, int]:
    """The entries of all collections that can be reached from `roots`, and all objects' bytes."""
    seen: dict[int, object] = {}
    unseen = list(roots)
    while unseen:
        each = unseen.pop()
        if id(each) not in seen and not isinstance(each, _NOT_THE_DAEMONS):
            seen[id(each)] = each
            unseen += gc.get_referents(each)
    collections = (dict, list, set, frozenset, tuple, deque)
    entries = sum(len(each) for each in seen.values() if isinstance(each, collections))
    return entries, sum(map(sys.getsizeof, seen.values()))
