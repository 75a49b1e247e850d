"""Learning what the node is and what is on it, from metadata, EC2, the store and the kernel."""

import asyncio
import logging
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ipamd.agent.addresses.ec2_steps import Ec2Steps
from ipamd.agent.sandboxes.recovery import Recovered, recover
from ipamd.agent.wakeup import now
from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.config import Settings
from ipamd.datapath.netlink import kernel
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import ipvlan, veth
from ipamd.datapath.pods.interface import wirer
from ipamd.errors import Ec2Error, MetadataError
from ipamd.model import Eni, Instance, Limits
from ipamd.pool.address_table import AddressTable
from ipamd.pool.backoff import pause
from ipamd.pool.pool import Pool
from ipamd.store import checkpoint
from ipamd.store.database import NodeRecord, Stored

log = logging.getLogger(__name__)

_METADATA_ATTEMPTS = 5
# How long a daemon that has confirmed addresses waits for EC2 before it serves from those.
_FIRST_LOOK_SECONDS = 2.0
# Without EC2 nothing is known of the limits, and nothing needs them.
_UNKNOWN_LIMITS = Limits(enis=0, addresses_per_eni=1, prefixes=True)

_Result = TypeVar("_Result")


async def identify(
    settings: Settings, metadata: Metadata, stored: NodeRecord | None
) -> tuple[Instance, NodeRecord | None]:
    """The instance, and the last daemon's record unless that is of another."""
    instance = await _ask_metadata(metadata, stored)
    record = stored if stored and stored.instance.id == instance.id else None
    peered = record.instance.peered_cidrs if record and settings.spare_peered_vpcs else ()
    return replace(instance, peered_cidrs=peered), record


async def reach_ec2(settings: Settings, instance: Instance) -> Ec2:
    client = Client(instance.region, settings.ec2_endpoint)
    if not settings.metadata_only:
        await asyncio.to_thread(client.prepare)
    return Ec2(
        client,
        instance,
        settings.cluster_name,
        settings.eni_tags,
        lambda mac: Metadata(settings.metadata_endpoint).subnet(mac),
    )


async def _ask_metadata(metadata: Metadata, record: NodeRecord | None) -> Instance:
    for failures in range(1, _METADATA_ATTEMPTS):
        try:
            return await asyncio.to_thread(metadata.instance)
        except MetadataError as error:
            log.warning("%s", error)
            if record:
                return record.instance
            await asyncio.sleep(pause(failures, random.random()))
    return await asyncio.to_thread(metadata.instance)


async def learn_limits(
    settings: Settings, ec2: Ec2, instance: Instance, record: NodeRecord | None
) -> Limits:
    if settings.metadata_only:
        return _UNKNOWN_LIMITS
    if record and record.instance.type == instance.type and record.limits != _UNKNOWN_LIMITS:
        return record.limits
    return await _until_answered(ec2.limits)


def look_in_metadata(metadata: Metadata) -> Callable[[bool], list[Eni]]:
    def look(thorough: bool) -> list[Eni]:
        try:
            return metadata.enis()
        except MetadataError as error:
            raise Ec2Error(
                error.cause, error.remedy, code="Metadata", transient=True, uncertain=False
            ) from None

    return look


def open_table(stored: Stored, recovered: Recovered, settings: Settings) -> AddressTable:
    """An allocation whose veth has gone is entered too: the first sweep revives it or frees it."""
    wired = [pod.allocation for pod in recovered.pods]
    sandboxes, veths = {a.sandbox for a in wired}, {a.veth for a in wired}
    unwired = [
        allocation
        for allocation in stored.allocations
        if recovered.freed.issuperset(allocation.addresses)
        and allocation.sandbox not in sandboxes
        and allocation.veth not in veths
    ]
    cooling = dict.fromkeys(recovered.freed, now() + settings.cooldown) | stored.cooling
    kept = stored.kept
    # The limits are for a shorter setting, and for a folder that outlived a reboot and its clock.
    for address, until in cooling.items():
        longest = max(settings.cooldown, settings.sticky_limit if address in kept else 0)
        cooling[address] = min(until, now() + longest)
    return AddressTable(wired + unwired, cooling, kept, recovered.foreign_egress)


async def first_look(pool: Pool, ec2_steps: Ec2Steps) -> None:
    """Nothing is served, and no rule removed, before the node's ENIs are known."""
    known = bool(pool.inventory.enis)
    while pool.in_doubt:
        if not (steps := pool.next_steps(now())):
            await asyncio.sleep(pool.wake_at - now())
            continue
        [look] = steps  # a pool in doubt asks for nothing else
        try:
            async with asyncio.timeout(_FIRST_LOOK_SECONDS if known else None):
                pool.succeeded(look, await ec2_steps.run(look, None), now())
        except (Ec2Error, TimeoutError) as failure:
            error = failure if isinstance(failure, Ec2Error) else _slow()
            pool.failed(look, error, now(), random.random())
            if known:
                log.warning("serving from what EC2 had confirmed, since %s", error)
                return
            if not error.transient:
                raise error from None
            log.warning("%s", error)


def _slow() -> Ec2Error:
    return Ec2Error(
        f"ec2:DescribeNetworkInterfaces got no answer in {_FIRST_LOOK_SECONDS:g} s",
        "ipamd will try again",
        code="Timeout",
        transient=True,
        uncertain=False,
    )


async def _until_answered(call: Callable[[], _Result]) -> _Result:
    failures = 0
    while True:
        try:
            return await asyncio.to_thread(call)
        except Ec2Error as error:
            if not error.transient:
                raise
            failures += 1
            log.warning("%s", error)
            await asyncio.sleep(pause(failures, random.random()))


def take_over_pods(settings: Settings, host: Netlink, stored: Stored, folder: Path) -> Recovered:
    """Finds the running pods, and clears away what a crash left half made."""
    found = kernel.snapshot(host)
    recovered = recover(found, stored.allocations, checkpoint.read(folder), settings.veth_prefix)
    if stored.node is None:  # the database may have been lost
        known = {pod.allocation.sandbox for pod in (*recovered.pods, *recovered.half_made)}
        for stray in ipvlan.remove_strays(host, found, known):
            log.warning("took %s off its ENI, since its veth and its record are gone", stray)
    for pod in recovered.half_made:
        wirer(pod).cut(host, pod)
    for pod in recovered.unlabelled:
        veth.label(host, pod)
        log.info("adopted %s at %s", pod.allocation, pod.allocation.address)
    return recovered
