"""The nftables table that enforces NetworkPolicy: its hooks, and changing it in one transaction.

Packets are checked after routing and just before SNAT. At that point a Service's address has become
the endpoint's, and the source is still the client's. The `forward` hook would miss IPVS traffic.
"""

from collections.abc import Iterable, Iterator

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink, attributes
from ipamd.datapath.policy import messages, presence
from ipamd.datapath.policy.presence import POLICY
from ipamd.errors import KernelError
from ipamd.policy import ruleset
from ipamd.policy.api import Direction
from ipamd.policy.ruleset import Change, Rule

COUNTERS = ("ingress", "egress", "forged")

_HOOKS = {
    # Before reassembly and conntrack, so that a forged packet cannot change their state.
    "sources": nft.Hook(nft.PREROUTING, -450),
    # After IPVS has taken the packets for Services.
    "to-node": nft.Hook(nft.INPUT, 110),
    # Two chains: a packet between two local pods must pass both egress and ingress.
    "egress": nft.Hook(nft.POSTROUTING, 90),
    "ingress": nft.Hook(nft.POSTROUTING, 91),
}


class PolicyTable:
    """A method that fails raises KernelError and leaves the table unchanged."""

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
        """Keeps the hook chains if possible: while they are replaced, a packet could miss both."""
        fixed = [
            POLICY.rule(name, "", rule) for name, rules in _fixed_rules().items() for rule in rules
        ]
        content = [
            *(messages.counter(name) for name in COUNTERS),
            *(POLICY.chain(name, hook) for name, hook in _HOOKS.items()),
            *map(messages.new_set, ruleset.FIXED),
            *fixed,
            *_encode(whole),
        ]
        try:
            self._commit([POLICY.create(exclusively=False), *self._delete_contents(), *content])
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

    def _delete_contents(self) -> Iterator[bytes]:
        yield POLICY.delete_all_rules()
        if presence.has_policy_table():
            for found in self._dump(nft.GET_SET):
                yield messages.delete_set(nft.text(found[2]))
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
            messages.within(ruleset.VETHS, negated=True) + nft.ACCEPT,
            *(messages.within(each) + nft.ACCEPT for each in ruleset.OWN_SOURCES.values()),
            messages.FROM_LINK_LOCAL + messages.NEIGHBOUR_DISCOVERY + nft.ACCEPT,
            # Every pod's kernel sends a few such packets by itself, so they are not counted.
            messages.FROM_LINK_LOCAL + nft.DROP,
            messages.FROM_UNSPECIFIED + nft.DROP,
            messages.count("forged") + nft.DROP,
        ],
        "to-node": _policy_rules("egress", messages.NEIGHBOUR_DISCOVERY),
        "egress": _policy_rules("egress"),
        "ingress": _policy_rules("ingress", messages.FROM_THE_NODE, messages.FROM_LINK_LOCAL),
    }


def _policy_rules(direction: Direction, *exempt: bytes) -> list[bytes]:
    hairpins = map(messages.within, ruleset.HAIRPINS.values())
    drop = messages.count(direction) + nft.DROP
    return [
        *(condition + nft.ACCEPT for condition in (messages.KNOWN_CONNECTION, *exempt, *hairpins)),
        *map(messages.within, ruleset.CHAIN_OF[direction].values()),
        *(messages.within(each) + drop for each in ruleset.ISOLATED[direction].values()),
    ]


def _encode(change: Change) -> Iterator[bytes]:
    yield from map(messages.new_set, change.new_sets)
    for chain in change.new_chains:
        yield POLICY.chain(chain.name)
        for rule in chain.rules:
            yield POLICY.rule(chain.name, rule.comment, _expressions(rule))
    for kind, keys in ((nft.DELETE_ELEMENTS, change.removed), (nft.NEW_ELEMENTS, change.added)):
        for which, found in keys.items():
            yield from messages.keys(kind, which, found)
    for which, ranges in change.ranges.items():
        yield from messages.ranges(which, ranges)
    for which, chains in change.mapped.items():
        yield from messages.jumps(which, chains.items())
    yield from (POLICY.delete_chain(chain.name) for chain in change.old_chains)
    yield from (messages.delete_set(which.name) for which in change.old_sets)


def _expressions(rule: Rule) -> bytes:
    verdict = nft.jump(rule.jump) if rule.jump else nft.ACCEPT
    return (
        (nft.protocol(rule.protocol) if rule.protocol else b"")
        + (messages.ports(*rule.ports) if rule.ports else b"")
        + (messages.within(rule.within) if rule.within else b"")
        + (messages.count(rule.drop) + nft.DROP if rule.drop else verdict)
    )


def _growth(change: Change) -> int:
    new, old = (sum(len(c.rules) for c in each) for each in (change.new_chains, change.old_chains))
    return new - old
