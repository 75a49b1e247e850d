"""The router's nftables: security groups in both families, and the source check for IPv6.

The rules contain no ENI addresses, so assigning one changes nothing here. ENIs with the same
security groups and source check share a number. That number is their links' device group in the
kernel, which the rules match. The table is rewritten only for a new combination or rule.
"""

import itertools
import subprocess
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, Self

from ipamd.errors import Problem
from ipamd.lab.cloud import GroupRules, Port, Rule

# How the names of branch ENIs' links start. They have no reverse-path filter.
BRANCH_LINKS = "branch"
# The device group of links that are not ENIs.
_OUTSIDE = 0
# Marks a packet whose source address is routed to the link on which it arrived.
_VALID_SOURCE = 1
_ICMP = {1: "icmp", 58: "icmpv6"}


class _Profile(NamedTuple):
    groups: frozenset[str]
    checks_source: bool

    @classmethod
    def of(cls, port: Port) -> Self:
        return cls(frozenset(port.security_groups), port.source_dest_check)


class Firewall:
    """Works in the calling thread's network namespace. Not thread-safe."""

    def __init__(self) -> None:
        self._rules: GroupRules = {}
        self._numbers: dict[_Profile, int] = {}
        self._unused = itertools.count(_OUTSIDE + 1)
        self._installed = ""

    def set_rules(self, rules: GroupRules) -> None:
        self._rules = rules
        self._install(self._numbers)

    def number_ports(self, ports: Iterable[Port]) -> None:
        """Make sure that these ports have numbers. Others may lose theirs."""
        profiles = set(map(_Profile.of, ports))
        if not profiles <= self._numbers.keys():
            self._install(
                {each: self._numbers.get(each) or next(self._unused) for each in profiles}
            )

    def number(self, port: Port) -> int:
        return self._numbers[_Profile.of(port)]

    def _install(self, numbers: dict[_Profile, int]) -> None:
        table = _table(numbers, self._rules)
        if table != self._installed:
            # One transaction, so that the table is never empty.
            script = f"add table inet vpc\ndelete table inet vpc\n{table}"
            done = subprocess.run(["nft", "-f", "-"], input=script, capture_output=True, text=True)
            if done.returncode != 0:
                raise Problem(
                    f"nft refused the router's rules: {' '.join(done.stderr.split())}",
                    "the lab needs a kernel with nftables, and its fib and ct expressions",
                )
        self._numbers, self._installed = numbers, table


def _table(numbers: dict[_Profile, int], rules: GroupRules) -> str:
    members: dict[str, list[int]] = {}
    for profile, number in numbers.items():
        for group in sorted(profile.groups):
            members.setdefault(group, []).append(number)
    checked = [_OUTSIDE, *(number for each, number in numbers.items() if each.checks_source)]
    return f"""
table inet vpc {{
    chain sources {{
        type filter hook prerouting priority raw
        fib saddr . iif oif exists meta mark set {_VALID_SOURCE} accept
        iif != lo iifgroup {_set(checked)} ip6 saddr != {{ ::, fe80::/10 }} drop
        iifname "{BRANCH_LINKS}*" iifgroup {_set(checked)} meta nfproto ipv4 drop
    }}
    chain own {{
        type filter hook output priority filter
        icmpv6 type nd-redirect drop
    }}
    chain egress {{
        iifgroup {_OUTSIDE} return
        {"; ".join(_permits(members, rules, egress=True))}
        drop
    }}
    chain ingress {{
        oifgroup {_OUTSIDE} return
        {"; ".join(_permits(members, rules, egress=False))}
        drop
    }}
    chain crossing {{
        type filter hook forward priority filter
        meta nfproto ipv6 iifgroup {_OUTSIDE} oifgroup {_OUTSIDE} drop
        ct state established,related accept
        jump egress
        jump ingress
    }}
}}
"""


def _permits(members: dict[str, list[int]], rules: GroupRules, egress: bool) -> Iterator[str]:
    near = "iifgroup" if egress else "oifgroup"
    for group, numbers in members.items():
        for rule in rules.get(group, ()):
            if rule.egress == egress and (far := _far_end(rule, members)):
                yield f"{near} {_set(numbers)} {far} {_traffic(rule)} return"


def _far_end(rule: Rule, members: dict[str, list[int]]) -> str | None:
    if not isinstance(rule.peer, str):
        family = "ip" if rule.peer.version == 4 else "ip6"
        return f"{family} {'daddr' if rule.egress else 'saddr'} {rule.peer}"
    if rule.peer not in members:
        return None
    if rule.egress:
        return f"oifgroup {_set(members[rule.peer])}"
    # A group matches its ENIs' own addresses, not what they forward with the source check off.
    return f"iifgroup {_set(members[rule.peer])} meta mark {_VALID_SOURCE}"


def _traffic(rule: Rule) -> str:
    if rule.protocol is None:
        return ""
    words = f"meta l4proto {rule.protocol}"
    if icmp := _ICMP.get(rule.protocol):
        fields = (("type", rule.first), ("code", rule.last))
        return words + "".join(f" {icmp} {name} {value}" for name, value in fields if value >= 0)
    if rule.has_ports:
        return f"{words} th dport >= {rule.first} th dport <= {rule.last}"
    return words


def _set(numbers: Collection[int]) -> str:
    return f"{{ {', '.join(map(str, numbers))} }}"
