"""Parses the API server's JSON into the types of `api`. An unknown value allows nothing.

`cluster_reading` parses the kinds of policy that have no namespace.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any, TypeVar

from ipamd.policy import api, domains, kinds
from ipamd.policy.api import (
    AddressOwner,
    Block,
    OfferedPort,
    Peer,
    Policy,
    PolicyRule,
    Port,
    Selector,
    Term,
    Workload,
)

Json = dict[str, Any]
T = TypeVar("T")

MATCHES_NOTHING = Term("", (), True)
RESOLVERS_NAMESPACE = "kube-system"

# Kubernetes reads 010.0.0.0/8 as 10.0.0.0/8.
_LEADING_ZEROS = re.compile(r"(?<![^./])0+(?=\d)")


def policy(item: Json, kind: kinds.Kind = kinds.NETWORK_POLICY) -> Policy:
    namespace, spec = item["metadata"]["namespace"], item.get("spec") or {}
    types = spec.get("policyTypes") or ["Ingress", *["Egress"] * bool(spec.get("egress"))]
    faults: list[str] = []

    def rules(direction: str, side: str) -> tuple[PolicyRule, ...] | None:
        if direction.capitalize() not in types:
            return None
        return tuple(_rule(namespace, rule, side, faults) for rule in spec.get(direction) or ())

    return Policy(
        _intern(namespace),
        item["metadata"]["name"],
        selector(spec.get("podSelector")),
        rules("ingress", "from"),
        rules("egress", "to"),
        kind,
        item["metadata"].get("uid", ""),
        tuple(dict.fromkeys(faults)),
    )


def workload(item: Json, node: str, annotation: str = "") -> Workload | None:
    """`annotation` is the key under which a pod's addresses appear before its status has them."""
    metadata, spec = item["metadata"], item["spec"]
    if spec.get("hostNetwork") or has_finished(item):
        return None
    annotations = metadata.get("annotations") or {}
    reported = _reported_addresses(item)
    from_annotation = () if reported else _addresses(annotations.get(annotation, "").split(",")[:2])
    return Workload(
        _intern(metadata["namespace"]),
        _intern(metadata["name"]),  # a StatefulSet's pod also has it as a label
        metadata["uid"],
        labels(item),
        reported or from_annotation,
        _named_ports(spec),
        spec.get("nodeName") == node,
        bool(from_annotation),
        "deletionTimestamp" in metadata,
        _intern(metadata.get("creationTimestamp", "")),
        annotations.get("kubernetes.io/config.mirror", ""),
    )


def has_finished(pod: Json) -> bool:
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def host_network_pod(item: Json) -> AddressOwner | None:
    if not item["spec"].get("hostNetwork") or has_finished(item):
        return None
    ports = tuple(OfferedPort(p.protocol, p.first, p.name) for p in _named_ports(item["spec"]))
    namespace, name = _intern(item["metadata"]["namespace"]), item["metadata"]["name"]
    addresses = _reported_addresses(item)
    return AddressOwner("pods", namespace, name, labels(item), addresses, _intern(ports))


def service(item: Json) -> AddressOwner | None:
    """None for a Service that has no cluster IP."""
    metadata, spec = item["metadata"], item["spec"]
    if not (addresses := _addresses(spec.get("clusterIPs") or [spec.get("clusterIP", "")])):
        return None
    ports = tuple(
        OfferedPort(protocol, port["port"], port.get("targetPort") or port["port"])
        for port in spec.get("ports") or ()
        if (protocol := api.PROTOCOLS.get(port.get("protocol", "TCP")))
    )
    namespace, name = _intern(metadata["namespace"]), metadata["name"]
    is_dns = namespace == RESOLVERS_NAMESPACE and "kube-dns" in (name, labels(item).get("k8s-app"))
    chosen = _shared_labels(tuple((spec.get("selector") or {}).items()))
    return AddressOwner("services", namespace, name, chosen, addresses, _intern(ports), is_dns)


def node(item: Json) -> AddressOwner:
    entries = (item.get("status") or {}).get("addresses") or ()  # some of them are host names
    addresses = dict.fromkeys(a for entry in entries for a in _addresses([entry["address"]]))
    return AddressOwner("nodes", "", item["metadata"]["name"], labels(item), tuple(addresses))


