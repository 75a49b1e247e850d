"""Watches instance metadata, which costs none of the account's EC2 rate, for changes from outside.

Nothing is removed or handed out on its word. A lasting difference only makes the pool ask EC2.
"""

import asyncio
import logging
from collections.abc import Callable
from ipaddress import IPv6Network

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.errors import MetadataError
from ipamd.model import Block, Eni, is_prefix

log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0
# A difference must outlast this, or it is just metadata catching up with our own change.
_CONFIRM_SECONDS = 2.0
# How soon EC2 is asked again about a difference that it has already denied.
_RECHECK_SECONDS = 300.0
# How often EC2 is asked instead while metadata is down.
_BLIND_SECONDS = 60.0

_Holdings = dict[str, frozenset[Block | IPv6Network]]  # by MAC
_Facts = set[tuple[str, Block | IPv6Network | None]]  # an ENI's MAC, alone or with a block


def _held(enis: list[Eni], ipv6: bool) -> _Holdings:
    return {eni.mac: eni.blocks | (eni.prefixes6 if ipv6 else frozenset()) for eni in enis}


def _differences(one: _Holdings, other: _Holdings) -> _Facts:
    facts: _Facts = {(mac, None) for mac in one.keys() ^ other.keys()}
    for mac in one.keys() | other.keys():
        facts |= {(mac, b) for b in one.get(mac, frozenset()) ^ other.get(mac, frozenset())}
    return facts


async def watch(
    metadata: Metadata,
    ec2: Ec2,
    node_state: NodeState,
    ipv6: bool,
    cidrs_changed: Callable[[], None],
) -> None:
    pool, mac = node_state.pool, node_state.instance.mac
    held: _Holdings = {}
    unconfirmed: _Facts = set()
    checked: _Facts = set()
    checked_at = heard_at = now()
    down = False
    while True:
        await asyncio.sleep(_CONFIRM_SECONDS if unconfirmed else _POLL_SECONDS)
        enis = [eni for eni in pool.inventory.enis.values() if eni.attachment]
        prefixes = pool.targets.prefixes or not pool.targets.changes_ec2
        prefixes = prefixes or any(is_prefix(block) for eni in enis for block in eni.blocks)
        try:
            cidrs, groups, listed = await asyncio.to_thread(_read, metadata, mac, prefixes, ipv6)
        except MetadataError as error:
            metrics.ERRORS.labels("metadata").inc()
            log.log(logging.DEBUG if down else logging.WARNING, "%s", error)
            down, unconfirmed = True, set()
            if now() - heard_at > _BLIND_SECONDS:
                heard_at = now()
                pool.resync_at(now())
                node_state.changed()
            continue
        down, heard_at = False, now()
        if groups:
            ec2.use_groups(groups)
        if added := set(cidrs) - set(node_state.instance.vpc_cidrs):
            log.info("the VPC has gained %s", ", ".join(map(str, sorted(added))))
            node_state.add_vpc_cidrs(added)
            cidrs_changed()

        ours = _held(enis, ipv6)
        if ours != held or now() - checked_at > _RECHECK_SECONDS:
            held, checked, checked_at = ours, set(), now()
        differences = _differences(held, listed) - checked
        if differences & unconfirmed and not pool.running:
            checked |= differences
            pool.resync_at(now())
            node_state.changed()
        unconfirmed = differences - checked


def _read(
    metadata: Metadata, mac: str, prefixes: bool, ipv6: bool
) -> tuple[tuple[Block, ...], tuple[str, ...], _Holdings]:
    listed: _Holdings = {
        each: frozenset(blocks).union(metadata.prefixes6(each) if ipv6 else ())
        for each, blocks in metadata.blocks(prefixes).items()
    }
    return metadata.vpc_cidrs(mac), metadata.security_groups(mac), listed
