"""Validates a call against the CNI specification, and formats errors as it requires.

The daemon and the plugin both use this module, so they reject the same calls.
"""

import json
import re
from typing import Any, NamedTuple

VERSIONS = ("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
STDIN_LIMIT = 4 << 20
POD_ANNOTATIONS = "io.kubernetes.cri.pod-annotations"  # a CNI capability

INCOMPATIBLE_VERSION = 1
UNKNOWN_CONTAINER = 3
INVALID_ENVIRONMENT = 4
IO_FAILURE = 5
UNDECODABLE = 6
INVALID_CONFIGURATION = 7
TRY_AGAIN_LATER = 11
NOT_AVAILABLE = 50
# The specification reserves codes from 100 up for a plugin's own errors.
WIRING_FAILED = 100
INTERNAL_ERROR = 101

_FIRST_VERSION = {
    "ADD": "0.3.0",
    "DEL": "0.3.0",
    "CHECK": "0.4.0",
    "GC": "1.1.0",
    "STATUS": "1.1.0",
}
_REQUIRED = {
    "ADD": ("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"),
    "CHECK": ("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"),
    "DEL": ("CNI_CONTAINERID", "CNI_IFNAME"),
}
# The container ID must fit in a link's alias and in a file name.
_FORMS = {
    "CNI_CONTAINERID": (
        re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,159}"),
        "up to 160 letters, digits, '_', '.' and '-', starting with a letter or digit",
    ),
    "CNI_IFNAME": (
        re.compile(r"(?!\.\.?$)(?!.*[/:%])[!-~]{1,15}"),
        "up to 15 ASCII characters, without '/', ':', '%' or spaces",
    ),
    "CNI_NETNS": (re.compile(r"/[^\0]{0,4095}"), "the absolute path of a network namespace"),
}
_NETWORK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")
_POD_NAME_LIMIT = 253


class CniError(Exception):
    def __init__(self, code: int, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.code = code
        self.cause = cause
        self.remedy = remedy

    def document(self, stdin: bytes) -> bytes:
        """The error as CNI JSON. Container runtimes show it as "<msg>; <details>"."""
        version = _stated_version(stdin)
        return dump(
            {
                "cniVersion": version if version in VERSIONS else VERSIONS[-1],
                "code": self.code,
                "msg": self.cause,
                "details": self.remedy,
            }
        )


class Call(NamedTuple):
    command: str
    container_id: str
    ifname: str
    netns: str
    pod_namespace: str
    pod_name: str
    pod_uid: str
    version: str
    network: str
    config: dict[str, Any]


def dump(document: dict[str, Any]) -> bytes:
    return json.dumps(document).encode() + b"\n"


def version_document(stdin: bytes) -> bytes:
    version = _stated_version(stdin) or VERSIONS[-1]
    return dump({"cniVersion": version, "supportedVersions": VERSIONS})


def parse(environment: dict[bytes, bytes], stdin: bytes) -> Call:
    """Validates a call of any command but VERSION. Raises CniError."""
    variables = {
        name.decode(errors="replace"): value.decode(errors="backslashreplace")
        for name, value in environment.items()
    }
    command = _command(variables)
    _check_variables(command, variables)
    config = _decode(stdin)
    arguments = dict(pair.partition("=")[::2] for pair in variables.get("CNI_ARGS", "").split(";"))
    return Call(
        command=command,
        container_id=variables.get("CNI_CONTAINERID", ""),
        ifname=variables.get("CNI_IFNAME", ""),
        netns=variables.get("CNI_NETNS", ""),
        pod_namespace=_pod_argument(arguments, "K8S_POD_NAMESPACE"),
        pod_name=_pod_argument(arguments, "K8S_POD_NAME"),
        pod_uid=_pod_argument(arguments, "K8S_POD_UID"),
        version=_version(command, config),
        network=_network(config),
        config=config,
    )


def shown(value: object) -> str:
    """Quotes and shortens a value from the caller, for use in an error message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _command(variables: dict[str, str]) -> str:
    command = variables.get("CNI_COMMAND", "")
    if command not in _FIRST_VERSION:
        raise CniError(
            INVALID_ENVIRONMENT,
            f"CNI_COMMAND is {shown(command) if command else 'not set'}",
            "aws-cni is a CNI plugin, which a container runtime executes with CNI_COMMAND set to "
            "ADD, DEL, CHECK, STATUS, GC or VERSION",
        )
    return command


def _check_variables(command: str, variables: dict[str, str]) -> None:
    required = _REQUIRED.get(command, ())
    if missing := [name for name in required if not variables.get(name)]:
        raise CniError(
            INVALID_ENVIRONMENT,
            f"{command} is missing {', '.join(missing)}",
            f"the runtime must set {', '.join(required)}",
        )
    for name in required:
        pattern, form = _FORMS[name]
        if not pattern.fullmatch(variables[name]):
            raise CniError(
                INVALID_ENVIRONMENT, f"{name} is {shown(variables[name])}", f"it must be {form}"
            )


def _pod_argument(arguments: dict[str, str], key: str) -> str:
    value = arguments.get(key, "")
    if len(value) > _POD_NAME_LIMIT:
        raise CniError(
            INVALID_ENVIRONMENT,
            f"{key} in CNI_ARGS has {len(value)} characters",
            f"it may have {_POD_NAME_LIMIT}",
        )
    # Escape control characters, because the name appears in logs and on terminals.
    return value if value.isprintable() else value.encode("unicode_escape").decode()


def _decode(stdin: bytes) -> dict[str, Any]:
    remedy = "the runtime must write the network configuration there, as one JSON object"
    if len(stdin) > STDIN_LIMIT:
        raise CniError(
            UNDECODABLE,
            "stdin is over the limit of 4 MiB",
            "shrink the network configuration, or the pod's annotations that it carries",
        )
    if not stdin.strip():
        raise CniError(UNDECODABLE, "stdin is empty", remedy)
    try:
        config = json.loads(stdin.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise CniError(UNDECODABLE, f"stdin is not JSON ({error})", remedy) from None
    if not isinstance(config, dict):
        raise CniError(UNDECODABLE, "stdin is not a JSON object", remedy)
    return config


def _stated_version(stdin: bytes) -> str:
    try:
        version = _decode(stdin).get("cniVersion")
    except CniError:
        return ""
    return version if isinstance(version, str) else ""


def _version(command: str, config: dict[str, Any]) -> str:
    version = config.get("cniVersion")
    allowed = VERSIONS[VERSIONS.index(_FIRST_VERSION[command]) :]
    if not isinstance(version, str) or version not in allowed:
        raise CniError(
            INCOMPATIBLE_VERSION,
            f"cniVersion is {'missing' if version is None else shown(version)}",
            f"{command} works with {', '.join(allowed)}",
        )
    return version


def _network(config: dict[str, Any]) -> str:
    name = config.get("name")
    if not isinstance(name, str) or not _NETWORK_NAME.fullmatch(name):
        raise CniError(
            INVALID_CONFIGURATION,
            f"the network's name is {'missing' if name is None else shown(name)}",
            "give the configuration a \"name\" of letters, digits, '_', '.' and '-'",
        )
    return name
