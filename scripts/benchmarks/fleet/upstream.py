"""A model of the pool policy of amazon-vpc-cni-k8s. It is not that program.

It checks its pool every 5 s, takes one step at a time, and fails an ADD that finds no address.
Every difference from the program is to the program's advantage: it makes no call to tag an
ENI, set its groups or find a device number; a failure at start does not restart it; it never has
to reconcile with metadata; and it gives back cooling addresses before warm ones.

With prefixes, WARM_PREFIX_TARGET=1 takes the place of WARM_ENI_TARGET=1, as in the program's
manifest. It then adds one prefix at a time, and gives back all wholly free prefixes but one.
"""

import asyncio
import contextlib
import math
import random
from typing import Any

from ipamd.agent.wakeup import Wakeup
from ipamd.model import Limits
from scripts.benchmarks.fleet.account import (
    COUNT,
    DROPPED,
    PACE,
    SUBNET_FULL,
    THROTTLED,
    Account,
    Document,
    Machine,
    Refusal,
    addresses_in,
)
from scripts.benchmarks.fleet.clock import VirtualLoop

_POLL_SECONDS = 5.0
_COOLDOWN_SECONDS = 30.0
_DECREASE_SECONDS = 30.0  # between two rounds of unassigning
_SHORTAGE_SECONDS = 120.0  # without growth, after a subnet was found full
_YOUNG_SECONDS = 60.0  # an ENI is kept at least this long
_DETACH_SECONDS = 2.0
_SWEEP_SECONDS = 3600.0
# The AWS SDK's standard retries, as the program sets them.
_ATTEMPTS = 10
_LONGEST_RETRY_SECONDS = 20.0


