"""The firewall rules that a node should have. docs/network.md explains each.

The VPC drops a packet unless it leaves through the ENI that has its source address. The kernel
routes a packet before SNAT. So these rules mark each packet according to its final source address,
and the routing rules in `routing.declared` use that mark to choose the ENI.

The SNAT chain and the comments that start with "AWS" are those of amazon-vpc-cni-k8s.
"""

import re
from collections.abc import Iterator

from ipamd.datapath import marks
from ipamd.datapath.family import Ip, Network, only
from ipamd.datapath.nat import rules
from ipamd.datapath.nat.rules import Action, Chain, Is, Match, Rule, Rules, Verdict
from ipamd.datapath.netlink.kernel import Snapshot
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import branches
from ipamd.datapath.routing.declared import Node, own_addresses
from ipamd.errors import KernelError
from ipamd.model import V4_EGRESS, V6_EGRESS

MARK = Chain("mangle", "ROUTED-ENI-SET-MARKS")
TRANSLATED = Chain("mangle", "ROUTED-ENI-TRANSLATED")
OUTBOUND = Chain("mangle", "ROUTED-ENI-OUTBOUND")
MANGLE_PREROUTING = Chain("mangle", "PREROUTING")
MANGLE_OUTPUT = Chain("mangle", "OUTPUT")
MANGLE_POSTROUTING = Chain("mangle", "POSTROUTING")
SNAT = Chain("nat", "AWS-SNAT-CHAIN-0")
POSTROUTING = Chain("nat", "POSTROUTING")
FORWARD = Chain("filter", "FORWARD")
MARK_AGAIN = Chain("nat", "ROUTED-ENI-MARK-AGAIN")
PREROUTING = Chain("nat", "PREROUTING")
# amazon-vpc-cni-k8s marks connections here, by their destination before DNAT.
UPSTREAM_CONNMARK = Chain("nat", "AWS-CONNMARK-CHAIN-0")
# Every chain in which we add or remove rules. The marks come first: SNAT depends on them.
CHAINS = (
    *(TRANSLATED, MARK, OUTBOUND, MANGLE_PREROUTING, MANGLE_OUTPUT, MANGLE_POSTROUTING),
    *(SNAT, MARK_AGAIN, UPSTREAM_CONNMARK, POSTROUTING, PREROUTING, FORWARD),
)

OWN = "routed-eni: "  # the comment prefix of rules that amazon-vpc-cni-k8s does not use
POD_TRAFFIC = "AWS, pod traffic"
# The previous release removes the rules with these comments, so it removes our jumps too.
_PRIMARY_ENI, _CONNMARK = "AWS, primary ENI", "AWS, CONNMARK"
_OUR_COMMENTS = re.compile(
    rf"AWS, (SNAT|CONNMARK|outbound connections|primary ENI|pod traffic)|AWS SNAT CHAIN|{OWN}.*"
)
BRANCH_LINKS = f"{branches.PREFIX}+"
_EGRESS: dict[int, Network] = {4: V4_EGRESS, 6: V6_EGRESS}

_ChainRules = Iterator[tuple[Chain, Rule]]


def is_ours(comment: str, for_branch_pods: bool) -> bool:
    """Whether a rule in a built-in chain is ours to rewrite or remove."""
    if for_branch_pods:  # the rule of amazon-vpc-cni-k8s does no harm, and a rollback needs it
        return comment.startswith(OWN)
    return _OUR_COMMENTS.fullmatch(comment) is not None


