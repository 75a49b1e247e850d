"""Our daemon on a simulated node: its own parts, put together as `Agent` does it.

Only what lies beyond them is stood in for: botocore, metadata, the disk and the kernel.
"""

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network
from typing import Any

import botocore
from botocore.exceptions import ClientError, ConnectionClosedError

from ipamd import config
from ipamd.agent import hints, leaks, startup, upkeep
from ipamd.agent.errands import Errands
from ipamd.agent.ledger import Ledger
from ipamd.agent.queue import Queue
from ipamd.agent.reconciler import Reconciler
from ipamd.agent.surveyor import Surveyor
from ipamd.aws.client import Client
from ipamd.aws.ec2 import ACTIONS, Ec2
from ipamd.aws.metadata import Metadata
from ipamd.errors import NoAddress
from ipamd.model import NODE_POOL, Allocation, Block, Confirmed, Instance, Sandbox
from ipamd.pool.book import AddressBook
from ipamd.pool.pool import Pool
from ipamd.pool.settle import settle
from ipamd.pool.targets import Targets
from ipamd.store.database import Database
from scripts.benchmarks.fleet.account import (
    DROPPED,
    INSTANCE_TYPE,
    LIMITS,
    PACE,
    THROTTLED,
    Account,
    Document,
    Machine,
    Refusal,
)
from scripts.benchmarks.fleet.clock import VirtualLoop

_SETTINGS = config.load({})
_VPC = (IPv4Network("10.0.0.0/8"),)
_ACTIONS = {botocore.xform_name(action): action for action in ACTIONS}
# Polling metadata on every node would be most of the run's time, and it costs no EC2 call unless
# a difference lasts. So it is done on one node in this many.
_WATCH_EVERY = 50


class Daemon:
    def __init__(self, loop: VirtualLoop, account: Account, machine: Machine, number: int) -> None:
        self._loop, self._account, self._machine = loop, account, machine
        self._watches = number % _WATCH_EVERY == 0

    @staticmethod
    @functools.cache
    def settles_to(pods: int) -> int:
        return settle(LIMITS, Targets.of(_SETTINGS), pods).rest.held

    async def start(self, running: dict[str, str]) -> None:
        """Returns when the kubelet would find the network configuration."""
        loop, machine = self._loop, self._machine
        instance = _instance(machine)
        ec2 = Ec2(_Client(self._account, machine), instance, "", {})
        limits = await startup.learn_limits(_SETTINGS, ec2, instance, None)
        book = AddressBook(
            Allocation(Sandbox(pod, "eth0"), IPv4Address(address), "")
            for pod, address in running.items()
        )
        pool = Pool({}, limits, Targets.of(_SETTINGS), book, Confirmed(), loop.now)
        errands = Errands(ec2, ec2.look)
        self._ledger = ledger = Ledger(pool, _NoDisk(), instance)
        self._queue = queue = Queue(ledger, _SETTINGS.add_timeout)
        surveyor = Surveyor(_SETTINGS, ec2, ledger, queue, None)
        await asyncio.gather(startup.first_look(pool, errands), surveyor.start())
        self._rewire()
        loop.spawn(Reconciler(ledger, queue, errands, surveyor, self._rewire).run())
        loop.spawn(surveyor.run())
        loop.spawn(upkeep.end_cooldowns(ledger, scrub=lambda addresses: None))
        loop.spawn(leaks.sweep_for_ever(ec2, _SETTINGS.leak_sweep_period))
        if self._watches:
            loop.spawn(hints.watch(_Metadata(loop, machine), ec2, ledger, False, lambda: None))
        await ledger.until_able()

    async def add(self, pod: str) -> str | None:
        ledger, queue, sandbox = self._ledger, self._queue, Sandbox(pod, "eth0")
        queue.arrive(None, NODE_POOL)
        if queue.must_wait(NODE_POOL):
            try:
                await queue.wait(sandbox, None, NODE_POOL)
            except NoAddress:
                return None
        addresses = ledger.pool.pick()
        assert addresses
        ledger.hold(Allocation(sandbox, addresses[0], ""))
        return str(addresses[0])

    def delete(self, pod: str) -> None:
        self._ledger.release(self._ledger.book.allocations[Sandbox(pod, "eth0")])

    def _rewire(self) -> None:
        pool, now, enis = self._ledger.pool, self._loop.now, self._machine.attached()
        managed = {eni.id for eni in pool.managed()}
        pool.set_linked([e.id for e in enis if e.link_at <= now and e.id in managed], now)
        if coming := [eni.link_at for eni in enis if eni.link_at > now]:
            self._loop.call_at(min(coming), self._rewire)
        self._ledger.changed()


def _instance(machine: Machine) -> Instance:
    primary = machine.attached()[0]
    return Instance(
        id=machine.id,
        type=INSTANCE_TYPE,
        region="us-east-1",
        zone=machine.range.zone,
        vpc_id="vpc-1",
        vpc_cidrs=_VPC,
        subnet=machine.range.subnet,
        address=IPv4Address(primary.address),
        mac=primary.id,
        security_groups=(),
    )


class _Botocore:
    def __init__(self, account: Account, machine: Machine) -> None:
        self._account, self._machine = account, machine

    def __getattr__(self, method: str) -> Callable[..., Document]:
        return functools.partial(self._send, _ACTIONS[method])

    def _send(self, action: str, **query: Any) -> Document:
        try:
            return self._account.call(self._machine, action, query)
        except Refusal as refusal:
            code = refusal.code
        if code == DROPPED:
            raise ConnectionClosedError(endpoint_url="the simulated EC2")
        status = {"HTTPStatusCode": 503 if code == THROTTLED else 400}
        raise ClientError({"Error": {"Code": code}, "ResponseMetadata": status}, action)


class _Client(Client):
    def __init__(self, account: Account, machine: Machine) -> None:
        self._client = _Botocore(account, machine)

    def _connected(self) -> Any:
        return self._client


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
        return {eni.id: tuple(eni.secondary) for eni in self._machine.attached()}


@functools.lru_cache(1024)
def _blocks(addresses: tuple[str, ...]) -> frozenset[Block]:
    return frozenset(map(IPv4Network, addresses))


class _NoDisk(Database):
    def __init__(self) -> None:
        pass

    def _ignore(self, *arguments: object) -> None:
        pass

    put = drop = thaw = put_node = _ignore  # type: ignore[assignment]
