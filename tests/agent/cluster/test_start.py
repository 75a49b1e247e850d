"""What stops the daemon at start, and what does not."""

import json
import socket
import ssl
import subprocess
import sys
import threading

import pytest

from ipamd.errors import Problem
from ipamd.kube import version
from tests.kube.apiserver import PORT
from tests.kube.member import URL, mount_service_account
from tests.kube.pki import Authority
from tests.nodes import eventually

CONFLIST = "/etc/cni/net.d/10-aws.conflist"
OLD = {"major": "1", "minor": "25+", "gitVersion": "v1.25.16-eks-8cb36c9"}


class OldServer:
    """Accepts connections at once, and answers for /version when told to."""

    def __init__(self, node, folder):
        authority = Authority()
        mount_service_account(node, "token", authority)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(*authority.issue("server").write(folder, "server"))
        self._listener = node.lab.socket(node.name)
        self._listener.bind(("127.0.0.1", PORT))
        self._listener.listen()

    def answer(self):
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        body = json.dumps(OLD)
        reply = f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        while self._listener.fileno() >= 0:
            try:
                with self._tls.wrap_socket(self._listener.accept()[0], server_side=True) as client:
                    client.recv(4096)
                    client.sendall(reply)
            except OSError:
                continue  # the daemon had given up on that connection


@pytest.fixture
def old(launch, tmp_path):
    node = launch(start=False, CLUSTER_ENDPOINT=URL)
    server = OldServer(node, tmp_path)
    yield node, server
    server.close()


def test_an_old_kubernetes_is_refused_before_the_node_looks_ready(old):
    node, server = old
    server.answer()
    with pytest.raises(Problem, match=r"(?s)status 1.*v1\.25\.16-eks.* supports is 1\.26"):
        node.start()
    assert not node.path(CONFLIST).exists()


def test_a_silent_server_does_not_hold_up_the_start_and_is_refused_later(old):
    node, server = old
    node.start()
    node.add("a")
    server.answer()
    eventually(lambda: not node.lab.daemon_running(node.name))
    assert "supports is 1.26" in node.log()


@pytest.mark.parametrize("answer", [OLD, {"major": "1", "minor": "9+"}, {"gitVersion": "v1.3.0"}])
def test_old_versions_are_known_in_any_spelling(answer):
    with pytest.raises(Problem, match=r"1\.26"):
        version.check(answer)


@pytest.mark.parametrize("name", ["v1.26.0", "v1.100.1+k3s1", "v2.0.0", "v0.0.0-master", None])
def test_new_and_unknown_versions_are_accepted(name):
    version.check({"gitVersion": name})


def test_a_setting_that_needs_kubernetes_is_refused_by_name_without_it(launch):
    node = launch(start=False)
    for name in ("ANNOTATE_POD_IP", "IPAMD_TAINT_WHEN_FULL"):
        with pytest.raises(Problem, match=f"{name} needs Kubernetes, and there are no credentials"):
            node.start(**{name: True})
    with pytest.raises(Problem, match="IPAMD_KUBECONFIG /run/none: cannot read"):
        node.start(IPAMD_KUBECONFIG="/run/none")


def test_the_daemon_loads_nothing_of_kubernetes_until_it_is_used():
    program = "import sys, ipamd.server.daemon; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"ipamd.kube", "ipamd.agent.cluster", "httpx2", "yaml"} & set(loaded)
