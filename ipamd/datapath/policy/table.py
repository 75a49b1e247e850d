"""The nftables table that enforces NetworkPolicy: its hooks, and changing it in one transaction.

Packets are judged after routing and just before SNAT. There a Service has become its endpoint, the
source is still the client's, and what IPVS passes on comes by too, as it does not in `forward`.
"""

from collections.abc import Iterable, Iterator

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink, attributes
from ipamd.datapath.policy import messages as parts
from ipamd.datapath.policy import presence
from ipamd.datapath.policy.presence import POLICY
from ipamd.errors import KernelError
from ipamd.policy import ruleset
from ipamd.policy.api import Direction
from ipamd.policy.ruleset import Change, Rule

COUNTERS = ("ingress", "egress", "forged")

_HOOKS = {
    # Before reassembly and conntrack, so that a forged packet touches the state of neither.
    "sources": nft.Hook(nft.PREROUTING, -450),
    # After IPVS has taken what is for a Service.
    "to-node": nft.Hook(nft.INPUT, 110),
    # Two chains, since a packet between two of our pods needs the consent of both.
    "egress": nft.Hook(nft.POSTROUTING, 90),
    "ingress": nft.Hook(nft.POSTROUTING, 91),
}


class PolicyTable:
    """Its methods raise KernelError, and then have changed nothing."""

    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_NETFILTER)
        self._rules = 0

    @property
    def port(self) -> int:
        return self._netlink.port

    def close(self) -> None:
        self._netlink.close()

    def apply(self, change: Change) -> None:
        if change:
            self._commit(_encode(change))
            self._rules += _growth(change)

    def replace(self, whole: Change) -> None:
        """The hooks stay if they can: a packet could slip between new ones and old ones."""
        fixed = [
            POLICY.rule(name, "", rule) for name, rules in _fixed_rules().items() for rule in rules
        ]
        content = [
            *(parts.counter(name) for name in COUNTERS),
            *(POLICY.chain(name, hook) for name, hook in _HOOKS.items()),
            *map(parts.new_set, ruleset.FIXED),
            *fixed,
            *_encode(whole),
        ]
        try:
            self._commit([POLICY.create(exclusively=False), *self._emptying(), *content])
        except KernelError:
            if not presence.has_policy_table():
                raise
            self._commit([POLICY.delete(), POLICY.create(exclusively=False), *content])
        self._rules = len(fixed) + _growth(whole)

    def has_all_rules(self) -> bool:
        return len(self._dump(nft.GET_RULE)) == self._rules

    def drops(self) -> dict[str, int]:
        """Packets, by counter."""
        found = {nft.text(each[2]): attributes(each[4]) for each in self._dump(nft.GET_OBJECT)}
        return {name: int.from_bytes(found[name][2], "big") for name in COUNTERS if name in found}

    def _emptying(self) -> Iterator[bytes]:
        yield POLICY.delete_all_rules()
        if presence.has_policy_table():
            for found in self._dump(nft.GET_SET):
                yield parts.delete_set(nft.text(found[2]))
            for found in self._dump(nft.GET_CHAIN):
                if nft.text(found[3]) not in _HOOKS:
                    yield POLICY.delete_chain(nft.text(found[3]))

    def _dump(self, kind: int) -> list[dict[int, bytes]]:
        return [attributes(body, 4) for body in POLICY.dump(self._netlink, kind)]

    def _commit(self, requests: Iterable[bytes]) -> None:
        nft.commit(
            self._netlink,
            requests,
            "take the rules of NetworkPolicy",
            "run ipamd with CAP_NET_ADMIN, on a kernel that has nf_tables for inet with "
            "nft_ct, nft_fib_inet and nft_objref, and see that it has memory to spare",
        )


def _fixed_rules() -> dict[str, list[bytes]]:
    return {
        "sources": [
            parts.within(ruleset.VETHS, negated=True) + nft.ACCEPT,
            *(parts.within(each) + nft.ACCEPT for each in ruleset.OWN_SOURCES.values()),
            parts.FROM_LINK_LOCAL + parts.NEIGHBOUR_DISCOVERY + nft.ACCEPT,
            # Every pod's kernel sends a few of these unasked, so they are not counted.
            parts.FROM_LINK_LOCAL + nft.DROP,
            parts.FROM_UNSPECIFIED + nft.DROP,
            parts.count("forged") + nft.DROP,
        ],
        "to-node": _judging("egress", parts.NEIGHBOUR_DISCOVERY),
        "egress": _judging("egress"),
        "ingress": _judging("ingress", parts.FROM_THE_NODE, parts.FROM_LINK_LOCAL),
    }


def _judging(direction: Direction, *exempt: bytes) -> list[bytes]:
    passing = (parts.KNOWN_CONNECTION, *exempt, *map(parts.within, ruleset.HAIRPINS.values()))
    drop = parts.count(direction) + nft.DROP
    return [
        *(condition + nft.ACCEPT for condition in passing),
        *map(parts.within, ruleset.CHAIN_OF[direction].values()),
        *(parts.within(each) + drop for each in ruleset.ISOLATED[direction].values()),
    ]


def _encode(change: Change) -> Iterator[bytes]:
    yield from map(parts.new_set, change.new_sets)
    for chain in change.new_chains:
        yield POLICY.chain(chain.name)
        for rule in chain.rules:
            yield POLICY.rule(chain.name, rule.comment, _expressions(rule))
    for kind, keys in ((nft.DELETE_ELEMENTS, change.removed), (nft.NEW_ELEMENTS, change.added)):
        for which, found in keys.items():
            yield from parts.keys(kind, which, found)
    for which, ranges in change.ranges.items():
        yield from parts.ranges(which, ranges)
    for which, chains in change.mapped.items():
        yield from parts.jumps(which, chains.items())
    yield from (POLICY.delete_chain(chain.name) for chain in change.old_chains)
    yield from (parts.delete_set(which.name) for which in change.old_sets)


def _expressions(rule: Rule) -> bytes:
    return (
        (parts.protocol(rule.protocol) if rule.protocol else b"")
        + (parts.ports(*rule.ports) if rule.ports else b"")
        + (parts.within(rule.within) if rule.within else b"")
        + (nft.jump(rule.jump) if rule.jump else nft.ACCEPT)
    )


def _growth(change: Change) -> int:
    new, old = (sum(len(c.rules) for c in each) for each in (change.new_chains, change.old_chains))
    return new - old
