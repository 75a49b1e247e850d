"""A plain evaluator of policies, written from their documentation. It imports none of ours."""

from ipaddress import ip_address, ip_network
from typing import NamedTuple

EKS = "networking.k8s.aws/v1alpha1"


class Packet(NamedTuple):
    source: str
    destination: str
    protocol: str
    port: int
    dialled: tuple[str, int]  # the destination and port that the client gave


def matches(selector, thing):
    labels = thing["metadata"].get("labels", {})
    for key, value in selector.get("matchLabels", {}).items():
        if labels.get(key) != value:
            return False
    for expression in selector.get("matchExpressions", []):
        key, values = expression["key"], expression.get("values", [])
        holds = {
            "In": key in labels and labels[key] in values,
            "NotIn": key not in labels or labels[key] not in values,
            "Exists": key in labels,
            "DoesNotExist": key not in labels,
        }
        if not holds[expression["operator"]]:
            return False
    return True


def pod_at(cluster, address):
    for pod in cluster.pods.values():
        running = pod["status"]["phase"] == "Running" and not pod["spec"].get("hostNetwork")
        if running and {"ip": address} in pod["status"]["podIPs"]:
            return pod
    return None


def types_of(policy):
    if "policyTypes" in policy["spec"]:
        return policy["spec"]["policyTypes"]
    return ["Ingress", "Egress"] if policy["spec"].get("egress") else ["Ingress"]


def is_port(entry, target, protocol, port):
    if entry.get("protocol", "TCP") != protocol:
        return False
    if "port" not in entry:
        return True
    if isinstance(entry["port"], int):
        return entry["port"] <= port <= entry.get("endPort", entry["port"])
    wanted = {"name": entry["port"], "containerPort": port, "protocol": protocol}
    return target is not None and any(wanted in c["ports"] for c in target["spec"]["containers"])


def in_block(block, address):
    inside = [ip_address(address) in ip_network(c) for c in block.get("except", [])]
    return ip_address(address) in ip_network(block["cidr"]) and not any(inside)


def names_services(cluster, block):
    cidr = ip_network(block["cidr"])
    return any(cidr.version == r.version and cidr.subnet_of(r) for r in cluster.service_ranges)


def is_selected(cluster, home, peer, thing):
    namespace = thing["metadata"]["namespace"]
    if "namespaceSelector" in peer:
        if not matches(peer["namespaceSelector"], cluster.namespaces[namespace]):
            return False
    elif namespace != home:
        return False
    return matches(peer.get("podSelector", {}), thing)


def leads_to(offered, entry):
    """Whether a Service's port has the rule's port as its target."""
    target = offered["targetPort"]
    if isinstance(target, int):
        return is_port(entry, None, offered["protocol"], target)
    return (
        entry.get("protocol", "TCP") == offered["protocol"] and entry.get("port", target) == target
    )


def rule_matches(cluster, home, peers, ports, direction, packet, dialect):
    """`peers` and `ports` are in NetworkPolicy's form. `dialect` is None for the community's."""
    out = direction == "Egress"
    other = packet.destination if out else packet.source

    def on_port(address, port, target=None):
        target = target or pod_at(cluster, address)
        return not ports or any(is_port(entry, target, packet.protocol, port) for entry in ports)

    after, before = on_port(packet.destination, packet.port), on_port(*packet.dialled)

    def by_block(block):
        as_dialled = in_block(block, packet.dialled[0]) and before
        if out and dialect == "eks":
            return as_dialled
        is_service = out and dialect and names_services(cluster, block)
        return (in_block(block, other) and after) or (is_service and as_dialled)

    def by_host_network_pod(peer):
        return any(
            pod["spec"].get("hostNetwork")
            and {"ip": other} in pod["status"]["podIPs"]
            and is_selected(cluster, home, peer, pod)
            and (on_port(other, packet.port, pod) if out else after)
            for pod in cluster.pods.values()
        )

    def by_service(peer):
        for service in cluster.services.values():
            spec = service["spec"]
            as_pod = {"metadata": service["metadata"] | {"labels": spec["selector"]}}
            if packet.dialled[0] in spec["clusterIPs"] and is_selected(cluster, home, peer, as_pod):
                for offered in spec["ports"]:
                    if (offered["protocol"], offered["port"]) == (
                        packet.protocol,
                        packet.dialled[1],
                    ):
                        return not ports or any(leads_to(offered, entry) for entry in ports)
        return False

    def by_peer(peer):
        if "ipBlock" in peer:
            return by_block(peer["ipBlock"])
        if "nodes" in peer:
            nodes = (node for node in cluster.nodes.values() if matches(peer["nodes"], node))
            return after and any({"address": other} in n["status"]["addresses"] for n in nodes)
        if (pod := pod_at(cluster, other)) and is_selected(cluster, home, peer, pod) and after:
            return True
        return dialect == "eks" and (by_host_network_pod(peer) or (out and by_service(peer)))

    if not peers:
        return after or (out and dialect == "eks" and before)
    return any(map(by_peer, peers))


