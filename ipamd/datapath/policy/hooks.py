"""The policy table's hook chains, and the rules in them, which no policy changes.

Packets are checked after routing and just before SNAT. At that point a Service's address has become
the endpoint's, and the source is still the client's. The `forward` hook would miss IPVS traffic.
"""

from typing import NamedTuple

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.policy import messages, to_daemon
from ipamd.datapath.policy.presence import POLICY
from ipamd.policy import ruleset
from ipamd.policy.api import PROTOCOLS, Direction, Packed

HOOKS = {
    # Before reassembly and conntrack, so that a forged packet cannot change their state.
    "sources": nft.Hook(nft.PREROUTING, -450),
    # After IPVS has taken the packets for Services.
    "to-node": nft.Hook(nft.INPUT, 110),
    # Two chains: a packet between two local pods must pass both egress and ingress.
    "egress": nft.Hook(nft.POSTROUTING, 90),
    "ingress": nft.Hook(nft.POSTROUTING, 91),
}
REASONS = ("ingress", "egress", "forged")
AUDITED = "audited-"  # begins the counters of what would have been dropped

_ANSWERS = "dns-answers"
_DNS_PORT = 53


class Options(NamedTuple):
    audit: bool = False
    logs: bool = False
    # As on EKS, no policy applies between a pod and these addresses of its node.
    open_node_addresses: tuple[Packed, ...] = ()


def counters(options: Options) -> list[str]:
    return [*REASONS, *(AUDITED + reason for reason in REASONS if options.audit)]


def denial(reason: str, options: Options) -> bytes:
    if options.audit:
        return messages.count(AUDITED + reason) + nft.ACCEPT
    return messages.count(reason) + nft.DROP


def rules(options: Options) -> list[bytes]:
    open_addresses = options.open_node_addresses
    to_node = [messages.to(address, "translated") for address in open_addresses]
    through_node = [messages.to(address, "dialled") for address in open_addresses]
    # kube-proxy is about to give such a packet the node's primary address as its source.
    as_node = [messages.TO_BE_MASQUERADED] if open_addresses else []
    from_node = [messages.FROM_THE_NODE, messages.FROM_THE_NODE_BY_BRANCH]
    from_node += [messages.FROM_LINK_LOCAL, *as_node]
    by_chain = {
        "sources": _source_rules(options),
        "to-node": _policy_rules("egress", options, messages.NEIGHBOUR_DISCOVERY, *to_node),
        "egress": _policy_rules("egress", options, *through_node),
        "ingress": _policy_rules("ingress", options, *from_node),
    }
    return [POLICY.rule(chain, "", rule) for chain, found in by_chain.items() for rule in found]


def answer_chain() -> list[bytes]:
    """It comes after the verdicts, so that the daemon reads only what the pod will get."""
    return [POLICY.chain(_ANSWERS, nft.Hook(nft.POSTROUTING, 92)), to_daemon.queue_limits(POLICY)]


def answer_rules(queue: bytes) -> list[bytes]:
    """Gives the daemon each answer of a cluster resolver to a pod whose rules have domain names."""
    # Every packet passes this chain, and nearly all of them leave it at this first rule.
    found = [messages.not_dialled(_DNS_PORT) + nft.ACCEPT]
    for family, clients in ruleset.DNS_CLIENTS.items():
        resolvers = ruleset.RESOLVERS[family]
        # Conntrack knows that the pod itself opened this connection, and to which address.
        asked = messages.within(resolvers, "dialled") + messages.ports(
            _DNS_PORT, _DNS_PORT, "dialled"
        )
        # A cache on the node turns conntrack off. No pod can send a packet as the node.
        cached = (
            messages.UNTRACKED + messages.FROM_THE_NODE + messages.sent_by(resolvers, _DNS_PORT)
        )
        found += [
            messages.within(clients) + nft.protocol(PROTOCOLS[protocol]) + origin + queue
            for protocol in ("UDP", "TCP")
            for origin in (messages.REPLY + asked, cached)
        ]
    return [POLICY.rule(_ANSWERS, "", rule) for rule in found]


def _source_rules(options: Options) -> list[bytes]:
    uncounted = nft.ACCEPT if options.audit else nft.DROP
    return [
        messages.within(ruleset.VETHS, negated=True) + nft.ACCEPT,
        *(messages.within(each) + nft.ACCEPT for each in ruleset.OWN_SOURCES.values()),
        messages.FROM_LINK_LOCAL + messages.NEIGHBOUR_DISCOVERY + nft.ACCEPT,
        # Every pod's kernel sends a few such packets by itself, so they are not counted.
        messages.FROM_LINK_LOCAL + uncounted,
        messages.FROM_UNSPECIFIED + uncounted,
        *([to_daemon.log(ruleset.FORGED)] if options.logs else []),
        denial("forged", options),
    ]


def _policy_rules(direction: Direction, options: Options, *exempt: bytes) -> list[bytes]:
    drop = denial(direction, options)
    return [
        *(condition + nft.ACCEPT for condition in (messages.KNOWN_CONNECTION, *exempt)),
        *map(messages.within, ruleset.CHAIN_OF[direction].values()),
        *(messages.within(each) + drop for each in ruleset.ISOLATED[direction].values()),
    ]
