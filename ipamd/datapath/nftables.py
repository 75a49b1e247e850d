"""Whole nftables tables: ours for NetworkPolicy, and that of amazon-vpc-cni-k8s for its marks."""

import socket
import struct
from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES
from pyroute2.netlink.nfnetlink.nftsocket import NFT_MSG_DELTABLE, NFT_MSG_GETTABLE, nft_table_msg

from ipamd.datapath.netlink import HEADER, Netlink, request
from ipamd.errors import KernelError

POLICY_TABLE = "routed-eni-policy"
SUBSYSTEM: int = NFNL_SUBSYS_NFTABLES
INET = 1
BEGIN, END = (request(kind, struct.pack("!BBH", 0, 0, SUBSYSTEM)) for kind in (16, 17))

_PREDECESSORS_TABLE = "aws-cni"


def remove_predecessors_table() -> bool:
    """Call it once our own rules stand. Left there, it would go on using the old settings."""
    removed = False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        for family in (socket.AF_INET, INET):
            deletion = _about(NFT_MSG_DELTABLE, family, _PREDECESSORS_TABLE)
            removed |= not netlink.attempt([BEGIN, deletion, END])
    return removed


def has_policy_table() -> bool:
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        try:
            netlink.get("find a table", _about(NFT_MSG_GETTABLE, INET, POLICY_TABLE))
        except KernelError:  # also from a kernel without nftables
            return False
    return True


def remove_policy_table() -> bool:
    """True if there was one."""
    if not has_policy_table():
        return False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        deletion = _about(NFT_MSG_DELTABLE, INET, POLICY_TABLE)
        netlink.change(f"delete the nftables table {POLICY_TABLE}", [BEGIN, deletion, END])
    return True


def _about(kind: int, family: int, table: str) -> bytes:
    message = nft_table_msg()
    message.update(nfgen_family=family, attrs=[("NFTA_TABLE_NAME", table)])
    message.encode()
    return request(SUBSYSTEM << 8 | kind, bytes(message.data)[HEADER.size :])
