"""Reads instance metadata, with IMDSv2.

Metadata can be stale. The daemon trusts it for the instance's identity, and confirms ENIs and
addresses with EC2 unless ENABLE_IMDS_ONLY_MODE is set.
"""

import contextlib
import http.client
import json
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from urllib.parse import urlsplit

from ipamd.errors import MetadataError, printable
from ipamd.model import (
    Attachment,
    Block,
    Eni,
    Instance,
    Ownership,
    Place,
    Subnet,
    may_manage,
    pool_of_card,
)

_TOKEN_SECONDS = 21600
_TIMEOUT_SECONDS = 2
_LARGEST_ANSWER = 64 << 10
_ROLES = "iam/security-credentials/"

_PLACE = r"[a-z]{1,16}(-[a-z0-9]{1,16}){1,8}"
_MAC = r"[0-9a-f]{2}(:[0-9a-f]{2}){5}"
# The form of each word, by the last step of its path. `ipaddress` checks the other values.
_FORMS = {
    "availability-zone": _PLACE,
    "device-number": r"[0-9]{1,4}",
    "instance-id": r"i-[0-9a-f]{8,32}",
    "instance-type": r"[a-z0-9-]{1,32}(\.[a-z0-9-]{1,32}){1,3}",
    "interface-id": r"eni-[0-9a-f]{8,32}",
    "mac": _MAC,
    "macs": f"{_MAC}/?",
    "network-card": r"[0-9]{1,4}",
    "region": _PLACE,
    "security-credentials": r"[A-Za-z0-9_+=,.@-]{1,128}",
    "security-group-ids": r"sg-[0-9a-f]{8,32}",
    "subnet-id": r"subnet-[0-9a-f]{8,32}",
    "vpc-id": r"vpc-[0-9a-f]{8,32}",
}


