"""Reads the virtual services of IPVS, which kube-proxy uses in its IPVS mode."""

import contextlib
from ipaddress import ip_address
from pathlib import Path

from ipamd.datapath.family import Ip

_PROTOCOLS = {"TCP": 6, "UDP": 17, "SCTP": 132}

Endpoint = tuple[Ip, int]
# By protocol, address and port: the real servers that get new connections. None if it is not NAT.
Services = dict[tuple[int, Ip, int], list[Endpoint] | None]


def read() -> Services:
    """The virtual services of this thread's network namespace."""
    with contextlib.suppress(FileNotFoundError):  # the module is not loaded
        return parse(Path("/proc/thread-self/net/ip_vs").read_text())
    return {}


def parse(text: str) -> Services:
    services: Services = {}
    key = None
    for first, address, *rest in map(str.split, text.splitlines()[3:]):
        if first != "->":  # a service that is chosen by a packet's mark has "FWM" here
            key = (_PROTOCOLS[first], *_endpoint(address)) if first in _PROTOCOLS else None
            services |= {key: []} if key else {}
        elif key and (servers := services[key]) is not None and int(rest[1]):  # its weight
            services[key] = [*servers, _endpoint(address)] if rest[0] == "Masq" else None
    return services


def _endpoint(text: str) -> Endpoint:
    """An IPv4 address and each port are in hexadecimal. An IPv6 address is in brackets."""
    address, _, port = text.rpartition(":")
    return ip_address(address[1:-1] if "[" in address else int(address, 16)), int(port, 16)
