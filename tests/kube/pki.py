"""A certificate authority for one test run."""

from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

PEM = serialization.Encoding.PEM


class Pair(NamedTuple):
    certificate: str
    key: str

    def write(self, folder, name):
        paths = folder / f"{name}.crt", folder / f"{name}.key"
        for path, text in zip(paths, self, strict=True):
            path.write_text(text)
        return paths


class Authority:
    """A root, or an intermediate if it has a `parent`. `rsa_bits` gives it an RSA key."""

    def __init__(self, name="ca", parent=None, rsa_bits=None):
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self._key = rsa.generate_private_key(65537, rsa_bits) if rsa_bits else _new_key()
        self.pem = (parent or self)._sign(name, self._key, 86400, x509.BasicConstraints(True, None))

    def issue(self, name, seconds=86400, host=None, address=None):
        """Good for a client of that name, and for a server at `host`, or else at 127.0.0.1.

        `address` is one more of the server's.
        """
        key = _new_key()
        server = x509.DNSName(host) if host else x509.IPAddress(IPv4Address("127.0.0.1"))
        form = serialization.PrivateFormat.TraditionalOpenSSL
        private = key.private_bytes(PEM, form, serialization.NoEncryption())
        names = [server, x509.IPAddress(address)] if address else [server]
        certificate = self._sign(name, key, seconds, x509.SubjectAlternativeName(names))
        return Pair(certificate, private.decode())

    def _sign(self, name, key, seconds, extension):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(minutes=1),
            not_valid_after=now + timedelta(seconds=seconds),
        ).add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM).decode()


def _new_key():
    return ec.generate_private_key(ec.SECP256R1())
