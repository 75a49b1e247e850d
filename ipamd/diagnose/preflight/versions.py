"""Checks the versions of Kubernetes, and each node's kernel, runtime and architecture."""

import re
from collections import Counter
from collections.abc import Callable

from ipamd.diagnose.preflight.finding import Results, blocker, warning
from ipamd.diagnose.preflight.installation import Installation
from ipamd.errors import some
from ipamd.kube import OLDEST

_OLDEST = "{}.{}".format(*OLDEST)
# The oldest kernel of EKS's node images for the Kubernetes versions that we support.
_USUAL_KERNEL = (5, 10)
_TESTED_CONTAINERD = (1, 6)


def kubernetes(found: Installation) -> Results:
    name = str((found.admin.get("/version") or {}).get("gitVersion", "of an unknown version"))
    if _is_older(name, OLDEST):
        yield blocker(
            f"the cluster runs Kubernetes {name}, and routed-eni needs {_OLDEST} or later",
            "upgrade the cluster first",
        )
    yield f"Kubernetes {name}"


def nodes(found: Installation) -> Results:
    facts = {n["metadata"]["name"]: n["status"].get("nodeInfo", {}) for n in found.nodes}

    def having(key: str, test: Callable[[str], bool]) -> str:
        """The nodes whose fact passes the test, for a message."""
        return some(
            [f"{n} ({each[key]})" for n, each in facts.items() if each.get(key) and test(each[key])]
        )

    if names := having("kubeletVersion", lambda text: _is_older(text, OLDEST)):
        yield blocker(f"kubelets are older than {_OLDEST}: {names}", "upgrade these nodes first")
    if names := having("architecture", lambda text: text not in ("amd64", "arm64")):
        yield blocker(
            f"the image can be built only for amd64 and arm64, not for {names}",
            "keep the DaemonSet off these nodes with the value affinity",
        )
    runtime = "containerRuntimeVersion"
    if names := having(runtime, lambda text: text.startswith("docker:")):
        yield blocker(
            f"Docker names a pod's namespace by a path that the daemon cannot open: {names}",
            "move these nodes to containerd or CRI-O",
        )
    if names := having(
        runtime, lambda t: t.startswith("containerd:") and _is_older(t, _TESTED_CONTAINERD)
    ):
        yield warning(
            f"containerd before 1.6 has not been tested: {names}", "try a canary on such a node"
        )
    if names := having("kernelVersion", lambda text: _is_older(text, _USUAL_KERNEL)):
        yield warning(
            f"these kernels are far older than Linux 6.1, the oldest that was tested: {names}",
            "update them, or try a canary on such a node",
        )
    if names := having("osImage", lambda text: "Bottlerocket" in text):
        yield warning(
            f"Bottlerocket and its SELinux policy have not been tested: {names}",
            "try a canary on such a node",
        )
    yield f"{len(facts)} nodes"
    for key, word in (("kernelVersion", "Linux "), (runtime, ""), ("architecture", "")):
        if seen := Counter(each[key] for each in facts.values() if each.get(key)):
            yield word + some([name for name, _ in seen.most_common()])


def _is_older(text: str, oldest: tuple[int, int]) -> bool:
    found = re.search(r"(\d+)\.(\d+)", text)
    return found is not None and (int(found[1]), int(found[2])) < oldest
