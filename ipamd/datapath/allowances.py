"""Reads the ENA driver's counters of packets that went over the instance's network allowances.

They are among a link's statistics, which `ethtool -S` prints. The numbers are from linux/ethtool.h.
"""

import errno
import fcntl
import socket
import struct
from array import array
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import NamedTuple, Self

from ipamd.datapath.netlink import queries
from ipamd.datapath.netlink.kernel import Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.model import Eni

_SIOCETHTOOL = 0x8946
_GET_NAMES, _GET_VALUES, _GET_COUNT = 0x1B, 0x1D, 0x37
_STATISTICS = 1
_NAME_BYTES = 32
_REQUEST = struct.Struct("16sP16x")  # struct ifreq: the link's name, and the address of a buffer
# The kernel does not know a buffer's size. It writes past the end if the link has got more queues
# since its statistics were counted. pyroute2 leaves no room for that, so it is not used here.
_SPARE = 4096
_EXCEEDED, _AVAILABLE = "_allowance_exceeded", "conntrack_allowance_available"


class Allowances(NamedTuple):
    exceeded: dict[str, int]  # packets since the driver's last reset, by names such as "bw_in"
    connections_left: int | None  # only newer drivers count these

    @classmethod
    def among(cls, statistics: Mapping[str, int]) -> Self:
        names = (name for name in statistics if name.endswith(_EXCEEDED))
        exceeded = {name.removesuffix(_EXCEEDED): statistics[name] for name in names}
        return cls(exceeded, statistics.get(_AVAILABLE))


def find_links(enis: Collection[Eni], earlier: Snapshot) -> Snapshot:
    """Lists all the host's links only if those found earlier no longer cover the ENIs."""
    macs = {eni.mac for eni in enis}
    with closing(Netlink()) as netlink:
        links = {i: link for i in earlier.links if (link := queries.link_at(netlink, i))}
        if macs != {link.mac for link in links.values()}:
            links = queries.search_links(netlink, lambda link: link.mac in macs)
    return Snapshot(links)


def read(enis: Collection[Eni], found: Snapshot) -> dict[str, Allowances]:
    """By ENI, for the links that have such counters. It can block: the driver asks the device."""
    readings = {
        eni.id: Allowances.among(statistics(link.name))
        for eni in enis
        if (link := found.link_with_mac(eni.mac))
    }
    return {eni: reading for eni, reading in readings.items() if reading.exceeded}


def statistics(link: str) -> dict[str, int]:
    """Empty if the link has none, has gone, or changes while it is read."""
    try:
        counted = _ask(link, struct.pack("=IIQ", _GET_COUNT, 0, 1 << _STATISTICS), 4)
        if not (count := struct.unpack_from("=I", counted, 16)[0]):
            return {}
        most = count + _SPARE
        names = _ask(link, struct.pack("=III", _GET_NAMES, _STATISTICS, count), most * _NAME_BYTES)
        values = _ask(link, struct.pack("=II", _GET_VALUES, count), most * 8)
    except OSError as error:
        if error.errno in (errno.ENODEV, errno.EOPNOTSUPP):
            return {}
        raise
    if not struct.unpack_from("=I", names, 8) == struct.unpack_from("=I", values, 4) == (count,):
        return {}
    texts = struct.unpack_from(f"{_NAME_BYTES}s" * count, names, 12)
    numbers = struct.unpack_from(f"={count}Q", values, 8)
    return {
        text.partition(b"\0")[0].decode(errors="replace"): number
        for text, number in zip(texts, numbers, strict=True)
    }


def _ask(link: str, header: bytes, room: int) -> bytes:
    buffer = array("B", header + bytes(room))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, _REQUEST.pack(link.encode(), buffer.buffer_info()[0]))
    return buffer.tobytes()
