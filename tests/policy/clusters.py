"""A small random cluster that keeps changing, and reports each change to an index.

Few labels, ports and addresses are used, so that selectors overlap and addresses are used again.
"""

import copy
from ipaddress import ip_address, ip_network

from ipamd.model import Pod, Sandbox
from ipamd.policy import reading
from ipamd.policy.dialects import Dialect
from ipamd.policy.index import ClusterIndex, LocalSandbox

NODE = "here"
# The addresses that a pod can have. Those of a local slot are behind the veth `pod<slot>`.
SLOTS = [(f"10.0.{n // 4}.{n % 4 + 1}", f"2001:db8:{n // 4}::{n % 4 + 1}") for n in range(8)]
LOCAL_SLOTS = range(4)
OUTSIDE = [("10.0.2.0", "2001:db8:2::"), ("223.255.255.255", "3fff:ffff::ffff")]
PORTS = (80, 81, 82, 443, 65535)
PROTOCOLS = ("TCP", "UDP", "SCTP")

NAMESPACES = ("x", "y", "z")
CIDRS = [
    *("0.0.0.0/0", "10.0.0.0/16", "10.0.0.0/23", "10.0.0.0/24", "10.0.1.0/24", "10.0.0.2/31"),
    *("10.0.1.1/32", "10.0.2.0/32", "128.0.0.0/1", "::/0", "2001:db8::/32", "2001:db8::/47"),
    *("2001:db8:1::/48", "2001:db8::2/127", "2001:db8:1::3/128"),
]


