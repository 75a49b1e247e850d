"""A random cluster with every kind of policy, and with Services and Nodes, in either dialect."""

from ipaddress import ip_network

from ipamd.policy import cluster_reading, kinds, reading
from ipamd.policy.dialects import Dialect
from tests.policy.clusters import (
    CIDRS,
    LOCAL_SLOTS,
    NAMESPACES,
    OUTSIDE,
    PORTS,
    PROTOCOLS,
    SLOTS,
    RandomCluster,
)

SERVICE_RANGES = ("172.20.0.0/24", "fd00:20::/120")
# Each Service's cluster IPs, and the addresses that they lead to.
SERVICES = {
    (f"172.20.0.{number}", f"fd00:20::{number}"): behind
    for number, behind in enumerate((SLOTS[0], SLOTS[4], OUTSIDE[0]), 1)
}
TARGETS = {80: 81, 443: 82, 81: 80}  # of their ports

_CIDRS = [*CIDRS, *SERVICE_RANGES, "172.20.0.2/31", "172.16.0.0/12", "fd00:20::1/128", "fd00::/8"]
_KINDS = {"c": kinds.CLUSTER, "a": kinds.ADMIN, "b": kinds.BASELINE, "e": kinds.EKS_CLUSTER}


class TieredCluster(RandomCluster):
    def __init__(self, random):
        ranges = tuple(map(ip_network, SERVICE_RANGES))
        super().__init__(random, Dialect(random.random() < 0.5, ranges))
        for number in range(3):
            self._write_service(number)
            self._write_node(number)
        for _ in range(random.randint(0, 6)):
            self._write_cluster_policy()

    def change(self):
        super().change()
        steps = [
            self._write_cluster_policy,
            self._remove_cluster_policy,
            self._remove_policy,
            lambda: self._write_service(self._random.randrange(3)),
            lambda: self._write_node(self._random.randrange(3)),
        ]
        for step in self._random.choices(steps, weights=[3, 1, 1, 2, 2], k=2):
            step()

    def connections(self, count):
        """Each also has the address and port of the Service on its way, or None."""
        random = self._random
        local = [SLOTS[slot] for slot in LOCAL_SLOTS if slot in self.pods]
        for source, *rest in super().connections(count):
            service, behind = random.choice(list(SERVICES.items()))
            if random.random() < 0.5 or (behind == SLOTS[0] and behind not in local):
                yield source, *rest, None
                continue
            family, (port, target) = random.randrange(2), random.choice(list(TARGETS.items()))
            ends = random.choice(local)[family], behind[family]
            yield *ends, rest[1], target, (service[family], port)

    def _write_policy(self):
        super()._write_policy()
        key = self._random.choice(list(self.policies))
        if self._random.random() < 0.3:
            self.policies[key]["kind"] = (kind := kinds.EKS_APPLICATION).name
            self._tell(self.index.put_policy, key, reading.policy(self.policies[key], kind))

    def _write_cluster_policy(self):
        random = self._random
        letter = random.choice("ccabee")
        kind = _KINDS[letter]
        name = "default" if kind == kinds.BASELINE else random.choice("12") + letter
        spec = {"subject": self._pods() if random.random() < 0.6 else {"namespaces": {}}}
        if kind != kinds.BASELINE:
            spec["priority"] = random.choice([0, 7, 7, 1000])
        if kind in (kinds.CLUSTER, kinds.EKS_CLUSTER):
            spec["tier"] = random.choice(["Admin", "Baseline"])
        for direction, side in (("ingress", "from"), ("egress", "to")):
            spec[direction] = [self._cluster_rule(kind, side) for _ in range(random.randint(0, 4))]
        self.cluster_policies[name] = policy = {
            "apiVersion": f"{kind.group}/{kind.version}",
            "kind": kind.name,
            "metadata": {"name": name},
            "spec": spec,
        }
        read = cluster_reading.policy(policy, kind)
        assert not read.faults
        self._tell(self.index.put_policy, name, read)

    def _remove_cluster_policy(self):
        if self.cluster_policies:
            del self.cluster_policies[name := self._random.choice(list(self.cluster_policies))]
            self._tell(self.index.put_policy, name, None)

    def _write_service(self, number):
        random = self._random
        ports = [
            {"protocol": protocol, "port": port, "targetPort": random.choice([target, "web"])}
            for port, target in TARGETS.items()
            for protocol in random.sample(PROTOCOLS, 2)
        ]
        addresses = list(list(SERVICES)[number])
        self.services[number] = service = {
            "metadata": {"namespace": random.choice(NAMESPACES), "name": f"s{number}"},
            "spec": {"clusterIPs": addresses, "selector": self._labels(), "ports": ports},
        }
        self._tell(self.index.put_owner, ("service", number), reading.service(service))

    def _write_node(self, number):
        """Two Nodes can report one address."""
        addresses = [*self._random.choice([*OUTSIDE, SLOTS[7]]), "a.host.name"]
        self.nodes[number] = node = {
            "metadata": {"name": f"n{number}", "labels": self._labels()},
            "status": {"addresses": [{"address": address} for address in addresses]},
        }
        self._tell(self.index.put_owner, ("node", number), reading.node(node))

    def _peer(self):
        return super()._peer(_CIDRS)

    def _pods(self):
        pods = {"podSelector": self._selector()}
        both = pods | {"namespaceSelector": self._selector()}
        return self._random.choice(
            [{"namespaces": self._selector()}, {"pods": pods}, {"pods": both}]
        )

    def _cluster_rule(self, kind, side):
        random = self._random
        accept = "Allow" if kind in (kinds.ADMIN, kinds.BASELINE) else "Accept"
        peers = [self._pods(), self._pods()]
        if side == "to":
            peers.append({"networks": random.sample(_CIDRS, 3)})
            peers += [{"nodes": self._selector()}] * (kind != kinds.EKS_CLUSTER)
        rule = {
            "action": random.choice([accept, "Deny", *["Pass"] * (kind != kinds.BASELINE)]),
            "name": random.choice(["", "", "named"]),
            side: random.sample(peers, random.randint(1, 2)),
        }
        if random.random() < 0.5:
            field = "protocols" if kind == kinds.CLUSTER else "ports"
            rule[field] = [self._cluster_port(field) for _ in range(random.randint(1, 4))]
        return rule

    def _cluster_port(self, field):
        random = self._random
        start, end = sorted(random.sample(PORTS, 2))
        protocol, span = random.choice(PROTOCOLS), {"start": start, "end": end}
        if field == "protocols":
            port = {"destinationPort": random.choice([{"number": start}, {"range": span}])}
            return random.choice([{protocol.lower(): port}] * 2 + [{"destinationNamedPort": "web"}])
        given = random.choice([{}, {"protocol": protocol}])
        numbers = [{"portNumber": given | {"port": start}}, {"portRange": given | span}]
        return random.choice([*numbers, {"namedPort": "web"}])
