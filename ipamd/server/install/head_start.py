"""Putting `cni/head_start.py` in place of the frozen `getpath`, in a copy of the interpreter."""

import importlib.util
import io
import marshal
import re
from collections.abc import Mapping
from pathlib import Path
from types import CodeType

from cni import courier, grpc
from ipamd.server.install import frozen, zipapp

# The code that is no longer in the interpreter, marshalled.
FROZEN = "frozen"
_FILE_NAME = "<frozen getpath>"
# How marshal begins a module's code: no arguments, a stack size, no flags, and then bytes.
_MODULE = re.compile(rb"[c\xe3]\0{12}[^\0]\0{7}[s\xf3]")
_LARGEST = 1 << 16


def changes(contents: Mapping[str, bytes], on_host: Path) -> dict[str, bytes]:
    """The files that differ with a head start. None do for a CPython that has no place for it."""
    socket_file = next((name for name in contents if name.startswith("lib/_socket.")), None)
    arguments = {
        "command": zipapp.COMMAND + "\n",  # as CPython keeps it
        "socket_module": str(on_host / socket_file) if socket_file else "",
        "socket_path": grpc.SOCKET_PATH,
        "opening": grpc.opening(courier.METHOD),
        "magic": importlib.util.MAGIC_NUMBER,
        "frozen": str(on_host / FROZEN),
    }
    source = (zipapp.SOURCE / "head_start.py").read_text() + f"start(globals(), **{arguments!r})"
    script = marshal.dumps(
        compile(source, "cni/head_start.py", "exec", dont_inherit=True, optimize=2)
    )
    for name, image in contents.items():
        if (span := _getpath_in(image)) and len(script) <= len(span):
            patched, modules = frozen.taken_out(image)
            patched = patched[: span.start] + script + patched[span.start + len(script) :]
            modules["getpath"] = image[span.start : span.stop]
            return {name: patched} | {f"{FROZEN}/{name}": code for name, code in modules.items()}
    return {}


def _getpath_in(image: bytes) -> range | None:
    """The script begins shortly before its name, which first stands in one of its functions."""
    named = max(image.find(_FILE_NAME.encode()), 0)
    starts = [m.start() for m in _MODULE.finditer(image, max(named - _LARGEST, 0), named)]
    if not starts:
        return None
    stream = io.BytesIO(image[starts[-1] : starts[-1] + _LARGEST])
    try:
        code = marshal.load(stream)
    except (ValueError, EOFError, TypeError):
        return None
    found = isinstance(code, CodeType) and code.co_filename == _FILE_NAME
    return range(starts[-1], starts[-1] + stream.tell()) if found else None
