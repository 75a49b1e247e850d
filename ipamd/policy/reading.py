"""Parses the API server's JSON into the types of `api`. An unknown value allows nothing."""

import re
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any, TypeVar

from ipamd.policy import api
from ipamd.policy.api import Block, Peer, Policy, PolicyRule, Port, Selector, Term, Workload

Json = dict[str, Any]
T = TypeVar("T")

_MATCHES_NOTHING = Term("", (), True)
# Kubernetes reads 010.0.0.0/8 as 10.0.0.0/8.
_LEADING_ZEROS = re.compile(r"(?<![^./])0+(?=\d)")


def policy(item: Json) -> Policy:
    namespace, spec = item["metadata"]["namespace"], item.get("spec") or {}
    types = spec.get("policyTypes") or ["Ingress", *["Egress"] * bool(spec.get("egress"))]

    def rules(direction: str, side: str) -> tuple[PolicyRule, ...] | None:
        if direction.capitalize() not in types:
            return None
        return tuple(_rule(namespace, rule, side) for rule in spec.get(direction) or ())

    return Policy(
        _intern(namespace),
        item["metadata"]["name"],
        _selector(spec.get("podSelector")),
        rules("ingress", "from"),
        rules("egress", "to"),
    )


def workload(item: Json, node: str, annotation: str = "") -> Workload | None:
    """`annotation` is the key under which a pod's addresses appear before its status has them."""
    metadata, spec, status = item["metadata"], item["spec"], item.get("status") or {}
    if spec.get("hostNetwork") or status.get("phase") in ("Succeeded", "Failed"):
        return None
    annotations = metadata.get("annotations") or {}
    texts = [entry.get("ip", "") for entry in status.get("podIPs") or ()]
    reported = _addresses(texts or [status.get("podIP", "")])
    from_annotation = () if reported else _addresses(annotations.get(annotation, "").split(",")[:2])
    sidecars = [c for c in spec.get("initContainers") or () if c.get("restartPolicy") == "Always"]
    ports = {
        Port(protocol, port["containerPort"], port["containerPort"], port["name"])
        for container in (*spec.get("containers", ()), *sidecars)
        for port in container.get("ports") or ()
        if port.get("name") and (protocol := api.PROTOCOLS.get(port.get("protocol", "TCP")))
    }
    return Workload(
        _intern(metadata["namespace"]),
        metadata["name"],
        metadata["uid"],
        labels(item),
        reported or from_annotation,
        _intern(tuple(sorted(ports))),
        spec.get("nodeName") == node,
        bool(from_annotation),
        "deletionTimestamp" in metadata,
        _intern(metadata.get("creationTimestamp", "")),
        annotations.get("kubernetes.io/config.mirror", ""),
    )


def labels(item: Json) -> api.Labels:
    found = item["metadata"].get("labels") or {}
    return {_intern(key): _intern(value) for key, value in found.items()}


def _intern(value: T) -> T:
    """Shares one copy of a repeated value. From Python 3.12, sys.intern would never free it."""
    copy: T = _first_copy(value)
    return copy


@lru_cache(maxsize=4096)
def _first_copy(value: Any) -> Any:
    return value


def _rule(namespace: str, rule: Json, side: str) -> PolicyRule:
    peers, blocks = set(), []
    for entry in rule.get(side) or ():
        pods, namespaces = entry.get("podSelector"), entry.get("namespaceSelector")
        if entry.get("ipBlock"):
            blocks += _block(entry["ipBlock"])
        elif namespaces is not None:
            peers.add(Peer(_selector(namespaces), _selector(pods)))
        elif pods is not None:
            peers.add(Peer(namespace, _selector(pods)))
    ports = tuple(filter(None, map(_port, rule["ports"]))) if rule.get("ports") else None
    return PolicyRule(not rule.get(side), tuple(sorted(peers, key=repr)), tuple(blocks), ports)


def _selector(selector: Json | None) -> Selector:
    selector = selector or {}
    equal = (selector.get("matchLabels") or {}).items()
    terms = {Term(_intern(key), (value,), True) for key, value in equal}
    for expression in selector.get("matchExpressions") or ():
        key, operator = _intern(expression["key"]), expression["operator"]
        if operator in ("In", "NotIn"):
            terms.add(Term(key, tuple(sorted(expression.get("values") or ())), operator == "In"))
        elif operator in ("Exists", "DoesNotExist"):
            terms.add(Term(key, None, operator == "Exists"))
        else:
            terms.add(_MATCHES_NOTHING)
    return _intern(tuple(sorted(terms, key=repr)))


def _port(entry: Json) -> Port | None:
    protocol, port = api.PROTOCOLS.get(entry.get("protocol") or "TCP"), entry.get("port")
    if protocol is None:
        return None
    if port is None:
        return Port(protocol)
    if isinstance(port, str):
        return Port(protocol, name=port)
    return Port(protocol, port, entry.get("endPort") or port)


def _block(block: Json) -> list[Block]:
    try:
        cidr, *exceptions = map(_network, (block["cidr"], *(block.get("except") or ())))
    except ValueError:
        return []
    return [Block(cidr, tuple(each for each in exceptions if each.version == cidr.version))]


def _network(text: str) -> IPv4Network | IPv6Network:
    """To Kubernetes, ::ffff:10.0.0.0/104 is 10.0.0.0/8."""
    network = ip_network(_LEADING_ZEROS.sub("", text), strict=False)
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def _addresses(texts: Iterable[str]) -> tuple[api.Packed, ...]:
    try:
        return tuple(dict.fromkeys(ip_address(text).packed for text in texts if text))
    except ValueError:
        return ()
