"""A lab node that is a Node of the test's API server. The test plays scheduler and kubelet."""

import json
import secrets

from ipamd.policy import kinds
from tests.kube.apiserver import PORT
from tests.kube.relay import Relay
from tests.nodes import eventually

URL = f"https://127.0.0.1:{PORT}"


def rights(settings):
    """Those that the chart grants."""
    pools = "IPAMD_NAMESPACE_POOLS" in settings
    configs = pools or "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG" in settings
    policy = "IPAMD_NETWORK_POLICY" in settings
    watched = ["services", "servicecidrs", "customresourcedefinitions"]
    watched += [kind.plural for kind in (kinds.NETWORK_POLICY, *kinds.CUSTOM)]
    return {
        **{plural: ["list", "watch"] for plural in watched if policy},
        **({"namespaces": ["list", "watch"]} if pools or policy else {}),
        **({"eniconfigs": ["list", "watch"]} if configs else {}),
        **({"cninodes": ["list", "watch", "patch"]} if "ENABLE_POD_ENI" in settings else {}),
        "pods": ["list", "watch"] + ["patch"] * ("ANNOTATE_POD_IP" in settings),
        "nodes": ["list", "watch"] + ["get", "patch"] * ("IPAMD_TAINT_WHEN_FULL" in settings),
        "nodes/status": ["patch"],
        "events": ["create", "patch"],
    }


def kubeconfig(user, **cluster):
    return json.dumps(
        {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": URL} | cluster}],
            "users": [{"name": "u", "user": user}],
        }
    )


def mount_service_account(node, token, authority):
    folder = node.path("/run/secrets/kubernetes.io/serviceaccount")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca.crt").write_text(authority.pem)
    (folder / "next").write_text(token)
    (folder / "next").rename(folder / "token")


class Member:
    def __init__(self, api, node, granted):
        self.api, self.node = api, node
        # The name of its Node, of its user and of its service account.
        self.name = f"n{secrets.token_hex(4)}"
        self.relay = Relay(node.lab, node.name, api.dial)
        self.path = f"/api/v1/nodes/{self.name}"
        self._pods = set()
        api.grant(self.name, granted)
        api.call("POST", "/api/v1/nodes", {"metadata": {"name": self.name}})
        mount_service_account(node, api.token(self.name), api.authority)

    def leave(self):
        self.relay.close()
        for name in list(self._pods):
            self.delete(name)

    def start(self, watching=True, wait=True, **settings):
        lists = self.lists("nodes"), self.lists("pods")
        self.node.start(
            wait,
            MY_NODE_NAME=self.name,
            KUBERNETES_SERVICE_PORT=PORT,
            AWS_VPC_K8S_CNI_LOGLEVEL="DEBUG",
            **{"KUBERNETES_SERVICE_HOST": "127.0.0.1"} | settings,
        )
        if watching:
            eventually(lambda: self.lists("nodes") > lists[0] and self.lists("pods") > lists[1])

    def lists(self, resource):
        lines = self.node.log().splitlines()
        return sum(" listed " in line and line.endswith(resource) for line in lines)

    def warnings(self):
        return [line for line in self.node.log().splitlines() if " WARNING " in line]

    def watches(self):
        """The daemon's two lasting connections."""
        seen = [None]

        def steady():
            seen.append(set(self.relay.open))
            return len(seen[-1]) == 2 and seen[-1] == seen[-2] and seen[-1]

        return eventually(steady, every=0.3)

    # Pods are in the namespace `default`, as the lab's runtime has it.

    def schedule(self, name, annotations=None, **spec):
        spec = {"nodeName": self.name, "containers": [{"name": "c", "image": "i"}]} | spec
        self._pods.add(name)
        pod = {"metadata": {"name": name, "annotations": annotations}, "spec": spec}
        return self.api.call("POST", "/api/v1/namespaces/default/pods", pod)["metadata"]["uid"]

    def delete(self, name):
        self._pods.remove(name)
        self.api.call("DELETE", f"/api/v1/namespaces/default/pods/{name}?gracePeriodSeconds=0")

    def report_status(self, name, **status):
        self.api.call("PATCH", f"/api/v1/namespaces/default/pods/{name}/status", {"status": status})

    def annotation(self, name):
        metadata = self.api.call("GET", f"/api/v1/namespaces/default/pods/{name}")["metadata"]
        return metadata.get("annotations", {}).get("vpc.amazonaws.com/pod-ips")

    def events(self, uid):
        path = f"/api/v1/events?fieldSelector=involvedObject.uid={uid}"
        return self.api.call("GET", path)["items"]

    def read(self):
        return self.api.call("GET", self.path)

    def mark(self, **metadata):
        """Changes the Node's `labels` or `annotations`. None removes one."""
        self.api.call("PATCH", self.path, {"metadata": metadata})

    def condition(self):
        conditions = self.read()["status"].get("conditions", [])
        return next((c for c in conditions if c["type"] == "PodAddressUnavailable"), {})

    def taints(self):
        return {f"{t['key']}:{t['effect']}" for t in self.read()["spec"].get("taints", [])}

    # What the administrator has just done takes a moment to reach the daemon, so these try again,
    # as the kubelet does.

    def starts(self, name, **options):
        """The pod's address."""

        def attempt():
            [pod] = self.node.lab.pod_add(self.node.name, name, **options)
            print(pod.complaint)
            return pod.address

        return eventually(attempt, 90, every=0.3)

    def is_refused(self, *words, **options):
        """Until a pod is refused with all these words."""

        def attempt():
            [pod] = self.node.lab.pod_add(self.node.name, "refused", **options)
            print(pod.complaint)
            if not pod.error:
                self.node.delete("refused")
            return all(word in pod.complaint for word in words)

        eventually(attempt, 60, every=0.3)
