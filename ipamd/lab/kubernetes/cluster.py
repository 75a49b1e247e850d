"""A lab's Kubernetes as its administrator sees it: kubectl, Helm, and installing the chart."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from ipamd import config
from ipamd.aws import iam
from ipamd.errors import Problem, SettingsError
from ipamd.lab import cgroups, control, environment
from ipamd.lab.folder import StateFolder
from ipamd.lab.handle import LabHandle
from ipamd.lab.kubernetes import images, programs
from ipamd.lab.kubernetes.services import FILES
from ipamd.lab.spec import CONTROL_PLANE, LabSpec, NoKubernetes, ProxyMode

CHART = images.CHECKOUT / "packaging/chart"
RELEASE = "routed-eni"
VALUES = FILES / "values.json"
"""On the control plane's host: what the chart needs in this lab."""

_UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"
_WAIT_SECONDS = 240
_KUBELETS_MAX_PODS = 110

L = TypeVar("L", bound=LabHandle)


class Downloads(NamedTuple):
    programs: str
    archives: list[str]


def fetch() -> Downloads:
    """Get all that needs the machine's network, which the lab cannot reach."""
    environment.check_kubernetes()
    return Downloads(str(programs.folder()), [str(images.busybox()), str(images.ours())])


class Cluster(Generic[L]):
    def __init__(self, lab: L) -> None:
        if not lab.has_kubernetes:
            raise NoKubernetes
        self.lab = lab
        self._state = StateFolder(lab.folder)

    def start(self, spec: LabSpec, downloads: Downloads) -> None:
        groups = cgroups.recorded(self._state.cgroups)
        control.request(
            self._state,
            "kubernetes_start",
            groups=groups,
            max_pods=self._max_pods(spec),
            **downloads._asdict(),
        )
        self.set_proxy(spec.kube_proxy)
        env = {**self.lab.locate("internet").env, **spec.env}
        env["CLUSTER_NAME"] = env.get("CLUSTER_NAME", "").strip() or "lab"
        self._tag_nodes(env["CLUSTER_NAME"])
        values = {"image": {"pullPolicy": "Never"}, "env": env}
        self.lab.path(CONTROL_PLANE, VALUES).write_text(json.dumps(values))
        self._set_iam_policy({})
        with suppress(SettingsError):  # the daemon will report bad settings
            if config.load(spec.env).pod_eni:
                control.request(self._state, "resource_controller_start")
        if spec.start_daemons:
            self.install()
            self.wait_for_daemons()
        self.wait("every node has joined", lambda: len(self.items("nodes")) == spec.nodes)
        # Act as the cloud controller. This comes last, since the daemon must start without it.
        self.kubectl("taint", "nodes", "--all", f"{_UNINITIALIZED}-")
        if spec.start_daemons:
            self.wait("every node takes pods", self._accepts_pods)
        self.wait("the default namespace takes pods", lambda: self.items("serviceaccounts"))

    def kubectl(self, *arguments: str, input: str | None = None) -> str:
        return self._run("kubectl", arguments, input)

    def helm(self, *arguments: str, input: str | None = None) -> str:
        return self._run("helm", ("--namespace=kube-system", *arguments), input)

    def items(self, *arguments: str) -> list[dict[str, Any]]:
        """What `kubectl get` lists."""
        return list(json.loads(self.kubectl("get", "--output=json", *arguments))["items"])

    def install(self, *options: str, env: Mapping[str, str] | None = None) -> None:
        """Install or upgrade the chart. `env` adds to the lab's settings until the next time."""
        self._set_iam_policy(env or {})
        command = ("upgrade", "--install", RELEASE, str(CHART), f"--values={VALUES}", "--values=-")
        self.helm(*command, *options, input=json.dumps({"env": dict(env or {})}))

    def set_proxy(self, mode: ProxyMode | None, on_all_addresses: bool = False) -> None:
        """Restart kube-proxy on every node in this mode, or with None remove it.

        In nftables mode it serves NodePorts only on the node's primary addresses, unless told to.
        """
        control.request(self._state, "kube_proxy", mode=mode, on_all_addresses=on_all_addresses)

    def daemon_log(self, node: str) -> str:
        """The log of the node's aws-node pod, over the starts that the kubelet has kept."""
        logs = self.lab.path(node, "/var/log/pods").glob("kube-system_aws-node-*/aws-node/*.log")
        return "".join(
            # containerd puts a time, a stream and a flag before each line.
            line.split(" ", 3)[-1]
            for log in sorted(logs)
            for line in log.read_text(errors="replace").splitlines(keepends=True)
        )

    def wait_for_daemons(self) -> None:
        """Wait until every node has a ready pod of the DaemonSet's latest template."""
        self.wait("every daemon is ready", self._is_rolled_out)

    def wait(self, goal: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            control.request(self._state, "kubernetes_check")
            if time.monotonic() > deadline:
                events = self.kubectl("events", "--all-namespaces", "--types=Warning")
                raise Problem(
                    f"after {_WAIT_SECONDS} s it is still not true that {goal}",
                    "the cluster's last warnings:\n" + "\n".join(events.splitlines()[-8:]),
                )
            time.sleep(0.5)

    def _max_pods(self, spec: LabSpec) -> int:
        """As a node image sets it: an address for each pod but aws-node and kube-proxy."""
        with suppress(SettingsError):  # the daemon will report bad settings
            if config.load(spec.env).prefix_delegation:
                return _KUBELETS_MAX_PODS
        described = self.lab.ec2("DescribeInstanceTypes", InstanceTypes=[spec.instance_type])
        network = described["InstanceTypes"][0]["NetworkInfo"]
        enis = (network.get("NetworkCards") or [network])[0]["MaximumNetworkInterfaces"]
        addresses = int(enis * (network["Ipv4AddressesPerInterface"] - 1))
        return min(addresses + 2, _KUBELETS_MAX_PODS)

    def _tag_nodes(self, name: str) -> None:
        for node in self.lab.nodes.values():
            tags = iam.required_tags(name, node.instance_id)
            self.lab.ec2(
                "CreateTags",
                Resources=[node.instance_id, node.primary_eni],
                Tags=[{"Key": key, "Value": value} for key, value in tags.items()],
            )

    def _set_iam_policy(self, more: Mapping[str, str]) -> None:
        """Limit the nodes to the smallest IAM policy that the lab's settings, plus `more`, need."""
        env = json.loads(self.lab.path(CONTROL_PLANE, VALUES).read_text())["env"] | dict(more)
        try:
            settings = config.load(env)
        except SettingsError:
            settings = config.load({})  # the daemon will report bad settings
        features = iam.Features.of(settings)
        vpc = self.lab.ec2("DescribeNetworkInterfaces")["NetworkInterfaces"][0]["VpcId"]
        self.lab.set_policy(iam.policy(env["CLUSTER_NAME"], vpc, features=features))

    def _is_rolled_out(self) -> bool:
        found = self.items("daemonsets,pods", "--namespace=kube-system", "-lk8s-app=aws-node")
        if not found or found[0]["kind"] != "DaemonSet":
            return False
        daemonset, *pods = found
        latest = daemonset["metadata"]["annotations"]["deprecated.daemonset.template.generation"]
        ready = 0
        for pod in pods:
            if pod["metadata"]["labels"]["pod-template-generation"] == latest:
                _raise_if_crashed(pod)
                ready += _is_ready(pod) and "deletionTimestamp" not in pod["metadata"]
        seen = daemonset["status"].get("observedGeneration") == daemonset["metadata"]["generation"]
        return seen and ready == len(self.lab.nodes)

    def _accepts_pods(self) -> bool:
        return all(
            _is_ready(node)
            # Ignore the taint that the daemon puts on a full node: the user should see it.
            and not any("kubernetes.io/" in each["key"] for each in node["spec"].get("taints", ()))
            for node in self.items("nodes")
        )

    def _run(self, program: str, arguments: tuple[str, ...], input: str | None) -> str:
        command = [str(programs.find(program)), *arguments]
        done = self.lab.run(CONTROL_PLANE, command, input=input, timeout=None)
        if done.returncode:
            raise Problem(
                f"`{program} {' '.join(arguments)}` failed", f"it said:\n{done.stderr.strip()}"
            )
        return done.stdout


def _is_ready(thing: Mapping[str, Any]) -> bool:
    conditions = thing["status"].get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def _raise_if_crashed(pod: Mapping[str, Any]) -> None:
    for container in pod["status"].get("containerStatuses", ()):
        ended = container["state"].get("terminated") or container["lastState"].get("terminated")
        if ended and not container["ready"]:
            raise Problem(
                f"the daemon of {pod['spec']['nodeName']} exited with status {ended['exitCode']}",
                f"it said:\n{ended.get('message', 'nothing').strip()}",
            )
