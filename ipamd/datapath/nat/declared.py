"""The firewall rules that a node should have. docs/network.md explains each.

The VPC drops a packet unless it leaves by the ENI that holds its source address. The kernel routes
a packet before it changes the source. So these rules mark a packet by the source that it will
have, and the routing rules of `routing.declared` choose the ENI by that mark.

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

OWN = "routed-eni: "  # starts the comment of a rule that amazon-vpc-cni-k8s has no use for
POD_TRAFFIC = "AWS, pod traffic"
# The previous release removes the rules that have these comments, and so the jumps to our marks.
_PRIMARY_ENI, _CONNMARK = "AWS, primary ENI", "AWS, CONNMARK"
_OUR_COMMENTS = re.compile(
    rf"AWS, (SNAT|CONNMARK|outbound connections|primary ENI|pod traffic)|AWS SNAT CHAIN|{OWN}.*"
)
BRANCH_LINKS = "vlan+"  # of the pods that amazon-vpc-cni-k8s gave a security group
_EGRESS: dict[int, Network] = {4: V4_EGRESS, 6: V6_EGRESS}

_Placed = Iterator[tuple[Chain, Rule]]


def is_ours(comment: str, for_branch_pods: bool) -> bool:
    """Whether a rule in a built-in chain is ours to rewrite or remove."""
    return _OUR_COMMENTS.fullmatch(comment) is not None and not for_branch_pods


def declare(node: Node, found: Snapshot) -> dict[int, Rules]:
    """By family. Pods that were wired under earlier settings still get their rules."""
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
    prefixes = {naming.prefix_of(pod.allocation.veth) for pod in node.pods}
    return [f"{prefix}+" for prefix in sorted({node.settings.veth_prefix, *filter(None, prefixes)})]


def _snat(node: Node, address: Ip, *matches: Match) -> Rule:
    action = rules.Snat(address, node.settings.randomize_snat)
    return _rule("AWS, SNAT", action, *matches, Is.NOT_FOR_NODE)


def _egress(node: Node, family: int) -> _Placed:
    """An egress address is for a pod's own connections, and nothing beyond the node knows it."""
    if family not in node.in_use.egress:
        return
    source, destination = rules.Source(_EGRESS[family]), rules.Destination(_EGRESS[family])
    if address := node.instance.address if family == 4 else node.instance.address6:
        yield SNAT, _snat(node, address, source)
    blocked = f"{OWN}Block Node Local Pod access via IPv{family}"
    yield FORWARD, _rule(blocked, Verdict.REJECT, destination, Is.NEW)
    # For what comes from the node itself, and for what another's rule in FORWARD has accepted.
    yield MANGLE_POSTROUTING, _rule(blocked, Verdict.DROP, destination, Is.NEW)
    yield MANGLE_POSTROUTING, _rule(f"{OWN}cannot get SNAT", Verdict.DROP, source, Is.INVALID)


def _known_connections(node: Node, found: Snapshot, family: int, primary: str) -> _Placed:
    """Marks each packet of a connection whose translation is decided.

    They go by conntrack's addresses, so they also serve a connection that was opened under other
    settings or under another plugin.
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


def _leaving_the_vpc(node: Node, family: int, primary: str) -> _Placed:
    if family != 4 or not node.does_snat:
        return
    instance, connmark = node.instance, node.settings.connmark
    by_primary, by_destination = marks.by_primary_eni(connmark), marks.by_destination(connmark)
    for veth in _veths(node):
        for state in (Is.FIRST_PACKET, Is.INVALID):
            from_pod = rules.ArrivesOn(veth), state
            yield MARK, _rule("goes by destination", rules.SetMark(by_destination), *from_pod)
        # A `CONNMARK --restore-mark` of other software, such as a VPN, wipes that mark. Later
        # packets are safe from it, since their connmark has the right value.
        wiped = rules.ArrivesOn(veth), Is.FIRST_PACKET, rules.HasMark(marks.overwritten(connmark))
        yield PREROUTING, _rule(_CONNMARK, rules.Jump(MARK_AGAIN), *wiped)
    yield MARK_AGAIN, _rule("goes by destination", rules.SetMark(by_destination))

    # After routing, a packet has its real destination.
    marked = rules.HasMark(by_destination)
    yield MANGLE_POSTROUTING, _rule(_PRIMARY_ENI, rules.Jump(OUTBOUND), marked)
    for cidr in node.excluded_from_snat:
        there = (rules.Destination(cidr),) if cidr.prefixlen else ()
        kind = "" if cidr in instance.vpc_cidrs else " EXCLUSION"
        yield OUTBOUND, _rule("spared SNAT", Verdict.RETURN, *there)
        yield SNAT, _rule(f"AWS SNAT CHAIN{kind}", Verdict.RETURN, *there)
    yield OUTBOUND, _rule("cannot get SNAT", Verdict.DROP, Is.INVALID)
    yield OUTBOUND, _rule("leaves the VPC", rules.SetConnmark(by_primary))

    # Without this, the node's open connections would get new ports when conntrack first meets
    # them, and break.
    yield SNAT, _rule("AWS SNAT CHAIN", Verdict.RETURN, rules.Source(only(instance.address)))
    if node.settings.nat_backend == "nftables":
        # After a rollback, amazon-vpc-cni-k8s leaves our table in place, but takes our mark off
        # each packet that it does not translate itself. In iptables, it rewrites this chain.
        cleared = rules.HasMark(marks.cleared_by_upstream(connmark))
        yield SNAT, _rule("another plugin decides", Verdict.RETURN, cleared)
    # The first is for pods' traffic by the host's other links, such as a tunnel. What else leaves
    # by those links, or by another ENI, keeps its source.
    from_pods = rules.LeavesBy(BRANCH_LINKS, negated=True), marked
    yield SNAT, _snat(node, instance.address, *from_pods)
    yield SNAT, _snat(node, instance.address, rules.LeavesBy(primary))


def _forwarding(node: Node) -> _Placed:
    """These are appended, so that they stand in for a DROP policy and overrule nobody's rules."""
    for veth in _veths(node):
        for way in (rules.ArrivesOn(veth), rules.LeavesBy(veth)):
            yield FORWARD, _rule(POD_TRAFFIC, Verdict.ACCEPT, way)


def accepts(chains: Rules) -> list[Rule]:
    """The rules that are needed wherever iptables has a FORWARD policy of DROP."""
    return [rule for rule in chains.get(FORWARD, ()) if rule.action is Verdict.ACCEPT]
