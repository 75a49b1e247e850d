"""The plugin's entry point: sends the container runtime's call to the daemon, and prints the reply.

CPython's start-up takes most of an ADD's time. So this module parses nothing, and imports the
built-in `posix` instead of `os`. The code that works without the daemon is in `offline`, which is
imported only when it is needed.
"""

import posix
import sys
import time

from cni.grpc import SOCKET_PATH, call, decode, encode

_METHOD = b"/routedeni.v1.Ipamd/Cni"
_STDIN_LIMIT = 4 << 20
# An ADD may wait for an address, but must answer before the kubelet gives up after two minutes.
_ADD_SECONDS = 110
_OTHER_SECONDS = 15


def main() -> None:
    environment = {k: v for k, v in posix.environ.items() if k.startswith(b"CNI_")}
    command = environment.get(b"CNI_COMMAND")
    stdin = _read_stdin() if command else b""
    # A CniRequest of proto/ipamd.proto.
    request = b"".join([encode(1, k + b"=" + v) for k, v in environment.items()])
    request += encode(2, stdin)
    deadline = time.monotonic() + (_ADD_SECONDS if command == b"ADD" else _OTHER_SECONDS)

    def ask_daemon() -> tuple[int, bytes]:
        """Returns the exit status and stdout from the daemon's CniReply."""
        timeout = max(deadline - time.monotonic(), 1e-6)
        integers, others = decode(call(SOCKET_PATH, _METHOD, request, timeout))
        return integers.get(1, 0), others.get(2, b"")

    failure = None
    if command and command != b"VERSION" and len(stdin) <= _STDIN_LIMIT:
        try:
            _exit(*ask_daemon())
        except OSError as error:
            failure = error

    sys.path += sys.argv[1:2]  # the zipapp, which the #! line passes as the first argument
    from cni import offline

    _exit(*offline.answer(environment, stdin, failure, ask_daemon))


def _read_stdin() -> bytes:
    """Stops reading when the input exceeds the limit. An unreadable stdin counts as empty."""
    stdin = bytearray()
    try:
        while len(stdin) <= _STDIN_LIMIT and (chunk := posix.read(0, 65536)):
            stdin += chunk
    except OSError:
        return b""
    return bytes(stdin)


def _exit(status: int, stdout: bytes) -> None:
    try:
        while stdout:
            stdout = stdout[posix.write(1, stdout) :]
    except OSError:
        status = 1
    posix._exit(status)  # skips CPython's shutdown, which would add a sixth to an ADD's time


if __name__ == "__main__":
    main()