def labels(item: Json) -> api.Labels:
    return _shared_labels(tuple((item["metadata"].get("labels") or {}).items()))


@lru_cache(maxsize=256)
def _shared_labels(pairs: tuple[tuple[str, str], ...]) -> api.Labels:
    """The pods of a Deployment have equal labels, and so share one dictionary."""
    return {_intern(key): _intern(value) for key, value in pairs}


def _reported_addresses(pod: Json) -> tuple[api.Packed, ...]:
    status = pod.get("status") or {}
    texts = [entry.get("ip", "") for entry in status.get("podIPs") or ()]
    return _addresses(texts or [status.get("podIP", "")])


def _named_ports(spec: Json) -> tuple[Port, ...]:
    sidecars = [c for c in spec.get("initContainers") or () if c.get("restartPolicy") == "Always"]
    ports = {
        Port(protocol, port["containerPort"], port["containerPort"], port["name"])
        for container in (*spec.get("containers", ()), *sidecars)
        for port in container.get("ports") or ()
        if port.get("name") and (protocol := api.PROTOCOLS.get(port.get("protocol", "TCP")))
    }
    return _intern(tuple(sorted(ports)))


def _intern(value: T) -> T:
    """Shares one copy of a repeated value. From Python 3.12, sys.intern would never free it."""
    copy: T = _first_copy(value)
    return copy


@lru_cache(maxsize=4096)
def _first_copy(value: Any) -> Any:
    return value


def _rule(namespace: str, rule: Json, side: str, faults: list[str]) -> PolicyRule:
    peers, blocks, names = set(), [], []
    for entry in rule.get(side) or ():
        pods, namespaces = entry.get("podSelector"), entry.get("namespaceSelector")
        try:
            if entry.get("ipBlock"):
                blocks.append(_block(entry["ipBlock"]))
            elif namespaces is not None:
                peers.add(Peer(selector(namespaces), selector(pods)))
            elif pods is not None:
                peers.add(Peer(namespace, selector(pods)))
            elif entry.get("domainNames") and side == "to":
                names += domains.patterns(entry["domainNames"])
            else:
                raise ValueError("it has no field that routed-eni knows")
        except ValueError as fault:
            faults.append(f"a peer allows nothing, since {str(fault)[:200]}")
    ports = tuple(filter(None, map(_port, rule["ports"]))) if rule.get("ports") else None
    chosen, patterns = tuple(sorted(peers, key=repr)), tuple(dict.fromkeys(names))
    return PolicyRule(not rule.get(side), chosen, tuple(blocks), ports, domains=patterns)


def selector(given: Json | None) -> Selector:
    given = given or {}
    equal = (given.get("matchLabels") or {}).items()
    terms = {Term(_intern(key), (value,), True) for key, value in equal}
    for expression in given.get("matchExpressions") or ():
        key, operator = _intern(expression["key"]), expression["operator"]
        if operator in ("In", "NotIn"):
            terms.add(Term(key, tuple(sorted(expression.get("values") or ())), operator == "In"))
        elif operator in ("Exists", "DoesNotExist"):
            terms.add(Term(key, None, operator == "Exists"))
        else:
            terms.add(MATCHES_NOTHING)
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


def _block(block: Json) -> Block:
    cidr, *exceptions = map(network, (block["cidr"], *(block.get("except") or ())))
    return Block(cidr, tuple(each for each in exceptions if each.version == cidr.version))


def network(text: str) -> api.Network:
    """To Kubernetes, ::ffff:10.0.0.0/104 is 10.0.0.0/8. Raises ValueError."""
    found = ip_network(_LEADING_ZEROS.sub("", text), strict=False)
    if isinstance(found, IPv6Network) and (mapped := found.network_address.ipv4_mapped):
        return IPv4Network((mapped, found.prefixlen - 96))
    return found


def _addresses(texts: Iterable[str]) -> tuple[api.Packed, ...]:
    try:
        return tuple(dict.fromkeys(ip_address(text).packed for text in texts if text))
    except ValueError:
        return ()
