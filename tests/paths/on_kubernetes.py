"""The site on the lab's Kubernetes, with kube-proxy in iptables or nftables mode."""

import json
from ipaddress import ip_address

from ipamd.lab.client import Lab, LabSpec
from ipamd.lab.kubernetes.cluster import RELEASE
from ipamd.lab.spec import API_PORT, API_SERVER, CONTROL_PLANE, CONTROL_PLANE_ADDRESS, SERVICE_CIDR
from tests.kubernetes.matrix import manifest
from tests.kubernetes.workloads import is_ready
from tests.nodes import eventually
from tests.paths import table
from tests.thorough import THOROUGH
from tests.vpc import Vpc

# Without kube-proxy, the daemon needs the API server's own address.
SETTINGS = {"ENABLE_IPv6": "true", "CLUSTER_ENDPOINT": API_SERVER}
AT_ONCE = ("--set", "updateStrategy.rollingUpdate.maxUnavailable=2")
# The order in which hooks were registered decides which runs first, so each start begins with none.
FORGET_ALL = "nft flush ruleset"
FORGET_IPTABLES = """for family in ip ip6; do for table in filter mangle nat; do
    nft "add table $family $table; delete table $family $table"; done; done"""
SAVE_HOST_PORTS = """for tool in iptables ip6tables; do
    $tool-save -t nat | grep -E '^\\*|CNI-|^COMMIT' >/run/$tool.ports; done"""
RESTORE_HOST_PORTS = """for tool in iptables ip6tables; do
    $tool-save -t nat | grep -q CNI- || $tool-restore -n </run/$tool.ports; done; conntrack -F"""


class OnKubernetes:
    def __init__(self):
        self.lab = Lab.up(LabSpec(instance_type="m5.xlarge", env=SETTINGS, kubernetes=True))
        self._cluster = self.lab.cluster
        self._proxy_first = None  # the settings under which kube-proxy was last started first

    def set_up(self):
        self._start_pods(on_secondary=False)
        group = Vpc(self.lab).group(admits=["0.0.0.0/0", "::/0"])
        self._env = {"IPAMD_SECURITY_GROUPS": group}
        self._cluster.install(*AT_ONCE, env=self._env)
        self._cluster.wait_for_daemons()
        self._start_pods(on_secondary=True)
        addresses = {
            pod["metadata"]["name"]: [ip_address(each["ip"]) for each in pod["status"]["podIPs"]]
            for pod in self._cluster.items("pods")
        }
        api = CONTROL_PLANE, CONTROL_PLANE_ADDRESS, API_PORT, SERVICE_CIDR[1]
        self.site = table.Site(self.lab, addresses, api, proxied=self.lab.nodes.keys())
        self.site.expose(self._create)
        self._on_nodes(SAVE_HOST_PORTS)

    def failures(self, proxy, backend, external_snat, first):
        env = {"IPAMD_NAT_BACKEND": backend, "AWS_VPC_K8S_CNI_EXTERNALSNAT": str(external_snat)}
        if first == "proxy" or env != self._proxy_first:
            self._start_proxy_then_daemons(proxy, env)
        if first == "daemon":
            self._cluster.set_proxy(None)
            self._on_nodes(FORGET_IPTABLES if backend == "nftables" else ":")
            self._start_proxy(proxy)
        self._on_nodes(RESTORE_HOST_PORTS)
        rows = list(self.site.rows(self.lab.nodes if external_snat else ()))
        traces = self.site.wrong_traces(rows) if THOROUGH and first == "proxy" else []
        return self.site.failures(rows) + traces

    def _start_proxy_then_daemons(self, proxy, env):
        self._cluster.helm("uninstall", RELEASE, "--ignore-not-found")
        daemons = ("pods", "--namespace=kube-system", "-lk8s-app=aws-node")
        self._cluster.wait("the daemons are gone", lambda: not self._cluster.items(*daemons))
        self._cluster.set_proxy(None)
        self._on_nodes(FORGET_ALL)
        self._start_proxy(proxy)
        self._cluster.install(env=self._env | env)
        self._cluster.wait_for_daemons()
        self._proxy_first = env

    def _start_proxy(self, mode):
        self._cluster.set_proxy(mode, on_all_addresses=True)
        eventually(self.site.proxies_work, 120, 0.1)

    def _start_pods(self, on_secondary):
        for name, (node, secondary, host_port) in table.PODS.items():
            ports = [
                {"containerPort": table.PORT, "hostPort": host_port, "protocol": protocol}
                for protocol in ("TCP", "UDP")
                if host_port
            ]
            if secondary == on_secondary:
                self._create(manifest("default", name, node, {}, ["sleep", "1d"], ports))
        self._cluster.wait("the pods run", lambda: all(map(is_ready, self._cluster.items("pods"))))

    def _create(self, document):
        command = ("create", "--validate=false", "-ojson", "-f-")
        return json.loads(self._cluster.kubectl(*command, input=json.dumps(document)))

    def _on_nodes(self, script):
        for node in self.lab.nodes:
            done = self.lab.run(node, ["sh", "-ec", script])
            assert done.returncode == 0, done.stderr