class RandomCluster:
    """It has NetworkPolicies only, in the default dialect."""

    def __init__(self, random, dialect=Dialect()):  # noqa: B008
        self._random = random
        self._serial = 0
        self._reduced = {}
        self.strict = random.random() < 0.15
        self.eks, self.service_ranges = dialect.eks, dialect.service_ranges
        self.index = ClusterIndex(self.strict, dialect)
        self.namespaces, self.pods, self.policies = {}, {}, {}
        self.cluster_policies, self.services, self.nodes = {}, {}, {}
        for name in NAMESPACES:
            self._label_namespace(name)
        for slot in range(len(SLOTS)):
            self._replace_pod(slot)
        for _ in range(random.randint(1, 5)):
            self._write_policy()

    def change(self):
        random = self._random
        slot = random.randrange(len(SLOTS))
        for step in random.choices(
            [
                lambda: self._label_namespace(random.choice(NAMESPACES)),
                lambda: self._replace_pod(slot),
                lambda: self._label_pod(slot),
                lambda: self._remove_pod(slot),
                self._write_policy,
                self._remove_policy,
            ],
            weights=[2, 2, 3, 1, 3, 1],
            k=random.randint(1, 4),
        ):
            step()

    def has_sandbox(self, slot):
        return slot in LOCAL_SLOTS and slot in self.pods

    def connections(self, count):
        """Each has an end on the node: (source, destination, protocol, port)."""
        random = self._random
        local = [SLOTS[slot] for slot in LOCAL_SLOTS if slot in self.pods]
        for _ in range(count if local else 0):
            ends = [random.choice(local), random.choice([*local, *SLOTS[4:], *OUTSIDE])]
            random.shuffle(ends)
            family = random.randrange(2)
            yield ends[0][family], ends[1][family], random.choice(PROTOCOLS), random.choice(PORTS)

    def _label_namespace(self, name):
        self.namespaces[name] = {"metadata": {"name": name, "labels": self._labels()}}
        self.index.put_namespace(name, reading.labels(self.namespaces[name]))

    def _replace_pod(self, slot):
        random, local = self._random, slot in LOCAL_SLOTS
        self._remove_pod(slot)
        self._serial += 1
        namespace, uid = random.choice(NAMESPACES[: 2 if local else 3]), f"u{self._serial}"
        ports = [
            {"name": name, "containerPort": random.choice(PORTS[:3]), "protocol": protocol}
            for name in random.sample(["web", "dns"], random.randint(0, 2))
            for protocol in [random.choice(PROTOCOLS)]
        ]
        odd = "" if local else random.choice(["hostNetwork", "Failed", *[""] * 8])
        self.pods[slot] = {
            "metadata": {"namespace": namespace, "name": f"p{slot}", "uid": uid},
            "spec": {
                "nodeName": NODE if local else "there",
                "hostNetwork": odd == "hostNetwork",
                "containers": [{"ports": ports}],
            },
            "status": {
                "phase": "Failed" if odd == "Failed" else "Running",
                "podIPs": [{"ip": address} for address in SLOTS[slot]],
            },
        }
        self._label_pod(slot)
        if local:
            addresses = tuple(ip_address(address).packed for address in SLOTS[slot])
            local = LocalSandbox(Pod(namespace, f"p{slot}"), uid, addresses, (f"pod{slot}",))
            self.index.put_sandbox(Sandbox(str(slot), "eth0"), local)

    def _label_pod(self, slot):
        if slot in self.pods:
            self.pods[slot]["metadata"]["labels"] = self._labels()
            shown = copy.deepcopy(self.pods[slot])
            if slot in LOCAL_SLOTS and self._random.random() < 0.5:
                shown["status"] = {"phase": "Pending"}  # the kubelet has yet to report it
            self._tell(self.index.put_pod, slot, reading.workload(shown, NODE))
            self._tell(self.index.put_owner, ("host", slot), reading.host_network_pod(shown))

    def _remove_pod(self, slot):
        if self.pods.pop(slot, None):
            self._tell(self.index.put_pod, slot, None)
            self._tell(self.index.put_owner, ("host", slot), None)
            self.index.put_sandbox(Sandbox(str(slot), "eth0"), None)

    def _write_policy(self):
        random = self._random
        key = random.choice(NAMESPACES[:2]), random.choice("abcd")
        spec = {"podSelector": self._selector() if random.random() < 0.6 else {}}
        for direction, side in (("ingress", "from"), ("egress", "to")):
            if random.random() < 0.7:
                spec[direction] = [self._rule(side) for _ in range(random.randint(0, 3))]
        if random.random() < 0.6:
            spec["policyTypes"] = random.sample(["Ingress", "Egress"], random.randint(1, 2))
        self.policies[key] = {"metadata": {"namespace": key[0], "name": key[1]}, "spec": spec}
        self._tell(self.index.put_policy, key, reading.policy(self.policies[key]))

    def _remove_policy(self):
        if self.policies:
            del self.policies[key := self._random.choice(list(self.policies))]
            self._tell(self.index.put_policy, key, None)

    def _tell(self, put, key, new):
        put(self._reduced.get(key), new)
        self._reduced[key] = new

    def _labels(self):
        keys = self._random.sample("jk", self._random.randint(0, 2))
        return {key: self._random.choice(["1", "2", ""]) for key in keys}

    def _selector(self):
        random, selector = self._random, {}
        if random.random() < 0.3:
            selector["matchLabels"] = self._labels()
        for _ in range(random.choice([0, 1, 1, 2])):
            operator = random.choice(["In", "NotIn", "Exists", "DoesNotExist"])
            expression = {"key": random.choice("jk"), "operator": operator}
            if "In" in operator:
                expression["values"] = random.sample(["1", "2", ""], random.randint(1, 2))
            selector.setdefault("matchExpressions", []).append(expression)
        return selector

    def _rule(self, side):
        random, rule = self._random, {}
        if random.random() < 0.85:
            rule[side] = [self._peer() for _ in range(random.choice([0, 1, 1, 2, 2, 3]))]
        if random.random() < 0.6:
            rule["ports"] = [self._port() for _ in range(random.randint(0, 3))]
        return rule

    def _peer(self, cidrs=CIDRS):
        random = self._random
        kinds = random.choice(["pod", "namespace", "pod namespace", ""]).split()
        if kinds:
            return {f"{kind}Selector": self._selector() for kind in kinds}
        cidr = ip_network(random.choice(cidrs))
        others = [each for each in map(ip_network, cidrs) if each.version == cidr.version]
        inside = [str(each) for each in others if each != cidr and each.subnet_of(cidr)]
        holes = random.sample(inside, random.randint(0, min(3, len(inside))))
        return {"ipBlock": {"cidr": str(cidr), "except": holes}}

    def _port(self):
        random = self._random
        first, last = sorted(random.choices(PORTS, k=2))
        named = {"port": random.choice(["web", "dns"])}
        port = random.choice([{}, {"port": first}, {"port": first, "endPort": last}, named, named])
        return port | random.choice([{}, *({"protocol": each} for each in PROTOCOLS)])
