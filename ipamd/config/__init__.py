"""Reads the settings from the environment. Other modules get them as a `Settings` argument."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ipamd.config.settings import METRICS_PORT as METRICS_PORT
from ipamd.config.settings import WITHOUT_EFFECT as WITHOUT_EFFECT
from ipamd.config.settings import Settings as Settings
from ipamd.errors import SettingsError

STATE_FOLDER = Path("/var/run/aws-node")
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
FIELDS = {str(field.alias): field for field in Settings.model_fields.values()}

_LIKENESS = 0.8  # by difflib's ratio, MIN_IP_TARGET is 0.85 like MINIMUM_IP_TARGET
# Variables that the kubelet, AWS's libraries or usual manifests set, and that resemble a setting.
_OF_OTHERS = re.compile(
    r"\w+_SERVICE_(HOST|PORT(_\w+)?)|\w+_PORT(_\d+_\w+)?|(MY_|K8S_|KUBE_)?(POD|NODE)_(NAME|IP)"
    r"|AWS_ENDPOINT_URL\w*|AWS_EC2_METADATA_(DISABLED|V1_DISABLED|SERVICE_ENDPOINT_MODE)"
)


def allowed(name: str) -> str:
    extra = FIELDS[name].json_schema_extra
    assert isinstance(extra, dict)
    return str(extra["allowed"])


def given(environment: Mapping[str, str]) -> dict[str, str]:
    """The settings that are set, without the stray spaces and quotes of hand-written YAML."""
    values = {}
    for name in FIELDS:
        value = environment.get(name, "").strip()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1].strip()
        if value:
            values[name] = value
    return values


def load(environment: Mapping[str, str]) -> Settings:
    values: dict[str, Any] = given(environment)
    for name, value in values.items():
        if value != value.encode(errors="replace").decode():
            raise SettingsError(f"{name} is {value!r:.80}, which is not UTF-8", "save it as UTF-8")
    try:
        return Settings(**values)
    except ValidationError as error:
        *others, last = _refusals(values, error).values()
        raise SettingsError("\n".join([*map(str, others), last.cause]), last.remedy) from None


def without_refused(
    environment: Mapping[str, str],
) -> tuple[dict[str, str], dict[str, SettingsError]]:
    """The settings that the daemon accepts together, and why it refuses each of the others."""
    values: dict[str, Any] = given(environment)
    refused: dict[str, SettingsError] = {}
    while True:
        try:
            Settings(**values)
            return values, refused
        except ValidationError as error:
            found = _refusals(values, error)
        except SettingsError as error:  # a combination. The error starts with one of its settings.
            found = {error.cause.split()[0]: error}
        refused |= found
        rest = {name: value for name, value in values.items() if name not in found}
        values = rest if rest != values else {}


def _refusals(values: Mapping[str, str], error: ValidationError) -> dict[str, SettingsError]:
    return {
        name: SettingsError(f"{name} is {values[name]!r}", f"it must be {allowed(name)}")
        for name in (str(fault["loc"][0]) for fault in error.errors())
    }


def has_kubernetes(settings: Settings) -> bool:
    """Whether this node can use Kubernetes. If not, a setting that needs it is a SettingsError."""
    token = SERVICE_ACCOUNT / "token"
    if not settings.node_name:
        missing, remedy = "MY_NODE_NAME is not set", "set it to this Node's name"
    elif settings.kubeconfig:
        return True
    elif not os.path.exists(token):
        missing = f"there are no credentials at {token}"
        remedy = "mount the service account's token, or set IPAMD_KUBECONFIG"
    elif not (settings.cluster_endpoint or settings.service_host):
        missing, remedy = "KUBERNETES_SERVICE_HOST is not set", "set CLUSTER_ENDPOINT"
    else:
        return True
    fields = ("annotate_pod_ip", "taint_when_full", "custom_networking", "namespace_pools")
    for field in (*fields, "network_policy", "kubeconfig", "cluster_endpoint"):
        if getattr(settings, field):
            name = Settings.model_fields[field].alias
            raise SettingsError(f"{name} needs Kubernetes, and {missing}", remedy)
    return False


def for_child(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child process: this process's own, plus `variables`."""
    return {**os.environ, **variables}


def misspelt(environment: Mapping[str, str]) -> list[str]:
    """A warning for each variable that looks like a setting and is not one."""
    known = {_letters(name): name for name in (*FIELDS, *WITHOUT_EFFECT)}
    by_words = {_words(name): name for name in known.values()}
    warnings = []
    for name in sorted(environment.keys() - known.values()):
        if _OF_OTHERS.fullmatch(name):
            continue
        likeness = 0 if name.upper().startswith("IPAMD_") else _LIKENESS
        near = difflib.get_close_matches(_letters(name), known, n=1, cutoff=likeness)
        if meant := by_words.get(_words(name)) or (near and known[near[0]]):
            warnings.append(f"{name!r} is not a setting; did you mean {meant}?")
    return warnings


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.upper())


def _words(name: str) -> frozenset[str]:
    return frozenset(re.split(r"[\W_]+", name.upper()))
