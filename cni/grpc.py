"""A minimal gRPC client: one unary call over a Unix socket, with hand-encoded HTTP/2 frames.

Importing grpcio takes much longer than a whole ADD, and even `socket` is slow to import. So this
module uses only `time` and `_socket`, the C module behind `socket`. It contains no CNI logic.
"""

import _socket
import time

SOCKET_PATH = "/var/run/aws-node/ipamd.sock"

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = b"\x00\x04"
_DEFAULT_WINDOW = 65535
_WIDE_WINDOW = (1 << 30).to_bytes(4)
_MAX_FRAME = 16384


def call(path: str, method: bytes, request: bytes, timeout: float) -> bytes:
    """Returns the reply message. Raises OSError for every kind of failure."""
    began, connection = time.monotonic(), _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(path)
        return exchange(connection, method, request, timeout - (time.monotonic() - began))
    finally:
        connection.close()


def is_serving(path: str = SOCKET_PATH, timeout: float = 2) -> bool:
    """Whether the standard health service answers SERVING."""
    try:
        return decode(call(path, b"/grpc.health.v1.Health/Check", b"", timeout))[0].get(1) == 1
    except OSError:
        return False


def encode(number: int, value: bytes) -> bytes:
    """Encodes a protobuf `bytes` field. The field number must be below 16."""
    head = [number << 3 | 2]
    size = len(value)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + value


def decode(message: bytes) -> tuple[dict[int, int], dict[int, bytes]]:
    """Returns a protobuf message's varint fields and its other fields, by field number."""
    integers: dict[int, int] = {}
    others: dict[int, bytes] = {}
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            integers[key >> 3], at = _varint(message, at)
            continue
        size, at = _varint(message, at) if key & 7 == 2 else (8 if key & 7 == 1 else 4, at)
        others[key >> 3] = message[at : at + size]
        at += size
    if at > len(message):
        raise ConnectionAbortedError("its reply is cut short")
    return integers, others


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ConnectionAbortedError("its reply is malformed")


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes((kind, flags, 0, 0, 0, stream)) + payload


def _first_frames(method: bytes) -> bytes:
    """The frames that precede the request's body."""
    # HPACK: ":method POST" and ":scheme http" from the static table, then unindexed literals.
    headers = (
        b"\x83\x86\x04%c%b\x01\x09localhost\x0f\x10\x10application/grpc\x00\x02te\x08trailers"
        % (len(method), method)
    )
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + _frame(_SETTINGS, 0, 0, _INITIAL_WINDOW_SIZE + _WIDE_WINDOW)
        + _frame(_WINDOW_UPDATE, 0, 0, _WIDE_WINDOW)
        + _frame(_HEADERS, _END_HEADERS, 1, headers)
    )


def exchange(connection: _socket.socket, method: bytes, request: bytes, timeout: float) -> bytes:
    """Sends the body within HTTP/2 flow control, and reads frames until the reply is complete."""
    deadline = time.monotonic() + timeout
    body = b"\0" + len(request).to_bytes(4) + request  # gRPC prefix: compression flag, length
    outgoing = bytearray(_first_frames(method))
    incoming = b""
    reply = bytearray()
    sent = 0
    initial_window = _DEFAULT_WINDOW
    windows = [_DEFAULT_WINDOW, _DEFAULT_WINDOW]  # of the connection, and of stream 1
    while True:
        while (size := min(len(body) - sent, _MAX_FRAME, *windows)) > 0:
            last = _END_STREAM if sent + size == len(body) else 0
            outgoing += _frame(_DATA, last, 1, body[sent : sent + size])
            sent += size
            windows = [windows[0] - size, windows[1] - size]
        connection.settimeout(max(deadline - time.monotonic(), 1e-6))
        if outgoing:
            connection.sendall(outgoing, _socket.MSG_NOSIGNAL)
            outgoing.clear()
        received = connection.recv(65536)
        if not received:
            raise ConnectionResetError("it closed the connection")
        incoming += received

        while len(incoming) >= (end := 9 + int.from_bytes(incoming[:3])):
            kind, flags, stream, payload = incoming[3], incoming[4], incoming[8], incoming[9:end]
            incoming = incoming[end:]
            if kind == _DATA:
                reply += payload
                # Do not wait for the trailers: the server sends a message only if the call is OK.
                if len(reply) >= 5 + int.from_bytes(reply[1:5]):
                    return bytes(reply[5:])
            elif kind == _SETTINGS and not flags & _ACK:
                for at in range(0, len(payload), 6):
                    if payload[at : at + 2] == _INITIAL_WINDOW_SIZE:
                        announced = int.from_bytes(payload[at + 2 : at + 6])
                        windows[1] += announced - initial_window
                        initial_window = announced
                outgoing += _frame(_SETTINGS, _ACK, 0, b"")
            elif kind == _PING and not flags & _ACK:
                outgoing += _frame(_PING, _ACK, 0, payload)
            elif kind == _WINDOW_UPDATE and stream <= 1:
                windows[stream] += int.from_bytes(payload)
            elif (
                kind == _RST_STREAM
                or (kind == _HEADERS and flags & _END_STREAM)
                or (kind == _GOAWAY and not any(payload[:4]))
            ):
                raise ConnectionAbortedError("it ended the call without a reply")
