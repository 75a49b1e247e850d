"""Which objects of the cluster a pod's rules are made from, and the watches that supply them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ipamd.policy import dialects, kinds
from ipamd.policy.api import Direction, OwnerKind, Peer, Policy, PolicyRule, Selector, Term, Tier
from ipamd.policy.reading import RESOLVERS_NAMESPACE

MOST_WATCHES = 64
# A peer that spans more namespaces gets one watch of the whole cluster, filtered by labels.
MOST_NAMESPACES = 32

_NAME = re.compile(r"(?!(in|notin)$)[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
_PREFIX = re.compile(r"(?!.{254})[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_MOST_TERMS = _MOST_VALUES = 16


class Need(NamedTuple):
    kind: OwnerKind
    peer: Peer


class Scope(NamedTuple):
    """What one watch holds: all objects of a namespace, or all that have some labels."""

    kind: OwnerKind
    namespace: str = ""
    labels: Selector = ()

    def covers(self, other: "Scope") -> bool:
        if self.namespace or self.kind != other.kind:
            return self == other
        return all(term in other.labels for term in self.labels)


ALL_PODS = Need("pods", Peer((), ()))
ALL_SERVICES = Need("services", Peer((), ()))
RESOLVERS = Need("services", Peer(RESOLVERS_NAMESPACE, ()))
# If the API server does not give the Service range, all Services are watched to estimate it.
SERVICE_RANGE = Need("services", Peer("", ()))

_cache = WeakKeyDictionary[Policy, dict[Direction, frozenset[Need]]]()


def of_tiers(tiers: Iterable[Tier], direction: Direction) -> frozenset[Need]:
    found: set[Need] = set()
    for policy in (policy for tier in tiers for policy in tier.policies):
        cached = _cache.setdefault(policy, {})
        if direction not in cached:
            rules = policy.rules(direction) or ()
            cached[direction] = frozenset(n for r in rules for n in _of_rule(policy, r, direction))
        found |= cached[direction]
    return frozenset(found)


def scopes(need: Need, matching: Callable[[Selector], Collection[str]]) -> list[Scope]:
    """The narrowest scopes that hold all of a need. `matching` gives the names of namespaces."""
    namespaces = need.peer.namespaces
    if isinstance(namespaces, str):
        return [Scope(need.kind, namespaces) if namespaces else widest(need)]
    # A selector that asks for no label matches every new namespace, before it could be watched.
    if any(term.wanted for term in namespaces):
        names = matching(namespaces)
        if len(names) <= MOST_NAMESPACES:
            return [Scope(need.kind, name) for name in names]
    return [widest(need)]


@lru_cache(maxsize=1024)
def widest(need: Need) -> Scope:
    return Scope(need.kind, "", tuple(filter(_fits_a_query, need.peer.pods))[:_MOST_TERMS])


def plan(narrowest: dict[Need, list[Scope]]) -> set[Scope]:
    """At most MOST_WATCHES scopes that together hold every need."""
    found = _without_covered(narrowest)
    if len(found) > MOST_WATCHES:  # watch pods by their labels, and not by namespace
        wider = {need: [widest(need)] for need in narrowest if need.peer.pods}
        found = _without_covered(narrowest | wider)
    for kind in ("pods", "nodes", "services"):
        if len(found) > MOST_WATCHES and any(scope.kind == kind for scope in found):
            found = {scope for scope in found if scope.kind != kind} | {Scope(kind)}
    return found


def is_held(need: Need, narrowest: Iterable[Scope], held: Collection[Scope]) -> bool:
    whole = widest(need)
    return all(s in held for s in narrowest) or any(each.covers(whole) for each in held)


def _fits_a_query(term: Term) -> bool:
    """A custom resource can hold any text as a label. Leaving a term out only widens a watch."""
    prefix, slash, name = term.key.rpartition("/")
    if (slash and not _PREFIX.fullmatch(prefix)) or not _NAME.fullmatch(name):
        return False
    values = term.values
    return values is None or (0 < len(values) <= _MOST_VALUES and all(map(_NAME.fullmatch, values)))


def _without_covered(chosen: dict[Need, list[Scope]]) -> set[Scope]:
    wide = {scope for each in chosen.values() for scope in each if not scope.namespace}
    found: list[Scope] = []
    narrow: set[Scope] = set()
    for scope in sorted(wide, key=lambda scope: (len(scope.labels), repr(scope))):
        if not any(each.covers(scope) for each in found):
            found.append(scope)
    for need, its_scopes in chosen.items():
        whole = widest(need)
        if not any(each.covers(whole) for each in found):
            narrow.update(its_scopes)
    return narrow.union(found)


def _of_rule(policy: Policy, rule: PolicyRule, direction: Direction) -> Iterator[Need]:
    yield from (Need("pods", peer) for peer in rule.peers)
    yield from (Need("nodes", peer) for peer in rule.nodes)
    if rule.services:
        yield ALL_SERVICES
    if rule.domains:
        yield RESOLVERS
    if direction == "ingress":
        return
    has_named_port = any(port.name for port in rule.ports or ())
    if has_named_port and (rule.anyone or rule.blocks or rule.dialled_blocks):
        yield ALL_PODS  # any pod may be the destination, and has its own number for that port
    narrow = any(dialects.could_be_service_range(block.cidr) for block in rule.blocks)
    if narrow and policy.kind not in kinds.COMMUNITY:
        yield SERVICE_RANGE
