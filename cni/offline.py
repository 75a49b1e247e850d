"""The plugin's own answers: to VERSION, to an invalid call, and when the daemon is down."""

import sys
import time
from collections.abc import Callable

from cni import spec, spool
from cni.grpc import SOCKET_PATH

# How long an ADD or a CHECK waits for a daemon that is restarting.
RESTART_SECONDS = 30
_RETRY_SECONDS = 0.01

_REMEDY = "see whether the aws-node pod or the ipamd service on this node runs, and read its log"

Ask = Callable[[], tuple[int, bytes]]


def answer(
    environment: dict[bytes, bytes], stdin: bytes, failure: OSError | None, ask: Ask
) -> tuple[int, bytes]:
    """Returns the exit status and stdout. `failure` is why the call to the daemon failed."""
    if environment.get(b"CNI_COMMAND") == b"VERSION":
        return 0, spec.version_document(stdin)
    try:
        call = spec.parse(environment, stdin)
        if call.command == "DEL":
            _spool_del(call)
            return 0, b""
        if call.command in ("ADD", "CHECK") and not isinstance(failure, TimeoutError):
            return _retry_during_restart(ask)
        code = spec.NOT_AVAILABLE if call.command == "STATUS" else spec.TRY_AGAIN_LATER
        raise _no_daemon(code, failure)
    except spec.CniError as error:
        return 1, error.document(stdin)


def _spool_del(call: spec.Call) -> None:
    try:
        spool.put(call.container_id, call.ifname)
    except OSError as error:
        # The DEL still succeeds: the daemon frees the address when the namespace is gone.
        print(f"aws-cni: cannot leave the DEL in {spool.FOLDER}: {error}", file=sys.stderr)


def _retry_during_restart(ask: Ask) -> tuple[int, bytes]:
    give_up = time.monotonic() + RESTART_SECONDS
    while True:
        time.sleep(_RETRY_SECONDS)
        try:
            return ask()
        except OSError as error:
            if isinstance(error, TimeoutError) or time.monotonic() > give_up:
                raise _no_daemon(spec.TRY_AGAIN_LATER, error) from None


def _no_daemon(code: int, failure: OSError | None) -> spec.CniError:
    reason = (failure and failure.strerror) or failure
    return spec.CniError(code, f"ipamd does not answer at {SOCKET_PATH} ({reason})", _REMEDY)
