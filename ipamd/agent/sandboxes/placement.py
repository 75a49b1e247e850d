"""What a pod's annotations ask of its addresses."""

import re
from collections.abc import Mapping

from ipamd.config import Settings
from ipamd.errors import NoAddress
from ipamd.model import Placement, Pod

POOL_ANNOTATION = "routed-eni/eni-config"
STICKY_ANNOTATION = "routed-eni/sticky"

_DURATION = re.compile(r"(\d{1,9})\s*([smh]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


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
    """Where there are no other pools. A pod that asks for one must not get the node's instead."""
    if wanted := annotations.get(POOL_ANNOTATION, "").strip():
        raise NoAddress(
            f"{pod} asks for ENIConfig {wanted[:253]!r}, and this node has only its own pool",
            f"remove the pod's annotation {POOL_ANNOTATION}, or set IPAMD_NAMESPACE_POOLS=true",
        )
    return Placement(sticky_seconds=sticky_seconds(settings, annotations))
