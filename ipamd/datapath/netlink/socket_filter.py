"""Has the kernel drop unwanted notifications before they reach a socket, with a classic BPF filter.

A filter sees only the first message of a datagram. rtnetlink sends each notification on its own.
"""

import contextlib
import ctypes
import logging
import socket
import struct
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

log = logging.getLogger(__name__)

_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
# Instructions, from linux/bpf_common.h.
_LOAD = {4: 0x20, 2: 0x28, 1: 0x30}
_LOAD_AFTER_X = {4: 0x40, 2: 0x48, 1: 0x50}
_SET_A, _SET_X, _COPY_A_TO_X, _JUMP_IF_EQUAL, _RETURN = 0x00, 0x01, 0x07, 0x15, 0x06
# Loading from here gives the offset of attribute X, searching from offset A. 0 if there is none.
_FIND_ATTRIBUTE = 0xFFFFF000 + 12
_HEADER = 16

_Instruction = tuple[int, int, int, int]


class Test(NamedTuple):
    """Whether some bytes of a message have one of the values. All have one length: 1, 2 or 4."""

    values: Collection[bytes]
    offset: int
    # If set, `offset` is within this attribute: its type, and where the body's attributes begin.
    attribute: tuple[int, int] | None = None


class Clause(NamedTuple):
    """Decides on a message that passes all the tests. Together they may have 200 values."""

    accept: bool
    tests: Sequence[Test]


def numbers(values: Iterable[int], size: int = 4) -> set[bytes]:
    return {value.to_bytes(size, sys.byteorder) for value in values}


def has_kind(*kinds: int) -> Test:
    return Test(numbers(kinds, 2), 4)


def comes_from(*ports: int) -> Test:
    return Test(numbers(ports), 12)


def in_body(offset: int, values: Collection[bytes]) -> Test:
    return Test(values, _HEADER + offset)


def attach(listener: socket.socket, clauses: Iterable[Clause], otherwise: bool) -> None:
    """The first clause that fits a message decides. This replaces the socket's earlier filter.

    If the kernel refuses the filter, the socket gets every message. So its reader must filter too.
    """
    possible = (clause for clause in clauses if all(test.values for test in clause.tests))
    program = [each for clause in possible for each in _compile(clause)] + [_verdict(otherwise)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    option = struct.pack("HP", len(program), ctypes.addressof(code))
    # Otherwise the old and the new filter would both count against net.core.optmem_max.
    with contextlib.suppress(FileNotFoundError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
    try:
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)
    except OSError as error:
        log.warning(
            "the kernel refused a socket filter (%s), so other software's changes cost ipamd more "
            "CPU; raise the sysctl net.core.optmem_max",
            error.strerror,
        )


def _compile(clause: Clause) -> list[_Instruction]:
    """Works from the end, because a jump counts the instructions that it skips."""
    program = [_verdict(clause.accept)]
    for values, offset, attribute in reversed(clause.tests):
        [size] = set(map(len, values))
        rest = len(program)
        for later, value in enumerate(values):
            program.insert(0, (_JUMP_IF_EQUAL, later, 0 if later else rest, int.from_bytes(value)))
        if attribute is None:
            program.insert(0, (_LOAD[size], 0, 0, offset))
            continue
        kind, start = attribute
        program[:0] = [
            (_SET_A, 0, 0, _HEADER + start),
            (_SET_X, 0, 0, kind),
            (_LOAD[4], 0, 0, _FIND_ATTRIBUTE),
            (_JUMP_IF_EQUAL, len(program) + 2, 0, 0),
            (_COPY_A_TO_X, 0, 0, 0),
            (_LOAD_AFTER_X[size], 0, 0, 4 + offset),
        ]
    return program


def _verdict(accept: bool) -> _Instruction:
    return _RETURN, 0, 0, 0xFFFFFFFF if accept else 0
