"""Watches the policies of every kind, and the definitions that say which kinds exist.

An object that cannot be read never allows more than it would if it could be read.
"""

import contextlib
from dataclasses import replace
from functools import partial

from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.errors import ApiError
from ipamd.kube.watch import Key, Watch
from ipamd.policy import cluster_reading, kinds, reading
from ipamd.policy.api import LAST_PORT, Policy
from ipamd.policy.kinds import Kind

_UNREADABLE = ("it has an unexpected form, so it allows nothing and denies all that it might",)

_PORT = range(1, LAST_PORT + 1)
_SELECTOR = {
    "matchLabels": shapes.STRINGS,
    "matchExpressions": [{"key": str, "operator": str, "values": [str]}],
}
_PEER = {
    "podSelector": _SELECTOR,
    "namespaceSelector": _SELECTOR,
    "ipBlock": {"cidr": str, "except": [str]},
    "domainNames": [str],
}
_RULE = {
    "from": [_PEER],
    "to": [_PEER],
    "ports": [{"protocol": str, "port": (_PORT, str), "endPort": _PORT}],
}
_SCOPE = {"podSelector": _SELECTOR, "policyTypes": [str]}
_POLICY = {"spec": _SCOPE | {"ingress": [_RULE], "egress": [_RULE]}}

_PODS = {
    "namespaces": _SELECTOR,
    "pods": {"namespaceSelector": _SELECTOR, "podSelector": _SELECTOR},
}
_CLUSTER_PEER = _PODS | {"networks": [str], "nodes": _SELECTOR, "domainNames": [str]}
_NUMBERS = {"protocol": str, "port": _PORT, "start": _PORT, "end": _PORT}
_PROTOCOL = {"destinationPort": {"number": _PORT, "range": _NUMBERS}}
_CLUSTER_PORT = {
    **dict.fromkeys(("portNumber", "portRange"), _NUMBERS),
    **dict.fromkeys(("tcp", "udp", "sctp"), _PROTOCOL),
    **dict.fromkeys(("namedPort", "destinationNamedPort"), str),
}
_CLUSTER_RULE = {
    "name": str,
    "action": str,
    "from": [_CLUSTER_PEER],
    "to": [_CLUSTER_PEER],
    "ports": [_CLUSTER_PORT],
    "protocols": [_CLUSTER_PORT],
}
_CLUSTER_SCOPE = {"tier": str, "priority": int, "subject": _PODS}
_CLUSTER_POLICY = {"spec": _CLUSTER_SCOPE | {"ingress": [_CLUSTER_RULE], "egress": [_CLUSTER_RULE]}}
_DEFINITION = {
    "spec": {"versions": [{"name": str, "served": bool}]},
    "status": {"conditions": [{"type": str, "status": str}]},
}


def watch(client: Client, kind: Kind = kinds.NETWORK_POLICY, version: str = "") -> Watch[Policy]:
    read, close = (_policy, _deny_all) if kind.namespaced else (_cluster_policy, _cluster_deny_all)
    return Watch(
        client,
        Resource(kind.plural, f"/apis/{kind.group}/{version or kind.version}"),
        partial(read, kind),
        substitute=partial(close, kind),
        namespaced=kind.namespaced,
        paged=True,
        optional=kind in kinds.CUSTOM,
    )


def watch_definition(client: Client, kind: Kind) -> Watch[str]:
    """Holds the version in which to read that kind, while the API server serves one."""

    def reduce(definition: Json) -> str | None:
        shapes.check(definition, _DEFINITION)
        conditions = definition.get("status", {}).get("conditions", ())
        if not any((c["type"], c["status"]) == ("Established", "True") for c in conditions):
            return None
        served = [each["name"] for each in definition["spec"]["versions"] if each["served"]]
        return kind.version if kind.version in served else next(iter(served), None)

    return Watch(
        client,
        Resource("customresourcedefinitions", "/apis/apiextensions.k8s.io/v1"),
        reduce,
        substitute=lambda _, __, known: known or kind.version,
        fields=f"metadata.name={kind.plural}.{kind.group}",
    )


async def is_served(client: Client, kind: Kind) -> bool:
    """Asks the discovery API, which needs no rights. Raises ApiError."""
    group = Resource(kind.version, f"/apis/{kind.group}")
    try:
        found = await client.call("get", group)
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    with client.parsing(group):
        return any(each["name"] == kind.plural for each in found["resources"])


def _policy(kind: Kind, item: Json) -> Policy:
    shapes.check(item, _POLICY)
    if "spec" not in item:
        raise KeyError("spec")
    policy = reading.policy(item, kind)
    rules = (*(policy.ingress or ()), *(policy.egress or ()))
    if any(port.last < port.first for rule in rules for port in rule.ports or ()):
        raise ValueError("an endPort is below its port")
    return policy


def _cluster_policy(kind: Kind, item: Json) -> Policy:
    shapes.check(item, _CLUSTER_POLICY)
    return cluster_reading.policy(item, kind)


def _deny_all(kind: Kind, key: Key, item: Json, _: Policy | None) -> Policy:
    """It allows nothing, and isolates every pod that the unreadable policy might select."""
    both = ["Ingress", "Egress"]
    metadata = {"namespace": key[0], "name": key[1]}
    found = reading.policy({"metadata": metadata, "spec": {"policyTypes": both}}, kind)
    with contextlib.suppress(*shapes.FAULTS):
        shapes.check(spec := item["spec"], _SCOPE)
        scope = {"podSelector": spec["podSelector"], "policyTypes": spec.get("policyTypes") or both}
        found = reading.policy({"metadata": metadata, "spec": scope}, kind)
    return replace(found, faults=_UNREADABLE)


def _cluster_deny_all(kind: Kind, key: Key, item: Json, _: Policy | None) -> Policy:
    """It denies everything to every pod that the unreadable policy might select."""
    denial = (cluster_reading.DENY_ALL,)
    found = Policy("", key[1], (), denial, denial, kind, tier="admin")
    with contextlib.suppress(*shapes.FAULTS):
        shapes.check(spec := item["spec"], _CLUSTER_SCOPE)
        scope = {name: spec[name] for name in _CLUSTER_SCOPE if name in spec}
        ingress, egress = (denial if way in spec else () for way in ("ingress", "egress"))
        readable = cluster_reading.policy({"metadata": {"name": key[1]}, "spec": scope}, kind)
        found = replace(readable, ingress=ingress, egress=egress)
    return replace(found, faults=_UNREADABLE)