def declare(node: Node, found: Snapshot) -> dict[int, Rules]:
    """The rules for each family, including those for pods that started under earlier settings."""
    primary = found.link_with_mac(node.instance.mac)
    if primary is None:
        raise KernelError(
            f"no link has the primary ENI's MAC {node.instance.mac}",
            "run this in the host's network namespace",
        )
    in_use = node.in_use
    declared: dict[int, Rules] = {family: {} for family in in_use.families}
    for family in in_use.native | in_use.egress:
        chains = declared[family]
        for chain, rule in (
            *_egress(node, family),
            *_known_connections(node, found, family, primary.name),
            *_leaving_the_vpc(node, family, primary.name),
            *_forwarding(node),
        ):
            chains.setdefault(chain, []).append(rule)
        if MARK in chains:
            chains[MANGLE_PREROUTING] = [_rule(_PRIMARY_ENI, rules.Jump(MARK))]
        if SNAT in chains:
            chains[POSTROUTING] = [_rule("AWS SNAT CHAIN", rules.Jump(SNAT))]
        elif family == 4:
            # The kernel runs conntrack and NAT only while some rule needs them. Without them, a
            # change of AWS_VPC_K8S_CNI_EXTERNALSNAT would break the connections that are open.
            chains[POSTROUTING] = [_rule(f"{OWN}keep conntrack on", None, Is.NEW)]
    return declared


def _rule(comment: str, action: Action | None, *matches: Match) -> Rule:
    return Rule(comment, matches, action)


def _veths(node: Node) -> list[str]:
    prefixes = {naming.prefix_of(pod.allocation.veth) for pod in node.pods} - {branches.PREFIX}
    return [f"{prefix}+" for prefix in sorted({node.settings.veth_prefix, *filter(None, prefixes)})]


def _snat(node: Node, address: Ip, *matches: Match) -> Rule:
    action = rules.Snat(address, node.settings.randomize_snat)
    return _rule("AWS, SNAT", action, *matches, Is.NOT_FOR_NODE)


def _egress(node: Node, family: int) -> _ChainRules:
    """An egress address is only for connections that the pod opens, and always needs SNAT."""
    if family not in node.in_use.egress:
        return
    source, destination = rules.Source(_EGRESS[family]), rules.Destination(_EGRESS[family])
    if address := node.instance.address if family == 4 else node.instance.address6:
        yield SNAT, _snat(node, address, source)
    blocked = f"{OWN}Block Node Local Pod access via IPv{family}"
    yield FORWARD, _rule(blocked, Verdict.REJECT, destination, Is.NEW)
    # This drops packets from the node itself, and those that another FORWARD rule accepted.
    yield MANGLE_POSTROUTING, _rule(blocked, Verdict.DROP, destination, Is.NEW)
    yield MANGLE_POSTROUTING, _rule(f"{OWN}cannot get SNAT", Verdict.DROP, source, Is.INVALID)


def _known_connections(node: Node, found: Snapshot, family: int, primary: str) -> _ChainRules:
    """Marks each packet of a connection whose NAT is already decided.

    The rules match conntrack's addresses, so they also work for a connection that was opened under
    other settings or another plugin.
    """
    if not node.uses_marks:
        return
    by_primary = marks.by_primary_eni(node.settings.connmark)
    addresses = [own for own in own_addresses(node, found) if own.address.version == family]
    primary_eni = {eni.id for eni in node.enis if eni.is_primary}
    for own in addresses:
        if node.marks_replies:
            reply = rules.ReplyAs(own.address)
            yield TRANSLATED, _rule(f"reply by {own.eni_id}", rules.SetMark(own.mark), reply)
        if own.eni_id in primary_eni:
            sent = rules.SentAs(own.address)
            yield TRANSLATED, _rule("has SNAT", rules.SetMark(by_primary), sent)
    if any(node.marks_replies or own.eni_id in primary_eni for own in addresses):
        yield MARK, _rule("connection with NAT", rules.Jump(TRANSLATED), Is.TRANSLATED)
        if node.marks_replies:  # a Service's endpoint may be a program of the node
            yield MANGLE_OUTPUT, _rule(_PRIMARY_ENI, rules.Jump(TRANSLATED), Is.TRANSLATED)
    if node.settings.node_port_support:
        # After a rollback, amazon-vpc-cni-k8s routes the replies by this connmark.
        arrives = rules.ArrivesOn(primary), Is.FOR_THIS_LINK
        yield MARK, _rule("came by the primary ENI", rules.SetConnmark(by_primary), *arrives)
    for veth in _veths(node):
        marked = rules.ArrivesOn(veth), rules.HasConnmark(by_primary)
        yield MARK, _rule("goes by the primary ENI", rules.SetMark(by_primary), *marked)


