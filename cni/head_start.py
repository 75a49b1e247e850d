"""Runs the courier while the plugin's private interpreter is still starting.

Much of CPython's start goes into what the courier never uses: the search for modules, codecs,
signal handlers, text streams and the compiler. All that follows a frozen script named `getpath`.
In its own copy of the interpreter, the installer replaces that script with this one and a call of
`start`. Only built-in modules can be imported here, and each is imported as late as it can be.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any


def start(
    given: "dict[str, Any]",
    *,
    command: str,
    socket_module: str,
    socket_path: str,
    opening: bytes,
    magic: bytes,
    frozen: str,
) -> None:
    """`given` are the globals that CPython gives `getpath`, and the rest is the installer's.

    If this is no call of the plugin, or the daemon does not answer, the start goes on as usual.
    """
    config = given["config"]
    if config["run_command"] == command and len(config["argv"]) > 1:
        if socket_module:
            _load_socket(socket_module)
        opened = _open_call(socket_path, opening)
        # The zip's first member is stored as it is, right after its name.
        pyc = _read(config["argv"][1], 16384).partition(b"__main__.pyc")[2]
        if pyc.startswith(magic):  # else an upgrade has just replaced the zipapp
            courier: dict[str, Any] = {"__name__": "courier"}
            exec(_code(pyc[16:]), courier)
            vars(sys)["unanswered_call"] = courier["hand_over"](opened)
    _go_on(given, frozen)


def _go_on(given: "dict[str, Any]", frozen: str) -> None:
    """The installer has moved the other frozen modules to that folder too."""
    import _imp

    def code_of(name: str) -> "Any":
        return _code(_read(f"{frozen}/{name}"))

    vars(_imp)["get_frozen_object"] = code_of
    exec(code_of("getpath"), given)


def _load_socket(path: str) -> None:
    """Some builds have it in a file of its own."""
    import _imp

    spec: Any = type("Spec", (), {"name": "_socket", "origin": path})
    sys.modules["_socket"] = _imp.create_dynamic(spec)
    _imp.exec_dynamic(sys.modules["_socket"])


def _open_call(path: str, opening: bytes) -> "socket | None":
    """So that the daemon accepts the call while the courier loads. It does nothing on it yet."""
    import _socket

    try:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        if connection.fileno() <= 2:
            return None  # the runtime has closed a standard stream, and this must not pass for it
        connection.connect(path)
        connection.sendall(opening, _socket.MSG_NOSIGNAL)
    except OSError:
        return None
    return connection


def _read(path: str, size: int = 0) -> bytes:
    import posix

    file = posix.open(path, posix.O_RDONLY)
    try:
        return posix.read(file, size or posix.fstat(file).st_size)
    finally:
        posix.close(file)


def _code(marshalled: bytes) -> "Any":
    import marshal

    return marshal.loads(marshalled)
