"""Netlink requests that pyroute2 encodes once, and that each use only fills in.

Encoding takes pyroute2 longer than it takes the kernel to act on the request.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from ipamd.datapath.family import Ip

_Arguments = ParamSpec("_Arguments")
_Template = tuple[bytes, list[tuple[int, int]]]  # a request, and (offset, hole) for each gap in it


def templated(encode: Callable[_Arguments, bytes]) -> Callable[_Arguments, bytes]:
    """Makes an encoder fast without changing what it returns.

    Positional arguments decide the request's shape, and each distinct set of them is encoded once.
    Keyword arguments are holes: a 32-bit integer, an address, bytes or text, which must go into
    the request as they are. A hole's length, and its being None, are part of the shape.
    """
    templates: dict[object, _Template] = {}

    @functools.wraps(encode)
    def fill(*shape: _Arguments.args, **holes: _Arguments.kwargs) -> bytes:
        values = [_packed(value) for value in holes.values()]
        key = (shape, *holes, *map(len, values))
        if key not in templates:
            templates[key] = _cut(functools.partial(encode, *shape), holes)
        blank, gaps = templates[key]
        filled = bytearray(blank)
        for offset, hole in gaps:
            filled[offset : offset + len(values[hole])] = values[hole]
        return bytes(filled)

    return fill


def _packed(value: Any) -> bytes:
    if isinstance(value, int):
        return value.to_bytes(4, sys.byteorder)
    if isinstance(value, Ip):
        return value.packed
    return value.encode() if isinstance(value, str) else value or b""


def _probe(value: Any, byte: bytes) -> Any:
    """A value of the same type and size, made of one byte over and over."""
    filler = byte * len(_packed(value))
    if isinstance(value, int):
        return int.from_bytes(filler)
    if isinstance(value, str):
        return filler.decode()
    return None if value is None else type(value)(filler)


def _cut(encode: Callable[..., bytes], holes: dict[str, Any]) -> _Template:
    """Finds each hole by changing it alone and seeing which bytes follow."""
    probes = {name: _probe(value, b"a") for name, value in holes.items()}
    blank = encode(**probes)
    gaps = []
    for hole, (name, value) in enumerate(holes.items()):
        if size := len(_packed(value)):
            varied = encode(**probes | {name: _probe(value, b"b")})
            changed = [at for at, (a, b) in enumerate(zip(blank, varied, strict=True)) if a != b]
            gaps += [(offset, hole) for offset in changed[::size]]
    return blank, gaps
