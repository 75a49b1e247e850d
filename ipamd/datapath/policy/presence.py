"""Finding, reading and removing the nftables table of NetworkPolicy."""

import errno
from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.netlink.nftcode import INET, Table, transaction
from ipamd.datapath.netlink.sockets import Netlink, attribute_list, attributes
from ipamd.errors import KernelError

POLICY_TABLE = "routed-eni-policy"
POLICY = Table(INET, POLICY_TABLE)

_GET_ELEMENTS = 13
_ELEMENTS, _KEY, _EXPIRATION = 3, 1, 5


def has_policy_table() -> bool:
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        return POLICY.exists(netlink)


def elements(netlink: Netlink, name: str) -> dict[bytes, float]:
    """The keys of a set, each with the seconds until it expires, or 0. Empty if there is no set."""
    try:
        bodies = POLICY.dump(netlink, _GET_ELEMENTS, (2, name))
    except KernelError as error:
        if error.errno != errno.ENOENT:
            raise
        return {}
    lists = (attribute_list(attributes(body, 4).get(_ELEMENTS, b"")) for body in bodies)
    return {
        attributes(fields[_KEY])[1]: int.from_bytes(fields.get(_EXPIRATION, b"")) / 1000
        for fields in (attributes(element) for each in lists for _, element in each)
    }


def remove_policy_table() -> bool:
    """True if there was one."""
    if not has_policy_table():
        return False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        netlink.change(f"delete the nftables table {POLICY_TABLE}", transaction(POLICY.delete()))
    return True
