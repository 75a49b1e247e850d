"""Parses the kinds of policy that have no namespace into the one model of `api`.

A newer definition of a kind can have fields that this code does not know. A rule with such a field
fails closed, as the community's API asks: an Accept matches nothing, a Deny or a Pass denies all.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ipamd.policy import api, domains, kinds, reading
from ipamd.policy.api import Action, Block, Peer, Policy, PolicyRule, Port, Selector, TierName
from ipamd.policy.reading import Json
from ipamd.policy.tiers import only_denying

DENY_ALL = PolicyRule(True, (), (), None, "deny")

_ACTIONS: dict[str, Action] = {
    "Accept": "accept",
    "Allow": "accept",
    "Deny": "deny",
    "Pass": "pass",
}
_TIERS: dict[str, TierName] = {"Admin": "admin", "Baseline": "baseline"}
_FIXED_TIERS = {kinds.ADMIN: "Admin", kinds.BASELINE: "Baseline"}
# BaselineAdminNetworkPolicy has no priority. It comes after the highest that other kinds can have.
_LAST_PRIORITY = 1001


def policy(item: Json, kind: kinds.Kind) -> Policy:
    metadata, spec = item["metadata"], item["spec"]
    faults: list[str] = []
    ingress = _rules(spec.get("ingress") or (), "ingress", faults)
    egress = _rules(spec.get("egress") or (), "egress", faults)
    tier = _TIERS.get(_FIXED_TIERS.get(kind) or spec.get("tier", ""))
    priority = spec.get("priority", _LAST_PRIORITY if kind == kinds.BASELINE else 0)
    uid = metadata.get("uid", "")
    found = Policy(
        "", metadata["name"], (), ingress, egress, kind, uid, (), (), tier or "admin", priority
    )
    try:
        subject = _pods(spec.get("subject") or {})
        found = replace(found, namespaces=subject[0], pods=subject[1])
    except ValueError as fault:
        faults.append(f"its Deny and Pass rules deny for every pod, since in its subject {fault}")
        found = only_denying(found)
    if tier is None:
        faults.append("its Deny and Pass rules deny in the Admin tier, since its tier is unknown")
        found = only_denying(found)
    return replace(found, faults=tuple(faults))


def _rules(written: Collection[Json], direction: str, faults: list[str]) -> tuple[PolicyRule, ...]:
    found = []
    for number, rule in enumerate(written, 1):
        try:
            found.append(_rule(rule, "from" if direction == "ingress" else "to"))
        except ValueError as fault:
            accepts = _ACTIONS.get(rule.get("action", "")) == "accept"
            effect = "matches nothing" if accepts else "denies everything"
            faults.append(f"{direction} rule {number} {effect}, since {str(fault)[:200]}")
            found += [] if accepts else [DENY_ALL._replace(name=rule.get("name", ""))]
    return tuple(found)


def _rule(rule: Json, side: str) -> PolicyRule:
    """Raises ValueError if the rule cannot be enforced as it is written."""
    _only(rule, "name", "action", side, "ports", "protocols")
    if (action := _ACTIONS.get(rule.get("action", ""))) is None:
        raise ValueError("its action is unknown")
    peers, blocks, nodes, names = set(), [], set(), []
    for entry in rule.get(side) or [{}]:
        if side == "from" or not entry.keys() & {"networks", "nodes", "domainNames"}:
            peers.add(Peer(*_pods(entry)))
            continue
        _only(entry, "networks", "nodes", "domainNames")
        blocks += [Block(reading.network(text)) for text in entry.get("networks") or ()]
        names += domains.patterns(entry.get("domainNames") or ())
        if "nodes" in entry:
            nodes.add(Peer("", _selector(entry["nodes"])))
    if names and action != "accept":  # a pod that did not ask DNS would escape the rule
        raise ValueError("domainNames work only with Accept")
    entries = [*(rule.get("protocols") or ()), *(rule.get("ports") or ())]
    return PolicyRule(
        anyone=False,
        peers=tuple(sorted(peers, key=repr)),
        blocks=tuple(blocks),
        ports=tuple(port for entry in entries for port in _ports(entry)) or None,
        action=action,
        name=rule.get("name", ""),
        nodes=tuple(sorted(nodes, key=repr)),
        domains=tuple(dict.fromkeys(names)),
    )


def _pods(entry: Json) -> tuple[Selector, Selector]:
    """The selectors of namespaces and of pods, in a subject or a peer."""
    field, value = _one_of(entry, "namespaces", "pods")
    if field == "namespaces":
        return _selector(value), ()
    _only(value, "namespaceSelector", "podSelector")
    namespaces, pods = value.get("namespaceSelector") or {}, value.get("podSelector") or {}
    return _selector(namespaces), _selector(pods)


def _selector(written: Json) -> Selector:
    _only(written, "matchLabels", "matchExpressions")
    if reading.MATCHES_NOTHING in (found := reading.selector(written)):
        raise ValueError("a selector has an unknown operator")
    return found


def _ports(entry: Json) -> list[Port]:
    older, newer = ("portNumber", "portRange", "namedPort"), ("tcp", "udp", "sctp")
    field, value = _one_of(entry, *older, *newer, "destinationNamedPort")
    if field in ("namedPort", "destinationNamedPort"):
        if not value:
            raise ValueError("a named port is empty")
        return [Port(protocol, name=value) for protocol in api.PROTOCOLS.values()]
    if field in older:
        _only(value, "protocol", "port", "start", "end")
        return [_numbers(value.get("protocol", "TCP"), value.get("port"), value)]
    _only(value, "destinationPort")
    if "destinationPort" not in value:
        return [Port(api.PROTOCOLS[field.upper()])]
    _one_of(port := value["destinationPort"], "number", "range")
    return [_numbers(field.upper(), port.get("number"), port.get("range", {}))]


def _numbers(protocol: str, number: int | None, span: Json) -> Port:
    first, last = number or span.get("start", 0), number or span.get("end", 0)
    if protocol not in api.PROTOCOLS or not 0 < first <= last:
        raise ValueError("a port has an unknown protocol or no valid number")
    return Port(api.PROTOCOLS[protocol], first, last)


def _one_of(entry: Json, *known: str) -> tuple[str, Any]:
    _only(entry, *known)
    if len(entry) != 1:
        raise ValueError(f"an entry must have exactly one of {', '.join(known)}")
    return next(iter(entry.items()))


def _only(entry: Json, *known: str) -> None:
    if unknown := sorted(entry.keys() - known):
        raise ValueError(f"routed-eni does not know the field {unknown[0][:80]!r}")
