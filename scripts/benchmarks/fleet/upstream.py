"""A model of the pool policy of amazon-vpc-cni-k8s. It is not that program.

It checks its pool every 5 s, takes one step at a time, and fails an ADD that finds no address.
Every difference from the program is to the program's advantage: it makes no call to tag an
ENI, set its groups or find a device number; a failure at start does not restart it; it never has
to reconcile with metadata; and it gives back cooling addresses before warm ones.
"""

import asyncio
import contextlib
import math
import random
from typing import Any

from ipamd.agent.wakeup import Wakeup
from scripts.benchmarks.fleet.account import (
    DROPPED,
    LIMITS,
    PACE,
    SUBNET_FULL,
    THROTTLED,
    Account,
    Document,
    Machine,
    Refusal,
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
        self._held = {eni.id: list(eni.secondary) for eni in machine.attached()}
        self._primary = next(iter(self._held))
        self._born = dict.fromkeys(self._held, -math.inf)
        self._pods: dict[str, str] = {}
        self._warm_at: dict[str, float] = {}  # never, for an address in use
        self._decreased_at = self._short_at = -math.inf
        self._wakeup = Wakeup()

    @classmethod
    def settles_to(cls, pods: int) -> int:
        slots = LIMITS.slots
        return pods + cls.warm_ips if cls.warm_ips else (math.ceil(pods / slots) + 1) * slots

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
        return (self.warm_ips or LIMITS.slots) - self._available()

    async def _poll(self) -> None:
        await asyncio.sleep(_POLL_SECONDS / 2)
        while True:
            with contextlib.suppress(Refusal):
                if self._shortfall() > 0:
                    await self._grow()
                elif self.warm_ips and self._shortfall() < 0:
                    await self._unassign()
                if spare := [eni for eni in self._unneeded() if self._may_remove(eni)]:
                    await self._remove(spare[0])
            last = self._loop.now
            # Skip the polls that would find nothing to do, but keep their timing.
            short = self._shortfall()
            if not (short > 0 or (self.warm_ips and short) or self._unneeded()):
                await self._wakeup.wait()
            await asyncio.sleep(_POLL_SECONDS - (self._loop.now - last) % _POLL_SECONDS)

    async def _grow(self) -> None:
        if self._loop.now - self._short_at <= _SHORTAGE_SECONDS:
            return
        count = min(self._shortfall(), LIMITS.slots) if self.warm_ips else LIMITS.slots
        for eni, addresses in self._held.items():
            if room := LIMITS.slots - len(addresses):
                try:
                    addresses += await self._assign(eni, min(room, count))
                    return
                except Refusal as refusal:
                    if refusal.code != SUBNET_FULL:
                        raise
        if len(self._held) < LIMITS.enis:
            await self._add_eni(count)

    async def _assign(self, eni: str, count: int) -> list[str]:
        action, what = "AssignPrivateIpAddresses", "SecondaryPrivateIpAddressCount"
        try:
            reply = await self._call(action, NetworkInterfaceId=eni, **{what: count})
        except Refusal:
            reply = await self._call(action, NetworkInterfaceId=eni, **{what: 1})
        return [each["PrivateIpAddress"] for each in reply["AssignedPrivateIpAddresses"]]

    async def _add_eni(self, count: int) -> None:
        machine = self._machine
        listed = (await self._call("DescribeSubnets"))["Subnets"]
        usable = [s for s in listed if s["Tags"] or s["SubnetId"] == machine.range.subnet.id]
        try:
            reply = await self._call(
                "CreateNetworkInterface",
                SubnetId=max(usable, key=lambda s: s["AvailableIpAddressCount"])["SubnetId"],
                Description=f"aws-K8S-{machine.id}",
                SecondaryPrivateIpAddressCount=count,
            )
        except Refusal as refusal:
            if refusal.code == SUBNET_FULL:
                self._short_at = self._loop.now
            raise
        eni = reply["NetworkInterface"]["NetworkInterfaceId"]
        device = min(set(range(LIMITS.enis)) - {each.device for each in machine.attached()})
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
        over, warm_at = -self._shortfall(), self._warm_at
        for eni, addresses in reversed(self._held.items()):
            unused = [address for address in addresses if warm_at.get(address) != math.inf]
            if gone := sorted(unused, key=lambda address: -warm_at.get(address, -math.inf))[:over]:
                over -= len(gone)
                addresses[:] = [address for address in addresses if address not in gone]
                try:
                    await self._call(
                        "UnassignPrivateIpAddresses",
                        NetworkInterfaceId=eni,
                        PrivateIpAddresses=gone,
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
            and surplus >= (len(addresses) if self.warm_ips else LIMITS.slots)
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