class Upstream:
    """With WARM_ENI_TARGET=1, unless `warm_ips` gives a WARM_IP_TARGET."""

    warm_ips = 0

    def __init__(self, loop: VirtualLoop, account: Account, machine: Machine, number: int) -> None:
        self._loop, self._account, self._machine = loop, account, machine
        self._limits, self._size = machine.limits, machine.block_size
        self._warm = self._spare_target(self._limits, self._size)
        # Whether it assigns and unassigns parts of an ENI. If not, every ENI is filled whole.
        self._in_parts = bool(self.warm_ips) or self._size > 1
        self._held = {eni.id: list(eni.secondary) for eni in machine.attached()}
        self._primary = next(iter(self._held))
        self._born = dict.fromkeys(self._held, -math.inf)
        self._pods: dict[str, str] = {}
        self._warm_at: dict[str, float] = {}  # never, for an address in use
        self._decreased_at = self._short_at = -math.inf
        self._wakeup = Wakeup()

    @classmethod
    def settles_to(cls, pods: int, limits: Limits, block_size: int) -> int:
        step = block_size if cls.warm_ips or block_size > 1 else limits.slots
        held = math.ceil((pods + cls._spare_target(limits, block_size)) / step) * step
        return min(held, limits.enis * limits.slots * block_size)

    @classmethod
    def _spare_target(cls, limits: Limits, block_size: int) -> int:
        return cls.warm_ips or (limits.slots if block_size == 1 else block_size)

    async def start(self, running: dict[str, str]) -> None:
        self._pods = dict(running)
        self._warm_at = dict.fromkeys(running.values(), math.inf)
        self._loop.spawn(self._sweep())
        described = False
        while True:
            with contextlib.suppress(Refusal):
                if not described:
                    await self._describe("attachment.instance-id")
                    described = True
                if self._shortfall() > 0:
                    await self._grow()
                break
            await asyncio.sleep(_POLL_SECONDS)
        self._loop.spawn(self._poll())

    async def add(self, pod: str) -> str | None:
        now, warm_at = self._loop.now, self._warm_at
        for addresses in self._held.values():
            for address in addresses:
                if warm_at.get(address, now) <= now:
                    self._pods[pod], warm_at[address] = address, math.inf
                    self._wakeup.notify()
                    return address
        return None

    def delete(self, pod: str) -> None:
        self._warm_at[self._pods.pop(pod)] = self._loop.now + _COOLDOWN_SECONDS
        self._wakeup.notify()

    def _available(self) -> int:
        """Cooling addresses count as available."""
        return sum(map(len, self._held.values())) - len(self._pods)

    def _shortfall(self) -> int:
        return self._warm - self._available()

    def _has_excess(self) -> bool:
        return self._in_parts and self._excess() > 0

    def _excess(self) -> int:
        """In blocks."""
        if self._size == 1:
            return -self._shortfall()
        free = sum(len(self._unused(addresses)) for addresses in self._held.values())
        return min(free, -self._shortfall() // self._size) if self.warm_ips else free - 1

    def _unused(self, addresses: list[str]) -> list[list[str]]:
        """The blocks that no pod uses, each as its addresses."""
        size, warm_at = self._size, self._warm_at
        blocks = (addresses[first : first + size] for first in range(0, len(addresses), size))
        return [block for block in blocks if math.inf not in map(warm_at.get, block)]

    async def _poll(self) -> None:
        await asyncio.sleep(_POLL_SECONDS / 2)
        while True:
            with contextlib.suppress(Refusal):
                if self._shortfall() > 0:
                    await self._grow()
                elif self._has_excess():
                    await self._unassign()
                if spare := [eni for eni in self._unneeded() if self._may_remove(eni)]:
                    await self._remove(spare[0])
            last = self._loop.now
            # Skip the polls that would find nothing to do, but keep their timing.
            if not (self._shortfall() > 0 or self._has_excess() or self._unneeded()):
                await self._wakeup.wait()
            await asyncio.sleep(_POLL_SECONDS - (self._loop.now - last) % _POLL_SECONDS)

    async def _grow(self) -> None:
        if self._loop.now - self._short_at <= _SHORTAGE_SECONDS:
            return
        slots, size = self._limits.slots, self._size
        count = min(math.ceil(self._shortfall() / size), slots) if self._in_parts else slots
        for eni, addresses in self._held.items():
            if room := slots - len(addresses) // size:
                try:
                    addresses += await self._assign(eni, min(room, count))
                    return
                except Refusal as refusal:
                    if refusal.code != SUBNET_FULL:
                        raise
        if len(self._held) < self._limits.enis:
            await self._add_eni(count)

    async def _assign(self, eni: str, count: int) -> list[str]:
        action, what = "AssignPrivateIpAddresses", COUNT[self._size]
        try:
            reply = await self._call(action, NetworkInterfaceId=eni, **{what: count})
        except Refusal:
            reply = await self._call(action, NetworkInterfaceId=eni, **{what: 1})
        singles = [each["PrivateIpAddress"] for each in reply["AssignedPrivateIpAddresses"]]
        return singles + addresses_in([p["Ipv4Prefix"] for p in reply["AssignedIpv4Prefixes"]])

    async def _add_eni(self, count: int) -> None:
        machine = self._machine
        listed = (await self._call("DescribeSubnets"))["Subnets"]
        usable = [s for s in listed if s["Tags"] or s["SubnetId"] == machine.range.subnet.id]
        try:
            reply = await self._call(
                "CreateNetworkInterface",
                SubnetId=max(usable, key=lambda s: s["AvailableIpAddressCount"])["SubnetId"],
                Description=f"aws-K8S-{machine.id}",
                **{COUNT[self._size]: count},
            )
        except Refusal as refusal:
            if refusal.code == SUBNET_FULL:
                self._short_at = self._loop.now
            raise
        eni = reply["NetworkInterface"]["NetworkInterfaceId"]
        device = min(set(range(self._limits.enis)) - {each.device for each in machine.attached()})
        try:
            await self._call("AttachNetworkInterface", NetworkInterfaceId=eni, DeviceIndex=device)
        except Refusal:
            await self._call("DeleteNetworkInterface", NetworkInterfaceId=eni)
            raise
        shown_at = self._loop.now + PACE.metadata
        with contextlib.suppress(Refusal):
            await self._call("ModifyNetworkInterfaceAttribute", NetworkInterfaceId=eni)
        await asyncio.sleep(shown_at - self._loop.now)
        self._held[eni], self._born[eni] = list(machine.enis[eni].secondary), self._loop.now

    async def _unassign(self) -> None:
        if self._loop.now - self._decreased_at <= _DECREASE_SECONDS:
            return
        over, warm_at = self._excess(), self._warm_at
        for eni, addresses in reversed(self._held.items()):
            unused = self._unused(addresses)
            if blocks := sorted(unused, key=lambda block: -warm_at.get(block[0], -math.inf))[:over]:
                over -= len(blocks)
                gone = [address for block in blocks for address in block]
                singles, prefixes = self._machine.blocks(gone)
                addresses[:] = [address for address in addresses if address not in gone]
                try:
                    await self._call(
                        "UnassignPrivateIpAddresses",
                        NetworkInterfaceId=eni,
                        PrivateIpAddresses=singles,
                        Ipv4Prefixes=prefixes,
                    )
                except Refusal:
                    addresses += gone
        self._decreased_at = self._loop.now

    def _unneeded(self) -> list[str]:
        surplus, used = -self._shortfall(), self._machine.pods
        return [
            eni
            for eni, addresses in self._held.items()
            if eni != self._primary
            and surplus >= (len(addresses) if self._in_parts else self._limits.slots)
            and used.isdisjoint(addresses)
        ]

    def _may_remove(self, eni: str) -> bool:
        now = self._loop.now
        cooling = any(self._warm_at.get(address, now) > now for address in self._held[eni])
        return now - self._born[eni] >= _YOUNG_SECONDS and not cooling

    async def _remove(self, eni: str) -> None:
        addresses = self._held.pop(eni)
        try:
            await self._call("DetachNetworkInterface", AttachmentId=eni)
        except Refusal:
            self._held[eni] = addresses
            raise
        await asyncio.sleep(_DETACH_SECONDS)
        await self._call("DeleteNetworkInterface", NetworkInterfaceId=eni)

    async def _sweep(self) -> None:
        await asyncio.sleep(random.uniform(0, _SWEEP_SECONDS))
        while True:
            with contextlib.suppress(Refusal):
                await self._describe("status")
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _describe(self, by: str) -> None:
        await self._call("DescribeNetworkInterfaces", Filters=[{"Name": by}])

    async def _call(self, action: str, **query: Any) -> Document:
        loop, attempt = self._loop, 0
        while True:
            attempt += 1
            loop.blocked = 0
            try:
                reply = self._account.call(self._machine, action, query)
            except Refusal as refusal:
                code = refusal.code
            else:
                await asyncio.sleep(loop.blocked)
                return reply
            if code not in (THROTTLED, DROPPED) or attempt == _ATTEMPTS:
                await asyncio.sleep(loop.blocked)
                raise Refusal(code)
            await asyncio.sleep(
                loop.blocked + min(random.random() * 2**attempt, _LONGEST_RETRY_SECONDS)
            )


class UpstreamByAddress(Upstream):
    warm_ips = 2
