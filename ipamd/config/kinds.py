"""The kinds of value that a setting can have, and how each is read from text."""

import json
import re
from ipaddress import IPv4Address, IPv4Network, IPv6Address, ip_address, ip_network
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def setting(name: str, default: Any, allowed: str, text: str, **bounds: Any) -> Any:
    return Field(
        default, alias=name, description=text, json_schema_extra={"allowed": allowed}, **bounds
    )


def switch(name: str, default: bool, text: str) -> Any:
    return setting(name, default, "true or false", text)


def count(name: str, text: str) -> Any:
    return setting(name, None, "a whole number from 0 to 100000", text, ge=0, le=100_000)


def seconds(name: str, default: int, least: int, most: int, text: str) -> Any:
    return setting(name, default, f"seconds, from {least} to {most}", text, ge=least, le=most)


def mtu(name: str, default: int | None, text: str) -> Any:
    return setting(name, default, "a whole number from 576 to 9001", text, ge=576, le=9001)


def url(name: str, default: str, text: str) -> Any:
    pattern = r"^https?://[^\s/]+(/\S*)?$"
    return setting(name, default, "an http:// or https:// URL", text, pattern=pattern)


def path(name: str, default: str, text: str, pattern: str = "^/") -> Any:
    return setting(name, default, "an absolute path", text, pattern=pattern)


def _cidrs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    networks = [ip_network(part, strict=False) for part in re.split(r"[\s,]+", value) if part]
    # One list may serve clusters of both families; IPv6 entries cannot match our traffic.
    return tuple(dict.fromkeys(network for network in networks if network.version == 4))


def _addresses(value: Any) -> Any:
    return tuple(ip_address(part) for part in re.split(r"[\s,]+", value) if part)


def mark(value: Any) -> Any:
    return int(value, 0) if isinstance(value, str) else value


def free_mark_bits(connmark: int) -> list[int]:
    """The lowest seven mark bits that the connmark, portmap and kube-proxy do not use."""
    taken = connmark | 0xE000
    return [1 << place for place in range(32) if not taken >> place & 1][:7]


def leaves_free_bits(connmark: int) -> int:
    if len(free_mark_bits(connmark)) < 7:
        raise ValueError(connmark)
    return connmark


def tags(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def plugins(value: Any) -> Any:
    entries = json.loads(value)
    json.dumps(entries, allow_nan=False)  # Python reads NaN, and container runtimes do not
    for entry in entries if isinstance(entries, list) else [None]:
        name = entry.get("type") if isinstance(entry, dict) else None
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or name == "aws-cni":
            raise ValueError(value)
    return entries


def pairs(value: Any) -> Any:
    parts = [part.partition("=") for part in value.split(",") if part.strip()]
    pairs = tuple((key.strip(), text.strip() if equals else None) for key, equals, text in parts)
    if not all(key for key, _ in pairs):
        raise ValueError(value)
    return pairs


def groups(value: Any) -> Any:
    groups = frozenset(re.findall(r"[^\s,]+", value.lower()))
    if not all(re.fullmatch(r"sg-[0-9a-f]{8,17}", group) for group in groups):
        raise ValueError(value)
    return groups


def taggable(tags: dict[str, str]) -> dict[str, str]:
    for key, value in tags.items():
        if not 0 < len(key) <= 128 or len(value) > 256:
            raise ValueError(key)
        if key.startswith("aws:") or "k8s.amazonaws.com/" in key:
            raise ValueError(key)
    return tags


def veth_prefix(prefix: str) -> str:
    # iptables matches `<prefix>+`, which must not catch the host's own links.
    if any(name.startswith(prefix) for name in ("eth", "vlan", "lo", "ens", "enp", "enx", "enX")):
        raise ValueError(prefix)
    return prefix


def listen_address(value: str) -> str:
    if not value.startswith("unix:/") and not 0 < int(value.rpartition(":")[2]) < 65536:
        raise ValueError(value)
    return value


def log_level(value: Any) -> Any:
    level = str(value).upper()
    return {"WARN": "WARNING", "FATAL": "ERROR", "PANIC": "ERROR"}.get(level, level)


Lower = BeforeValidator(lambda value: str(value).lower())
Cidrs = Annotated[tuple[IPv4Network, ...], BeforeValidator(_cidrs)]
Addresses = Annotated[tuple[IPv4Address | IPv6Address, ...], BeforeValidator(_addresses)]
CIDRS = "CIDRs separated by commas, such as 10.1.0.0/16,172.16.0.0/12"
