"""Runs ipamctl on nodes, each time in a short-lived pod that has the daemon's image and mounts."""

import json
import time
from collections.abc import Sequence

from ipamd.kube import daemonsets
from ipamd.kube.admin import Admin, Json

_AT_ONCE = 50
# What ipamctl needs to know on a node where the daemon has saved no settings.
_SETTINGS = ("HOST_CNI_", "AWS_EC2_METADATA_SERVICE_", "AWS_VPC_K8S_CNI_VETHPREFIX")
_WILL_NOT_START = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


class TemporaryPods:
    def __init__(
        self, admin: Admin, namespace: str, template: Json, seconds: float, purpose: str
    ) -> None:
        self._name = f"routed-eni-{purpose}"
        self._admin = admin
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._template = template
        self._seconds = seconds

    def run(self, words: Sequence[str], nodes: Sequence[str]) -> dict[str, Json | str]:
        """For each node, the command's JSON document, or why there is none."""
        results: dict[str, Json | str] = {}
        waiting = list(nodes)
        deadlines: dict[str, float] = {}  # by pod name
        try:
            while waiting or deadlines:
                while waiting and len(deadlines) < _AT_ONCE:
                    made = self._admin.create(self._pods, self._pod(words, waiting.pop()))
                    deadlines[made["metadata"]["name"]] = time.monotonic() + self._seconds
                time.sleep(0.5)
                for name, deadline in list(deadlines.items()):
                    if pod := self._admin.get(f"{self._pods}/{name}"):
                        result = self._result(pod, time.monotonic() > deadline)
                        if result is None:
                            continue
                        results[pod["spec"]["nodeName"]] = result
                        self._admin.delete(f"{self._pods}/{name}")
                    del deadlines[name]
        finally:
            for name in deadlines:
                self._admin.delete(f"{self._pods}/{name}")
        return {node: results.get(node, "its pod was deleted") for node in nodes}

    def _result(self, pod: Json, is_late: bool) -> Json | str | None:
        status = pod["status"]
        state = (status.get("containerStatuses") or [{}])[0].get("state", {})
        if "exitCode" in (ended := state.get("terminated", {})) and ended.get("containerID"):
            log = self._admin.text(f"{self._pods}/{pod['metadata']['name']}/log")
            try:
                return dict(json.loads(log[log.index("{") :]))
            except ValueError:
                return log.strip()[-400:] or f"ipamctl exited with status {ended['exitCode']}"
        waiting = state.get("waiting", {})
        if status["phase"] == "Failed" or waiting.get("reason") in _WILL_NOT_START or is_late:
            why = status.get("message") or waiting.get("message") or "no answer in time"
            return f"its pod did not run ({why})"
        return None

    def _pod(self, words: Sequence[str], node: str) -> Json:
        spec, daemon = self._template["spec"], daemonsets.daemon(self._template)
        volumes = [each for each in spec["volumes"] if "hostPath" in each or "emptyDir" in each]
        names = {each["name"] for each in volumes}
        container = {
            "name": "ipamctl",
            "command": ["ipamctl", words[0], "--output=json", *words[1:]],
            "env": [each for each in daemon.get("env", ()) if each["name"].startswith(_SETTINGS)],
            "volumeMounts": [each for each in daemon["volumeMounts"] if each["name"] in names],
            **{key: daemon[key] for key in ("image", "imagePullPolicy", "securityContext")},
        }
        return {
            "metadata": {
                "generateName": f"{self._name}-",
                "labels": {"app.kubernetes.io/name": self._name},
            },
            # It has no priority class: on a full node, the kubelet would evict a user's pod for it.
            "spec": {
                "nodeName": node,
                "hostNetwork": True,
                "dnsPolicy": "Default",
                "restartPolicy": "Never",
                "serviceAccountName": spec.get("serviceAccountName"),
                "automountServiceAccountToken": False,
                "terminationGracePeriodSeconds": 0,
                "tolerations": [{"operator": "Exists"}],
                "imagePullSecrets": spec.get("imagePullSecrets"),
                "containers": [container],
                "volumes": volumes,
            },
        }
