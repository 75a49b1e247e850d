"""Polls instance metadata for changes that others made. That uses none of the account's EC2 rate.

Metadata can be stale, so a lasting difference only makes the daemon ask EC2.
"""

import asyncio
import logging
from ipaddress import IPv6Network

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.aws.metadata import Metadata
from ipamd.errors import MetadataError
from ipamd.model import Block, Eni, is_prefix

log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0
# A node is quiet once its pods, its ENIs and its metadata have not changed for this long.
_QUIET_AFTER_SECONDS = 60.0
_QUIET_POLL_SECONDS = 15.0
# A difference that ends sooner is only metadata catching up with a change of ours.
_CONFIRM_SECONDS = 2.0
# How soon EC2 is asked again about a difference that it did not confirm.
_RECHECK_SECONDS = 300.0
# How often EC2 is asked while metadata is down.
_FALLBACK_SECONDS = 60.0

_Holdings = dict[str, frozenset[Block | IPv6Network]]  # by MAC
_Differences = set[tuple[str, Block | IPv6Network | None]]  # an ENI's MAC, alone or with a block


def _held(enis: list[Eni], ipv6: bool) -> _Holdings:
    return {eni.mac: eni.blocks | (eni.prefixes6 if ipv6 else frozenset()) for eni in enis}


def _differences(one: _Holdings, other: _Holdings) -> _Differences:
    found: _Differences = {(mac, None) for mac in one.keys() ^ other.keys()}
    for mac in one.keys() | other.keys():
        found |= {(mac, b) for b in one.get(mac, frozenset()) ^ other.get(mac, frozenset())}
    return found


class _GroupsWatch:
    """Asks EC2 while metadata shows other security groups on the primary ENI than we know.

    Either of the two may be the stale one, so it asks again, less and less often.
    """

    def __init__(self, state: NodeState) -> None:
        self._state = state
        self._listed: frozenset[str] = frozenset()
        self._due, self._pause = 0.0, _POLL_SECONDS

    def compare(self, listed: frozenset[str]) -> None:
        known = self._state.primary_groups()
        if listed != self._listed or listed == known:
            self._listed, self._due, self._pause = listed, 0.0, _POLL_SECONDS
        if listed and known and listed != known and now() >= self._due:
            self._state.request_resync()
            self._due, self._pause = now() + self._pause, min(2 * self._pause, _RECHECK_SECONDS)


async def watch(metadata: Metadata, state: NodeState, ipv6: bool) -> None:
    mac = state.instance.mac
    held: _Holdings = {}
    unconfirmed: _Differences = set()
    checked: _Differences = set()
    checked_at = answered_at = changed_at = now()
    last_seen: object = None
    down = False
    groups_watch = _GroupsWatch(state)
    while True:
        is_quiet = not down and now() - changed_at > _QUIET_AFTER_SECONDS
        period = _QUIET_POLL_SECONDS if is_quiet else _POLL_SECONDS
        await asyncio.sleep(_CONFIRM_SECONDS if unconfirmed else period)
        enis = state.attached_enis()
        prefixes = state.targets.prefixes or not state.targets.changes_ec2
        prefixes = prefixes or any(is_prefix(block) for eni in enis for block in eni.blocks)
        try:
            cidrs, groups, listed = await asyncio.to_thread(_read, metadata, mac, prefixes, ipv6)
        except MetadataError as error:
            metrics.ERRORS.labels("metadata").inc()
            log.log(logging.DEBUG if down else logging.WARNING, "%s", error)
            down, unconfirmed = True, set()
            if now() - answered_at > _FALLBACK_SECONDS:
                answered_at = now()
                state.request_resync()
            continue
        down, answered_at = False, now()
        groups_watch.compare(frozenset(groups))
        if added := set(cidrs) - set(state.instance.vpc_cidrs):
            log.info("the VPC has gained %s", ", ".join(map(str, sorted(added))))
            state.add_vpc_cidrs(added)

        ours = _held(enis, ipv6)
        if (seen := (ours, listed, groups, set(state.allocations))) != last_seen:
            last_seen, changed_at = seen, now()
        if ours != held or now() - checked_at > _RECHECK_SECONDS:
            held, checked, checked_at = ours, set(), now()
        differences = _differences(held, listed) - checked
        if differences & unconfirmed and not state.running_steps:
            checked |= differences
            state.request_resync()
        unconfirmed = differences - checked


def _read(
    metadata: Metadata, mac: str, prefixes: bool, ipv6: bool
) -> tuple[tuple[Block, ...], tuple[str, ...], _Holdings]:
    listed: _Holdings = {
        each: frozenset(blocks).union(metadata.prefixes6(each) if ipv6 else ())
        for each, blocks in metadata.blocks(prefixes).items()
    }
    return metadata.vpc_cidrs(mac), metadata.security_groups(mac), listed
