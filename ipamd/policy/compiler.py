"""Turns what has changed in a directory into the change that the kernel needs.

Only policies that select a pod of this node are compiled. A set's members are not kept: whether an
address joins or leaves follows from who was there and who is now.
"""

from collections import Counter
from functools import cache

from ipamd.policy import chains
from ipamd.policy.api import DIRECTIONS, Direction, Namespace, Packed, Selector, family_of
from ipamd.policy.chains import Part
from ipamd.policy.directory import Directory, Endpoint
from ipamd.policy.groups import Blocks, Group
from ipamd.policy.ruleset import (
    CHAIN_OF,
    HAIRPINS,
    ISOLATED,
    OWN_SOURCES,
    VETHS,
    Change,
    veth_key,
)

_Selectors = dict[Group, tuple[Selector, ...]]


class Compiler:
    """Its first change builds on an empty table, and each later one on the one before."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._entries: dict[Direction, dict[Packed, Part]] = {way: {} for way in DIRECTIONS}
        self._groups: dict[str, Group] = {}
        self._users: Counter[str] = Counter()  # of chains and groups
        self._veths: Counter[str] = Counter()
        directory.before = dict.fromkeys(directory.endpoints)

    def isolated(self, direction: Direction) -> int:
        """How many of the node's pods."""
        endpoints = self._directory.endpoints
        return len({endpoints[a].veths for a in self._entries[direction] if a in endpoints})

    @property
    def isolates_any(self) -> bool:
        return any(self._entries.values())

    def advance(self) -> Change:
        directory, change = self._directory, Change()
        before, directory.before = directory.before, {}
        ruled_anew, directory.ruled_anew = directory.ruled_anew, set()
        local = {
            address: old
            for address, old in before.items()
            if (old and old.veths) or self._veths_at(address)
            if not _same_pod(old, directory.endpoints.get(address))
        }
        self._guard_sources(local, change)
        standing = set(self._groups)
        self._dispatch({*local, *directory.residents_in(ruled_anew)}, change)
        self._move_members([g for g in self._groups.values() if g.name in standing], before, change)
        for name, group in self._groups.items():
            if name not in standing:
                self._fill(group, change)
        return change

    def _veths_at(self, address: Packed) -> tuple[str, ...]:
        endpoint = self._directory.endpoints.get(address)
        return endpoint.veths if endpoint else ()

    def _guard_sources(self, before: dict[Packed, Endpoint | None], change: Change) -> None:
        gained: Counter[str] = Counter()
        for address, endpoint in before.items():
            old, new = set(endpoint.veths if endpoint else ()), set(self._veths_at(address))
            family = family_of(address)
            for veths, others, keys in ((old, new, change.removed), (new, old, change.added)):
                for veth in veths - others:
                    keys[OWN_SOURCES[family]].append(veth_key(veth) + address)
                if veths and not others:
                    keys[HAIRPINS[family]].append(address + address)
            gained.update(new)
            gained.subtract(old)
        for veth, count in gained.items():
            if not self._veths[veth]:
                change.added[VETHS].append(veth_key(veth))
            self._veths[veth] += count
            if not self._veths[veth]:
                change.removed[VETHS].append(veth_key(veth))
                del self._veths[veth]

    def _dispatch(self, addresses: set[Packed], change: Change) -> None:
        replaced = []
        for address in addresses:
            endpoint, family = self._directory.endpoints.get(address), family_of(address)
            for direction, entries in self._entries.items():
                policies = None
                if endpoint and endpoint.veths:
                    policies = self._directory.ruling(endpoint.pod, direction)
                old = entries.get(address)
                new = None if policies is None else chains.for_pod(direction, policies)
                if (old and old.chain.name) == (new and new.chain.name):
                    continue
                if old:
                    replaced.append(entries.pop(address))
                    change.removed[CHAIN_OF[direction][family]].append(address)
                if new:
                    entries[address] = new
                    self._acquire(new, change)
                    change.mapped[CHAIN_OF[direction][family]][address] = new.chain.name
                if not (old and new):
                    keys = change.added if new else change.removed
                    keys[ISOLATED[direction][family]].append(address)
        for part in replaced:  # last, so that what is still needed is not made anew
            self._release(part, change)

    def _acquire(self, part: Part, change: Change) -> None:
        if self._count(part.chain.name, +1):
            for inner in part.parts:
                self._acquire(inner, change)
            for group in part.groups:
                if self._count(group.name, +1):
                    self._groups[group.name] = group
                    change.new_sets += group.sets.values()
            change.new_chains.append(part.chain)

    def _release(self, part: Part, change: Change) -> None:
        if self._count(part.chain.name, -1):
            change.old_chains.append(part.chain)
            for inner in part.parts:
                self._release(inner, change)
            for group in part.groups:
                if self._count(group.name, -1):
                    change.old_sets += self._groups.pop(group.name).sets.values()

    def _count(self, name: str, step: int) -> bool:
        """True for the first user to come, and for the last to go."""
        had = self._users.pop(name, 0)
        if had + step:
            self._users[name] = had + step
        return not (had and had + step)

    def _move_members(
        self, groups: list[Group], before: dict[Packed, Endpoint | None], change: Change
    ) -> None:
        @cache
        def drawing_on(namespace: Namespace) -> _Selectors:
            return {group: found for group in groups if (found := group.selectors(namespace))}

        @cache
        def differing(old: Namespace, new: Namespace) -> list[Group]:
            return [g for g in groups if drawing_on(old).get(g) != drawing_on(new).get(g)]

        for address, old in before.items() if groups else ():
            new = self._directory.endpoints.get(address)
            was = drawing_on(old.namespace) if old else {}
            now = drawing_on(new.namespace) if new else {}
            if old and new and _same_pod(old, new):
                concerned = differing(old.namespace, new.namespace)
            else:
                concerned = list(was | now)
            for group in concerned:
                had = group.keys(address, old, was[group]) if old and group in was else ()
                has = group.keys(address, new, now[group]) if new and group in now else ()
                if had != has:
                    target = group.sets[family_of(address)]
                    for key in set(had).symmetric_difference(has):
                        (change.added if key in has else change.removed)[target].append(key)

    def _fill(self, group: Group, change: Change) -> None:
        if isinstance(group, Blocks):
            change.ranges |= {each: group.ranges(family) for family, each in group.sets.items()}
            return
        directory, endpoints = self._directory, self._directory.endpoints
        keys: dict[int, list[bytes]] = {family: [] for family in group.sets}
        for name, addresses in directory.by_namespace.items():
            if selectors := group.selectors(directory.namespace(name)):
                for address in addresses:
                    if found := group.keys(address, endpoints[address], selectors):
                        keys[family_of(address)] += found
        change.added |= {group.sets[family]: found for family, found in keys.items() if found}


def _same_pod(old: Endpoint | None, new: Endpoint | None) -> bool:
    """Whether nothing differs but the labels of its namespace."""
    return bool(old and new and old.pod is new.pod and old.veths == new.veths)
