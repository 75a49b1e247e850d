"""Plays a scenario with one policy on every node. It acts as the kubelets, and measures.

It raises AssertionError if a pod is given an address that it must not have.
"""

import asyncio
import gc
import logging
import math
import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ipamd.model import block_size
from scripts.benchmarks.fleet.account import INSTANCE_TYPES, Account, Machine, Range
from scripts.benchmarks.fleet.clock import VirtualLoop
from scripts.benchmarks.fleet.daemon import Daemon
from scripts.benchmarks.fleet.scenarios import HANDOVER_SECONDS, Arrival, Node, Scenario
from scripts.benchmarks.fleet.upstream import Upstream, UpstreamByAddress

Policy = type[Daemon] | type[Upstream]
OURS, BY_ENI, BY_ADDRESS = "ours", "model WARM_ENI_TARGET=1", "model WARM_IP_TARGET=2"
POLICIES: dict[str, Policy] = {OURS: Daemon, BY_ENI: Upstream, BY_ADDRESS: UpstreamByAddress}

_WARM_UP_SECONDS = 600.0
_RETRY_SECONDS = (10.0, 15.0)  # the kubelet's, after a failed ADD
_BACKLOG_SECONDS = 0.1  # between the ADDs of pods that were waiting for their node to be ready
_COOLDOWN_SECONDS = 30.0


class Outcome(NamedTuple):
    # From when each pod was due until its ADD succeeded, or until the end if it never did.
    waits: list[float]
    unstarted: int
    last_start: float
    failed_adds: int
    calls: Counter[str]  # every attempt, by action
    throttled: Counter[str]
    idle: float  # on each busy node, as a mean over time
    held: int  # on the busy nodes, at the end


# It is given the account, and each machine's plugin.
Observer = Callable[[Account, dict[Machine, Daemon | Upstream]], None]


def simulate(scenario: Scenario, policy: str, seed: int, hourly: Observer | None = None) -> Outcome:
    random.seed(seed)  # the daemon's jitter comes from there
    loop = VirtualLoop(-_WARM_UP_SECONDS)
    logging.disable(logging.WARNING)
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 50, 100)  # thousands of nodes make each collection a long one
    try:
        return loop.run(_Fleet(loop, scenario, POLICIES[policy]).play(hourly))
    finally:
        gc.set_threshold(*thresholds)
        logging.disable(logging.NOTSET)


class _Kubelet:
    def __init__(self, loop: VirtualLoop, machine: Machine, plugin: Daemon | Upstream) -> None:
        self.machine = machine
        self.failed_adds = 0
        self.idle_seconds = 0.0
        self._loop, self.plugin = loop, plugin
        self._addresses: dict[str, str] = {}
        self._freed_at: dict[str, float] = {}
        self._ready = asyncio.Event()
        self._backlog = 0
        self._counted_at = 0.0
        machine.changing = self.count_idle

    def count_idle(self) -> None:
        if (now := self._loop.now) > 0:
            self.idle_seconds += self.machine.idle * (now - self._counted_at)
            self._counted_at = now

    async def boot(self, node: Node, at: float) -> None:
        held = (address for eni in self.machine.attached() for address in eni.secondary)
        self._addresses = {f"old-{n}": next(held) for n in range(node.pods)}
        self.machine.pods = set(self._addresses.values())
        await asyncio.sleep(at - self._loop.now)
        await self.plugin.start(self._addresses)
        self._ready.set()

    async def start(self, pod: str) -> None:
        if not self._ready.is_set():
            self._backlog = turn = self._backlog + 1
            await self._ready.wait()
            await asyncio.sleep(turn * _BACKLOG_SECONDS)
        while (address := await self.plugin.add(pod)) is None:
            self.failed_adds += 1
            await asyncio.sleep(random.uniform(*_RETRY_SECONDS))
        self._check(address)
        self.machine.changing()
        self.machine.pods.add(address)
        self._addresses[pod] = address

    def stop(self, pod: str) -> None:
        self.machine.changing()
        self.machine.pods.remove(address := self._addresses.pop(pod))
        self._freed_at[address] = self._loop.now
        self.plugin.delete(pod)

    def _check(self, address: str) -> None:
        machine, now = self.machine, self._loop.now
        if address in machine.pods:
            raise AssertionError(f"{machine.id} gave {address} to two pods")
        if not any(eni.link_at <= now and address in eni.secondary for eni in machine.attached()):
            raise AssertionError(f"{machine.id} gave out {address}, which no ENI that is up holds")
        if isinstance(self.plugin, Daemon) and (
            now < self._freed_at.get(address, -math.inf) + _COOLDOWN_SECONDS
        ):
            raise AssertionError(f"{machine.id} gave out {address} while it was cooling")


