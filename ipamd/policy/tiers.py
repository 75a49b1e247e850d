"""Holds the policies of every kind, and puts those that select a pod into tiers, in order."""

from dataclasses import replace
from typing import NamedTuple

from ipamd.policy import dialects, kinds
from ipamd.policy.api import (
    DIRECTIONS,
    Action,
    Direction,
    Namespace,
    Policy,
    PolicyRule,
    Tier,
    TierName,
    Workload,
    selects,
)
from ipamd.policy.dialects import Dialect

_Key = tuple[kinds.Kind, str]

# In EKS's ClusterNetworkPolicy, this order counts at one priority, and a rule's position does not.
_EKS_ORDER: tuple[Action, ...] = ("deny", "accept", "pass")


class _Part(NamedTuple):
    """The rules of a cluster-wide policy that have one place in its tier."""

    place: tuple[int, int, str, kinds.Kind]
    policy: Policy
    denials: Policy  # for a pod that the policy may or may not select


class Policies:
    def __init__(self, strict: bool, dialect: Dialect) -> None:
        self.dialect = dialect
        self.revision = 0  # increases at each change
        self._strict = strict
        self._written: dict[tuple[str, _Key], Policy] = {}
        self._faulty: dict[tuple[str, _Key], Policy] = {}
        self._by_namespace: dict[str, dict[_Key, Policy]] = {}
        self._parts: dict[_Key, list[_Part]] = {}

    def __len__(self) -> int:
        return len(self._written)

    def put(self, old: Policy | None, new: Policy | None) -> None:
        self.revision += 1
        if old:
            key = old.kind, old.name
            del self._written[old.namespace, key]
            self._faulty.pop((old.namespace, key), None)
            if old.kind.namespaced:
                del self._by_namespace[old.namespace][key]
                if not self._by_namespace[old.namespace]:
                    del self._by_namespace[old.namespace]
            else:
                del self._parts[key]
        if new:
            key, meant = (new.kind, new.name), dialects.translate(new, self.dialect)
            self._written[new.namespace, key] = new
            if new.faults:
                self._faulty[new.namespace, key] = new
            if new.kind.namespaced:
                self._by_namespace.setdefault(new.namespace, {})[key] = meant
            else:
                self._parts[key] = _parts(meant)

    def translate_to(self, dialect: Dialect) -> None:
        self.dialect = dialect
        for policy in list(self._written.values()):
            self.put(policy, policy)

    def tiers(self, pod: Workload, namespace: Namespace, direction: Direction) -> list[Tier]:
        """A pod whose labels are not known is isolated by any policy that might select it."""
        own = self._by_namespace.get(namespace.name, {}).values()
        selecting = [policy for policy in own if selects(policy.pods, pod.labels)]
        isolating = [policy for policy in selecting if policy.rules(direction) is not None]
        found = self._cluster_tier("admin", pod, namespace, direction)
        if isolating or (pod.labels is None and any(p.rules(direction) is not None for p in own)):
            return [*found, Tier(sorted(isolating, key=str), "deny")]
        # On EKS, a NetworkPolicy of either direction takes the pod out of the later tiers.
        found += self._cluster_tier("baseline", pod, namespace, direction, bool(selecting))
        if self._strict and not (selecting and self.dialect.eks):
            found.append(Tier((), "deny", "default"))
        return found

    def faulty_for(self, pod: Workload, namespace: Namespace) -> list[Policy]:
        """The policies that select the pod, and cannot be enforced as they are written."""
        return [
            policy
            for policy in self._faulty.values()
            if policy.namespace in ("", namespace.name)
            and selects(policy.namespaces, namespace.labels)
            and selects(policy.pods, pod.labels)
        ]

    def _cluster_tier(
        self,
        name: TierName,
        pod: Workload,
        namespace: Namespace,
        direction: Direction,
        without_eks: bool = False,
    ) -> list[Tier]:
        """Empty if no policy of the tier applies."""
        found = []
        for parts in self._parts.values():
            for place, policy, denials in parts:
                if policy.tier != name or not policy.rules(direction):
                    continue
                if without_eks and policy.kind == kinds.EKS_CLUSTER:
                    continue
                tests = ((policy.namespaces, namespace.labels), (policy.pods, pod.labels))
                failed = [labels for chosen, labels in tests if not selects(chosen, labels)]
                if not failed:
                    found.append((place, policy))
                elif all(labels is None for labels in failed) and denials.rules(direction):
                    found.append((place, denials))
        found.sort(key=lambda each: each[0])
        return [Tier([policy for _, policy in found], "pass", name)] if found else []


def only_denying(policy: Policy) -> Policy:
    """The policy without its Accept rules, and with its Pass rules turned into Deny."""
    ingress, egress = (
        tuple(rule._replace(action="deny") for rule in rules or () if rule.action != "accept")
        for rules in (policy.ingress, policy.egress)
    )
    return replace(policy, ingress=ingress, egress=egress)


def _parts(policy: Policy) -> list[_Part]:
    def part(rank: int, rules: Policy) -> _Part:
        return _Part((policy.priority, rank, policy.name, policy.kind), rules, only_denying(rules))

    def having(action: Action, direction: Direction) -> tuple[PolicyRule, ...]:
        return tuple(rule for rule in policy.rules(direction) or () if rule.action == action)

    if policy.kind != kinds.EKS_CLUSTER:
        return [part(_EKS_ORDER.index("accept"), policy)]
    return [
        part(
            rank,
            replace(policy, ingress=having(action, "ingress"), egress=having(action, "egress")),
        )
        for rank, action in enumerate(_EKS_ORDER)
        if any(having(action, direction) for direction in DIRECTIONS)
    ]
