"""Our daemon on a simulated node: its own parts, put together as `agent.assemble` does it.

Only what lies beyond them is stood in for: the EC2 client, metadata, the disk and the kernel.
"""

import asyncio
import functools
from collections import deque
from ipaddress import IPv4Address, IPv4Network
from itertools import chain
from typing import Any

from ipamd import config
from ipamd.agent import startup
from ipamd.agent.addresses import cooldown, eni_attributes, leaks, metadata_watch
from ipamd.agent.addresses.ec2_steps import Ec2Steps
from ipamd.agent.addresses.events import EnisChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.reconciler import Reconciler
from ipamd.agent.addresses.source import Claim
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.aws import ec2_errors
from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.errors import Ec2Error, NoAddress
from ipamd.model import Allocation, Block, Confirmed, Instance, Limits, Placement, Sandbox
from ipamd.pool.address_table import AddressTable
from ipamd.pool.pool import Pool
from ipamd.pool.simulation import simulate
from ipamd.pool.targets import Targets
from ipamd.store.database import Database, NodeRecord
from scripts.benchmarks.fleet.account import (
    DROPPED,
    PACE,
    THROTTLED,
    Account,
    Document,
    Machine,
    Refusal,
)
from scripts.benchmarks.fleet.clock import VirtualLoop

_SETTINGS = config.load({})
_WITH_PREFIXES = config.load({"ENABLE_PREFIX_DELEGATION": "true"})
_VPC = (IPv4Network("10.0.0.0/8"),)
# Polling metadata on every node would be most of the run's time, and it costs no EC2 call unless
# a difference lasts. So it is done on one node in this many.
_WATCH_EVERY = 50


class Daemon:
    def __init__(self, loop: VirtualLoop, account: Account, machine: Machine, number: int) -> None:
        self._loop, self._account, self._machine = loop, account, machine
        self._watches = number % _WATCH_EVERY == 0

    @staticmethod
    @functools.cache
    def settles_to(pods: int, limits: Limits, block_size: int) -> int:
        return simulate(limits, Targets.of(_settings(block_size)), pods).rest.held

    async def start(self, running: dict[str, str]) -> None:
        """Returns when the kubelet would find the network configuration."""
        loop, machine = self._loop, self._machine
        instance, settings = _instance(machine), _settings(machine.block_size)
        ec2 = Ec2(_Client(self._account, machine), instance, "", {})
        limits = await startup.ask_limits(ec2)
        table = AddressTable(
            Allocation(Sandbox(pod, "eth0"), IPv4Address(address), "")
            for pod, address in running.items()
        )
        pool = Pool({}, limits, Targets.of(settings), table, Confirmed(), loop.now)
        self._state = state = NodeState(pool, _NoDisk(), NodeRecord(instance, limits, Confirmed()))
        self._warm_pool = warm_pool = WarmPool(state, settings.add_timeout)
        subnets = SubnetDiscovery(settings, ec2, state, warm_pool, None)
        reconciler = Reconciler(state, warm_pool, Ec2Steps(ec2, ec2.describe_enis), subnets)
        await asyncio.gather(reconciler.first_describe(), subnets.start())
        self._report_links()
        state.events.subscribe(EnisChanged, lambda _: loop.call_soon(self._report_links))
        loop.spawn(reconciler.run())
        loop.spawn(subnets.run())
        loop.spawn(cooldown.end_cooldowns(state, forget=lambda addresses: None))
        loop.spawn(leaks.sweep_for_ever(ec2, settings.leak_sweep_period))
        loop.spawn(eni_attributes.add_missing_tags(ec2, state))
        if self._watches:
            loop.spawn(metadata_watch.watch(_Metadata(loop, machine), state, False))
        await state.until_ready()

    async def add(self, pod: str) -> str | None:
        sandbox, deadline = Sandbox(pod, "eth0"), self._loop.now + _SETTINGS.add_timeout
        claim = Claim(sandbox, None, Placement(), deadline, lambda a: Allocation(sandbox, a[0], ""))
        try:
            async with self._warm_pool.acquire(claim) as [allocation]:
                return str(allocation.address)
        except NoAddress:
            return None

    def delete(self, pod: str) -> None:
        self._warm_pool.release(self._state.allocations[Sandbox(pod, "eth0")])

    def _report_links(self) -> None:
        now, enis = self._loop.now, self._machine.attached()
        managed = {eni.id for eni in self._state.attached_enis() if eni.is_managed}
        self._state.set_links_up({eni.id for eni in enis if eni.link_at <= now} & managed)
        if coming := [eni.link_at for eni in enis if eni.link_at > now]:
            self._loop.call_at(min(coming), self._report_links)


def _settings(block_size: int) -> config.Settings:
    return _SETTINGS if block_size == 1 else _WITH_PREFIXES


def _instance(machine: Machine) -> Instance:
    primary = machine.attached()[0]
    return Instance(
        id=machine.id,
        type=machine.type,
        region="us-east-1",
        zone=machine.range.zone,
        vpc_id="vpc-1",
        vpc_cidrs=_VPC,
        subnet=machine.range.subnet,
        address=IPv4Address(primary.address),
        mac=primary.id,
        security_groups=(),
    )


class _Client(Client):
    def __init__(self, account: Account, machine: Machine) -> None:
        self._account, self._machine = account, machine

    def call(self, action: str, **parameters: Any) -> Document:
        try:
            reply = self._account.call(self._machine, action, parameters)
            return reply | {"ResponseMetadata": {"RequestId": "simulated"}}
        except Refusal as refusal:
            code = refusal.code
        if code == DROPPED:
            cause = f"ec2:{action} got no answer"
            raise Ec2Error(cause, "wait", code=code, transient=True, uncertain=True)
        raise ec2_errors.refusal(action, code, "", 503 if code == THROTTLED else 400)


class _Metadata(Metadata):
    """It shows the machine as it was a moment ago."""

    def __init__(self, loop: VirtualLoop, machine: Machine) -> None:
        self._loop, self._machine, self._also = loop, machine, machine.changing
        # What it showed before each change, and until when.
        self._past: deque[tuple[float, dict[str, tuple[str, ...]]]] = deque()
        machine.changing = self._changing

    def blocks(self, prefixes: bool) -> dict[str, frozenset[Block]]:
        while self._past and self._past[0][0] <= self._loop.now:
            self._past.popleft()
        shown = self._past[0][1] if self._past else self._present()
        return {mac: _blocks(addresses) for mac, addresses in shown.items()}

    def vpc_cidrs(self, mac: str) -> tuple[IPv4Network, ...]:
        return _VPC

    def security_groups(self, mac: str) -> tuple[str, ...]:
        return ()

    def _changing(self) -> None:
        self._also()
        self._past.append((self._loop.now + PACE.assign + PACE.metadata, self._present()))

    def _present(self) -> dict[str, tuple[str, ...]]:
        machine = self._machine
        return {eni.id: tuple(chain(*machine.blocks(eni.secondary))) for eni in machine.attached()}


@functools.lru_cache(1024)
def _blocks(addresses: tuple[str, ...]) -> frozenset[Block]:
    return frozenset(map(IPv4Network, addresses))


class _NoDisk(Database):
    def __init__(self) -> None:
        pass

    def _ignore(self, *arguments: object) -> None:
        pass

    put = drop = end_cooldown = put_node = _ignore  # type: ignore[assignment]