def _leaving_the_vpc(node: Node, family: int, primary: str) -> _ChainRules:
    instance, connmark = node.instance, node.settings.connmark
    if family != 4 or not node.does_snat or instance.address is None:
        return
    by_primary, by_destination = marks.by_primary_eni(connmark), marks.by_destination(connmark)
    for veth in _veths(node):
        for state in (Is.FIRST_PACKET, Is.INVALID):
            from_pod = rules.ArrivesOn(veth), state
            yield MARK, _rule("goes by destination", rules.SetMark(by_destination), *from_pod)
        # A `CONNMARK --restore-mark` of other software, such as a VPN, clears that mark. Later
        # packets are not affected, because their connmark has the right value.
        wiped = rules.ArrivesOn(veth), Is.FIRST_PACKET, rules.HasMark(marks.overwritten(connmark))
        yield PREROUTING, _rule(_CONNMARK, rules.Jump(MARK_AGAIN), *wiped)
    yield MARK_AGAIN, _rule("goes by destination", rules.SetMark(by_destination))

    # After routing, a packet has its real destination.
    marked = rules.HasMark(by_destination)
    yield MANGLE_POSTROUTING, _rule(_PRIMARY_ENI, rules.Jump(OUTBOUND), marked)
    for cidr in node.excluded_from_snat:
        there = (rules.Destination(cidr),) if cidr.prefixlen else ()
        kind = "" if cidr in instance.vpc_cidrs else " EXCLUSION"
        yield OUTBOUND, _rule("excluded from SNAT", Verdict.RETURN, *there)
        yield SNAT, _rule(f"AWS SNAT CHAIN{kind}", Verdict.RETURN, *there)
    yield OUTBOUND, _rule("cannot get SNAT", Verdict.DROP, Is.INVALID)
    yield OUTBOUND, _rule("leaves the VPC", rules.SetConnmark(by_primary))

    # Without this, the node's open connections would get new ports when conntrack first sees
    # them, and break.
    yield SNAT, _rule("AWS SNAT CHAIN", Verdict.RETURN, rules.Source(only(instance.address)))
    if node.settings.nat_backend == "nftables":
        # After a rollback, amazon-vpc-cni-k8s leaves our table in place, but clears our mark on
        # each packet that it does not translate itself. In iptables, it rewrites this chain.
        cleared = rules.HasMark(marks.cleared_by_upstream(connmark))
        yield SNAT, _rule("another plugin decides", Verdict.RETURN, cleared)
    # The first rule covers pods' traffic through the host's other links, such as a tunnel. Other
    # traffic through those links, or through another ENI, keeps its source address.
    from_pods = rules.LeavesBy(BRANCH_LINKS, negated=True), marked
    yield SNAT, _snat(node, instance.address, *from_pods)
    yield SNAT, _snat(node, instance.address, rules.LeavesBy(primary))


def _forwarding(node: Node) -> _ChainRules:
    """These rules come last in the chain, so they override a DROP policy but no other rule."""
    for veth in _veths(node):
        for way in (rules.ArrivesOn(veth), rules.LeavesBy(veth)):
            yield FORWARD, _rule(POD_TRAFFIC, Verdict.ACCEPT, way)
    if node.strict_families:
        ways = rules.ArrivesOn(BRANCH_LINKS), rules.LeavesBy(BRANCH_LINKS)
        yield FORWARD, _rule(f"{OWN}branch pod traffic", Verdict.ACCEPT, *ways)


def accepts(chains: Rules) -> list[Rule]:
    """The rules that are needed wherever iptables has a FORWARD policy of DROP."""
    return [rule for rule in chains.get(FORWARD, ()) if rule.action is Verdict.ACCEPT]
