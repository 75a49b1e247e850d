"""A plain evaluator of NetworkPolicy, written from its documentation. It imports none of ours."""

from ipaddress import ip_address, ip_network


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


def is_peer(cluster, policy, peer, address):
    if "ipBlock" in peer:
        block = peer["ipBlock"]
        inside = [ip_address(address) in ip_network(c) for c in block.get("except", [])]
        return ip_address(address) in ip_network(block["cidr"]) and not any(inside)
    pod = pod_at(cluster, address)
    if pod is None:
        return False
    namespace = pod["metadata"]["namespace"]
    if "namespaceSelector" in peer:
        if not matches(peer["namespaceSelector"], cluster.namespaces[namespace]):
            return False
    elif namespace != policy["metadata"]["namespace"]:
        return False
    return matches(peer.get("podSelector", {}), pod)


def is_port(entry, target, protocol, port):
    if entry.get("protocol", "TCP") != protocol:
        return False
    if "port" not in entry:
        return True
    if isinstance(entry["port"], int):
        return entry["port"] <= port <= entry.get("endPort", entry["port"])
    wanted = {"name": entry["port"], "containerPort": port, "protocol": protocol}
    return target is not None and any(wanted in c["ports"] for c in target["spec"]["containers"])


def side(cluster, direction, source, destination, protocol, port):
    """Whether that end lets the connection pass, and the policies that allow it."""
    own, other = (destination, source) if direction == "Ingress" else (source, destination)
    pod = pod_at(cluster, own)
    if pod is None or source == destination:
        return True, set()
    isolated, allowing = cluster.strict, set()
    for policy in cluster.policies.values():
        if policy["metadata"]["namespace"] != pod["metadata"]["namespace"]:
            continue
        if direction not in types_of(policy) or not matches(policy["spec"]["podSelector"], pod):
            continue
        isolated = True
        for rule in policy["spec"].get(direction.lower(), []):
            peers = rule.get("from" if direction == "Ingress" else "to")
            if peers and not any(is_peer(cluster, policy, peer, other) for peer in peers):
                continue
            ports, target = rule.get("ports"), pod_at(cluster, destination)
            if ports and not any(is_port(entry, target, protocol, port) for entry in ports):
                continue
            allowing.add("{namespace}/{name}".format(**policy["metadata"]))
    return bool(allowing) or not isolated, allowing


def passes(cluster, node, source, destination, protocol, port):
    """Whether that node lets it through. It judges only its own pods."""
    for direction, address in (("Egress", source), ("Ingress", destination)):
        pod = pod_at(cluster, address)
        if pod and pod["spec"]["nodeName"] == node:
            allowed, _ = side(cluster, direction, source, destination, protocol, port)
            if not allowed:
                return False
    return True