def as_peers(entry):
    """A cluster-wide policy's subject or peer, in NetworkPolicy's form."""
    if "namespaces" in entry:
        return [{"namespaceSelector": entry["namespaces"]}]
    if "pods" in entry:
        return [{"namespaceSelector": {}} | entry["pods"]]
    return [entry] if "nodes" in entry else [{"ipBlock": {"cidr": c}} for c in entry["networks"]]


def as_ports(entry):
    [(field, value)] = entry.items()
    if field in ("namedPort", "destinationNamedPort"):
        return [{"protocol": protocol, "port": value} for protocol in ("TCP", "UDP", "SCTP")]
    if field in ("tcp", "udp", "sctp"):
        port = value["destinationPort"]
        value = {"protocol": field.upper()} | port.get("range", {"port": port.get("number")})
    if "start" in value:
        return [value | {"port": value["start"], "endPort": value["end"]}]
    return [value]


def name_of(policy):
    group = ".networking.k8s.aws" if policy["apiVersion"] == EKS else ""
    return f"{policy['kind']}{group}/{policy['metadata']['name']}"


def tier_verdict(cluster, tier, pod, direction, packet, without_eks=False):
    """The action of the first rule that matches, and its policy."""
    found = []
    for policy in cluster.cluster_policies.values():
        spec, is_eks = policy["spec"], policy["apiVersion"] == EKS
        fixed = "Baseline" if policy["kind"].startswith("Baseline") else "Admin"
        if spec.get("tier", fixed) != tier or (is_eks and without_eks):
            continue
        if not is_selected(cluster, None, *as_peers(spec["subject"]), pod):
            continue
        for position, rule in enumerate(spec.get(direction.lower(), [])):
            peers = [p for entry in rule.get("from") or rule["to"] for p in as_peers(entry)]
            ports = [p for e in rule.get("ports", rule.get("protocols", [])) for p in as_ports(e)]
            dialect = ("eks" if cluster.eks else "kubernetes") if is_eks else None
            if rule_matches(cluster, None, peers, ports, direction, packet, dialect):
                action = rule["action"].replace("Allow", "Accept")
                # At one priority: EKS's Denies, then all policies by name, then EKS's Passes.
                rank = ["Deny", "Accept", "Pass"].index(action) if is_eks else 1
                order = spec.get("priority", 1001), rank, policy["metadata"]["name"], position
                found.append((order, action, name_of(policy)))
    return min(found)[1:] if found else ("Pass", None)


def side(cluster, direction, source, destination, protocol, port, dialled=None):
    """Whether that end lets the connection pass, and the policies that allow it."""
    packet = Packet(source, destination, protocol, port, dialled or (destination, port))
    pod = pod_at(cluster, destination if direction == "Ingress" else source)
    if pod is None:
        return True, set()
    action, name = tier_verdict(cluster, "Admin", pod, direction, packet)
    if action != "Pass":
        return action == "Accept", {name} if action == "Accept" else set()

    home, dialect = pod["metadata"]["namespace"], "eks" if cluster.eks else "kubernetes"
    selecting = [
        policy
        for policy in cluster.policies.values()
        if policy["metadata"]["namespace"] == home and matches(policy["spec"]["podSelector"], pod)
    ]
    if isolating := [policy for policy in selecting if direction in types_of(policy)]:
        allowing = {
            "/".join(filter(None, (policy.get("kind"), home, policy["metadata"]["name"])))
            for policy in isolating
            for rule in policy["spec"].get(direction.lower(), [])
            for peers in [rule.get("from" if direction == "Ingress" else "to")]
            if rule_matches(cluster, home, peers, rule.get("ports"), direction, packet, dialect)
        }
        return bool(allowing) or source == destination, allowing

    action, name = tier_verdict(cluster, "Baseline", pod, direction, packet, bool(selecting))
    if action != "Pass":
        return action == "Accept", {name} if action == "Accept" else set()
    is_closed = cluster.strict and not (cluster.eks and selecting)
    return not is_closed or source == destination, set()


def passes(cluster, node, source, destination, *more):
    """Whether that node lets it through. It judges only its own pods."""
    for direction, address in (("Egress", source), ("Ingress", destination)):
        pod = pod_at(cluster, address)
        if pod and pod["spec"]["nodeName"] == node:
            allowed, _ = side(cluster, direction, source, destination, *more)
            if not allowed:
                return False
    return True
