"""Finding and removing the nftables table of NetworkPolicy."""

from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.netlink.nftcode import INET, Table, transaction
from ipamd.datapath.netlink.sockets import Netlink

POLICY_TABLE = "routed-eni-policy"
POLICY = Table(INET, POLICY_TABLE)


def has_policy_table() -> bool:
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        return POLICY.exists(netlink)


def remove_policy_table() -> bool:
    """True if there was one."""
    if not has_policy_table():
        return False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        netlink.change(f"delete the nftables table {POLICY_TABLE}", transaction(POLICY.delete()))
    return True
