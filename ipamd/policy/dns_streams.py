"""Finds the DNS messages in the segments that resolvers send over TCP.

It follows each connection from its first segment. A pod can choose where segments are cut, so a
segment alone proves nothing: it could begin inside a TXT record that looks like an answer.
"""

import struct
from collections import Counter
from dataclasses import dataclass, field

from ipamd.policy.api import Packed

MOST_OF_A_POD = 64
MOST_OF_THE_NODE = 256

_MOST_REPEATS, _MOST_DROPPED = 3, 256
_FIN, _SYN, _RST = 1, 2, 4
_SEQUENCES = 1 << 32


@dataclass
class _Stream:
    expected: int  # the sequence number of the next byte
    unread: bytes = b""
    dropped: Counter[int] = field(default_factory=Counter)  # since the last progress, by sequence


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
            stream.dropped[sequence] += bool(data)
            if stream.dropped[sequence] > _MOST_REPEATS or len(stream.dropped) > _MOST_DROPPED:
                # The missing one has passed unseen, as when the queue was full. It will not come.
                del self._streams[key]
                return []
            return None if data else []
        if data[seen:]:
            stream.dropped.clear()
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
