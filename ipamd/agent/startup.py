"""The first phase of start-up: learning what the node is and which pods run on it.

It reads metadata, EC2, the database and the kernel. It changes nothing in the kernel, so a setting
that is refused here has done no harm.
"""

import asyncio
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ipamd import metrics
from ipamd.agent.features import Features
from ipamd.agent.sandboxes import recovery
from ipamd.agent.sandboxes.recovery import Recovered
from ipamd.agent.wakeup import now
from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata, UnreadableMetadata
from ipamd.config import Settings
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import Ec2Error, MetadataError
from ipamd.model import Confirmed, Eni, Instance, Limits, card_of_pool
from ipamd.pool.address_table import AddressTable
from ipamd.pool.backoff import pause
from ipamd.store import checkpoint
from ipamd.store.database import Database, NodeRecord, Stored

log = logging.getLogger(__name__)

_METADATA_ATTEMPTS = 5
_FILE_TIME_NS = 20_000_000  # a file's time can be a clock tick behind
# With ENABLE_IMDS_ONLY_MODE the limits are unknown, and nothing needs them.
_UNKNOWN_LIMITS = Limits(enis=0, addresses_per_eni=1, prefixes=True)


@dataclass(frozen=True)
class StartupInfo:
    features: Features
    folder: Path
    database: Database
    record: NodeRecord  # the last daemon's, with the instance and its limits as they are now
    ec2: Ec2
    host: Netlink
    recovered: Recovered


async def open_database(folder: Path) -> Database:
    """A step of its own. If it were repeated, a database that had been lost would seem to exist."""
    return Database(folder)


async def discover(given: dict[str, str], database: Database) -> StartupInfo:
    features, folder = Features(given), database.path.parent
    settings, stored = features.settings, database.stored
    instance = await _ask_metadata(Metadata(settings.metadata_endpoint), stored.node)
    record = stored.node
    if record is None or record.instance.id != instance.id:
        record = NodeRecord(instance, _UNKNOWN_LIMITS, Confirmed())
    ec2, _ = await asyncio.gather(
        _connect_to_ec2(settings, instance), asyncio.to_thread(features.fit_to_host, instance)
    )
    limits = record.limits
    if settings.metadata_only:
        limits = _UNKNOWN_LIMITS
    elif (
        limits == _UNKNOWN_LIMITS
        or record.instance.type != instance.type
        or _lacks_facts(limits, settings)
    ):
        limits = await ask_limits(ec2)
    features.fit_to_instance_type(instance.type, limits)
    peered = record.instance.peered_cidrs if settings.exclude_peered_vpcs else ()
    record = replace(record, instance=replace(instance, peered_cidrs=peered), limits=limits)

    host = Netlink()
    recovered = await asyncio.to_thread(find_pods, host, database, settings.veth_prefix)
    ec2.all_cards = settings.multi_nic or _uses_other_cards(record, recovered)
    if features.settings.ena_express:
        ec2.use_ena_express(settings.ena_express_udp)
    return StartupInfo(features, folder, database, record, ec2, host, recovered)


def _lacks_facts(limits: Limits, settings: Settings) -> bool:
    """An earlier release stored fewer facts. Only these features wait for EC2 to tell the rest."""
    needs_them = settings.pod_eni or settings.multi_nic or settings.ena_express
    return needs_them and limits.ena_express is None


def _uses_other_cards(record: NodeRecord, recovered: Recovered) -> bool:
    """After ENABLE_MULTI_NIC is turned off, its pods go on, and then its ENIs are removed."""
    allocations = (*recovered.unwired, *(pod.allocation for pod in recovered.pods))
    return any(each.sandbox.position or card_of_pool(each.pool) for each in allocations) or any(
        eni.is_removable and card_of_pool(eni.pool) for eni in record.confirmed.enis
    )


def find_pods(host: Netlink, database: Database, prefix: str) -> Recovered:
    stored, found = database.stored, recovery.read_kernel(host)
    entries = checkpoint.read(database.path.parent)
    recovered = recovery.recover(found, stored.allocations, entries, prefix)
    # Our own checkpoint is written a moment after the database, so it can miss the last DELs.
    known_until = database.written_ns + _FILE_TIME_NS if stored.node else -1
    sandboxes = {each.sandbox for each in stored.allocations}
    unwired = [
        each
        for each in recovered.unwired
        if each.sandbox in sandboxes or each.allocated_ns > known_until
    ]
    return recovery.with_namespaces(recovered._replace(unwired=unwired), found, host)


async def ask_limits(ec2: Ec2) -> Limits:
    failures, repeats, code = 0, 0, ""
    while True:
        try:
            return await asyncio.to_thread(ec2.limits)
        except Ec2Error as refusal:
            failures += 1
            repeats = repeats + 1 if refusal.code == code else 1
            code, error = refusal.code, refusal.repeated(repeats)
            if not error.transient:
                raise error from None
            log.log(logging.WARNING if repeats == 1 else logging.DEBUG, "%s", error)
            await asyncio.sleep(pause(failures, random.random()))


def describe_from_metadata(settings: Settings, all_cards: bool) -> Callable[[bool], list[Eni]]:
    """Takes the place of DescribeNetworkInterfaces with ENABLE_IMDS_ONLY_MODE."""
    # A client of its own, because the metadata watch polls at the same time.
    metadata = Metadata(settings.metadata_endpoint)

    def describe(with_detached: bool) -> list[Eni]:
        try:
            return metadata.enis(all_cards)
        except MetadataError as error:
            raise Ec2Error(
                error.cause, error.remedy, code="Metadata", transient=True, uncertain=False
            ) from None

    return describe


def address_table(stored: Stored, recovered: Recovered, settings: Settings) -> AddressTable:
    wired = [pod.allocation for pod in recovered.pods]
    cooling = dict.fromkeys(recovered.freed, now() + settings.cooldown) | stored.cooling
    # The setting may be shorter now, or the times may be from before a reboot reset the clock.
    for address, until in cooling.items():
        longest = max(settings.cooldown, settings.sticky_limit if address in stored.kept else 0)
        cooling[address] = min(until, now() + longest)
    return AddressTable(wired + recovered.unwired, cooling, stored.kept, recovered.foreign_egress)


async def _ask_metadata(metadata: Metadata, record: NodeRecord | None) -> Instance:
    """Gives up only if nothing answers, which means that this is no EC2 instance."""
    failures = silences = 0
    while True:
        try:
            return await asyncio.to_thread(metadata.instance)
        except MetadataError as error:
            silences = 0 if isinstance(error, UnreadableMetadata) else silences + 1
            if silences == _METADATA_ATTEMPTS:
                raise
            metrics.ERRORS.labels("metadata").inc()
            log.log(logging.DEBUG if failures else logging.WARNING, "%s", error)
            if record:
                return record.instance
        failures += 1
        await asyncio.sleep(pause(failures, random.random()))


async def _connect_to_ec2(settings: Settings, instance: Instance) -> Ec2:
    client = Client(instance.region, settings.ec2_endpoint, ipv6_only=not instance.address)
    if not settings.metadata_only:
        await asyncio.to_thread(client.prepare)
    return Ec2(
        client,
        instance,
        settings.cluster_name,
        settings.eni_tags,
        lambda mac: Metadata(settings.metadata_endpoint).subnet(mac),
    )
