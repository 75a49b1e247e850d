"""A node in a namespace of its own, into whose veths a test writes whole packets.

So any source and any protocol can be sent, SCTP too, which this kernel may have no sockets for.
"""

import functools
import os
import select
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path

from ipamd.datapath.policy.table import PolicyTable
from ipamd.lab import kernel
from tests.policy.clusters import LOCAL_SLOTS, SLOTS

UPLINK = "uplink"
NODE_ADDRESSES = ("10.9.0.1", "2001:db8:9::1")

_NUMBERS = {"TCP": 6, "UDP": 17, "SCTP": 132}
_NODE_MAC, _FAR_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02"
_MARKER = ("10.9.9.8", "10.9.9.9")
_ALL_PROTOCOLS = 3


class Wire:
    """Make and use it in a thread of its own, which it moves into the namespace."""

    def __init__(self):
        kernel.unshare(kernel.CLONE_NEWNET)
        # On one processor the kernel keeps all our packets in order.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for name, value in (
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv6/conf/default/accept_dad", "0"),
        ):
            Path("/proc/sys/net", name).write_text(value)
        behind = {f"pod{slot}": SLOTS[slot] for slot in LOCAL_SLOTS}
        behind |= {UPLINK: ("10.8.0.1", "2001:db8:8::1"), "last": _MARKER[1:]}
        lines = ["link set lo up", *(f"address add {each} dev lo" for each in NODE_ADDRESSES)]
        for link, addresses in behind.items():
            lines += [
                f"link add {link} address {_NODE_MAC} up type veth peer name far-{link}",
                f"link set far-{link} up",
            ]
            for address in addresses:
                lines.append(f"route add {address} dev {link}")
                lines.append(f"neighbour add {address} lladdr {_FAR_MAC} dev {link}")
        lines += [f"route add default via {gateway} dev {UPLINK}" for gateway in behind[UPLINK]]
        subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)
        self._links = {a: link for link, addresses in behind.items() for a in addresses}
        self._ends = {}
        for link in behind:
            self._ends[link] = end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            end.bind((f"far-{link}", _ALL_PROTOCOLS))
        self._port = 1024

    def close(self):
        for end in self._ends.values():
            end.close()

    def crosses(self, source, destination, protocol, port, link=None):
        """Whether a new connection's first packet comes out on the other side."""
        self._port += 1
        return self._crosses(source, destination, protocol, (self._port, port), False, link)

    def crosses_service(self, source, destination, protocol, port, dialled):
        """Like `crosses`, for a packet to the address and port `dialled`, which DNAT changes."""
        self._port += 1
        self.send(source, dialled[0], protocol, (self._port, dialled[1]))
        return self._arrives(destination, struct.pack("!HH", self._port, port))

    def reply_crosses(self, source, destination, protocol, port, link=None):
        """The answer to the last packet, which had these arguments."""
        return self._crosses(destination, source, protocol, (port, self._port), True, link)

    def send(self, source, destination, protocol, ports, reply=False, link=None):
        """Returns the transport header, which routing leaves as it is."""
        ends = ip_address(source).packed + ip_address(destination).packed
        segment, number = transport(ends, protocol, ports, reply), _NUMBERS[protocol]
        if len(ends) == 8:
            head = struct.pack("!BBHIBB", 0x45, 0, 20 + len(segment), 0, 64, number)
            packet = b"\x08\x00" + head + _checksum(head + ends) + ends
        else:
            packet = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(segment), number, 64) + ends
        macs = bytes.fromhex((_NODE_MAC + _FAR_MAC).replace(":", ""))
        self._ends[link or self._links.get(source, UPLINK)].send(macs + packet + segment)
        return segment

    def _crosses(self, source, destination, protocol, ports, reply, link):
        segment = self.send(source, destination, protocol, ports, reply, link)
        return self._arrives(destination, segment)

    def _arrives(self, destination, segment):
        # Packets stay in order, so once this marker has arrived, a missing packet was dropped.
        later = self.send(*_MARKER, "UDP", (self._port, 9))
        while not self._has_received("last", later):
            assert select.select([self._ends["last"]], [], [], 30)[0]
        return self._has_received(self._links.get(destination, UPLINK), segment)

    def _has_received(self, link, segment):
        end, found = self._ends[link], False
        while select.select([end], [], [], 0)[0]:
            frame, (_, _, kind, *_) = end.recvfrom(2048)
            received = frame[34:] if frame[12:14] == b"\x08\x00" else frame[54:]
            found |= kind != socket.PACKET_OUTGOING and received.startswith(segment)
        return found


def on_a_node(test):
    """Runs the test in a new node. It gets the node's `wire` and `table` as arguments."""

    @functools.wraps(test)
    def in_a_thread(**arguments):
        def run():
            with closing(Wire()) as wire, closing(PolicyTable()) as table:
                test(**arguments | {"wire": wire, "table": table})

        with ThreadPoolExecutor(1) as thread:
            thread.submit(run).result()

    return in_a_thread


def nft(*words):
    return subprocess.run(["nft", *words], check=True, capture_output=True, text=True).stdout


def transport(ends, protocol, ports, reply):
    head = struct.pack("!HH", *ports)
    if protocol == "SCTP":  # INIT, or INIT ACK
        tag = struct.pack("!I", 7 if reply else 0)
        chunk = struct.pack("!BBHIIHHI", 1 + reply, 0, 20, 7 + reply, 65535, 1, 1, 1)
        return head + tag + _crc32c(head + tag + bytes(4) + chunk) + chunk
    if protocol == "TCP":  # SYN, or SYN and ACK
        head += struct.pack("!IIBBH", 100, 101 * reply, 5 << 4, 0x12 if reply else 0x02, 65535)
    else:
        head += struct.pack("!H", 10)
    pseudo = ends + struct.pack("!HH", _NUMBERS[protocol], len(head) + 4)
    return head + _checksum(pseudo + head) + bytes(2)


def _checksum(data):
    return (0xFFFF - int.from_bytes(data, "big") % 0xFFFF).to_bytes(2, "big")


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")
