"""The chart values that keep what a present install has, for tools that cannot look it up."""

import re
from typing import Any

import yaml

from ipamd.diagnose.preflight.installation import Installation
from ipamd.kube import daemonsets, eniconfigs
from ipamd.kube.admin import Json

# These describe the old pod and its mounts. The chart leaves out the same ones when it inherits.
_STALE = (
    "MY_NODE_NAME",
    "MY_POD_NAME",
    "HOST_CNI_BIN_PATH",
    "HOST_CNI_CONFDIR_PATH",
    "VPC_CNI_VERSION",
)
_COPIED = ("priorityClassName", "tolerations", "nodeSelector", "affinity", "imagePullSecrets")
_CHARTS_LABELS = ("k8s-app", *(f"app.kubernetes.io/{k}" for k in ("name", "part-of", "version")))
_TOOLS_KEYS = ("kubectl.kubernetes.io/", "meta.helm.sh/", "helm.sh/", "argocd.argoproj.io/")
_OWNER_KEYS = (
    "meta.helm.sh/release-name",
    "argocd.argoproj.io/tracking-id",
    "app.kubernetes.io/instance",
)
_CHARTS_MOUNTS = (
    "/host/var/log/aws-routed-eni",
    "/host/proc/sys/net",
    "/var/run/aws-node",
    "/var/run/netns",
    "/run/xtables.lock",
    "/tmp",
)
_CONFLIST_TEMPLATE = "/app/10-aws.conflist"
_CONTROLLER_KEYS = {
    "enable-network-policy-controller": "enableNetworkPolicy",
    "enable-windows-ipam": "enableWindowsIpam",
    "enable-windows-prefix-delegation": "enableWindowsPrefixDelegation",
    "warm-prefix-target": "warmWindowsPrefixTarget",
    "warm-ip-target": "warmWindowsIPTarget",
    "minimum-ip-target": "minimumWindowsIPTarget",
    "branch-eni-cooldown": "branchENICooldown",
}


def of(found: Installation) -> dict[str, Any]:
    """A setting that comes from a Secret stays a reference to it."""
    if not (daemonset := found.daemonset):
        return {}
    pod, metadata = found.template["spec"], found.template["metadata"]
    selector, strategy = daemonset["spec"]["selector"], daemonsets.usual_strategy(daemonset)
    labels = metadata.get("labels", {})
    values = {
        "fullnameOverride": daemonset["metadata"]["name"],
        "nameOverride": labels.get("app.kubernetes.io/name"),
        "selector": selector,
        "takeOver": not found.is_ours,
        **_settings(found.container),
        "networkPolicy": found.enforces_policy,
        "serviceAccount": _account(found),
        # With OnDelete, the install would change no node.
        "updateStrategy": strategy if strategy["type"] == "RollingUpdate" else None,
        **{key: pod.get(key) for key in _COPIED},
        "podLabels": {
            key: value
            for key, value in labels.items()
            if key not in _CHARTS_LABELS and key not in selector.get("matchLabels", {})
        },
        "podAnnotations": _without_tools_keys(metadata.get("annotations", {})),
        "podSecurityContext": pod.get("securityContext"),
        "resources": found.container.get("resources"),
        **_volumes(found),
        **_controller_settings(found),
        "eniConfig": _eni_configs(found, daemonset),
    }
    values["imagePullSecrets"] = pod.get("imagePullSecrets") or (found.account or {}).get(
        "imagePullSecrets"
    )
    if found.enforces_policy:
        values["env"] = _agent_settings(found.agent_flags) | values["env"]
    if found.is_ours:
        values["image"] = _image(found.container)
    # This file is to be the only source of settings, so that removing one from it has effect.
    return {"inheritEnv": False} | {key: value for key, value in values.items() if value}


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False).rstrip()


class _Dumper(yaml.SafeDumper):
    """Quotes more than PyYAML would. Helm takes n for false, and 1e3 or 0o7 for a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if re.fullmatch(r"[A-Za-z/].+", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _settings(container: Json) -> Json:
    entries, sources = container.get("env", []), container.get("envFrom", [])
    texts = " ".join(entry.get("value", "") for entry in entries)
    plain, others = {}, []
    for entry in entries:
        name, value = entry["name"], entry.get("value", "")
        if name in _STALE and f"$({name})" not in texts:
            continue
        # `env` is sorted by name and cannot hold an empty value, which overrides an envFrom.
        is_plain = "valueFrom" not in entry and "$(" not in value and name.isidentifier()
        if not is_plain or (sources and not value):
            others.append(entry)
        elif value:
            plain[name] = value
    return {"env": plain, "extraEnv": others, "extraEnvFrom": sources}


def _agent_settings(flags: str) -> dict[str, str]:
    """Settings that match the policy agent's. It logs allowed flows at debug, its default."""
    env = {"IPAMD_POLICY_DIALECT": "eks"}
    if re.search(r"-enable-policy-event-logs(=(true|t|1))?( |$)", flags, re.IGNORECASE):
        level = re.search(r"-log-level[= ](\w+)", flags)
        env["IPAMD_POLICY_LOG"] = "denied" if level and level[1].lower() != "debug" else "all"
    return env


