"""Runs the courier while the plugin's private interpreter is still starting.

Much of CPython's start goes into what the courier never uses: the search for modules, codecs,
signal handlers, text streams and the compiler. All that follows a frozen script named `getpath`.
In its own copy of the interpreter, the installer replaces that script with this one and a call of
`start`. Only built-in modules can be imported here.
"""

import _imp
import marshal
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def start(
    given: "dict[str, Any]", command: str, magic: bytes, socket_module: str, getpath: str
) -> None:
    """`given` are the globals that CPython gives `getpath`, and the rest is the installer's.

    If this is no call of the plugin, or the daemon does not answer, the start goes on as usual.
    """
    config = given["config"]
    if config["run_command"] == command and len(config["argv"]) > 1:
        # The zip's first member is stored as it is, right after its name.
        pyc = _read(config["argv"][1], 16384).partition(b"__main__.pyc")[2]
        if pyc.startswith(magic):  # else an upgrade has just replaced the zipapp
            if socket_module:
                _load_socket(socket_module)
            courier: dict[str, Any] = {"__name__": "courier"}
            exec(marshal.loads(pyc[16:]), courier)
            vars(sys)["unanswered_call"] = courier["hand_over"]()
    exec(marshal.loads(_read(getpath, 1 << 16)), given)


def _read(path: str, size: int) -> bytes:
    file = posix.open(path, posix.O_RDONLY)
    try:
        return posix.read(file, size)
    finally:
        posix.close(file)


def _load_socket(path: str) -> None:
    """Some builds have it in a file of its own."""
    spec: Any = type("Spec", (), {"name": "_socket", "origin": path})
    sys.modules["_socket"] = _imp.create_dynamic(spec)
    _imp.exec_dynamic(sys.modules["_socket"])
