"""The guest's process 1: runs one program, and carries its streams over two virtio ports.

It is run as a script, with the standard library alone. The machine imports it for the framing.
Input has a port to itself, so that a program which does not read it can still be signalled.
"""

import marshal
import os
import signal
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase

CONTROL_PORT, INPUT_PORT = "control", "input"
# A frame is a kind and some bytes. For stream data, the kind is the stream's descriptor number.
STDIN, STDOUT, STDERR, READY, ARGUMENTS, SIGNAL, CLOSE, EXIT = range(8)
CHUNK = 32768

_HEADER = struct.Struct("!BI")


def frame(kind: int, content: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(content)) + content


def frames(stream: BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        kind, size = _HEADER.unpack(header)
        yield kind, stream.read(size)


def write_all(descriptor: int, content: bytes) -> None:
    while content:
        content = content[os.write(descriptor, content) :]


class _Port:
    def __init__(self, name: str) -> None:
        self._descriptor = os.open(self._find(name), os.O_RDWR)
        self._lock = threading.Lock()
        self.frames = frames(open(self._descriptor, "rb", closefd=False))  # noqa: SIM115

    def send(self, kind: int, content: bytes = b"") -> None:
        with self._lock:
            write_all(self._descriptor, frame(kind, content))

    @staticmethod
    def _find(name: str) -> str:
        """Ports appear, and are named, some time after their driver is loaded."""
        while True:
            for device in os.listdir("/sys/class/virtio-ports"):
                with suppress(OSError), open(f"/sys/class/virtio-ports/{device}/name") as file:
                    if file.read().strip() == name:
                        return f"/dev/{device}"
            time.sleep(0.01)


def _start(argv: list[bytes], env: dict[bytes, bytes], folder: bytes, streams: list[int]) -> int:
    if pid := os.fork():
        return pid
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    subject = folder
    try:
        os.chdir(folder)
        subject = argv[0]
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(STDERR, b"%s: %s in the guest\n" % (subject, str(error.strerror).encode()))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _feed(port: _Port, pipe: int) -> None:
    with suppress(BrokenPipeError):
        for _, content in port.frames:
            if not content:
                break
            write_all(pipe, content)
    os.close(pipe)


def _drain(pipe: int, kind: int, port: _Port, unread: set[int]) -> None:
    while kind not in unread and (content := os.read(pipe, CHUNK)):
        port.send(kind, content)
    os.close(pipe)


def _handle_control(port: _Port, pid: int, unread: set[int]) -> None:
    for kind, content in port.frames:
        if kind == CLOSE:
            unread.add(content[0])
        else:
            with suppress(ProcessLookupError):
                os.killpg(pid, content[0])
    os._exit(1)  # the machine's end has gone, and the kernel stops without its process 1


def main() -> None:
    control, inputs = _Port(CONTROL_PORT), _Port(INPUT_PORT)
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    control.send(READY)
    argv, env, folder = marshal.loads(next(control.frames)[1])
    (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
    pid = _start(argv, env, folder, [stdin, stdout, stderr])
    for descriptor in (stdin, stdout, stderr):
        os.close(descriptor)
    unread: set[int] = set()
    drains = [
        threading.Thread(target=_drain, args=(pipe, kind, control, unread))
        for pipe, kind in ((out, STDOUT), (err, STDERR))
    ]
    feeder = threading.Thread(target=_feed, args=(inputs, feed))
    signals = threading.Thread(target=_handle_control, args=(control, pid, unread))
    for thread in (*drains, feeder, signals):
        thread.start()
    while (ended := os.wait())[0] != pid:
        pass
    # Kill the processes that the program left behind, which may hold the pipes open.
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    for thread in drains:
        thread.join()
    code = os.waitstatus_to_exitcode(ended[1])
    control.send(EXIT, bytes([code if code >= 0 else 128 - code]))


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("this is the guest's process 1; start it with `ipamctl lab guest`")
    main()
