"""The steps of going back. Each is safe to repeat, so a second run finishes an interrupted one."""

import time
from collections.abc import Callable, Sequence

from ipamd.diagnose.cluster.temporary_pods import TemporaryPods
from ipamd.diagnose.preflight.commands import Target
from ipamd.errors import Problem, some
from ipamd.kube import CANARY_LABEL, daemonsets, kubeconfig
from ipamd.kube.admin import Admin, Json
from ipamd.kube.daemonsets import CANARY, FORMER_STRATEGY, PART_OF
from ipamd.kube.errors import ApiError
from ipamd.kube.node import CONDITION, TAINT

_NODES = "/api/v1/nodes"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Rollback:
    """`chosen` names the nodes that go back. If it is empty, all do, and our objects go too."""

    def __init__(
        self, target: Target, chosen: Sequence[str], seconds: float, tell: Callable[[str], None]
    ) -> None:
        admin = Admin(kubeconfig.of_administrator(target.kubeconfig, target.context))
        self._target, namespace = target, target.namespace
        self._admin, self._namespace, self._chosen = admin, namespace, chosen
        self._seconds, self._tell = seconds, tell
        found = daemonsets.find(admin, namespace)
        self._canary = admin.get(daemonsets.path(namespace, CANARY))
        templates = list(daemonsets.templates(admin, found)) if found else []
        theirs = [each for each in templates if not daemonsets.is_ours(each)]
        if not (found and theirs):
            raise Problem(
                f"{namespace} has no DaemonSet with a revision of amazon-vpc-cni-k8s to go back to",
                "put its DaemonSet in place with `kubectl replace`, and run this again",
            )
        ours = [self._canary["spec"]["template"]] if self._canary else []
        ours += filter(daemonsets.is_ours, templates)
        # The patch that makes room for a canary must be undone even if the canary is missing.
        if not ours and FORMER_STRATEGY not in found["metadata"].get("annotations", {}):
            raise Problem(
                f"{namespace} has neither a canary nor a revision of routed-eni",
                "if nodes still hold its files, install the canary, and run this again",
            )
        self._daemonset, self._theirs = found, theirs[0]
        self._path = daemonsets.path(namespace, found["metadata"]["name"])
        self._account = self._theirs["spec"].get("serviceAccountName", "default")
        self._commands = (
            TemporaryPods(admin, namespace, ours[0], seconds, "rollback") if ours else None
        )
        served = {pod["spec"]["nodeName"] for pod in self._daemons()}
        if unknown := sorted(set(chosen) - served):
            raise Problem(
                f"no aws-node pod runs on a node named {some(unknown)}",
                "give names that `kubectl get nodes` lists",
            )
        self._nodes = set(chosen) or served

    def run(self, yes: bool, force: bool) -> Json:
        """Without `yes`, it only finds what stands in the way."""
        is_replaced = daemonsets.is_ours(self._daemonset["spec"]["template"])
        if is_replaced and not force and not self._has_rights_without_us():
            raise Problem(
                f"the service account {self._account} has no ClusterRole of amazon-vpc-cni-k8s, "
                "so that plugin may fail on each node that goes back",
                "apply its ClusterRole and ClusterRoleBinding again. If the account has those "
                "rights in another way, pass --force",
            )
        ours = sorted({p["spec"]["nodeName"] for p in self._daemons() if daemonsets.is_ours(p)})
        ours = [node for node in ours if node in self._nodes]
        self._tell(f"checking the pods of {len(ours)} nodes")
        checked = self._on_nodes("rollback-check", ours)
        result: Json = {
            "nodes": ours,
            "obstacles": [
                {"node": node, **each}
                for node, found in checked.items()
                for each in (_unchecked(found) if isinstance(found, str) else found["obstacles"])
                if not self._init_container_sets(each.get("unless_set"))
            ],
            "rolled_back": False,
            "unfinished": {},
            "kept": {},
            "last_step": None,
        }
        if not yes or (result["obstacles"] and not force):
            return result
        self._hand_over()
        ready = self._wait_for_upstream()
        unfinished = dict.fromkeys(sorted(self._nodes - ready), "its aws-node pod is not ready")
        self._tell(
            f"removing our files and rules from {len(ready)} nodes"
            if self._commands
            else "there is no canary, so no node is cleaned. If one ran, install it and repeat this"
        )
        for node, done in self._on_nodes("uninstall", sorted(ready)).items():
            if isinstance(done, str):
                unfinished[node] = done
            elif done["kept"]:
                result["kept"][node] = done["kept"]
            if isinstance(done, dict) and (pods := done.get("unfiltered")):
                self._tell(
                    f"on {node}, aws-eks-nodeagent does not filter {some(pods)}; replace them"
                )
            self._clear_node(node)
        if not (self._chosen or unfinished):
            result["last_step"] = self._helm_command()
            self._delete_our_objects()
        return result | {"rolled_back": True, "unfinished": unfinished}

    def _init_container_sets(self, name: str | None) -> bool:
        containers = self._theirs["spec"].get("initContainers", ())
        wanted = {"name": name, "value": "true"}
        return any(wanted in container.get("env", ()) for container in containers)

    def _on_nodes(self, command: str, nodes: Sequence[str]) -> dict[str, Json | str]:
        return self._commands.run([command], nodes) if self._commands else {}

    def _daemons(self) -> list[Json]:
        """The pods of both DaemonSets that have a node."""
        owners = [each for each in (self._daemonset, self._canary) if each]
        pods = self._admin.items(f"/api/v1/namespaces/{self._namespace}/pods")
        return [
            pod
            for pod in pods
            if pod["spec"].get("nodeName") and any(daemonsets.owns(o, pod) for o in owners)
        ]

    def _hand_over(self) -> None:
        admin, daemonset = self._admin, self._daemonset
        ours = [
            p for p in self._daemons() if daemonsets.is_ours(p) and daemonsets.owns(daemonset, p)
        ]
        template = {"$patch": "replace", **daemonsets.without_canary(self._theirs)}
        if not self._chosen:
            # With OnDelete, our pods would stay.
            strategy = "RollingUpdate" if ours else daemonsets.usual_strategy(daemonset)["type"]
            spec = {"updateStrategy": {"type": strategy}, "template": template}
            annotations = {FORMER_STRATEGY: None}
            admin.patch(self._path, {"metadata": {"annotations": annotations}, "spec": spec})
        elif daemonsets.is_ours(daemonset["spec"]["template"]):
            admin.patch(self._path, daemonsets.holding_updates(daemonset, template))
        for pod in ours:
            if pod["spec"]["nodeName"] in self._chosen:
                admin.delete(f"/api/v1/namespaces/{self._namespace}/pods/{pod['metadata']['name']}")
        for node in list(admin.items(_NODES, labelSelector=CANARY_LABEL)):
            if (name := node["metadata"]["name"]) in self._chosen or not self._chosen:
                admin.patch(f"{_NODES}/{name}", {"metadata": {"labels": {CANARY_LABEL: None}}})

    def _wait_for_upstream(self) -> set[str]:
        """Returns the nodes that upstream serves. Gives up if none is added within the timeout."""
        most, deadline = -1, 0.0
        while True:
            pods = self._daemons()
            ready = {pod["spec"]["nodeName"] for pod in pods if _is_ready(pod)}
            ready -= {pod["spec"]["nodeName"] for pod in pods if daemonsets.is_ours(pod)}
            if not self._chosen:
                self._nodes |= {pod["spec"]["nodeName"] for pod in pods}
            ready &= self._nodes
            if len(ready) > most:
                most, deadline = len(ready), time.monotonic() + self._seconds
                self._tell(f"amazon-vpc-cni-k8s serves {most} of {len(self._nodes)} nodes")
            if ready == self._nodes:
                return ready
            if time.monotonic() > deadline:
                self._nodes &= {node["metadata"]["name"] for node in self._admin.items(_NODES)}
                return ready
            time.sleep(1)

    def _clear_node(self, name: str) -> None:
        """Removes our taint and our condition."""
        path = f"{_NODES}/{name}"
        while node := self._admin.get(path):
            if any(each["type"] == CONDITION for each in node["status"].get("conditions", ())):
                gone = {"type": CONDITION, "$patch": "delete"}
                node = self._admin.patch(f"{path}/status", {"status": {"conditions": [gone]}})
            taints = node["spec"].get("taints", [])
            others = [each for each in taints if each["key"] != TAINT]
            # A patch replaces all taints, so the resourceVersion guards against other changes.
            unchanged = {"resourceVersion": node["metadata"]["resourceVersion"]}
            try:
                if others != taints:
                    self._admin.patch(path, {"metadata": unchanged, "spec": {"taints": others}})
                return
            except ApiError as error:
                if error.status != 409:
                    raise

    def _helm_command(self) -> str | None:
        """What removes Helm's record of our release, if Helm installed it."""
        role = self._admin.get(f"{_RBAC}/clusterroles/routed-eni") or {"metadata": {}}
        marks = role["metadata"].get("annotations", {})
        if not (release := marks.get("meta.helm.sh/release-name")):
            return None
        if self._canary or "helm.sh/resource-policy" in marks:
            return self._target.command("helm", "uninstall", release)
        # This release made the DaemonSet, so `helm uninstall` would delete it.
        return self._target.command(
            "kubectl", "delete", "secret", "-l", f"owner=helm,name={release}"
        )

    def _delete_our_objects(self) -> None:
        admin, space, account = self._admin, f"namespaces/{self._namespace}", self._account
        shared = (
            f"/api/v1/{space}/serviceaccounts/{account}",
            f"/api/v1/{space}/configmaps/amazon-vpc-cni",
        )
        for path in (self._path, *shared):
            if (found := admin.get(path)) and daemonsets.is_ours(found):
                keys = found["metadata"].get("annotations", {})
                annotations = {key: None for key in keys if key.startswith("routed-eni/")}
                labels = {PART_OF: None, "app.kubernetes.io/version": None}
                admin.patch(path, {"metadata": {"annotations": annotations, "labels": labels}})
        kinds = [
            f"/apis/batch/v1/{space}/jobs",
            f"{_RBAC}/{space}/rolebindings",
            f"{_RBAC}/{space}/roles",
            f"/api/v1/{space}/serviceaccounts",
        ]
        if self._has_rights_without_us():
            kinds += [f"{_RBAC}/clusterrolebindings", f"{_RBAC}/clusterroles"]
        else:
            self._tell(f"keeping the ClusterRole routed-eni, since {account} has no other")
        for kind in kinds:
            for each in list(admin.items(kind, labelSelector=f"{PART_OF}=routed-eni")):
                admin.delete(f"{kind}/{each['metadata']['name']}")
        admin.delete(f"/apis/monitoring.coreos.com/v1/{space}/podmonitors/{CANARY}")
        admin.delete(daemonsets.path(self._namespace, CANARY))

    def _has_rights_without_us(self) -> bool:
        subject = {"kind": "ServiceAccount", "name": self._account, "namespace": self._namespace}
        return any(
            each.items() >= subject.items()
            for binding in self._admin.items(f"{_RBAC}/clusterrolebindings")
            if not daemonsets.is_ours(binding)
            for each in binding.get("subjects") or ()
        )


def _unchecked(why: str) -> list[Json]:
    return [{"subject": "its pods", "cause": f"they could not be checked: {why}"}]


def _is_ready(pod: Json) -> bool:
    conditions = pod["status"].get("conditions", ())
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]
