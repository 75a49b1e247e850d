"""etcd, the API server, the controller manager and the scheduler, on a host outside the VPC."""

import http.client
import json
import ssl
import time
from contextlib import closing, suppress
from ipaddress import IPv6Network
from pathlib import Path
from typing import Any

from ipamd.errors import Problem
from ipamd.lab.host import Host
from ipamd.lab.kubernetes.authority import Authority
from ipamd.lab.kubernetes.services import FILES, Services
from ipamd.lab.spec import API_PORT, CONTROL_PLANE_ADDRESS, CONTROL_PLANE_ADDRESS6, SERVICE_CIDR

_ETCD = "http://127.0.0.1:2379"
_START_SECONDS = 180
# Unless the nodes lack IPv4, the cluster is dual-stack: the daemon's settings decide what pods get.
_SERVICE_CIDR6 = IPv6Network("fd00:20::/108")


class ControlPlane:
    def __init__(self, host: Host, programs: Path, authority: Authority, ipv6_only: bool) -> None:
        self.services = services = Services(host)
        self._programs = programs
        self._authority = authority
        self._ca = services.write("ca.crt", authority.certificate)
        self._signing = services.write("tokens.key", authority.issue("tokens").key)
        services.write("admin.conf", authority.kubeconfig("admin", "system:masters"))
        self._tls = ssl.create_default_context(cadata=authority.certificate)
        admin = services.write("admin.pem", "".join(authority.issue("admin", "system:masters")))
        self._tls.load_cert_chain(host.path(admin))
        address = CONTROL_PLANE_ADDRESS6 if ipv6_only else CONTROL_PLANE_ADDRESS
        ranges = f"{_SERVICE_CIDR6}" if ipv6_only else f"{SERVICE_CIDR},{_SERVICE_CIDR6}"
        names = CONTROL_PLANE_ADDRESS, CONTROL_PLANE_ADDRESS6, SERVICE_CIDR[1], _SERVICE_CIDR6[1]
        served = authority.issue("kube-apiserver", "", *names)
        pair = services.write("api.pem", "".join(served))
        services.start("etcd", [programs / "etcd", f"--data-dir={FILES}/etcd"])
        services.start(
            "kube-apiserver",
            [
                programs / "kube-apiserver",
                f"--etcd-servers={_ETCD}",
                f"--advertise-address={address}",
                f"--secure-port={API_PORT}",
                f"--service-cluster-ip-range={ranges}",
                f"--tls-cert-file={pair}",
                f"--tls-private-key-file={pair}",
                f"--client-ca-file={self._ca}",
                f"--kubelet-client-certificate={pair}",
                f"--kubelet-client-key={pair}",
                "--kubelet-preferred-address-types=InternalIP",
                "--authorization-mode=Node,RBAC",
                "--enable-admission-plugins=NodeRestriction",
                "--allow-privileged",
                "--service-account-issuer=https://kubernetes.default.svc",
                f"--service-account-key-file={self._signing}",
                f"--service-account-signing-key-file={self._signing}",
            ],
        )

    def finish_starting(self) -> None:
        """Wait for the API server before starting its clients, which would back off for long."""
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            self.services.check()
            if time.monotonic() > deadline:
                raise Problem(
                    f"the API server is not ready after {_START_SECONDS} s",
                    "try again when the machine is less busy",
                )
            time.sleep(0.1)
        self._start(
            "kube-controller-manager",
            "--use-service-account-credentials",
            f"--service-account-private-key-file={self._signing}",
            f"--root-ca-file={self._ca}",
            f"--flex-volume-plugin-dir={FILES}/volumes",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        )
        self._start("kube-scheduler")

    def _start(self, name: str, *options: str) -> None:
        config = self.services.write(f"{name}.conf", self._authority.kubeconfig(f"system:{name}"))
        usual = (f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0")
        self.services.start(name, [self._programs / name, *usual, *options])

    def call(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """As the administrator. A PATCH is a JSON merge patch. Returns the status and the body."""
        status, text = self._request(method, path, body and json.dumps(body))
        return status, json.loads(text) if text.startswith(b"{") else {}

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        def send() -> tuple[int, bytes]:
            address = str(CONTROL_PLANE_ADDRESS)
            server = http.client.HTTPSConnection(address, API_PORT, context=self._tls, timeout=5)
            form = "merge-patch+json" if method == "PATCH" else "json"
            with closing(server):
                server.request(method, path, body, {"Content-Type": f"application/{form}"})
                answer = server.getresponse()
                return answer.status, answer.read()

        return self.services.host.call(send)

    def _is_ready(self) -> bool:
        with suppress(OSError, http.client.HTTPException):
            return self._request("GET", "/readyz")[0] == 200
        return False