class _Fleet:
    def __init__(self, loop: VirtualLoop, scenario: Scenario, policy: Policy) -> None:
        self._loop, self._scenario = loop, scenario
        self._account = account = Account(loop, scenario.scale, scenario.is_down)
        self._started: dict[int, float] = {}
        self._kubelets = []
        numbers = sorted({node.subnet for node in scenario.nodes})
        ranges = {n: Range(n, f"zone-{n % 3}", scenario.room.get(n)) for n in numbers}
        account.ranges = {each.subnet.id: each for each in ranges.values()}
        for number, node in enumerate(scenario.nodes):
            limits, size = INSTANCE_TYPES[node.type], block_size(scenario.prefixes)
            held = 0 if node.boots is not None else policy.settles_to(node.pods, limits, size)
            machine = account.launch(f"i-{number}", ranges[node.subnet], held, node.type, size)
            self._kubelets.append(_Kubelet(loop, machine, policy(loop, account, machine, number)))

    async def play(self, hourly: Observer | None) -> Outcome:
        loop, scenario, account = self._loop, self._scenario, self._account
        for kubelet, node in zip(self._kubelets, scenario.nodes, strict=True):
            # Those that are up already boot at different times, so that their timers differ.
            boots = loop.now * random.uniform(0.5, 1) if node.boots is None else node.boots
            loop.spawn(kubelet.boot(node, boots))
        loop.call_at(scenario.new_subnet_at, self._tag_a_subnet)
        for at, number, old in scenario.departures:
            loop.call_at(at, self._kubelets[number].stop, f"old-{old}")
        if hourly:
            plugins = {kubelet.machine: kubelet.plugin for kubelet in self._kubelets}
            for at in range(3600, int(scenario.seconds) + 1, 3600):
                loop.call_at(at, hourly, account, plugins)
        for number, arrival in enumerate(scenario.arrivals):
            await asyncio.sleep(arrival.at - loop.now)
            loop.spawn(self._run_pod(number, arrival))
        await asyncio.sleep(scenario.seconds - loop.now)

        busy = [self._kubelets[number] for number in scenario.busy]
        for kubelet in busy:
            kubelet.count_idle()
        started, end = self._started, scenario.seconds
        unstarted = len(scenario.arrivals) - len(started)
        return Outcome(
            waits=[round(started.get(n, end) - a.at, 6) for n, a in enumerate(scenario.arrivals)],
            unstarted=unstarted,
            last_start=end if unstarted else max(started.values()),
            failed_adds=sum(kubelet.failed_adds for kubelet in self._kubelets),
            calls=account.calls,
            throttled=account.throttled,
            idle=sum(kubelet.idle_seconds for kubelet in busy) / end / len(busy),
            held=sum(kubelet.machine.idle + len(kubelet.machine.pods) for kubelet in busy),
        )

    async def _run_pod(self, number: int, arrival: Arrival) -> None:
        loop, kubelet, pod = self._loop, self._kubelets[arrival.node], f"new-{number}"
        await kubelet.start(pod)
        self._started[number] = loop.now
        if arrival.lasts < math.inf:
            loop.call_later(arrival.lasts, kubelet.stop, pod)
        if arrival.replaces:
            node, old = arrival.replaces
            loop.call_later(HANDOVER_SECONDS, self._kubelets[node].stop, f"old-{old}")

    def _tag_a_subnet(self) -> None:
        more = Range(255, self._account.ranges["subnet-0"].zone)
        more.tagged = True
        self._account.ranges[more.subnet.id] = more
