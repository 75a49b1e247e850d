"""An HTTP proxy, as companies put in front of the internet. It records where it was asked to go."""

import contextlib
import select
import socket
import threading
from urllib.parse import urlsplit


class ForwardProxy:
    """It listens on `listener`, a bound socket, and makes its own connections with `new_socket`."""

    def __init__(self, listener, new_socket=socket.socket):
        self.ports = []  # of the destinations
        self.heads = []
        self.refusing = False
        self.address = "{}:{}".format(*listener.getsockname())
        self._listener, self._new_socket = listener, new_socket
        listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with contextlib.suppress(OSError), near, near.makefile("rb", 0) as stream:
            method, target, version = stream.readline().decode().split()
            head = b"".join(iter(stream.readline, b"\r\n"))
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            self.ports.append(url.port)
            self.heads.append(head.decode())
            if self.refusing:
                near.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                return
            with self._new_socket() as far:
                far.connect((url.hostname, url.port))
                if method == "CONNECT":
                    near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    far.sendall(f"{method} {url.path} {version}\r\n".encode() + head + b"\r\n")
                while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                    (far if source is near else near).sendall(data)
