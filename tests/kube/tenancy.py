"""A namespace of a test's own, with pods on a member's node and policies for them."""

import json
import secrets
import sys
from ipaddress import ip_address

from cni import grpc
from ipamd.datapath.policy.presence import POLICY_TABLE
from ipamd.diagnose import daemon
from tests.kube.administrator import DEFINITIONS
from tests.nodes import Sandbox, eventually

ON = {"IPAMD_NETWORK_POLICY": "true"}


def having(**labels):
    return {"matchLabels": labels}


class Tenancy:
    def __init__(self, member):
        self.member, self.node, self._api = member, member.node, member.api
        self.name = f"ns-{secrets.token_hex(4)}"
        self._pods = f"/api/v1/namespaces/{self.name}/pods"
        self._policies = f"/apis/networking.k8s.io/v1/namespaces/{self.name}/networkpolicies"
        self._made = []  # the paths of other objects
        self._api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.whole = {"namespaces": having(**{"kubernetes.io/metadata.name": self.name})}

    def remove(self):
        self._api.call("DELETE", f"{self._pods}?gracePeriodSeconds=0")
        self._api.call("DELETE", self._policies)
        for path in reversed(self._made):
            self._api.ask("DELETE", path)
        for path in self._made:
            eventually(lambda path=path: self._api.ask("GET", path)[0] == 404)

    def define(self, kind):
        """Installs a definition of that kind of policy, which accepts any field."""
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": kind.version, "served": True, "storage": True}
        spec = {
            "group": kind.group,
            "names": {"kind": kind.name, "plural": kind.plural},
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        }
        approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
        metadata = {"name": f"{kind.plural}.{kind.group}", "annotations": approval}
        self._put(DEFINITIONS, {"metadata": metadata, "spec": spec})
        eventually(lambda: self._api.ask("GET", self._collection(kind))[0] == 200)

    def undefine(self, kind):
        self._api.call("DELETE", f"{DEFINITIONS}/{kind.plural}.{kind.group}")

    def write(self, kind, name, **spec):
        """Creates or replaces a policy. By default it selects this namespace. Returns its UID."""
        default = {"podSelector": {}} if kind.namespaced else {"subject": self.whole}
        document = {"apiVersion": f"{kind.group}/{kind.version}", "kind": kind.name}
        document |= {"metadata": {"name": name}, "spec": default | spec}
        return self._put(self._collection(kind), document)["metadata"]["uid"]

    def erase(self, kind, name):
        self._api.call("DELETE", f"{self._collection(kind)}/{name}")

    def service(self, name, endpoint, port, target, namespace=None, **spec):
        """A Service for TCP and UDP, with the rule that kube-proxy would write. Its address."""
        ports = [
            {"name": each.lower(), "protocol": each, "port": port, "targetPort": target}
            for each in ("TCP", "UDP")
        ]
        document = {"metadata": {"name": name}, "spec": {"ports": ports} | spec}
        made = self._put(f"/api/v1/namespaces/{namespace or self.name}/services", document)
        address = made["spec"]["clusterIP"]
        ip, to = ("ip6", f"[{endpoint}]") if ":" in address else ("ip", endpoint)
        match = f"{ip} daddr {address} meta l4proto {{ tcp, udp }} th dport {port}"
        chain = f"type nat hook prerouting priority dstnat; {match} dnat {ip} to {to}:{target};"
        self.node.sh(f"nft 'table inet services {{ chain of-{name} {{ {chain} }}; }}'")
        return address

    def _collection(self, kind):
        inside = f"/namespaces/{self.name}" if kind.namespaced else ""
        return f"/apis/{kind.group}/{kind.version}{inside}/{kind.plural}"

    def _put(self, collection, document):
        path = f"{collection}/{document['metadata']['name']}"
        status, old = self._api.ask("GET", path)
        if status == 200:
            document["metadata"]["resourceVersion"] = json.loads(old)["metadata"]["resourceVersion"]
            return self._api.call("PUT", path, document)
        self._made.append(path)
        return self._api.call("POST", collection, document)

    def policy(self, name, pods=None, **spec):
        document = {"metadata": {"name": name}, "spec": {"podSelector": pods or {}, **spec}}
        self._api.call("POST", self._policies, document)

    def repeal(self, name):
        self._api.call("DELETE", f"{self._policies}/{name}")

    def schedule(self, name, labels, annotations=None, **spec):
        """Returns the pod's UID."""
        spec = {"nodeName": self.member.name, "containers": [{"name": "c", "image": "i"}]} | spec
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        pod = self._api.call("POST", self._pods, {"metadata": metadata, "spec": spec})
        return pod["metadata"]["uid"]

    def elsewhere(self, name, address, labels, **spec):
        self.schedule(name, labels, nodeName="another", **spec)
        self.report(name, phase="Running", podIPs=[{"ip": str(address)}], podIP=str(address))

    def report(self, name, **status):
        self._api.call("PATCH", f"{self._pods}/{name}/status", {"status": status})

    def label(self, name, **labels):
        self._api.call("PATCH", f"{self._pods}/{name}", {"metadata": {"labels": labels}})

    def delete(self, name, seconds=0):
        self._api.call("DELETE", f"{self._pods}/{name}?gracePeriodSeconds={seconds}")

    def sandbox(self, name, uid):
        made = Sandbox(self.node)
        made.env["CNI_ARGS"] = (
            f"K8S_POD_NAMESPACE={self.name};K8S_POD_NAME={name};K8S_POD_UID={uid}"
        )
        return made

    def start(self, name, **labels):
        """A running pod, whose address no kubelet ever reports."""
        return self.add(self.sandbox(name, self.schedule(name, labels)))

    def add(self, sandbox):
        sandbox.addresses = sandbox.call("ADD").addresses
        sandbox.address = sandbox.addresses[0]
        return sandbox

    def reaches(self, client, server, family=0, port=0):
        """Whether a connection's very first packet passes: TCP sends the second after 1 s."""
        source = client if isinstance(client, str) else client.target
        address = server.addresses[family]
        return bool(self.node.lab.connect(source, server.target, address, port=port, timeout=0.9))

    def connects(self, client, server, address, port=0, via=None):
        """As `reaches`, to any address of a pod or host. A denial takes less time to show."""
        source, target = (end if isinstance(end, str) else end.target for end in (client, server))
        return bool(self.node.lab.connect(source, target, address, port=port, via=via, timeout=0.3))

    def explain(self, source, destination, port):
        """What `ipamctl trace` gets from the daemon for TCP, and the sentences that it prints."""
        question = {"source": str(source), "destination": str(destination), "protocol": "TCP"}
        request = json.dumps(question | {"port": port}).encode()
        return " ".join(map(daemon.sentence, self._ask("Explain", request).get("rulings", ())))

    def flows(self):
        return self._ask("Flows", b"")["flows"]

    def _ask(self, method, request):
        socket = str(self.node.path(grpc.SOCKET_PATH))
        path = f"/routedeni.v1.Ipamd/{method}".encode()
        return json.loads(grpc.decode(grpc.call(socket, path, grpc.encode(1, request), 30))[1][1])

    def table(self):
        """As nft lists it; empty if there is none."""
        return self.node.run("nft", "list", "table", "inet", POLICY_TABLE).stdout

    def lists(self, address):
        return ip_address(address).compressed in self.table().replace(",", " ").split()

    def ipamctl(self, *words):
        return self.node.run(sys.executable, "-c", _IPAMCTL, *map(str, words))

    def findings(self):
        """Those of doctor's check of policy alone, since a whole run waits out what might pass."""
        done = self.node.run(sys.executable, "-c", _DOCTOR)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def trace(self, *words):
        done = self.ipamctl("trace", *words, "-o", "json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)


_IPAMCTL = "from ipamd.ctl.main import main; main()"
_DOCTOR = """
from ipamd.diagnose.doctor.checks import CHECKS
from ipamd.diagnose.node_snapshot import NodeSnapshot
results = CHECKS["policy"](NodeSnapshot.of_this_node())
print(*(each.cause for each in results if not isinstance(each, str)))
"""
