"""A namespace of a test's own, with pods on a member's node and policies for them."""

import json
import secrets
import sys
from ipaddress import ip_address

from ipamd.datapath.policy.presence import POLICY_TABLE
from tests.nodes import Sandbox

ON = {"IPAMD_NETWORK_POLICY": "true"}


def having(**labels):
    return {"matchLabels": labels}


class Tenancy:
    def __init__(self, member):
        self.member, self.node, self._api = member, member.node, member.api
        self.name = f"ns-{secrets.token_hex(4)}"
        self._pods = f"/api/v1/namespaces/{self.name}/pods"
        self._policies = f"/apis/networking.k8s.io/v1/namespaces/{self.name}/networkpolicies"
        self._api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})

    def remove(self):
        self._api.call("DELETE", f"{self._pods}?gracePeriodSeconds=0")
        self._api.call("DELETE", self._policies)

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
