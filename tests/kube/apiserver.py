"""A real etcd and kube-apiserver, with RBAC on, in a lab node of their own."""

import http.client
import json
import secrets
import signal
import socket
import ssl
import subprocess
from typing import NamedTuple

from ipamd.lab.kubernetes import programs
from tests.kube.pki import Authority
from tests.nodes import eventually

PORT = 6443
RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Host(NamedTuple):
    name: str
    address: object
    address6: object = None


class ApiServer:
    def __init__(self, lab, folder, host=None, start_seconds=180):
        self.authority = Authority()
        self._lab = lab
        self._folder = folder
        self._host = host or lab.add_node("t3.small", start_daemon=False)
        self.address6 = self._host.address6
        self._start_seconds = start_seconds
        self.admin_token = secrets.token_hex(16)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(cadata=self.authority.pem)
        (folder / "ca.crt").write_text(self.authority.pem)
        (folder / "tokens").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        self.authority.issue("server", address=self.address6).write(folder, "server")
        self._etcd = self._spawn("etcd", "--data-dir=/run/etcd")
        self.start()

    def start(self):
        folder = self._folder
        self._server = self._spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--secure-port={PORT}",
            f"--advertise-address={self._host.address}",
            "--authorization-mode=RBAC",
            f"--client-ca-file={folder}/ca.crt",
            f"--token-auth-file={folder}/tokens",
            f"--tls-cert-file={folder}/server.crt",
            f"--tls-private-key-file={folder}/server.key",
            f"--service-account-key-file={folder}/server.key",
            f"--service-account-signing-key-file={folder}/server.key",
            "--service-account-issuer=https://lab",
            "--service-cluster-ip-range=172.20.0.0/24,fd00:20::/120",
            # No controller runs here, to make service accounts or to lift the not-ready taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        eventually(self._ready, self._start_seconds, every=0.3)

    @property
    def host(self):
        """The lab's name for the node that it runs on."""
        return self._host.name

    def pause(self):
        for process in (self._server, self._etcd):
            process.send_signal(signal.SIGSTOP)

    def kill(self):
        self._server.kill()
        self._server.wait()
        eventually(lambda: not self._ready())

    def remove(self):
        self._lab.remove_node(self._host.name)
        self._server.wait()
        self._etcd.wait()

    def dial(self):
        connection = self._lab.socket(self._host.name)
        try:
            connection.connect(("127.0.0.1", PORT))
        except OSError:
            connection.close()
            raise
        return connection

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1")
        connection.sock = self._tls.wrap_socket(self.dial(), server_hostname="127.0.0.1")
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def send(self, connection, method, path, body=None, token=None):
        """Leaves the answer to be read."""
        form = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self.admin_token}",
            "Content-Type": f"application/{form}",
        }
        connection.request(method, path, body and json.dumps(body), headers)

    def ask(self, method, path, body=None, token=None):
        """The status and the body."""
        connection = self.connect()
        try:
            self.send(connection, method, path, body, token)
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def call(self, method, path, body=None):
        status, answer = self.ask(method, path, body)
        assert status < 300, answer
        return json.loads(answer)

    def grant(self, name, rights):
        """To the user and the service account of that name. `rights` holds verbs by resource."""
        metadata = {"metadata": {"name": name}}
        rules = [
            {"apiGroups": ["*"], "resources": [resource], "verbs": verbs}
            for resource, verbs in rights.items()
        ]
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [
                {"kind": "User", "name": name},
                {"kind": "ServiceAccount", "name": name, "namespace": "default"},
            ],
        }
        self.call("POST", "/api/v1/namespaces/default/serviceaccounts", metadata)
        self.call("POST", f"{RBAC}/clusterroles", metadata | {"rules": rules})
        self.call("POST", f"{RBAC}/clusterrolebindings", metadata | binding)

    def token(self, account, **spec):
        path = f"/api/v1/namespaces/default/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def _ready(self):
        assert self._etcd.poll() is None, (self._folder / "etcd.log").read_text()
        try:
            paths = ("/readyz", "/api/v1/namespaces/default")
            return all(self.ask("GET", path)[0] == 200 for path in paths)
        except (OSError, http.client.HTTPException):
            return False

    def _spawn(self, name, *flags):
        with (self._folder / f"{name}.log").open("ab") as log:
            argv = [str(programs.find(name)), *flags]
            return self._lab.popen(self._host.name, argv, stdout=log, stderr=subprocess.STDOUT)
