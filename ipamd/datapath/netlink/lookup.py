"""Asks the kernel how it would route a packet, like `ip route get`. No packet is sent."""

import errno
import struct
from collections.abc import Iterator
from socket import IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP
from typing import NamedTuple

from pyroute2.netlink import rtnl

from ipamd.datapath import sysctl
from ipamd.datapath.family import AF, FORWARDING, Ip
from ipamd.datapath.netlink.kernel import Route, Rule, Snapshot
from ipamd.datapath.netlink.nftcode import encode, word
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.errors import KernelError

# Without this flag, the kernel always reports the main table, even if another table matched.
_RTM_F_LOOKUP_TABLE = 0x1000
# From linux/rtnetlink.h and fib_rules.h. pyroute2 does not know the protocol and the ports.
_RTMSG = struct.Struct("=BBB5xI")  # the family, the lengths of both addresses, and the flags
_RTA_DST, _RTA_SRC, _RTA_IIF, _RTA_MARK = 1, 2, 3, 16
_RTA_PROTOCOL_AND_PORTS = 27, 28, 29
_FRA_IP_PROTO = 22
_FRA_PROTOCOL_AND_PORTS = {_FRA_IP_PROTO, 23, 24}
_REFUSALS = {
    errno.ENODEV: "the link has just been deleted",
    errno.ENETUNREACH: "no route leads there",
    errno.EHOSTUNREACH: "forwarding is off, or the route is 'unreachable'",
    errno.EACCES: "a rule or route prohibits it",
    errno.EXDEV: "rp_filter rejects its source on this link",
    errno.EINVAL: "it meets a blackhole, or rp_filter or a host address rejects its source",
}


class Routed(NamedTuple):
    rule: Rule | None
    table: int
    ifindex: int
    gateway: Ip | None
    local: bool


class Unroutable(NamedTuple):
    rule: Rule | None
    reason: str


def route_get(
    netlink: Netlink,
    found: Snapshot,
    source: Ip,
    destination: Ip,
    arrives_on: int = 0,
    mark: int = 0,
    ports: tuple[int, int, int] | None = None,
) -> Routed | Unroutable:
    """`arrives_on` is the index of the input link, or 0 for a packet that the host sends.

    `ports` is the protocol, the source port and the destination port. A rule can select by those.
    """
    family, bits = destination.version, destination.max_prefixlen
    body = _RTMSG.pack(AF[family], bits, bits, _RTM_F_LOOKUP_TABLE) + encode(
        (_RTA_SRC, source.packed),
        (_RTA_DST, destination.packed),
        (_RTA_IIF, word(arrives_on)),
        (_RTA_MARK, word(mark)),
    )
    if ports and ports[0] in (IPPROTO_TCP, IPPROTO_UDP):  # the kernel refuses SCTP here
        values = bytes([ports[0]]), ports[1].to_bytes(2), ports[2].to_bytes(2)
        body += encode(*zip(_RTA_PROTOCOL_AND_PORTS, values, strict=True))
    # The kernel reports only the table, so assume the first matching rule that uses that table.
    link = found.links[arrives_on].name if arrives_on in found.links else "lo"
    rules = [
        r for r in _matching_rules(found, source, destination, mark) if r.arrives_on in ("", link)
    ]
    try:
        answer = netlink.get(
            f"look up the route to {destination}", request(rtnl.RTM_GETROUTE, body)
        )
    except KernelError as error:
        if error.errno not in _REFUSALS:
            raise
        tableless = next((rule for rule in rules if not rule.table), None)
        return Unroutable(tableless, _REFUSALS[error.errno])
    route = Route.parse(answer)
    rules = [rule for rule in rules if rule.table == route.table]
    # Prefer plain rules. The others have selectors that we do not parse, and may not match.
    rule = min(rules, key=lambda rule: not rule.plain, default=None)
    local = answer[7] == rtnl.rt_type["local"]
    # An IPv6 route lookup ignores this sysctl. The kernel checks it only when it forwards.
    if family == 6 and arrives_on and not local and sysctl.read(FORWARDING[6]) == "0":
        return Unroutable(None, "forwarding is off")
    return Routed(rule, route.table, route.ifindex, route.gateway, local)


def any_rule_selects_by_port(netlink: Netlink, family: int) -> bool:
    """Or by protocol."""
    rules = netlink.search(rtnl.RTM_GETRULE, bytes([AF[family]]) + bytes(11), bool)
    found = (attributes(rule, 12) for rule in rules)
    not_for_icmp = (each for each in found if each.get(_FRA_IP_PROTO) != bytes([IPPROTO_ICMPV6]))
    return any(_FRA_PROTOCOL_AND_PORTS & each.keys() for each in not_for_icmp)


def _matching_rules(found: Snapshot, source: Ip, destination: Ip, mark: int) -> Iterator[Rule]:
    """The rules that match the packet, in order, without those that a goto skips."""
    fitting = [r for r in found.rules if destination in r.destination and source in r.source]
    resume_at = 0
    for rule in sorted(fitting, key=lambda rule: (rule.priority, str(rule))):
        if rule.priority < resume_at or (rule.mark and not rule.mark.is_on(mark)):
            continue
        if rule.goto is None:
            yield rule
        elif rule.plain and any(
            (other.family, other.priority) == (rule.family, rule.goto) for other in found.rules
        ):
            resume_at = rule.goto
