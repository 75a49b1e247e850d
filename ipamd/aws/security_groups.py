"""Whether the security groups of two ENIs let a connection between them through.

Security groups are stateful, so only the direction that opens the connection counts.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from ipaddress import ip_network
from typing import Any, Literal, NamedTuple

from ipamd.aws.client import Client
from ipamd.errors import some
from ipamd.model import Address

_NUMBERS = {"tcp": "6", "udp": "17", "sctp": "132"}
_SIDES = {"inbound": "IpPermissions", "outbound": "IpPermissionsEgress"}

Json = dict[str, Any]


class End(NamedTuple):
    address: Address
    eni: str | None = None  # None if no ENI of the VPC is seen to have the address
    groups: frozenset[str] = frozenset()


class Ruling(NamedTuple):
    verdict: Literal["passes", "dropped", "unknown"]
    reason: str


class SecurityGroups:
    """Its methods raise Ec2Error."""

    def __init__(self, client: Client, vpc_id: str) -> None:
        self._client, self._vpc = client, {"vpc-id": vpc_id}
        self._groups: dict[str, Json] = {}
        self.end = cache(self._find_end)
        self._subnets = cache(lambda: list(client.describe("Subnets", self._vpc)))

    def rulings(self, source: End, target: End, protocol: str, port: int | None) -> list[Ruling]:
        """One for each end that has an ENI. Without a port, "passes" means every port."""
        # Security groups do not apply to instance metadata or to the VPC's resolver.
        if target.address.is_link_local or (not target.eni and self._is_resolver(target.address)):
            return []
        return [
            self.ruling(own, peer, side, protocol, port)
            for own, peer, side in ((source, target, "outbound"), (target, source, "inbound"))
            if own.groups and own.eni != peer.eni
        ]

    def ruling(self, own: End, peer: End, side: str, protocol: str, port: int | None) -> Ruling:
        # For each rule: whether the traffic matches, and whether the peer does. None if unknown.
        answers = [
            (_has_traffic(rule, protocol, port), _has_peer(rule, own, peer))
            for rule in self._rules(own.groups, side)
        ]
        whose = f"the security groups of {own.eni} ({some(sorted(own.groups))})"
        way = f"{'from' if side == 'inbound' else 'to'} {peer.address}"
        what = f"{port}/{protocol}" if port else protocol
        if (True, True) in answers:
            return Ruling("passes", f"{whose} allow {what} {way}")
        if any(False not in answer for answer in answers):
            depends = "a prefix list or the groups of the other end" if port else "the port"
            return Ruling("unknown", f"whether {whose} allow {what} {way} depends on {depends}")
        return Ruling("dropped", f"{whose} have no {side} rule for {what} {way}")

    def _rules(self, groups: Iterable[str], side: str) -> Iterator[Json]:
        if missing := sorted(set(groups) - self._groups.keys()):
            found = self._client.describe("SecurityGroups", {"group-id": missing})
            self._groups |= {each["GroupId"]: each for each in found}
        for name in groups:
            # A group of another account is not listed. It may allow anything.
            unseen = {_SIDES[side]: [{"IpProtocol": "-1", "PrefixListIds": [name]}]}
            yield from self._groups.get(name, unseen).get(_SIDES[side], ())

    def _find_end(self, address: Address) -> End:
        subnet = next((s for s in self._subnets() if _is_in(address, _cidrs_of(s))), None)
        if subnet is None:
            return End(address)
        name = (
            "addresses.private-ip-address"
            if address.version == 4
            else "ipv6-addresses.ipv6-address"
        )
        enis = self._client.describe("NetworkInterfaces", self._vpc | {name: str(address)})
        if (eni := next(enis, None)) is None:
            # No filter finds the prefix that contains an address.
            enis = self._client.describe("NetworkInterfaces", {"subnet-id": subnet["SubnetId"]})
            key = f"Ipv{address.version}Prefix"
            holders = (e for e in enis if _is_in(address, (p[key] for p in e.get(f"{key}es", ()))))
            eni = next(holders, None)
        if eni is None:
            return End(address)
        groups = frozenset(each["GroupId"] for each in eni.get("Groups", ()))
        return End(address, eni["NetworkInterfaceId"], groups)

    def _is_resolver(self, address: Address) -> bool:
        """It has the third address of a VPC's CIDR. AWS reserves that one in every subnet."""
        networks = (ip_network(s["CidrBlock"]) for s in self._subnets() if s.get("CidrBlock"))
        return str(address) == "fd00:ec2::253" or any(address == each[2] for each in networks)


def _has_traffic(rule: Json, protocol: str, port: int | None) -> bool | None:
    named = str(rule["IpProtocol"]).lower()
    if named == "-1":
        return True
    if named not in (protocol.lower(), _NUMBERS[protocol.lower()]):
        return False
    first, last = rule.get("FromPort", 0), rule.get("ToPort", 65535)
    if protocol == "SCTP" or (first <= 1 and last == 65535):  # only TCP and UDP have ranges
        return True
    return None if port is None else bool(first <= port <= last)


def _has_peer(rule: Json, own: End, peer: End) -> bool | None:
    cidrs = [each["CidrIp"] for each in rule.get("IpRanges", ())]
    cidrs += [each["CidrIpv6"] for each in rule.get("Ipv6Ranges", ())]
    named = {each.get("GroupId") for each in rule.get("UserIdGroupPairs", ())}
    if _is_in(peer.address, cidrs) or named & peer.groups:
        return True
    # A peer without an ENI here may be in a peered VPC, or behind a load balancer that has a group.
    return None if rule.get("PrefixListIds") or (named - own.groups and not peer.eni) else False


def _cidrs_of(subnet: Json) -> list[str]:
    blocks6 = [each["Ipv6CidrBlock"] for each in subnet.get("Ipv6CidrBlockAssociationSet", ())]
    return [cidr for cidr in (subnet.get("CidrBlock"), *blocks6) if cidr]


def _is_in(address: Address, cidrs: Iterable[str]) -> bool:
    return any(address in ip_network(cidr, strict=False) for cidr in cidrs)
