"""Finds the DNS messages in the segments that resolvers send over TCP.

It follows each connection from its first segment. A pod can choose where segments are cut, so a
segment alone proves nothing: it could begin inside a TXT record that looks like an answer.
"""

import struct
from dataclasses import dataclass

from ipamd.policy.api import Packed

MOST_OF_A_POD = 64
MOST_OF_THE_NODE = 256

_FIN, _SYN, _RST = 1, 2, 4
_SEQUENCES = 1 << 32


@dataclass
class _Stream:
    expected: int  # the sequence number of the next byte
    unread: bytes = b""


class Streams:
    def __init__(self) -> None:
        self._streams: dict[tuple[Packed, Packed, bytes], _Stream] = {}  # the oldest first

    def feed(self, resolver: Packed, pod: Packed, segment: bytes) -> list[bytes] | None:
        """The messages that this segment completes.

        None if an earlier segment is missing. Drop this one then, so that it is sent again.
        """
        if len(segment) < 20:
            return []
        sequence, offset, flags = struct.unpack_from("!4xI4xBB", segment)
        key, data = (pod, resolver, segment[:4]), segment[4 * (offset >> 4) :]
        if flags & _SYN:
            self._make_room(pod)
            self._streams[key] = _Stream(sequence := (sequence + 1) % _SEQUENCES)
        if (stream := self._streams.get(key)) is None:
            return []
        seen = (stream.expected - sequence) % _SEQUENCES
        if seen > _SEQUENCES // 2 and not flags & _RST:
            return None if data else []
        stream.unread += data[seen:]
        stream.expected = (stream.expected + len(data[seen:])) % _SEQUENCES
        if flags & (_FIN | _RST):
            del self._streams[key]
        found = []
        while len(stream.unread) >= (end := 2 + int.from_bytes(stream.unread[:2])):
            found.append(stream.unread[2:end])
            stream.unread = stream.unread[end:]
        return found

    def _make_room(self, pod: Packed) -> None:
        own = [key for key in self._streams if key[0] == pod]
        if len(own) >= MOST_OF_A_POD:
            del self._streams[own[0]]
        elif len(self._streams) >= MOST_OF_THE_NODE:
            del self._streams[next(iter(self._streams))]
