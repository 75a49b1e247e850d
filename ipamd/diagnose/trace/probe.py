"""`trace --live`: opens a real connection, while the kernel reports what happens to its packets."""

import contextlib
import errno
import fcntl
import select
import socket
import termios
import time
from collections.abc import Callable

from ipamd.datapath.family import AF
from ipamd.datapath.firewall import nftrace
from ipamd.datapath.policy.presence import POLICY_TABLE
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.diagnose.packet_path import Paths
from ipamd.diagnose.trace.verdicts import Json
from ipamd.errors import Problem, printable
from ipamd.model import Address

# TCP repeats a lost first packet after one second, and again after three.
_SECONDS = 3.5
_STEP_SECONDS = 0.02
_KINDS = {"TCP": socket.SOCK_STREAM, "UDP": socket.SOCK_DGRAM}


def send(
    node: NodeSnapshot,
    paths: Paths,
    source: Address,
    destination: Address,
    service: tuple[str, int],
) -> Json:
    protocol, port = service
    if protocol not in _KINDS:
        raise Problem(f"--live cannot send {protocol}", "give a port of TCP or UDP")
    number = socket.IPPROTO_TCP if protocol == "TCP" else socket.IPPROTO_UDP
    with _client(node, paths, source, _KINDS[protocol]) as client:
        try:
            client.bind((str(source), 0))
        except OSError as error:
            cause = f"the sender cannot use its address {source} ({error.strerror})"
            raise Problem(cause, "run `ipamctl doctor`") from None
        with nftrace.watching(number, source, client.getsockname()[1]) as watch:
            result = _converse(client, (str(destination), port), watch)
            watch.read()
    rule, link = watch.dropped_by, node.kernel.links.get(watch.left_by or 0)
    return {
        "protocol": protocol,
        "result": result,
        "left_by": link.name if link else "the host" if watch.left_by == 0 else None,
        "dropped_by": rule and str(paths.legs.firewall(source.version).named(rule)),
        "dropped_reply": watch.dropped_reply,
        "by_policy": rule is not None and rule.table.endswith(f" {POLICY_TABLE}"),
    }


def _client(node: NodeSnapshot, paths: Paths, source: Address, kind: int) -> socket.socket:
    kind |= socket.SOCK_NONBLOCK
    if (pod := paths.pod_with(source)) is None:
        return socket.socket(AF[source.version], kind)
    if (namespace := node.namespace_of(pod)) is None:
        cause = f"the namespace of {printable(pod.allocation)} cannot be found"
        raise Problem(cause, "run this where /var/run/netns has it")
    with namespace, namespace.entered():
        return socket.socket(AF[source.version], kind)


def _converse(client: socket.socket, target: tuple[str, int], watch: nftrace.Watch) -> str:
    """Returns "connected", "refused", "unreachable" or "no answer"."""
    deadline = time.monotonic() + _SECONDS

    def until(condition: Callable[[], object]) -> bool:
        while not condition():
            if watch.dropped_by or time.monotonic() > deadline:
                return False
            select.select([watch.listener], [], [], _STEP_SECONDS)
            watch.read()
        return True

    try:
        with contextlib.suppress(BlockingIOError):
            client.connect(target)
        if client.type == socket.SOCK_DGRAM:
            client.send(b"\0")
            answered = until(lambda: select.select([client], [], [], 0)[0])
            if answered:
                client.recv(1)  # it raises the error of an ICMP message
            return "connected" if answered else "no answer"
        if not until(lambda: select.select([], [client], [], 0)[1]):
            return "no answer"
        if error := client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(error, "connect")
    except OSError as error:
        return "refused" if error.errno == errno.ECONNREFUSED else "unreachable"
    # The packets after the first can take another way. So wait until the server has the FIN.
    with contextlib.suppress(OSError):  # the server may have reset the connection already
        client.shutdown(socket.SHUT_WR)
    return "connected" if until(lambda: _has_nothing_to_send(client)) else "no answer"


def _has_nothing_to_send(client: socket.socket) -> bool:
    is_reset = client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (
        errno.ECONNRESET,
        errno.EPIPE,
    )
    return is_reset or not any(fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4)))
