"""A node's way to the API server, which a test can cut, silence and look at."""

import contextlib
import select
import socket
import threading

from tests.kube.apiserver import PORT


class Relay:
    """Listens on the node's 127.0.0.1."""

    def __init__(self, lab, node, dial):
        self.open = set()  # the connections that the node holds
        self.accepted = 0
        self._dial = dial
        self._is_cut = False
        self._silenced = set()
        self._listener = lab.socket(node)
        self._listener.bind(("127.0.0.1", PORT))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def repair(self):
        self._is_cut = False

    def silence(self):
        """The present connections stay open, and carry nothing more to the node."""
        self._silenced |= self.open

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.accepted += 1
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        self.open.add(near)
        with contextlib.suppress(OSError), near, self._dial() as far:
            ends = [near, far]
            while not self._is_cut:
                source = select.select(ends, [], [])[0][0]
                if source is far and near in self._silenced:
                    ends = [near]
                elif data := source.recv(1 << 16):
                    (far if source is near else near).sendall(data)
                else:
                    break
        self.open.discard(near)
