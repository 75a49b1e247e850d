"""Watches ENIConfigs: their subnet and security groups, and which namespaces may use them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipamd.config import Settings
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.watch import Key, Watch
from ipamd.model import PoolChoice

NAMESPACES = "routed-eni/namespaces"
PODS_MAY_CHOOSE = "routed-eni/pods-may-choose"
_EXTERNAL_LABEL = "vpc.amazonaws.com/externalEniConfig"
RESOURCE = Resource("eniconfigs", "/apis/crd.k8s.amazonaws.com/v1alpha1")


@dataclass(frozen=True)
class EniConfig:
    name: str
    choice: PoolChoice | None  # None if the spec is malformed
    fault: str
    namespaces: frozenset[str]
    pods_may_choose: bool

    def admits(self, namespace: str) -> bool:
        return namespace in self.namespaces or "*" in self.namespaces


def name_for(settings: Settings, labels: Mapping[str, str], annotations: Mapping[str, str]) -> str:
    """The name of the ENIConfig of a Node with these labels and annotations."""
    names = (
        labels.get(_EXTERNAL_LABEL, ""),
        annotations.get(settings.eni_config_annotation, "").strip(),
        labels.get(settings.eni_config_label, ""),
    )
    return next(filter(None, names), "default")


def watch(client: Client) -> Watch[EniConfig]:
    return Watch(client, RESOURCE, read, substitute=_unusable)


def _unusable(key: Key, _: Json, __: EniConfig | None) -> EniConfig:
    """If a zone's ENIConfig were left out, its pods would use the one without the zone's name."""
    return EniConfig(key[1], None, "cannot be read", frozenset({"*"}), pods_may_choose=True)


def read(config: Json) -> EniConfig:
    name, annotations = config["metadata"]["name"], config["metadata"].get("annotations", {})
    try:
        choice, fault = _choice(name, config.get("spec")), ""
    except ValueError as error:
        choice, fault = None, str(error)
    return EniConfig(
        name,
        choice,
        fault,
        frozenset(re.findall(r"[^\s,]+", annotations.get(NAMESPACES, ""))),
        annotations.get(PODS_MAY_CHOOSE, "").strip().lower() in ("true", "1", "yes", "on"),
    )


def _choice(name: str, spec: Any) -> PoolChoice:
    """Validates the spec. The CRD has no schema, so the API server accepts anything."""
    if not isinstance(spec, dict) or not spec.get("subnet"):
        raise ValueError("has no spec.subnet")
    for key in spec:
        # If a misspelt key were ignored, pods would get the node's security groups.
        if "group" in key.lower() and key != "securityGroups":
            raise ValueError(f"has spec.{key[:40]}, which should be spec.securityGroups")
    groups = spec.get("securityGroups") or []
    if not isinstance(groups, list):
        raise ValueError("has a spec.securityGroups that is not a list")
    return PoolChoice(
        f"ENIConfig {name}",
        subnet_ids=(_id("subnet", spec["subnet"], "subnet"),),
        groups=frozenset(_id("sg", group, "securityGroups") for group in groups),
    )


def _id(kind: str, value: Any, field: str) -> str:
    text = str(value).strip()
    if not re.fullmatch(rf"{kind}-[0-9a-f]+", text):
        raise ValueError(f"has {text[:40]!r} in spec.{field}, which is no ID like {kind}-0a1b2c3d")
    return text
