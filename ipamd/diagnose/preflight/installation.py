"""A read-only view of what runs on the cluster. Each source is read when it is first needed."""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from ipamd import config
from ipamd.config import Settings
from ipamd.diagnose.preflight import environment
from ipamd.diagnose.preflight.environment import Environment
from ipamd.kube import daemonsets
from ipamd.kube.admin import Admin, Json
from ipamd.model import ALL_NICS, NIC_CONFIG, POD_ENI

POLICY_AGENT = "aws-eks-nodeagent"
_ENFORCES = re.compile(r"-enable-network-policy(=(true|t|1))?( |$)", re.IGNORECASE)
_COMPUTE_TYPE = "eks.amazonaws.com/compute-type"


class Pods(NamedTuple):
    per_node: Counter[str]  # those that have an address of their own
    with_branch_eni: list[str]
    with_several_cards: list[str]


class Installation:
    def __init__(self, admin: Admin, namespace: str) -> None:
        self.admin, self.namespace = admin, namespace
        self.daemonset = daemonsets.find(admin, namespace)
        self.template: Json = {"metadata": {}, "spec": {"containers": []}}
        self.container: Json = {}
        if self.daemonset:
            self.template = daemonsets.without_canary(self.daemonset["spec"]["template"])
            self.container = daemonsets.daemon(self.template)
        self.is_ours = daemonsets.is_ours(self.template)

    @cached_property
    def environment(self) -> Environment:
        return environment.resolve(self.admin, self.namespace, self.container)

    @cached_property
    def settings(self) -> Settings:
        """With defaults in place of what the daemon would refuse."""
        return config.load(config.without_refused(self.environment.values)[0])

    @cached_property
    def account(self) -> Json | None:
        name = self.template["spec"].get("serviceAccountName", "default")
        return self.admin.get(f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{name}")

    @cached_property
    def agent_flags(self) -> str:
        """The command line of the policy agent of amazon-vpc-cni-k8s. Empty if there is none."""
        return " ".join(
            word
            for each in self.template["spec"]["containers"]
            if each["name"] == POLICY_AGENT
            for word in (*each.get("command", ()), *each.get("args", ()))
        )

    @property
    def enforces_policy(self) -> bool:
        """Whether the policy agent of amazon-vpc-cni-k8s enforces NetworkPolicy."""
        return bool(_ENFORCES.search(self.agent_flags))

    @cached_property
    def nodes(self) -> list[Json]:
        """The nodes that the DaemonSet can run on: not Windows, Fargate, hybrid or Auto Mode."""
        wanted = self.template["spec"].get("nodeSelector", {}).items()
        return [
            node
            for node in self.admin.items("/api/v1/nodes")
            if (labels := node["metadata"].get("labels", {})).items() >= wanted
            and labels.get("kubernetes.io/os", "linux") == "linux"
            and labels.get(_COMPUTE_TYPE) not in ("fargate", "hybrid", "auto")
        ]

    @cached_property
    def pods(self) -> Pods:
        found = Pods(Counter(), [], [])
        running = "status.phase!=Succeeded,status.phase!=Failed"
        for pod in self.admin.items("/api/v1/pods", fieldSelector=running):
            if pod["spec"].get("hostNetwork") or not pod["spec"].get("nodeName"):
                continue
            found.per_node[pod["spec"]["nodeName"]] += 1
            name = "{namespace}/{name}".format_map(pod["metadata"])
            annotations = pod["metadata"].get("annotations", {})
            if POD_ENI in annotations:
                found.with_branch_eni.append(name)
            if annotations.get(NIC_CONFIG) == ALL_NICS:
                found.with_several_cards.append(name)
        return found

    def names(self, group: str, plural: str) -> list[str]:
        """The objects of one kind, in all namespaces. `group` includes the version."""
        found = (each["metadata"] for each in self.admin.items(f"/apis/{group}/{plural}"))
        return ["/".join(filter(None, (m.get("namespace"), m["name"]))) for m in found]
