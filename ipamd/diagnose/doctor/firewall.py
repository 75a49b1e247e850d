"""Checks our iptables and nftables rules: marks, SNAT, forwarding and NetworkPolicy."""

from functools import partial

from ipamd.datapath.nat import declared as nat
from ipamd.datapath.nat import iptables, nft_table
from ipamd.datapath.nat.rules import Chain
from ipamd.datapath.policy import presence
from ipamd.diagnose.doctor.finding import FIX, START, Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot

_SNAT = "pods reach nothing outside the VPC"
_MARKS = "pods on secondary ENIs reach nothing outside the VPC, and NodePorts lose replies"
_REPLIES = "replies to NodePort traffic leave by the wrong ENI"
_IF_MISSING = {
    nat.SNAT: _SNAT,
    nat.POSTROUTING: _SNAT,
    nat.MARK: _MARKS,
    nat.MANGLE_PREROUTING: _MARKS,
    nat.TRANSLATED: _REPLIES,
    nat.MANGLE_OUTPUT: _REPLIES,
    nat.FORWARD: "a DROP policy would stop all pod traffic",
}
_OTHERWISE = "packets that must be dropped can pass"


def check_nat(node: NodeSnapshot) -> Results:
    changes = node.nat_changes
    families = [family for family, rules in node.nat_rules.items() if rules]
    rulesets = {each.mode: each for family in node.nat_rules for each in node.rulesets(family)}
    ours = [mode for mode, ruleset in rulesets.items() if _has_our_nat(ruleset.rules)]
    kubelets = [
        mode
        for mode, ruleset in rulesets.items()
        if any(
            chain.table == "mangle" and chain.name.startswith("KUBE-") for chain in ruleset.rules
        )
    ]

    def apply_changes() -> None:
        for change in changes:
            change.apply()

    finding = partial(Finding, "the node", fix=apply_changes)
    in_iptables = node.nat_backend.name == "iptables"
    used = {_kind(mode) for mode in kubelets}
    wrong = [mode for mode in ours if _kind(mode) not in used]
    if in_iptables and changes and len(used) == 1 and wrong:
        cause = f"our rules are in {wrong[0]}, and the kubelet uses {kubelets[0]}"
        yield finding(cause, f"{FIX}, which moves them")
        return
    for change in changes:
        policies = rulesets[change.place].policies if change.place in rulesets else {}
        for chain, needed in change.chains.items():
            if needed and chain == nat.FORWARD and policies.get(chain) == "DROP":
                cause = f"the FORWARD policy of {change.place} is DROP, and no rule accepts pods"
            elif needed:
                cause = (
                    f"our rules in {chain} ({change.place}) are missing or changed; "
                    f"without them, {_IF_MISSING.get(chain, _OTHERWISE)}"
                )
            else:
                cause = f"{chain} ({change.place}) has rules for pods that do not belong there"
            yield finding(cause, f"{FIX}; if it comes back, look for a firewall that reloads")
    if in_iptables:
        yield f"our rules are in {' and '.join(ours) or 'place'}" + (
            ", as the kubelet's are" if ours and set(map(_kind, ours)) == used else ""
        )
    else:
        yield f"our rules are in the {' and the '.join(map(nft_table.place, families))}"
    if node.declared.draining:
        yield "marks that the settings turn off stay until the connections that need them end"


def check_policy(node: NodeSnapshot) -> Results:
    wanted, present = node.settings.network_policy, presence.has_policy_table()
    table = f"the nftables table {presence.POLICY_TABLE}"
    if wanted and not present:
        yield Finding(
            "the node",
            f"IPAMD_NETWORK_POLICY is on and {table} is missing, so every pod is open",
            "see in ipamd's log whether it can list policies, pods and namespaces"
            if node.report
            else START,
        )
    elif present and not wanted:
        cause = f"IPAMD_NETWORK_POLICY is off, and {table} still filters pods' traffic"
        yield Finding("the node", cause, FIX, presence.remove_policy_table)
    yield f"NetworkPolicy is {'on' if wanted else 'off'}"


def _kind(mode: str) -> str:
    """`legacy` or `nft`, from a mode such as `ip6tables-nft`."""
    return mode.partition("-")[2]


def _has_our_nat(rules: dict[Chain, list[str]]) -> bool:
    """Ignores our FORWARD rules, because those may be needed in both iptables modes."""
    marks = rules.get(nat.MANGLE_PREROUTING, ())
    return nat.SNAT in rules or any(map(iptables.is_ours, marks))
