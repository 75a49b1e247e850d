"""Turns changes in the `ClusterIndex` into changes to the nftables table.

Only policies that select a pod of this node are compiled. The members of sets are not stored: the
old and the new endpoint of an address show whether it joins or leaves a set.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

from ipamd.errors import KernelError
from ipamd.policy import needs
from ipamd.policy.api import DIRECTIONS, Direction, Namespace, Packed, Selector, family_of
from ipamd.policy.chains import ChainBuilder, CompiledChain, Logged
from ipamd.policy.groups import Blocks, Domain, Group, OwnerGroup
from ipamd.policy.index import ClusterIndex, Endpoint
from ipamd.policy.needs import Need
from ipamd.policy.reading import RESOLVERS_NAMESPACE
from ipamd.policy.ruleset import (
    CHAIN_OF,
    DNS_CLIENTS,
    HAIRPINS,
    ISOLATED,
    OWN_SOURCES,
    RESOLVERS,
    VETHS,
    Change,
    Set,
    veth_key,
)

_Selectors = dict[Group, tuple[Selector, ...]]


class Assignment(NamedTuple):
    """The rules of one local address in one direction."""

    compiled: CompiledChain
    needs: frozenset[Need]
    has_tiers: bool  # False if the chain only logs
    isolated: bool


class Compiler:
    """The first `advance` fills an empty table. Each later one returns the difference.

    A running pod keeps its rules until `is_loaded` says that the index has the peers of its new
    ones. With half of the peers, an Accept would cut some off, and a Deny would let some in.
    """

    def __init__(
        self,
        index: ClusterIndex,
        logged: Logged = "off",
        is_loaded: Callable[[Collection[Need]], bool] = lambda _: True,
        most_members: float = math.inf,
        previous: "Compiler | None" = None,
    ) -> None:
        """`previous` has the rules that the kernel has now, for the pods that must keep them."""
        self._previous = previous
        self.waiting: set[Packed] = set()  # the local addresses that keep older rules
        self._index = index
        self._builder = ChainBuilder(logged)
        self._logs_all = logged == "all"
        self._is_loaded = is_loaded
        self._most_members = most_members
        self._assigned: dict[Direction, dict[Packed, Assignment]] = {d: {} for d in DIRECTIONS}
        self._groups: dict[str, Group] = {}
        self._users: Counter[str] = Counter()  # reference counts of chains and groups
        self._veths: Counter[str] = Counter()
        self._owners: dict[str, Counter[tuple[Set, bytes]]] = {}  # by group: the owners of each key
        self._sizes: Counter[Set] = Counter()
        self._resolvers: set[Packed] = set()
        self._is_new = True
        index.before = dict.fromkeys(index.endpoints)

    def isolated(self, direction: Direction) -> int:
        """How many of the node's pods are isolated in that direction."""
        endpoints, assigned = self._index.endpoints, self._assigned[direction]
        found = (endpoints.get(address) for address, each in assigned.items() if each.isolated)
        return len({each.pod.uid or each.veths for each in found if each})

    @property
    def has_rules(self) -> bool:
        return any(self._assigned.values())

    def needs_of_waiting(self) -> set[Need]:
        """The needs of the old rules that the waiting pods still have."""
        kept = (each.get(address) for each in self._assigned.values() for address in self.waiting)
        return {need for each in kept if each for need in each.needs}

    def domains(self) -> dict[Packed, Mapping[str, Domain]]:
        """For each local address whose rules have domain names, these by pattern."""
        assigned = self._assigned["egress"].items()
        return {
            address: each.compiled.domains for address, each in assigned if each.compiled.domains
        }

    def advance(self) -> Change:
        """Raises KernelError if the sets would be too large. Make a new Compiler after that."""
        index, change = self._index, Change()
        before, index.before = index.before, {}
        namespaces, index.namespaces_to_compile = index.namespaces_to_compile, set()
        now = index.endpoints
        local = {at: old for at, old in before.items() if _veths(old) or _veths(now.get(at))}
        self._update_sources(local, change)
        existing = set(self._groups)
        started = {at for at, old in local.items() if _veths(old) != _veths(now.get(at))}
        affected = {*local, *self.waiting, *index.local_addresses_in(namespaces)}
        self._assign_chains(affected, started, change)
        kept = [group for group in self._groups.values() if group.name in existing]
        self._move_members(kept, before, change)
        self._move_owners(kept, change)
        self._count_members(change)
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

    def _assign_chains(self, addresses: set[Packed], started: set[Packed], change: Change) -> None:
        """The pods at `started` have no older rules to keep."""
        index, replaced = self._index, []
        self.waiting = set()
        for address in addresses:
            endpoint = index.endpoints.get(address)
            for direction, by_address in self._assigned.items():
                new = self._assignment(endpoint, direction) if endpoint and endpoint.veths else None
                old = by_address.get(address)
                is_same = (old and old.compiled.chain.name) == (new and new.compiled.chain.name)
                if new and not (is_same or address in started or self._is_loaded(new.needs)):
                    self.waiting.add(address)
                    continue
                if new and self._ran_before(endpoint) and not self._is_loaded(new.needs):
                    assert self._previous
                    self.waiting.add(address)
                    new = self._previous._assigned[direction].get(address)
                    is_same = new is None
                if new:
                    by_address[address] = new
                elif old:
                    del by_address[address]
                if not is_same:
                    replaced += [old.compiled] if old else []
                    self._remap(address, direction, old, new, change)
        for compiled in replaced:  # last, so that a chain that is still needed is not recreated
            self._release(compiled, change)
        self._previous = None

    def _ran_before(self, endpoint: Endpoint | None) -> bool:
        return bool(self._previous and self._previous._veths.keys() >= set(_veths(endpoint)))

    def _assignment(self, endpoint: Endpoint, direction: Direction) -> Assignment | None:
        tiers = self._index.tiers(endpoint, direction)
        if not (tiers or self._logs_all):
            return None
        isolated = any(tier.default == "deny" for tier in tiers)
        compiled = self._builder.for_tiers(direction, tiers)
        return Assignment(compiled, needs.of_tiers(tiers, direction), bool(tiers), isolated)

    def _remap(
        self,
        address: Packed,
        direction: Direction,
        old: Assignment | None,
        new: Assignment | None,
        change: Change,
    ) -> None:
        family = family_of(address)
        if old:
            change.removed[CHAIN_OF[direction][family]].append(address)
        if new:
            self._acquire(new.compiled, change)
            change.mapped[CHAIN_OF[direction][family]][address] = new.compiled.chain.name
        memberships = (
            (ISOLATED[direction], old and old.has_tiers, new and new.has_tiers),
            (DNS_CLIENTS, old and old.compiled.domains, new and new.compiled.domains),
        )
        for which, was_in, is_in in memberships:
            if bool(was_in) != bool(is_in):
                (change.added if is_in else change.removed)[which[family]].append(address)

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
                    self._owners.pop(group.name, None)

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

    def _move_owners(self, groups: list[Group], change: Change) -> None:
        index = self._index
        before, index.owners_before = index.owners_before, {}
        if self._is_new or any(name == RESOLVERS_NAMESPACE for name, _ in before):
            self._update_resolvers(change)
        self._is_new = False
        for group in groups if before else ():
            if not isinstance(group, OwnerGroup):
                continue
            gained: Counter[tuple[Set, bytes]] = Counter()
            for (name, key), (old, namespace) in before.items():
                if old:
                    gained.subtract(group.members(old, namespace))
                if new := index.owners.get(name, {}).get(key):
                    gained.update(group.members(new, index.namespace(name)))
            counts = self._owners[group.name]
            for member, step in gained.items():
                had = counts.pop(member, 0)
                if had + step:
                    counts[member] = had + step
                if bool(had) != bool(had + step):
                    (change.removed if had else change.added)[member[0]].append(member[1])

    def _update_resolvers(self, change: Change) -> None:
        services = self._index.owners.get(RESOLVERS_NAMESPACE, {}).values()
        wanted = {address for each in services if each.is_resolver for address in each.addresses}
        wanted.update(self._index.policies.dialect.resolvers)
        for address in wanted ^ self._resolvers:
            keys = change.added if address in wanted else change.removed
            keys[RESOLVERS[family_of(address)]].append(address)
        self._resolvers = wanted

    def _fill(self, group: Group, change: Change) -> None:
        if isinstance(group, Blocks):
            change.ranges |= {each: group.ranges(family) for family, each in group.sets.items()}
            return
        filled = Change()
        if isinstance(group, OwnerGroup):
            self._fill_with_owners(group, filled)
        else:
            self._fill_with_pods(group, filled)
        self._count_members(filled)
        change.added |= filled.added

    def _fill_with_pods(self, group: Group, change: Change) -> None:
        index = self._index
        keys: dict[int, list[bytes]] = {family: [] for family in group.sets}
        for name, endpoints in index.by_namespace.items():
            if selectors := group.selectors(index.namespace(name)):
                for address, endpoint in endpoints.items():
                    if found := group.keys(address, endpoint, selectors):
                        keys[family_of(address)] += found
        change.added |= {group.sets[family]: found for family, found in keys.items() if found}

    def _fill_with_owners(self, group: OwnerGroup, change: Change) -> None:
        self._owners[group.name] = counts = Counter[tuple[Set, bytes]]()
        for name, owners in self._index.owners.items():
            namespace = self._index.namespace(name)
            for owner in owners.values():
                counts.update(group.members(owner, namespace))
        for which, key in counts:
            change.added[which].append(key)

    def _count_members(self, change: Change) -> None:
        self._sizes.update({which: len(keys) for which, keys in change.added.items()})
        self._sizes.subtract({which: len(keys) for which, keys in change.removed.items()})
        for which in change.old_sets:
            del self._sizes[which]
        if change.added and self._sizes.total() > self._most_members:
            raise KernelError(
                f"the policies of this node's pods need sets of more than {self._most_members} "
                "members, so the last rules stay",
                "use narrower selectors or an ipBlock, or raise IPAMD_POLICY_MAX_PEERS and the "
                "daemon's memory limit",
            )


def _veths(endpoint: Endpoint | None) -> tuple[str, ...]:
    return endpoint.veths if endpoint else ()