class UnreadableMetadata(MetadataError):
    """The service answers, but a value is missing or has an unexpected form."""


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
            subnet = self.subnet(mac)
            return Instance(
                id=self._one("instance-id"),
                type=self._one("instance-type"),
                region=self._one("placement/region"),
                zone=self._one("placement/availability-zone"),
                vpc_id=self._one(_of(mac, "vpc-id")),
                vpc_cidrs=self.vpc_cidrs(mac),
                subnet=subnet,
                address=IPv4Address(self._one("local-ipv4")) if subnet.cidr else None,
                mac=mac,
                security_groups=self.security_groups(mac),
                address6=next(map(IPv6Address, self._list(_of(mac, "ipv6s"))), None),
            )

    def vpc_cidrs(self, mac: str) -> tuple[IPv4Network, ...]:
        """An IPv6-only node may not be told any, and needs none."""
        cidrs = self._networks(_of(mac, "vpc-ipv4-cidr-blocks"))
        if cidrs or self._is_ipv6_only(mac):
            return tuple(sorted(cidrs))
        raise self._unreadable("it lists no CIDR of the VPC")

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

    def enis(self, all_cards: bool = False) -> list[Eni]:
        """For a node that may not call EC2. Metadata has no tags, so each ENI is untagged."""
        enis, own_mac = [], self._one("mac")
        for mac, blocks in self.blocks(prefixes=True).items():
            addresses = self._networks(_of(mac, "local-ipv4s"))
            if not (addresses or self._is_ipv6_only(mac)):
                continue  # an EFA without IP, or an ENI that was just detached
            with self._parsing():
                device = int(self._one(_of(mac, "device-number")))
                card = int((self._list(_of(mac, "network-card")) or ["0"])[0])
                subnet = self.subnet(mac)
            eni_id = self._one(_of(mac, "interface-id"))
            foreign = mac != own_mac and not may_manage(Place(card, device), all_cards)
            ownership = Ownership.UNMANAGED if foreign else Ownership.UNTAGGED
            attachment = Attachment("", Place(card, device))
            own = addresses[0].network_address if addresses and subnet.cidr else None
            prefixes6 = self.prefixes6(mac)
            eni = Eni(eni_id, mac, subnet, own, blocks, ownership, attachment, prefixes6=prefixes6)
            enis.append(replace(eni, primary=mac == own_mac, pool=pool_of_card(card)))
        return enis

    def subnet(self, mac: str) -> Subnet:
        cidrs = self._networks(_of(mac, "subnet-ipv4-cidr-block"))
        if not (cidrs or self._is_ipv6_only(mac)):
            raise self._unreadable(f"it has no {_of(mac, 'subnet-ipv4-cidr-block')}")
        return Subnet(self._one(_of(mac, "subnet-id")), cidrs[0] if cidrs else None)

    def role_credentials(self) -> dict[str, str]:
        """Those of the instance's IAM role, in botocore's terms. Empty if it has no role."""
        if not (roles := self._list(_ROLES)):
            return {}
        try:
            found = json.loads(self._get(_ROLES + roles[0]))
            if found.get("Code", "Success") != "Success":
                raise MetadataError(
                    f"EC2 cannot assume the role {roles[0]} ({printable(found['Code'])[:80]})",
                    "check that the role exists, and that it trusts ec2.amazonaws.com",
                )
            datetime.fromisoformat(found["Expiration"]).astimezone()
            return {
                "role_name": roles[0],
                "access_key": found["AccessKeyId"].strip(),
                "secret_key": found["SecretAccessKey"].strip(),
                "token": found["Token"].strip(),
                "expiry_time": found["Expiration"],
            }
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
            raise self._unreadable("the role's credentials have an unexpected form") from None

    def _is_ipv6_only(self, mac: str) -> bool:
        """One missing value is no proof. Such an ENI may have a link-local IPv4 address."""
        ipv4 = (self._networks(_of(mac, key)) for key in ("subnet-ipv4-cidr-block", "local-ipv4s"))
        has_ipv4 = any(not each.is_link_local for found in ipv4 for each in found)
        return not has_ipv4 and bool(self._list(_of(mac, "ipv6s")))

    def _networks(self, path: str) -> list[IPv4Network]:
        with self._parsing(path):
            return [IPv4Network(word) for word in self._list(path)]

    def _one(self, path: str) -> str:
        if words := self._list(path):
            return words[0]
        raise self._unreadable(f"it has no {path}")

    def _list(self, path: str) -> list[str]:
        words = self._get(path).split()
        form = _FORMS.get(path.rstrip("/").rpartition("/")[2], r"\S+")
        for word in words:
            if not re.fullmatch(form, word):
                raise self._unreadable(f"{path} has {word[:40]!r}")
        return words

    def _get(self, path: str) -> str:
        """The service answers 404 for an empty list."""
        for _ in range(2):
            headers = {"X-aws-ec2-metadata-token": self._current_token()}
            status, text = self._request("GET", f"/latest/meta-data/{path}", headers)
            if status != 401:
                break
            self._token_ends = 0
        if status not in (200, 404):
            raise self._refusal(status, path)
        return text if status == 200 else ""

    def _current_token(self) -> str:
        if time.monotonic() >= self._token_ends:
            headers = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_SECONDS)}
            status, token = self._request("PUT", "/latest/api/token", headers)
            if status != 200:
                raise self._refusal(status, "a token")
            if not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
                raise self._unreadable("its token has an unexpected form")
            self._token = token.strip()
            self._token_ends = time.monotonic() + _TOKEN_SECONDS - 60
        return self._token

    def _request(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        while True:
            reused = self._connection.sock is not None
            try:
                self._connection.request(method, path, headers=headers)
                response = self._connection.getresponse()
                answer = response.read(_LARGEST_ANSWER + 1)
                if len(answer) > _LARGEST_ANSWER or response.length:
                    self._connection.close()
                    raise self._unreadable(f"{path} is too long, or was cut short")
                return response.status, answer.decode(errors="replace")
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                if not reused:  # otherwise retry: the service closes idle connections
                    fail = self._failure if isinstance(error, OSError) else self._unreadable
                    raise fail(str(error) or type(error).__name__) from None

    @contextlib.contextmanager
    def _parsing(self, path: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._unreadable(f"{path}: {error}" if path else str(error)) from None

    def _refusal(self, status: int, what: str) -> MetadataError:
        """403 means that the service is turned off."""
        return (self._failure if status == 403 else self._unreadable)(f"HTTP {status} for {what}")

    def _unreadable(self, reason: str) -> MetadataError:
        return UnreadableMetadata(
            self._cause(reason), "if that lasts, check what answers at that address on this node"
        )

    def _failure(self, reason: str) -> MetadataError:
        return MetadataError(
            self._cause(reason),
            "run ipamd on an EC2 instance, in the host's network, with instance metadata enabled"
            + (
                " for IPv6 (HttpProtocolIpv6)"
                if ":" in self._connection.host
                else "; without IPv4, set AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE=IPv6"
            ),
        )

    def _cause(self, reason: str) -> str:
        shown = printable(reason[:200])
        return f"instance metadata at {self._endpoint} gave no usable answer ({shown})"


def _of(mac: str, key: str) -> str:
    return f"network/interfaces/macs/{mac}/{key}"
