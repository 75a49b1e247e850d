"""An HTTPS proxy in front of the API server. It records requests, and fails those a test picks."""

import contextlib
import os
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from ipamd.lab import kernel


@contextlib.contextmanager
def private_network():
    """Moves this thread, and the threads and programs that it starts, into a new namespace."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    kernel.unshare(kernel.CLONE_NEWNET)
    try:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
    finally:
        kernel.join(Path(f"/proc/self/fd/{home}"))
        os.close(home)


@dataclass
class Request:
    at: float
    port: int  # the client's, which identifies the connection
    path: str
    query: dict
    encoding: str | None = None  # of the API server's answer


class Proxy(ThreadingHTTPServer):
    """`intercept(request, handler)` may answer a request itself. It returns True if it did."""

    def __init__(self, api, folder):
        super().__init__(("", 0), _Handler)  # in a `private_network`
        self.api, self.requests = api, []
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.intercept = lambda request, handler: False
        self._folder = folder
        self.present(api.authority.issue("proxy"))
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def present(self, pair):
        """The certificate for new connections."""
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.set_ciphers("DEFAULT:@SECLEVEL=1")  # so that it can present a short key
        self._tls.load_cert_chain(*pair.write(self._folder, "proxy"))

    def finish_request(self, request, client_address):
        with (
            contextlib.suppress(OSError, HTTPException),  # the client or the server hung up
            self._tls.wrap_socket(request, server_side=True) as tls,
        ):
            super().finish_request(tls, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        request = Request(time.monotonic(), self.client_address[1], url.path, query)
        self.server.requests.append(request)
        if not self.server.intercept(request, self):
            self._forward(request)

    def answer(self, status, body=b"", headers=None):
        """Returns True. A wrong Content-Length among `headers` also closes the connection."""
        headers = {"Content-Length": str(len(body))} | (headers or {})
        self._head(status, headers)
        self.wfile.write(body)
        self.close_connection = headers["Content-Length"] != str(len(body))
        return True

    def _forward(self, request):
        with contextlib.closing(self.server.api.connect()) as upstream:
            upstream.request("GET", self.path, headers=dict(self.headers))
            answer = upstream.getresponse()
            request.encoding = answer.getheader("Content-Encoding")
            kept = {k: v for k, v in answer.getheaders() if k != "Content-Length"}
            self._head(answer.status, kept | {"Transfer-Encoding": "chunked"})
            while data := answer.read1():
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

    def _head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
