"""Reads instance metadata, with IMDSv2.

Metadata can be stale. The daemon trusts it for the instance's identity, and confirms ENIs and
addresses with EC2 unless ENABLE_IMDS_ONLY_MODE is set.
"""

import contextlib
import http.client
import time
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from urllib.parse import urlsplit

from ipamd.errors import MetadataError
from ipamd.model import Attachment, Block, Eni, Instance, Ownership, Place, Subnet

_TOKEN_SECONDS = 21600
_TIMEOUT_SECONDS = 2


class Metadata:
    """Not thread-safe. It ignores proxy settings, because the service is link-local."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        url = urlsplit(endpoint)
        secure = url.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        self._connection = connect(url.netloc, timeout=_TIMEOUT_SECONDS)
        self._token = ""
        self._token_ends = 0.0

    def instance(self) -> Instance:
        mac = self._one("mac")
        with self._parsing():
            return Instance(
                id=self._one("instance-id"),
                type=self._one("instance-type"),
                region=self._one("placement/region"),
                zone=self._one("placement/availability-zone"),
                vpc_id=self._one(_of(mac, "vpc-id")),
                vpc_cidrs=self.vpc_cidrs(mac),
                subnet=self.subnet(mac),
                address=IPv4Address(self._one("local-ipv4")),
                mac=mac,
                security_groups=self.security_groups(mac),
                address6=next(map(IPv6Address, self._list(_of(mac, "ipv6s"))), None),
            )

    def vpc_cidrs(self, mac: str) -> tuple[IPv4Network, ...]:
        if cidrs := self._networks(_of(mac, "vpc-ipv4-cidr-blocks")):
            return tuple(sorted(cidrs))
        raise self._failure("it lists no CIDR of the VPC")

    def security_groups(self, mac: str) -> tuple[str, ...]:
        return tuple(self._list(_of(mac, "security-group-ids")))

    def blocks(self, prefixes: bool) -> dict[str, frozenset[Block]]:
        """Each attached ENI's secondary addresses, and its prefixes if asked for, by its MAC."""
        macs = [mac.rstrip("/") for mac in self._list("network/interfaces/macs/")]
        return {
            mac: frozenset(
                self._networks(_of(mac, "local-ipv4s"))[1:]
                + (self._networks(_of(mac, "ipv4-prefix")) if prefixes else [])
            )
            for mac in macs
        }

    def prefixes6(self, mac: str) -> frozenset[IPv6Network]:
        with self._parsing():
            return frozenset(map(IPv6Network, self._list(_of(mac, "ipv6-prefix"))))

    def enis(self) -> list[Eni]:
        """For a node that may not call EC2. Metadata has no tags, so each ENI is untagged."""
        enis = []
        for mac, blocks in self.blocks(prefixes=True).items():
            if not (addresses := self._networks(_of(mac, "local-ipv4s"))):
                continue  # an EFA without IP, or an ENI that was just detached
            with self._parsing():
                device = int(self._one(_of(mac, "device-number")))
                card = int((self._list(_of(mac, "network-card")) or ["0"])[0])
                subnet = self.subnet(mac)
            eni_id = self._one(_of(mac, "interface-id"))
            ownership = Ownership.UNMANAGED if card else Ownership.UNTAGGED
            attachment = Attachment("", Place(card, device))
            own = addresses[0].network_address
            prefixes6 = self.prefixes6(mac)
            enis.append(
                Eni(eni_id, mac, subnet, own, blocks, ownership, attachment, prefixes6=prefixes6)
            )
        return enis

    def subnet(self, mac: str) -> Subnet:
        cidr = IPv4Network(self._one(_of(mac, "subnet-ipv4-cidr-block")))
        return Subnet(self._one(_of(mac, "subnet-id")), cidr)

    def _networks(self, path: str) -> list[IPv4Network]:
        with self._parsing(path):
            return [IPv4Network(word) for word in self._list(path)]

    def _one(self, path: str) -> str:
        if words := self._list(path):
            return words[0]
        raise self._failure(f"it has no {path}")

    def _list(self, path: str) -> list[str]:
        """The words at a path. The service answers 404 for an empty list."""
        for _ in range(2):
            headers = {"X-aws-ec2-metadata-token": self._current_token()}
            status, text = self._request("GET", f"/latest/meta-data/{path}", headers)
            if status != 401:
                break
            self._token_ends = 0
        if status not in (200, 404):
            raise self._failure(f"HTTP {status} for {path}")
        return text.split() if status == 200 else []

    def _current_token(self) -> str:
        if time.monotonic() >= self._token_ends:
            headers = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_SECONDS)}
            status, self._token = self._request("PUT", "/latest/api/token", headers)
            if status != 200:
                raise self._failure(f"HTTP {status} for a token")
            self._token_ends = time.monotonic() + _TOKEN_SECONDS - 60
        return self._token

    def _request(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        while True:
            reused = self._connection.sock is not None
            try:
                self._connection.request(method, path, headers=headers)
                response = self._connection.getresponse()
                return response.status, response.read().decode(errors="replace")
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                if not reused:  # otherwise retry: the service closes idle connections
                    raise self._failure(str(error) or type(error).__name__) from None

    @contextlib.contextmanager
    def _parsing(self, path: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._failure(f"{path}: {error}" if path else str(error)) from None

    def _failure(self, reason: str) -> MetadataError:
        return MetadataError(
            f"instance metadata at {self._endpoint} gave no usable answer ({reason})",
            "run ipamd on an EC2 instance, in the host's network, with instance metadata enabled",
        )


def _of(mac: str, key: str) -> str:
    return f"network/interfaces/macs/{mac}/{key}"
