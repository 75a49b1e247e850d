"""Turns changes in the `ClusterIndex` into changes to the nftables table.

Only policies that select a pod of this node are compiled. The members of sets are not stored: the
old and the new endpoint of an address show whether it joins or leaves a set.
"""

from collections import Counter
from functools import cache

from ipamd.policy import chains
from ipamd.policy.api import DIRECTIONS, Direction, Namespace, Packed, Selector, family_of
from ipamd.policy.chains import CompiledChain
from ipamd.policy.groups import Blocks, Group
from ipamd.policy.index import ClusterIndex, Endpoint
from ipamd.policy.ruleset import CHAIN_OF, HAIRPINS, ISOLATED, OWN_SOURCES, VETHS, Change, veth_key

_Selectors = dict[Group, tuple[Selector, ...]]


class Compiler:
    """The first `advance` fills an empty table. Each later one returns the difference."""

    def __init__(self, index: ClusterIndex) -> None:
        self._index = index
        self._chains: dict[Direction, dict[Packed, CompiledChain]] = {d: {} for d in DIRECTIONS}
        self._groups: dict[str, Group] = {}
        self._users: Counter[str] = Counter()  # reference counts of chains and groups
        self._veths: Counter[str] = Counter()
        index.before = dict.fromkeys(index.endpoints)

    def isolated(self, direction: Direction) -> int:
        """How many of the node's pods are isolated in that direction."""
        endpoints = self._index.endpoints
        return len({endpoints[a].veths for a in self._chains[direction] if a in endpoints})

    @property
    def isolates_any(self) -> bool:
        return any(self._chains.values())

    def advance(self) -> Change:
        index, change = self._index, Change()
        before, index.before = index.before, {}
        namespaces, index.namespaces_to_compile = index.namespaces_to_compile, set()
        now = index.endpoints
        local = {at: old for at, old in before.items() if _veths(old) or _veths(now.get(at))}
        self._update_sources(local, change)
        existing = set(self._groups)
        self._assign_chains({*local, *index.local_addresses_in(namespaces)}, change)
        self._move_members([g for g in self._groups.values() if g.name in existing], before, change)
        for name, group in self._groups.items():
            if name not in existing:
                self._fill(group, change)
        return change

    def _update_sources(self, before: dict[Packed, Endpoint | None], change: Change) -> None:
        gained: Counter[str] = Counter()
        for address, endpoint in before.items():
            old, new = set(_veths(endpoint)), set(_veths(self._index.endpoints.get(address)))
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

    def _assign_chains(self, addresses: set[Packed], change: Change) -> None:
        index, replaced = self._index, []
        for address in addresses:
            endpoint, family = index.endpoints.get(address), family_of(address)
            for direction, by_address in self._chains.items():
                tiers = index.tiers(endpoint, direction) if endpoint and endpoint.veths else []
                old = by_address.get(address)
                new = chains.for_tiers(direction, tiers) if tiers else None
                if (old and old.chain.name) == (new and new.chain.name):
                    continue
                if old:
                    replaced.append(by_address.pop(address))
                    change.removed[CHAIN_OF[direction][family]].append(address)
                if new:
                    by_address[address] = new
                    self._acquire(new, change)
                    change.mapped[CHAIN_OF[direction][family]][address] = new.chain.name
                if not (old and new):
                    keys = change.added if new else change.removed
                    keys[ISOLATED[direction][family]].append(address)
        for compiled in replaced:  # last, so that a chain that is still needed is not recreated
            self._release(compiled, change)

    def _acquire(self, compiled: CompiledChain, change: Change) -> None:
        if self._count_user(compiled.chain.name, +1):
            for target in compiled.targets:
                self._acquire(target, change)
            for group in compiled.groups:
                if self._count_user(group.name, +1):
                    self._groups[group.name] = group
                    change.new_sets += group.sets.values()
            change.new_chains.append(compiled.chain)

    def _release(self, compiled: CompiledChain, change: Change) -> None:
        if self._count_user(compiled.chain.name, -1):
            change.old_chains.append(compiled.chain)
            for target in compiled.targets:
                self._release(target, change)
            for group in compiled.groups:
                if self._count_user(group.name, -1):
                    change.old_sets += self._groups.pop(group.name).sets.values()

    def _count_user(self, name: str, step: int) -> bool:
        """Changes a reference count. True if it was zero, or is zero now."""
        had = self._users.pop(name, 0)
        if had + step:
            self._users[name] = had + step
        return not (had and had + step)

    def _move_members(
        self, groups: list[Group], before: dict[Packed, Endpoint | None], change: Change
    ) -> None:
        @cache
        def selectors_in(namespace: Namespace) -> _Selectors:
            return {group: found for group in groups if (found := group.selectors(namespace))}

        @cache
        def groups_changed_by(old: Namespace, new: Namespace) -> list[Group]:
            return [g for g in groups if selectors_in(old).get(g) != selectors_in(new).get(g)]

        for address, old in before.items() if groups else ():
            new = self._index.endpoints.get(address)
            was = selectors_in(old.namespace) if old else {}
            now = selectors_in(new.namespace) if new else {}
            if old and new and old.pod is new.pod and old.veths == new.veths:
                # At most the labels of the pod's namespace have changed.
                affected = groups_changed_by(old.namespace, new.namespace)
            else:
                affected = list(was | now)
            for group in affected:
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
        index, endpoints = self._index, self._index.endpoints
        keys: dict[int, list[bytes]] = {family: [] for family in group.sets}
        for name, addresses in index.by_namespace.items():
            if selectors := group.selectors(index.namespace(name)):
                for address in addresses:
                    if found := group.keys(address, endpoints[address], selectors):
                        keys[family_of(address)] += found
        change.added |= {group.sets[family]: found for family, found in keys.items() if found}


def _veths(endpoint: Endpoint | None) -> tuple[str, ...]:
    return endpoint.veths if endpoint else ()
