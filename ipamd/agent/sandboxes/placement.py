"""Where a pod's addresses come from, and how long they are kept for it after its DEL."""

import re
from collections.abc import Awaitable, Callable, Mapping

from ipamd.agent.sandboxes import branch_annotation
from ipamd.config import Settings
from ipamd.errors import NoAddress
from ipamd.model import ALL_NICS, NIC_CONFIG, NODE_POOL, POD_ENI, Placement, Pod

POOL_ANNOTATION = "routed-eni/eni-config"
STICKY_ANNOTATION = "routed-eni/sticky"
# The kubelet sets it on each pod: to `api`, or to `file` or `http` for a static pod.
SOURCE_ANNOTATION = "kubernetes.io/config.source"

_DURATION = re.compile(r"(\d{1,9})\s*([smh]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


# It takes the pod, its UID, its annotations (None if the runtime passes none) and a deadline.
Placer = Callable[[Pod, str, Mapping[str, str] | None, float], Awaitable[Placement]]


async def without_kubernetes(
    settings: Settings, pod: Pod, uid: str, annotations: Mapping[str, str] | None, deadline: float
) -> Placement:
    annotations = annotations or {}
    if POD_ENI in annotations:
        return branch_annotation.placement(settings, pod, annotations[POD_ENI])
    if settings.pod_eni and annotations.get(SOURCE_ANNOTATION) == "api":
        raise NoAddress(
            f"{pod} may ask for a branch ENI, and ipamd has no way to read it from Kubernetes",
            "set MY_NODE_NAME and mount a service account's token, or unset ENABLE_POD_ENI",
        )
    return in_node_pool(settings, pod, annotations)


def sticky_seconds(settings: Settings, annotations: Mapping[str, str]) -> float:
    text = annotations.get(STICKY_ANNOTATION, "").strip().lower()
    if text in ("", "false", "no", "off"):
        return 0
    if text in ("true", "yes", "on"):
        return settings.sticky_limit
    if match := _DURATION.fullmatch(text):
        return min(int(match[1]) * _UNITS[match[2]], settings.sticky_limit)
    raise NoAddress(
        f"the pod's annotation {STICKY_ANNOTATION} is {text[:40]!r}",
        "it must be true, false, or a time such as 90s or 10m",
    )


def in_node_pool(settings: Settings, pod: Pod, annotations: Mapping[str, str]) -> Placement:
    """For a node that has only its own pool. A pod that asks for another pool is refused."""
    if wanted := annotations.get(POOL_ANNOTATION, "").strip():
        raise NoAddress(
            f"{pod} asks for ENIConfig {wanted[:253]!r}, and this node has only its own pool",
            f"remove the pod's annotation {POOL_ANNOTATION}, or set IPAMD_NAMESPACE_POOLS=true",
        )
    return in_pool(settings, pod, annotations, NODE_POOL)


def in_pool(settings: Settings, pod: Pod, annotations: Mapping[str, str], pool: str) -> Placement:
    sticky = sticky_seconds(settings, annotations)
    if annotations.get(NIC_CONFIG, "").strip() != ALL_NICS:
        return Placement(pool, sticky)
    asks = f"{pod} asks for an interface on each network card"
    if not settings.multi_nic:
        raise NoAddress(
            f"{asks}, and ENABLE_MULTI_NIC is false on this node",
            f"set it to true, or remove the pod's annotation {NIC_CONFIG}",
        )
    if sticky or pool != NODE_POOL:
        other = "a sticky address" if sticky else f"ENIConfig {pool}"
        raise NoAddress(f"{asks}, and for {other}", "a pod can have only one of the two")
    return Placement(all_cards=True)
