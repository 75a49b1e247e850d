"""The site under `ipamctl lab guest`, with kube-proxy in IPVS mode. It prints each run's failures.

kube-proxy, the API server and etcd are real. The emulator is too slow for kubelets, so the lab's
own runtime starts the pods, and only the first node has a kube-proxy.
"""

import json
import os
import subprocess
import tempfile
from ipaddress import IPv4Address
from pathlib import Path

from ipamd.lab.client import PEER_ADDRESS, Lab, LabSpec
from ipamd.lab.kubernetes import programs
from tests.kube.apiserver import PORT, ApiServer, Host
from tests.nodes import LabNode, eventually
from tests.paths import table
from tests.vpc import Vpc

RUNS = [("iptables", False), ("nftables", False), ("nftables", True), ("iptables", True)]
PATHS = {"Service": "/api/v1", "EndpointSlice": "/apis/discovery.k8s.io/v1"}
API_SERVICE = IPv4Address("172.20.0.1")
SECONDS = 900


def start_proxy(node, api, folder):
    addresses = [{"type": "InternalIP", "address": str(a)} for a in (node.address, node.address6)]
    registered = {"metadata": {"name": node.name}, "status": {"addresses": addresses}}
    api.call("POST", "/api/v1/nodes", registered)
    server = {"server": f"https://{PEER_ADDRESS}:{PORT}", "insecure-skip-tls-verify": True}
    kubeconfig = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": {"token": api.admin_token}}],
    }
    settings = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": f"{folder}/kubeconfig"},
        "mode": "ipvs",
        "ipvs": {"syncPeriod": "1h"},  # a sync takes much of the emulator's time
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0},
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    (folder / "proxy.json").write_text(json.dumps(settings))
    command = [programs.find("kube-proxy"), f"--config={folder}/proxy.json"]
    node.lab.popen(node.name, command, stdout=subprocess.DEVNULL)


def start_pods(lab, on_secondary):
    for name, (node, secondary, host_port) in table.PODS.items():
        if secondary == on_secondary:
            ports = [(host_port, table.PORT)] if host_port else []
            [pod] = lab.pod_add(node, name, host_ports=ports)
            assert not pod.error, pod
            yield name, pod.addresses


def main(folder):
    lab = Lab.up(LabSpec(nodes=0))
    nodes = [LabNode(lab, "m5.xlarge", {"ENABLE_IPv6": "true"}) for _ in "12"]
    first = nodes[0]
    first.sh("modprobe -a ip_vs ip_vs_rr dummy")
    for node in nodes:
        node.start()
    pods = dict(start_pods(lab, on_secondary=False))
    group = {"IPAMD_SECURITY_GROUPS": Vpc(lab).group(admits=["0.0.0.0/0", "::/0"])}
    for node in nodes:
        node.restart(**group)
    pods |= start_pods(lab, on_secondary=True)
    for node in nodes:
        node.stop()  # so that the API server has the emulator to itself

    api = ApiServer(lab, folder, Host("peer", PEER_ADDRESS), SECONDS)
    where = "peer", PEER_ADDRESS, PORT, API_SERVICE
    site = table.Site(lab, pods, where, proxied=[first.name], udp_host_ports=False)

    def create(document):
        kind = document["kind"]
        return api.call("POST", f"{PATHS[kind]}/namespaces/default/{kind.lower()}s", document)

    site.expose(create)
    start_proxy(first, api, folder)
    # In IPVS mode, kube-proxy writes Services one by one, and its iptables rules last.
    for tool, rule in (("iptables", "KUBE-CLUSTER-IP"), ("ip6tables", "KUBE-6-CLUSTER-IP")):
        eventually(lambda: rule in first.sh(f"{tool}-save -t nat"), SECONDS, 2)  # noqa: B023
    eventually(site.proxies_work, SECONDS, 2)
    assert "Masq" in first.sh("ipvsadm -Ln")
    api.pause()  # the kernel still accepts connections for it
    for backend, external_snat in RUNS:
        if (backend, external_snat) != RUNS[0]:
            first.start(
                **group, IPAMD_NAT_BACKEND=backend, AWS_VPC_K8S_CNI_EXTERNALSNAT=external_snat
            )
            first.stop()
        rows = list(site.rows(without_snat=[first.name] if external_snat else []))
        failures = site.failures(rows)
        if (backend, external_snat) == RUNS[0]:
            failures += site.wrong_traces(rows)
        print(json.dumps([backend, external_snat, failures]), flush=True)


if __name__ == "__main__":
    main(Path(tempfile.mkdtemp()))
    os._exit(0)  # the lab ends with the guest
