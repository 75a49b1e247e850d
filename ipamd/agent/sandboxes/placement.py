"""Which pool a pod's addresses come from, and how long they are kept for it after its DEL."""

import re
from collections.abc import Awaitable, Callable, Mapping

from ipamd.config import Settings
from ipamd.errors import NoAddress
from ipamd.model import Placement, Pod

POOL_ANNOTATION = "routed-eni/eni-config"
STICKY_ANNOTATION = "routed-eni/sticky"

_DURATION = re.compile(r"(\d{1,9})\s*([smh]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


# It takes the pod, its UID, its annotations (None if the runtime passes none) and a deadline.
Placer = Callable[[Pod, str, Mapping[str, str] | None, float], Awaitable[Placement]]


async def without_kubernetes(
    settings: Settings, pod: Pod, uid: str, annotations: Mapping[str, str] | None, deadline: float
) -> Placement:
    return in_node_pool(settings, pod, annotations or {})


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
    return Placement(sticky_seconds=sticky_seconds(settings, annotations))
