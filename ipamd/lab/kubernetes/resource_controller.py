"""Plays the Kubernetes side of EKS's VPC resource controller.

It has no webhook, so a pod must state its own limit. Of a SecurityGroupPolicy it reads only
`podSelector.matchLabels` and the groups.
"""

import logging
import time
from collections.abc import Callable, Mapping

from ipamd.aws import branch_limits
from ipamd.errors import Problem
from ipamd.lab.controller import Controller, Json
from ipamd.model import POD_ENI

log = logging.getLogger(__name__)

# Takes a method, a path and a body. A PATCH is a JSON merge patch. Returns the status and the body.
Api = Callable[[str, str, Json | None], tuple[int, Json]]

_GROUP = "vpcresources.k8s.aws"
CNINODES = f"/apis/{_GROUP}/v1alpha1/cninodes"
POLICIES = f"/apis/{_GROUP}/v1beta1/securitygrouppolicies"
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_ENICONFIGS = "/apis/crd.k8s.amazonaws.com/v1alpha1/eniconfigs"


class ResourceController:
    def __init__(
        self, api: Api, ec2: Controller, instances: Mapping[str, str], cooldown: float = 60
    ) -> None:
        """`instances` has the instance ID of each Node."""
        self._api, self._ec2, self._instances, self._cooldown = api, ec2, instances, cooldown
        self._with_trunk: set[str] = set()
        self._branches: dict[str, str] = {}  # each pod's annotation, by its UID
        self._cooling: dict[str, float] = {}  # by annotation, when its branch is deleted

    def define(self) -> None:
        for kind, plural, version, scope in (
            ("CNINode", "cninodes", "v1alpha1", "Cluster"),
            ("SecurityGroupPolicy", "securitygrouppolicies", "v1beta1", "Namespaced"),
        ):
            schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            served = {"name": version, "served": True, "storage": True}
            spec = {
                "group": _GROUP,
                "scope": scope,
                "names": {"kind": kind, "plural": plural},
                "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
            }
            self._api(
                "POST", _DEFINITIONS, {"metadata": {"name": f"{plural}.{_GROUP}"}, "spec": spec}
            )

    def run(self) -> None:
        self.define()
        while True:
            try:
                self.reconcile()
            except (Problem, OSError) as error:
                log.warning("the VPC resource controller: %s", error)
            time.sleep(1)

    def reconcile(self) -> None:
        for node in self._instances.keys() - self._with_trunk:
            self._reconcile_node(node)
        status, found = self._api("GET", "/api/v1/pods", None)
        if status != 200:
            return
        pods = [p for p in found["items"] if p["status"]["phase"] not in ("Succeeded", "Failed")]
        for uid in self._branches.keys() - {pod["metadata"]["uid"] for pod in pods}:
            self._cooling[self._branches.pop(uid)] = time.monotonic() + self._cooldown
        for annotation in [a for a, until in self._cooling.items() if until <= time.monotonic()]:
            del self._cooling[annotation]
            self._ec2.delete_branch(annotation)
        for pod in pods:
            limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
            if POD_ENI in limits and pod["spec"].get("nodeName") in self._with_trunk:
                self._reconcile_pod(pod)

    def _reconcile_node(self, node: str) -> None:
        status, found = self._api("GET", f"{CNINODES}/{node}", None)
        if status == 404:
            new = {
                "apiVersion": f"{_GROUP}/v1alpha1",
                "kind": "CNINode",
                "metadata": {"name": node},
            }
            self._api("POST", CNINODES, new | {"spec": {}})
        features = {f["name"]: f.get("value") for f in found.get("spec", {}).get("features", ())}
        if "SecurityGroupsForPods" not in features:
            return
        config: Json = {}
        if name := features.get("CustomNetworking"):
            config = self._api("GET", f"{_ENICONFIGS}/{name}", None)[1].get("spec", {})
        instance_id = self._instances[node]
        self._ec2.trunk(instance_id, config.get("subnet", ""), config.get("securityGroups", ()))
        kind = self._ec2.instance_type(instance_id)
        most = branch_limits.estimate(kind["InstanceType"], kind["VCpuInfo"]["DefaultVCpus"])
        capacity = {"status": {"capacity": {POD_ENI: str(most)}}}
        if self._api("PATCH", f"/api/v1/nodes/{node}/status", capacity)[0] == 200:
            self._with_trunk.add(node)

    def _reconcile_pod(self, pod: Json) -> None:
        metadata = pod["metadata"]
        if POD_ENI in metadata.get("annotations", {}):
            return
        if metadata["uid"] not in self._branches:
            if not (groups := self._groups_of(metadata)):
                return
            instance_id = self._instances[pod["spec"]["nodeName"]]
            self._branches[metadata["uid"]] = self._ec2.branch(instance_id, groups)
        patch = {"metadata": {"annotations": {POD_ENI: self._branches[metadata["uid"]]}}}
        self._api("PATCH", "/api/v1/namespaces/{namespace}/pods/{name}".format_map(metadata), patch)

    def _groups_of(self, pod: Json) -> list[str]:
        groups: set[str] = set()
        for policy in self._api("GET", POLICIES, None)[1].get("items", ()):
            spec = policy.get("spec", {})
            wanted = spec.get("podSelector", {}).get("matchLabels", {})
            selects = "podSelector" in spec and wanted.items() <= pod.get("labels", {}).items()
            if selects and policy["metadata"]["namespace"] == pod["namespace"]:
                groups.update(spec.get("securityGroups", {}).get("groupIds", ()))
        return sorted(groups)
