"""The plugin's entry: hands the runtime's call to the daemon as it is, and prints the answer.

Start-up time is most of an ADD, so nothing is parsed here. Whatever must work without a daemon is
in `offline`, which is imported only then.
"""

import _socket
import posix
import sys

from cni.grpc import SOCKET_PATH, call, decode, encode, monotonic

METHOD = b"/routedeni.v1.Ipamd/Cni"
_STDIN_LIMIT = 4 << 20
# An ADD may wait for an address, but answers before the kubelet's two minutes are up.
_ADD_SECONDS = 110
_OTHER_SECONDS = 15


def main() -> None:
    # `head_start` may have made the call already, and with it read stdin.
    unanswered = vars(sys).get("unanswered_call") or hand_over()
    sys.path += sys.argv[1:2]  # the #! line names this zipapp there
    from cni import offline

    _finish(*offline.answer(*unanswered))


def hand_over(opened: _socket.socket | None = None) -> tuple[object, ...]:
    """Ends the process if the daemon answers. Else returns the arguments of `offline.answer`."""
    environment = {k: v for k, v in posix.environ.items() if k.startswith(b"CNI_")}
    command = environment.get(b"CNI_COMMAND")
    stdin = _read_stdin() if command else b""
    request = b"".join([encode(1, k + b"=" + v) for k, v in environment.items()]) + encode(2, stdin)
    deadline = monotonic() + (_ADD_SECONDS if command == b"ADD" else _OTHER_SECONDS)

    def ask(connection: _socket.socket | None = None) -> tuple[int, bytes]:
        timeout = max(deadline - monotonic(), 1e-6)
        integers, others = decode(call(SOCKET_PATH, METHOD, request, timeout, connection))
        return integers.get(1, 0), others.get(2, b"")

    failure = None
    if command and command != b"VERSION" and len(stdin) <= _STDIN_LIMIT:
        try:
            _finish(*ask(opened))
        except OSError as error:
            failure = error
    return environment, stdin, failure, ask


def _read_stdin() -> bytes:
    """Reads just past the limit at most. An unreadable stdin counts as empty."""
    stdin = bytearray()
    try:
        while len(stdin) <= _STDIN_LIMIT and (chunk := posix.read(0, 65536)):
            stdin += chunk
    except OSError:
        return b""
    return bytes(stdin)


def _finish(status: int, stdout: bytes) -> None:
    try:
        while stdout:
            stdout = stdout[posix.write(1, stdout) :]
    except OSError:
        status = 1
    posix._exit(status)  # the interpreter's own shutdown would add a sixth to an ADD


if __name__ == "__main__":
    main()