def _account(found: Installation) -> Json:
    name = found.template["spec"].get("serviceAccountName", "default")
    annotations = (found.account or {}).get("metadata", {}).get("annotations", {})
    kept = _without_tools_keys(annotations)
    return {"create": name != "default", "name": name} | ({"annotations": kept} if kept else {})


def _volumes(found: Installation) -> Json:
    volumes = {each["name"]: each for each in found.template["spec"].get("volumes", ())}
    settings = found.settings
    keys = {settings.bin_folder: "plugins", settings.conf_folder: "configuration"}
    values: Json = {"hostPaths": {}, "extraVolumeMounts": []}
    for mount in found.container.get("volumeMounts", ()):
        path, volume = mount["mountPath"].rstrip("/"), volumes[mount["name"]]
        key = "namespaces" if mount["name"] == "runtime-netns" else keys.get(path)
        if key and "hostPath" in volume:
            if (folder := volume["hostPath"]["path"]) not in ("/opt/cni/bin", "/etc/cni/net.d"):
                values["hostPaths"][key] = folder
        elif path == _CONFLIST_TEMPLATE:
            if text := _config_map_file(found, volume, mount.get("subPath", "")):
                values["cniConfig"] = {"enabled": True, "fileContents": text}
        # Old releases asked the container runtime for its sandboxes. We must not have its socket.
        elif path not in _CHARTS_MOUNTS and not path.endswith(("dockershim.sock", "cri.sock")):
            values["extraVolumeMounts"].append(mount)
    names = dict.fromkeys(mount["name"] for mount in values["extraVolumeMounts"])
    return values | {"extraVolumes": [volumes[name] for name in names]}


def _config_map_file(found: Installation, volume: Json, key: str) -> str | None:
    """The chart takes the file either as it is or in base64, as binaryData has it."""
    if not (name := volume.get("configMap", {}).get("name")):
        return None
    source = found.admin.get(f"/api/v1/namespaces/{found.namespace}/configmaps/{name}") or {}
    files: dict[str, str] = source.get("data", {}) | source.get("binaryData", {})
    return files.get(key)


def _controller_settings(found: Installation) -> Json:
    source = found.admin.get(f"/api/v1/namespaces/{found.namespace}/configmaps/amazon-vpc-cni")
    data = (source or {}).get("data", {})
    values = {name: data[key] for key, name in _CONTROLLER_KEYS.items() if key in data}
    if not found.enforces_policy and values.get("enableNetworkPolicy", "").lower() == "true":
        values["dropNetworkPolicy"] = True  # the controller runs, but nothing enforces policies
    return values


def _eni_configs(found: Installation, daemonset: Json) -> Json | None:
    """The ENIConfigs of the DaemonSet's release. Helm or Argo CD would delete any left out."""
    if not (found.settings.custom_networking and (owners := _owners(daemonset))):
        return None
    subnets = {
        each["metadata"]["name"]: {
            "id": spec["subnet"],
            "securityGroups": spec.get("securityGroups", []),
        }
        for each in found.admin.items(eniconfigs.RESOURCE.path)
        if owners & _owners(each) and "subnet" in (spec := each.get("spec", {}))
    }
    return {"create": True, "subnets": subnets} if subnets else None


def _owners(thing: Json) -> set[str]:
    """The names of the Helm release or the Argo CD application that an object belongs to."""
    marks = thing["metadata"].get("labels", {}) | thing["metadata"].get("annotations", {})
    return {marks[key].partition(":")[0] for key in _OWNER_KEYS if key in marks}


def _image(container: Json) -> Json:
    name, _, digest = container["image"].partition("@")
    repository, _, tag = name.rpartition(":") if ":" in name.rpartition("/")[2] else (name, "", "")
    image = {"repository": repository, "tag": tag, "digest": digest}
    return {k: v for k, v in image.items() if v} | {"pullPolicy": container["imagePullPolicy"]}


def _without_tools_keys(annotations: dict[str, str]) -> dict[str, str]:
    return {key: text for key, text in annotations.items() if not key.startswith(_TOOLS_KEYS)}
