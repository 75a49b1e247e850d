"""Caches encoded netlink requests as templates, so that each use only fills in the values.

pyroute2 takes longer to encode a request than the kernel takes to carry it out.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from ipamd.datapath.family import Ip

_Arguments = ParamSpec("_Arguments")
_Template = tuple[bytes, list[tuple[int, int]]]  # a request, and each gap's (offset, hole index)


def templated(encode: Callable[_Arguments, bytes]) -> Callable[_Arguments, bytes]:
    """Makes an encoder fast without changing what it returns.

    Positional arguments decide the request's shape, and each shape is encoded only once. Keyword
    arguments are "holes": 32-bit integers, addresses, bytes or text that `encode` must copy into
    the request unchanged. The length of each hole, and whether it is None, are part of the shape.
    """
    templates: dict[object, _Template] = {}

    @functools.wraps(encode)
    def fill(*shape: _Arguments.args, **holes: _Arguments.kwargs) -> bytes:
        values = [_packed(value) for value in holes.values()]
        key = (shape, *holes, *map(len, values))
        if key not in templates:
            templates[key] = _make_template(functools.partial(encode, *shape), holes)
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


def _filled_with(value: Any, byte: bytes) -> Any:
    """Returns a value of the same type and size that consists only of `byte`."""
    filler = byte * len(_packed(value))
    if isinstance(value, int):
        return int.from_bytes(filler)
    if isinstance(value, str):
        return filler.decode()
    return None if value is None else type(value)(filler)


def _make_template(encode: Callable[..., bytes], holes: dict[str, Any]) -> _Template:
    """Finds each hole's offsets: encodes with two different values, and compares the bytes."""
    samples = {name: _filled_with(value, b"a") for name, value in holes.items()}
    blank = encode(**samples)
    gaps = []
    for hole, (name, value) in enumerate(holes.items()):
        if size := len(_packed(value)):
            varied = encode(**samples | {name: _filled_with(value, b"b")})
            changed = [at for at, (a, b) in enumerate(zip(blank, varied, strict=True)) if a != b]
            gaps += [(offset, hole) for offset in changed[::size]]
    return blank, gaps
