"""Chooses the proxy for a URL from HTTP_PROXY, HTTPS_PROXY and NO_PROXY.

The variables mean what they do to a Go program, such as amazon-vpc-cni-k8s or kubectl. Python's
libraries know no CIDR in NO_PROXY, and prefer the lower-case names, so we do not let them choose.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Self
from urllib.parse import urlsplit

from ipamd.errors import SettingsError
from ipamd.model import Address

_USUAL_PORTS = {"http": 80, "https": 443}
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]+)")


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)  # it may contain a password
    origin: str  # the variable or field that names it

    @classmethod
    def at(cls, text: str, origin: str) -> Self:
        """The scheme is optional. Raises SettingsError, which does not quote the text."""
        with contextlib.suppress(ValueError):
            parts = urlsplit(text if "://" in text else f"http://{text}")
            plain = re.fullmatch(r"[!-~]+", text) and "@" not in "".join(parts[2:])
            if plain and parts.scheme in _USUAL_PORTS and parts.hostname and parts.port != 0:
                parts.hostname.encode("idna")  # raises for a name that the resolver would refuse
                return cls(f"{parts.scheme}://{parts.netloc}", origin)
        raise SettingsError(
            f"{origin} is not the URL of an HTTP or HTTPS proxy",
            "write it like http://proxy.example:3128, and percent-encode a password in it",
        )

    def __str__(self) -> str:
        parts = urlsplit(self.url)
        return f"the proxy {parts.scheme}://{parts.netloc.rpartition('@')[2]} of {self.origin}"


def any_set(environment: Mapping[str, str] = os.environ) -> bool:
    return any(_variable(environment, f"{scheme}_proxy")[1] for scheme in _USUAL_PORTS)


def for_url(url: str, environment: Mapping[str, str] = os.environ) -> Proxy | None:
    """None means a direct connection. Raises SettingsError if the chosen proxy is invalid."""
    parts = urlsplit(url)
    name, text = _variable(environment, f"{parts.scheme}_proxy")
    if not text:
        return None
    host, port = parts.hostname or "", parts.port or _USUAL_PORTS.get(parts.scheme)
    address = _address(host)
    if host == "localhost" or (address and address.is_loopback):
        return None
    entries = re.findall(r"[^\s,]+", _variable(environment, "no_proxy")[1].lower())
    if any(_matches(entry, address or host, str(port)) for entry in entries):
        return None
    return Proxy.at(text, name)


def _variable(environment: Mapping[str, str], name: str) -> tuple[str, str]:
    """The name and the value, without the stray spaces and quotes of hand-written YAML."""
    for each in (name.upper(), name):
        if value := environment.get(each, "").strip().strip("'\"").strip():
            return each, value
    return name.upper(), ""


def _matches(entry: str, host: Address | str, port: str) -> bool:
    """Whether one entry of NO_PROXY covers the host. A name is never resolved for this."""
    if entry == "*":
        return True
    if "/" in entry:
        try:
            return not isinstance(host, str) and host in ip_network(entry, strict=False)
        except ValueError:
            return False
    if with_port := _WITH_PORT.fullmatch(entry):
        if with_port[2] != port:
            return False
        entry = with_port[1]
    if not isinstance(host, str):
        return host == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and (host == entry or host.endswith(f".{entry}"))


def _address(text: str) -> Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
