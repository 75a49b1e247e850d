"""containerd, the kubelet and kube-proxy on one of the lab's nodes."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ipamd.lab import cgroups
from ipamd.lab.instance import Instance
from ipamd.lab.kubernetes.authority import Authority
from ipamd.lab.kubernetes.images import BUSYBOX
from ipamd.lab.kubernetes.services import FILES, Services

_CONTAINERD = f"""\
version = 2
# The first would make /opt/containerd, and the second would load a profile into the kernel.
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
disable_apparmor = true
sandbox_image = "{BUSYBOX}"
# Where root lacks CAP_SYS_RESOURCE, every sandbox fails without this.
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
"""


class Worker:
    def __init__(self, instance: Instance, programs: Path, authority: Authority) -> None:
        self.services = Services(instance.host)
        self._node = instance.node
        self._programs = programs
        self._authority = authority

    def start(self, groups: Mapping[str, Path], archives: Sequence[str], max_pods: int) -> None:
        runtime = ["containerd", f"--config={self.services.write('containerd.toml', _CONTAINERD)}"]
        load = ["ctr", "--connect-timeout=120s", "--namespace=k8s.io", "images", "import"]
        kubelet = self._kubelet(max_pods)
        memberships = {}
        try:
            for controllers, group in groups.items():
                cgroups.make(own := group / self._node.name)
                memberships[controllers] = os.open(own / "cgroup.procs", os.O_WRONLY)
            arguments = [memberships, runtime, [[*load, path] for path in archives], kubelet]
            command = [sys.executable, "-m", "ipamd.lab.kubernetes.boot", json.dumps(arguments)]
            self.services.start("kubelet", command, list(memberships.values()))
        finally:
            for descriptor in memberships.values():
                os.close(descriptor)

    def set_proxy(self, mode: str | None, on_all_addresses: bool) -> None:
        """Restart kube-proxy in this mode. With None, stop it and remove its rules."""
        program = self._programs / "kube-proxy"
        kubeconfig = self._authority.kubeconfig("system:kube-proxy")
        settings = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": str(self.services.write("proxy.conf", kubeconfig))},
            "mode": mode or "iptables",
            "nodePortAddresses": ["0.0.0.0/0", "::/0"] if on_all_addresses else [],
            "oomScoreAdj": 0,
            # The size of the table is machine-wide.
            "conntrack": {"maxPerCore": 0},
        }
        config = f"--config={self.services.write('proxy.json', json.dumps(settings))}"
        self.services.stop("kube-proxy")
        if mode is None:
            self.services.run("kube-proxy", [program, config, "--cleanup"])
        else:
            self.services.start("kube-proxy", [program, config])

    def _kubelet(self, max_pods: int) -> list[str]:
        write, name = self.services.write, self._node.name
        served = self._authority.issue(name, "", self._node.address)
        pair = str(write("kubelet.pem", "".join(served)))
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {
                "x509": {"clientCAFile": str(write("ca.crt", self._authority.certificate))}
            },
            # Only the cluster's own components have a certificate.
            "authorization": {"mode": "AlwaysAllow"},
            "tlsCertFile": pair,
            "tlsPrivateKeyFile": pair,
            "providerID": f"aws:///{self._node.instance_id}",
            "maxPods": max_pods,
            "cgroupDriver": "cgroupfs",
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "50Mi"},
            "localStorageCapacityIsolation": False,
            "volumePluginDir": f"{FILES}/volumes",
            "nodeStatusUpdateFrequency": "2s",
        }
        kubeconfig = self._authority.kubeconfig(f"system:node:{name}", "system:nodes")
        addresses = dict.fromkeys((self._node.address, self._node.address6))
        return [
            str(self._programs / "kubelet"),
            f"--config={write('kubelet.json', json.dumps(settings))}",
            f"--kubeconfig={write('kubelet.conf', kubeconfig)}",
            f"--node-ip={','.join(map(str, addresses))}",
            "--cloud-provider=external",
        ]
