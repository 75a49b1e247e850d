"""Reads addresses and ports as people type or paste them."""

import re
import unicodedata
from ipaddress import IPv4Address, IPv6Address, ip_address

from ipamd.errors import Problem

# These addresses are reserved for documentation, so no host has a special route or rule for them.
OUTSIDE: dict[int, IPv4Address | IPv6Address] = {
    4: IPv4Address("198.51.100.1"),
    6: IPv6Address("2001:db8:ffff:ffff::1"),
}

_LAST_PORT = 65535
# 80, 53/udp or udp:53. The protocol may come before the number or after it, but not both.
_PORT = re.compile(r"(?:(TCP|UDP|SCTP)[/:])?([0-9]{1,5})(?(1)|(?:/(TCP|UDP|SCTP))?)")
_WITH_PORT = re.compile(r"(\[.*\]|[\d.]+):\d{1,5}")


def read_address(text: str, with_port: bool = False) -> IPv4Address | IPv6Address | None:
    """None if it is no address. `with_port` allows a port after it, which is ignored."""
    text = unicodedata.normalize("NFKC", text).strip().strip("\"',;\u200b\ufeff")
    if with_port and (match := _WITH_PORT.fullmatch(text)):
        text = match[1]
    try:
        address = ip_address(text.removesuffix("/32").removesuffix("/128").strip("[]"))
    except ValueError:
        return None
    # A dual-stack server logs an IPv4 client as ::ffff:10.0.3.7.
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def read_port(text: str) -> tuple[str, int]:
    """Returns the protocol and the number."""
    match = _PORT.fullmatch(text.strip().upper())
    if not match or not 0 < int(match[2]) <= _LAST_PORT:
        raise Problem(
            f"{text[:40]!r} is not a port",
            f"give 1 to {_LAST_PORT}, and a protocol unless it is TCP: 80, 53/udp or 9000/sctp",
        )
    return match[1] or match[3] or "TCP", int(match[2])
