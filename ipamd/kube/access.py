"""The API server's address, the credentials for it, and the TLS settings."""

import contextlib
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import httpx2

from ipamd.config import SERVICE_ACCOUNT, Settings
from ipamd.config.proxies import Proxy
from ipamd.errors import SettingsError
from ipamd.kube.errors import ApiError

# A token or PEM data, or its path. A path is read for each request, because files are rotated.
Material = Path | bytes

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")
# kubectl accepts a CA with a 1024-bit RSA key. Python's default security level, 2, rejects it.
_KUBECTL_CIPHERS = "@SECLEVEL=1:ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:!SHA1"


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    prefix: str = ""

    @classmethod
    def at(cls, url: str, origin: str) -> Self:
        """`origin` names the URL's source, for errors. As in kubectl, the scheme is optional."""
        with contextlib.suppress(httpx2.InvalidURL, ValueError):
            parts = httpx2.URL(url if "://" in url else f"https://{url}")
            host, port = parts.raw_host.decode(), parts.port or 443
            host.encode("idna")  # raises for a name that the resolver would refuse
            if parts.scheme == "https" and host and 0 < port < 65536 and " " not in url:
                return cls(host, port, parts.raw_path.decode().partition("?")[0].rstrip("/"))
        shown = url.rpartition("@")[2]
        raise SettingsError(
            f"{origin} is {shown!r}", "it must be an https:// URL, such as https://10.0.0.5:6443"
        )

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"https://{host}:{self.port}{self.prefix}"


@dataclass(frozen=True, repr=False)
class Credential:
    token: bytes = b""
    certificate: bytes = b""
    key: bytes = b""
    expires: float | None = None  # in seconds since the epoch

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token.decode()}"} if self.token else {}


class Source(Protocol):
    async def current(self) -> Credential:
        """Raises ApiError."""

    def refused(self, credential: Credential) -> None:
        """Called when the credential does not work, for example after a 401."""


@dataclass(frozen=True, repr=False)
class Stored:
    """Credentials that are in files, or in the kubeconfig itself."""

    token: Material = b""
    certificate: Material = b""
    key: Material = b""

    def read(self) -> Credential:
        return Credential(bearer(read(self.token)), read(self.certificate), read(self.key))

    async def current(self) -> Credential:
        return self.read()

    def refused(self, credential: Credential) -> None:
        """Does nothing: the files are read for each request anyway."""


@dataclass(frozen=True)
class Access:
    server: Server
    source: Source
    authorities: Material = field(default=b"", repr=False)  # empty: use the system's CAs
    server_name: str = ""
    verify: bool = True
    proxy: Proxy | None = None

    @property
    def tls_name(self) -> str:
        """The name that the server's certificate must have. Like kubectl, ignores a final dot."""
        return (self.server_name or self.server.host).removesuffix(".")

    def tls(self, authorities: bytes, credential: Credential) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # As with kubectl, a chain may end at any trusted certificate, not only at a root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif authorities:
            _load_authorities(context, authorities)
        else:
            context.load_default_certs()
        if credential.certificate or credential.key:
            _load_client_certificate(context, credential)
        return context


def service_account(settings: Settings) -> Access:
    host = settings.service_host.strip("[]")
    url = f"[{host}]:{settings.service_port}" if ":" in host else f"{host}:{settings.service_port}"
    server = endpoint(settings) or Server.at(url, "KUBERNETES_SERVICE_HOST")
    token, authorities = Stored(SERVICE_ACCOUNT / "token"), SERVICE_ACCOUNT / "ca.crt"
    return Access(server, token, authorities)


def endpoint(settings: Settings) -> Server | None:
    url = settings.cluster_endpoint
    return Server.at(url, "CLUSTER_ENDPOINT") if url else None


def read(material: Material) -> bytes:
    try:
        return material if isinstance(material, bytes) else material.read_bytes()
    except OSError as error:
        raise ApiError(
            f"cannot read {material!s} ({error.strerror})", "put that file where ipamd can read it"
        ) from None


def bearer(text: bytes) -> bytes:
    """Validates a token. httpx2 would put an invalid token, a secret, in its error message."""
    token = text.removeprefix(b"\xef\xbb\xbf").strip()
    if not all(0x20 < byte < 0x7F for byte in token):
        raise ApiError(
            "the token holds a space, a line break or a character outside ASCII",
            "give the token alone, on one line",
        )
    return token


def _load_authorities(context: ssl.SSLContext, bundle: bytes) -> None:
    """Skips invalid certificates, like kubectl. OpenSSL would reject the whole bundle."""
    context.set_ciphers(_KUBECTL_CIPHERS)
    for certificate in _CERTIFICATE.findall(bundle.decode("ascii", "ignore")):
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate)
    if not context.cert_store_stats()["x509"]:
        raise ApiError(
            "the certificate authority holds no certificate", "give the cluster's CA, in PEM"
        )


def _load_client_certificate(context: ssl.SSLContext, credential: Credential) -> None:
    # Python loads a key only from a path. A memfd has a path, and is never written to disk.
    with open(os.memfd_create("client-certificate"), "wb", buffering=0) as pem:
        pem.write(credential.certificate + b"\n" + credential.key)
        try:
            context.load_cert_chain(f"/proc/self/fd/{pem.fileno()}", password=lambda: b"")
        except ssl.SSLError:
            raise ApiError(
                "the client certificate and key are not a pair",
                "give both in PEM, the key without a passphrase",
            ) from None
