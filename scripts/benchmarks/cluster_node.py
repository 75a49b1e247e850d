"""A lab node of a real API server, with the daemon and kube-proxy. We play the kubelet."""

import http.client
import importlib
import itertools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ipamd.config import METRICS_PORT
from ipamd.errors import Problem
from ipamd.lab.client import Lab, LabSpec, Node
from ipamd.lab.kubernetes import programs
from scripts.benchmarks.figures import wait_for

# The tests are not typed, and an import statement would bring them under mypy's strict rules.
_apiserver = importlib.import_module("tests.kube.apiserver")
_member = importlib.import_module("tests.kube.member")

_PODS = "/api/v1/namespaces/default/pods"
_SERVICES = "/api/v1/namespaces/default/services"
_SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
_ENDPOINTS = itertools.cycle(f"192.0.2.{number}" for number in range(1, 255))
# A kubelet makes this chain. The daemon finds the mode of iptables by it.
_KUBELETS_CHAIN = ("iptables", "-t", "mangle", "-N", "KUBE-IPTABLES-HINT")


@dataclass(frozen=True)
class ClusterNode:
    lab: Lab
    node: Node
    api: Any
    name: str  # of its Node

    def get(self, path: str) -> str:
        """A page of the daemon's port for probes and metrics."""
        with closing(http.client.HTTPConnection("127.0.0.1", METRICS_PORT)) as connection:
            connection.sock = self.lab.socket(self.node.name)
            connection.sock.connect((connection.host, connection.port))
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def schedule(self, names: list[str], kind: str) -> None:
        spec = {"nodeName": self.name, "containers": [{"name": "c", "image": "i"}]}
        for name in names:
            metadata = {"name": name, "labels": {"kind": kind}}
            self.api.call("POST", _PODS, {"metadata": metadata, "spec": spec})

    def unschedule(self, kind: str) -> None:
        self.api.call("DELETE", f"{_PODS}?labelSelector=kind%3D{kind}&gracePeriodSeconds=0")

    def add_service(self) -> None:
        ports = [{"port": 80}]
        self.api.call("POST", _SERVICES, {"metadata": {"name": "web"}, "spec": {"ports": ports}})
        metadata = {"name": "web", "labels": {"kubernetes.io/service-name": "web"}}
        empty = {"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": []}
        self.api.call("POST", _SLICES, empty)

    def move_endpoint(self) -> None:
        """Gives the Service another endpoint, and returns when kube-proxy has written its rule."""
        address = next(_ENDPOINTS)
        self.api.call("PATCH", f"{_SLICES}/web", {"endpoints": [{"addresses": [address]}]})
        listing = partial(self.lab.run, self.node.name, ["iptables", "-t", "nat", "-S"])
        if not wait_for(lambda: f"{address}:80" in listing().stdout, 60, every=0.5):
            raise Problem("kube-proxy has not written a rule in 60 s", "look at the machine's load")


@contextmanager
def running(seed: int, settings: dict[str, str] | None = None) -> Iterator[ClusterNode]:
    with ExitStack() as stack:
        lab = stack.enter_context(Lab.up(LabSpec(nodes=0, instance_type="m5.4xlarge", seed=seed)))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        api = _apiserver.ApiServer(lab, folder)
        stack.callback(api.remove)
        node = lab.add_node(env=settings, start_daemon=False)
        handle = SimpleNamespace(lab=lab, name=node.name, path=partial(lab.path, node.name))
        member = _member.Member(api, handle, _member.rights({}))
        stack.callback(member.relay.close)
        lab.run(node.name, _KUBELETS_CHAIN).check_returncode()
        service = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(_apiserver.PORT),
        }
        lab.daemon_start(node.name, service | {"MY_NODE_NAME": member.name})
        member.watches()

        own = ClusterNode(lab, node, api, member.name)
        proxy = _start_kube_proxy(own, folder)
        stack.callback(proxy.wait)
        stack.callback(proxy.terminate)
        own.add_service()
        own.move_endpoint()
        yield own


def _start_kube_proxy(own: ClusterNode, folder: Path) -> subprocess.Popen[Any]:
    status = {"addresses": [{"type": "InternalIP", "address": str(own.node.address)}]}
    own.api.call("PATCH", f"/api/v1/nodes/{own.name}/status", {"status": status})
    trust = {"certificate-authority": str(folder / "ca.crt")}
    kubeconfig, config = folder / "proxy.conf", folder / "proxy.json"
    kubeconfig.write_text(_member.kubeconfig({"token": own.api.admin_token}, **trust))
    settings = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig)},
        "hostnameOverride": own.name,
        "mode": "iptables",
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0},  # the size of the table is machine-wide
    }
    config.write_text(json.dumps(settings))
    command = [str(programs.find("kube-proxy")), f"--config={config}"]
    with (folder / "kube-proxy.log").open("wb") as log:
        return own.lab.popen(own.node.name, command, stdout=log, stderr=subprocess.STDOUT)
