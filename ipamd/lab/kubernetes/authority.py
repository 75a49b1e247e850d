"""The cluster's certificate authority, and the kubeconfigs that it signs for."""

import base64
import json
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from ipamd.lab.spec import API_SERVER, Address


class Identity(NamedTuple):
    certificate: str
    key: str


class Authority:
    def __init__(self, server: str = API_SERVER) -> None:
        self._server = server
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "routed-eni lab")])
        signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.certificate = self._sign(
            self._name, self._key, x509.BasicConstraints(ca=True, path_length=0), signs
        )

    def issue(self, user: str, group: str = "", *addresses: Address) -> Identity:
        """A client certificate. With addresses, it is a server certificate too."""
        key = ec.generate_private_key(ec.SECP256R1())
        parts = {NameOID.COMMON_NAME: user, NameOID.ORGANIZATION_NAME: group}
        name = x509.Name([x509.NameAttribute(oid, text) for oid, text in parts.items() if text])
        served = [x509.SubjectAlternativeName(map(x509.IPAddress, addresses))] if addresses else []
        private = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        return Identity(self._sign(name, key, *served), private.decode())

    def kubeconfig(self, user: str, group: str = "") -> str:
        authority, certificate, key = (
            base64.b64encode(text.encode()).decode()
            for text in (self.certificate, *self.issue(user, group))
        )
        cluster = {"server": self._server, "certificate-authority-data": authority}
        credentials = {"client-certificate-data": certificate, "client-key-data": key}
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "lab", "cluster": cluster}],
                "users": [{"name": "lab", "user": credentials}],
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
                "current-context": "lab",
            }
        )

    def _sign(
        self, name: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> str:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name,
            name,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(hours=1),
            now + timedelta(days=365),
        )
        # Python 3.13 refuses a chain without key identifiers.
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        signed = builder.sign(self._key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM).decode()
