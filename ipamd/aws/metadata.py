"""Instance metadata, by IMDSv2.

It lags behind EC2, so it tells us who we are, and beyond that is only a hint.
"""

import http.client
import time
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from urllib.parse import urlsplit

from ipamd.errors import MetadataError
from ipamd.model import Attachment, Block, Eni, Instance, Ownership, Place, Subnet

_TOKEN_SECONDS = 21600
_TIMEOUT_SECONDS = 2


class Metadata:
    """For one thread at a time. It goes past any proxy, since the service is on the link."""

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
        try:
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
        except ValueError as error:
            raise self._failure(str(error)) from None

    def vpc_cidrs(self, mac: str) -> tuple[IPv4Network, ...]:
        if cidrs := self._networks(_of(mac, "vpc-ipv4-cidr-blocks")):
            return tuple(sorted(cidrs))
        raise self._failure("it lists no CIDR of the VPC")

    def security_groups(self, mac: str) -> tuple[str, ...]:
        return tuple(self._list(_of(mac, "security-group-ids")))

    def blocks(self, prefixes: bool) -> dict[str, frozenset[Block]]:
        """Each attached ENI's blocks, by its MAC, in as few requests as will do."""
        macs = [mac.rstrip("/") for mac in self._list("network/interfaces/macs/")]
        return {
            mac: frozenset(
                self._networks(_of(mac, "local-ipv4s"))[1:]
                + (self._networks(_of(mac, "ipv4-prefix")) if prefixes else [])
            )
            for mac in macs
        }

    def prefixes6(self, mac: str) -> frozenset[IPv6Network]:
        try:
            return frozenset(map(IPv6Network, self._list(_of(mac, "ipv6-prefix"))))
        except ValueError as error:
            raise self._failure(str(error)) from None

    def enis(self) -> list[Eni]:
        """For a node that may not call EC2. Metadata shows no tags, so each ENI is a stranger."""
        enis = []
        for mac, blocks in self.blocks(prefixes=True).items():
            if not (addresses := self._networks(_of(mac, "local-ipv4s"))):
                continue  # an EFA without IP, or an ENI that has just left
            try:
                device = int(self._one(_of(mac, "device-number")))
                card = int((self._list(_of(mac, "network-card")) or ["0"])[0])
                subnet = self.subnet(mac)
            except ValueError as error:
                raise self._failure(str(error)) from None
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
        try:
            return [IPv4Network(word) for word in self._list(path)]
        except ValueError as error:
            raise self._failure(f"{path}: {error}") from None

    def _one(self, path: str) -> str:
        if words := self._list(path):
            return words[0]
        raise self._failure(f"it has no {path}")

    def _list(self, path: str) -> list[str]:
        """An empty list is a 404."""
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
                if not reused:  # else the service may just have closed an idle connection
                    raise self._failure(str(error) or type(error).__name__) from None

    def _failure(self, reason: str) -> MetadataError:
        return MetadataError(
            f"instance metadata at {self._endpoint} gave no usable answer ({reason})",
            "run ipamd on an EC2 instance, in the host's network, with instance metadata enabled",
        )


def _of(mac: str, key: str) -> str:
    return f"network/interfaces/macs/{mac}/{key}"
