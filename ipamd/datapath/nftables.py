"""Whole nftables tables: ours for NetworkPolicy, and that of amazon-vpc-cni-k8s for its marks."""

from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.netlink import Netlink
from ipamd.datapath.nftcode import GET_TABLE, INET, Table, transaction
from ipamd.errors import KernelError

POLICY_TABLE = "routed-eni-policy"
POLICY = Table(INET, POLICY_TABLE)

_PREDECESSORS_TABLE = "aws-cni"


def remove_predecessors_table() -> bool:
    """Call it once our own rules stand. Left there, it would go on using the old settings."""
    removed = False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        for family in (4, INET):
            removed |= not netlink.attempt(transaction(Table(family, _PREDECESSORS_TABLE).delete()))
    return removed


def has_policy_table() -> bool:
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        try:
            netlink.get("find a table", POLICY.message(GET_TABLE, 0))
        except KernelError:  # also from a kernel without nftables
            return False
    return True


def remove_policy_table() -> bool:
    """True if there was one."""
    if not has_policy_table():
        return False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        netlink.change(f"delete the nftables table {POLICY_TABLE}", transaction(POLICY.delete()))
    return True
