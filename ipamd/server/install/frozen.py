"""Taking the frozen modules out of the start of a copy of the interpreter.

CPython 3.11 and 3.12 hold the code of some thirty modules as ready-made objects in their data
segment. Every start interns all the names in them, used or not, and so makes the kernel copy some
two hundred pages. In the copy, the tuples of those names get a length of 0. The head start reads a
module's code from a file if it is ever imported.
"""

import _imp
import ctypes
import marshal
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

# It runs before the head start does, so it stays as it is.
_IMPORT_SYSTEM = "_frozen_importlib"
_WORD = 8
_TYPE_AT, _LENGTH_AT = 8, 16  # in a tuple


class _Mapping(NamedTuple):
    addresses: range
    offset: int  # in its file


def taken_out(image: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The changed image, and each module's marshalled code.

    `image` is the file that holds this process's interpreter. It comes back unchanged unless each
    tuple is found in it at the place that this process has it from.
    """
    names: list[str] = vars(_imp)["_frozen_module_names"]()
    modules = {name: _imp.get_frozen_object(name) for name in names}
    staying = modules.pop(_IMPORT_SYSTEM)
    marshalled = {name: marshal.dumps(code) for name, code in modules.items()}
    data = _mapping_of(id(staying))
    if data is None:
        return image, marshalled
    # Equal tuples are one object, whichever modules and purposes they serve.
    tuples = {at for code in modules.values() for at in _tuples(code, data.addresses)}
    patched = bytearray(image)
    for address in tuples - set(_tuples(staying, data.addresses)):
        at = data.offset + address - data.addresses.start + _LENGTH_AT
        if image[at : at + _WORD] != ctypes.string_at(address + _LENGTH_AT, _WORD):
            return image, marshalled
        patched[at : at + _WORD] = bytes(_WORD)
    return bytes(patched), marshalled


def _mapping_of(address: int) -> _Mapping | None:
    """None unless it comes from a file: from 3.13 on, frozen code is made on the heap."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        if start <= address < end and int(inode):
            return _Mapping(range(start, end), int(offset, 16))
    return None


def _tuples(value: object, data: range) -> Iterator[int]:
    """The addresses of the tuples in that code, and in all the code and constants within it."""
    if isinstance(value, CodeType):
        # That of the local variables' names has no attribute, so all are found by their pointers.
        for field in range(id(value), id(value) + CodeType.__basicsize__ - _WORD, _WORD):
            target = _word(field)
            inside = target in data and target + _LENGTH_AT + _WORD in data
            if inside and _word(target + _TYPE_AT) == id(tuple):
                yield target
        yield from _tuples(value.co_consts, data)
    elif isinstance(value, tuple):
        if id(value) in data:
            yield id(value)
        for item in value:
            yield from _tuples(item, data)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value
