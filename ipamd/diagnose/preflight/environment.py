"""Works out a container's environment as the kubelet does, through envFrom and valueFrom."""

import base64
import re
from dataclasses import dataclass, field
from functools import cache

from ipamd.kube.admin import Admin, Json
from ipamd.kube.errors import ApiError

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_KINDS = {"configMap": "ConfigMap", "secret": "Secret"}


@dataclass
class Environment:
    values: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # such as "ConfigMap cni"
    secret: set[str] = field(default_factory=set)  # names whose values must not be shown
    missing: list[str] = field(default_factory=list)  # what the pod needs and the cluster lacks
    unreadable: list[str] = field(default_factory=list)

    def put(self, name: str, value: str, origin: str = "", is_secret: bool = False) -> None:
        self.values[name], self.origins[name] = value, origin
        self.secret.discard(name)
        if is_secret:
            self.secret.add(name)


def resolve(admin: Admin, namespace: str, container: Json) -> Environment:
    """A variable that differs from pod to pod, such as the node's name, is left out."""
    found = Environment()

    @cache
    def data(kind: str, name: str, optional: bool) -> dict[str, str] | None:
        try:
            source = admin.get(f"/api/v1/namespaces/{namespace}/{kind.lower()}s/{name}")
        except ApiError as error:
            if error.status != 403:
                raise
            found.unreadable.append(f"{kind} {name}")
            return None
        if source is None:
            found.missing += [] if optional else [f"{kind} {name}"]
            return None
        pairs = source.get("data", {})
        if kind == "Secret":
            return {k: base64.b64decode(v).decode(errors="replace") for k, v in pairs.items()}
        return dict(pairs)

    for source in container.get("envFrom", ()):
        for key, kind in _KINDS.items():
            if named := source.get(f"{key}Ref"):
                pairs = data(kind, named["name"], named.get("optional", False)) or {}
                for name, value in pairs.items():
                    origin = f"{kind} {named['name']}"
                    found.put(source.get("prefix", "") + name, value, origin, kind == "Secret")
    for entry in container.get("env", ()):
        name, source = entry["name"], entry.get("valueFrom")
        if not source:
            _put_expanded(found, name, entry.get("value", ""))
        elif "fieldRef" in source or "resourceFieldRef" in source:
            found.values.pop(name, None)
        for key, kind in _KINDS.items():
            if named := (source or {}).get(f"{key}KeyRef"):
                optional, origin = named.get("optional", False), f"{kind} {named['name']}"
                held = data(kind, named["name"], optional)
                if held is not None and named["key"] in held:
                    found.put(name, held[named["key"]], origin, kind == "Secret")
                elif held is not None and not optional:
                    found.missing.append(f"the key {named['key']} of {origin}")
    return found


def _put_expanded(found: Environment, name: str, text: str) -> None:
    """$(NAME) is an earlier variable, and stays as it is if there is none. $$ is one dollar."""
    is_secret = any(each in found.secret for each in _REFERENCE.findall(text))
    value = _REFERENCE.sub(lambda m: "$" if m[1] is None else found.values.get(m[1], m[0]), text)
    found.put(name, value, is_secret=is_secret)
