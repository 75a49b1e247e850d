"""The nftables table of NetworkPolicy is there if the feature is on, and only then."""

from ipamd.ctl.doctor.finding import FIX, START, Finding, Seen
from ipamd.ctl.facts import Facts
from ipamd.datapath.policy import presence


def check(facts: Facts) -> Seen:
    wanted, present = facts.settings.network_policy, presence.has_policy_table()
    table = f"the nftables table {presence.POLICY_TABLE}"
    if wanted and not present:
        yield Finding(
            "the node",
            f"IPAMD_NETWORK_POLICY is on and {table} is missing, so every pod is open",
            "see in ipamd's log whether it can list policies, pods and namespaces"
            if facts.report
            else START,
        )
    elif present and not wanted:
        cause = f"IPAMD_NETWORK_POLICY is off, and {table} still filters pods' traffic"
        yield Finding("the node", cause, FIX, presence.remove_policy_table)
    yield f"NetworkPolicy is {'on' if wanted else 'off'}"
