"""Asks the kernel how it would route a packet, like `ip route get`. No packet is sent."""

import errno
from collections.abc import Iterator
from typing import NamedTuple

from pyroute2.netlink import NLM_F_REQUEST, rtnl
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from ipamd.datapath import sysctl
from ipamd.datapath.family import AF, FORWARDING, Ip
from ipamd.datapath.netlink.kernel import Route, Rule, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import KernelError

# Without this flag, the kernel always reports the main table, even if another table matched.
_RTM_F_LOOKUP_TABLE = 0x1000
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
) -> Routed | Unroutable:
    """`arrives_on` is the index of the input link, or 0 for a packet that the host sends."""
    query = rtmsg()
    family, bits = destination.version, destination.max_prefixlen
    query.update(family=AF[family], dst_len=bits, src_len=bits, flags=_RTM_F_LOOKUP_TABLE)
    query["attrs"] = [
        ("RTA_SRC", str(source)),
        ("RTA_DST", str(destination)),
        ("RTA_IIF", arrives_on),
        ("RTA_MARK", mark),
    ]
    query["header"].update(type=rtnl.RTM_GETROUTE, flags=NLM_F_REQUEST)
    query.encode()
    # The kernel reports only the table, so assume the first matching rule that uses that table.
    rules = list(_matching_rules(found, source, destination, mark))
    try:
        answer = netlink.get(f"look up the route to {destination}", bytes(query.data))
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


def _matching_rules(found: Snapshot, source: Ip, destination: Ip, mark: int) -> Iterator[Rule]:
    """The rules that match the packet, in order, without those that a goto skips."""
    rules = [rule for rule in found.rules_in_order() if rule.family == source.version]
    resume_at = 0
    for rule in rules:
        fits = source in rule.source and destination in rule.destination
        if rule.priority < resume_at or not fits or (rule.mark and not rule.mark.is_on(mark)):
            continue
        if rule.goto is None:
            yield rule
        elif rule.plain and any(other.priority == rule.goto for other in rules):
            resume_at = rule.goto
