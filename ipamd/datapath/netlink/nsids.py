"""The IDs (nsids) by which the host knows other network namespaces.

A namespace gets one when a veth joins it to the host. It keeps the ID until the kernel destroys the
namespace, even if the veth is deleted. Later another namespace can get the same ID.
"""

import errno
import struct
import sys

from pyroute2.netlink import rtnl

from ipamd.datapath.family import AF, Ip
from ipamd.datapath.netlink.kernel import Address, Link
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.errors import KernelError

_RTM_GETNSID, _NETNSA_NSID, _NETNSA_FD = 90, 1, 3
_IFLA_LINKINFO, _IFLA_INFO_KIND, _IFLA_TARGET_NETNSID = 18, 1, 46
_IFA_TARGET_NETNSID = 10
_LINK_HEADER = 16
_INTEGER = struct.Struct("=HHi")


def listed(host: Netlink) -> list[int]:
    """It includes the host's own ID after a dump of a namespace whose links have a peer here."""
    return list(map(in_message, host.dump(_RTM_GETNSID, bytes(4))))


def of_file(host: Netlink, namespace: int) -> int | None:
    """The ID of the namespace that a file descriptor refers to."""
    query = request(_RTM_GETNSID, bytes(4) + _INTEGER.pack(8, _NETNSA_FD, namespace))
    nsid = in_message(host.get("identify a namespace", query))
    return None if nsid < 0 else nsid


def has(host: Netlink, nsid: int, address: Ip) -> bool:
    """Whether a link in that namespace has the address. The socket must ask for filtered dumps."""
    query = bytes([AF[address.version]]) + bytes(7) + _INTEGER.pack(8, _IFA_TARGET_NETNSID, nsid)
    try:
        found = host.search(rtnl.RTM_GETADDR, query, lambda body: address.packed in body)
    except KernelError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):  # it was just deleted, or is not ours
            raise
        return False
    return any(Address.parse(body).address == address for body in found)


def ipvlans_in(host: Netlink, nsid: int) -> list[Link]:
    def is_ipvlan(body: bytes) -> bool:
        info = attributes(body, _LINK_HEADER).get(_IFLA_LINKINFO, b"")
        return attributes(info).get(_IFLA_INFO_KIND) == b"ipvlan\0"

    query = bytes(_LINK_HEADER) + _INTEGER.pack(8, _IFLA_TARGET_NETNSID, nsid)
    try:
        return list(map(Link.parse, host.search(rtnl.RTM_GETLINK, query, is_ipvlan)))
    except KernelError as error:
        if error.errno != errno.EINVAL:  # the namespace was just deleted
            raise
        return []


def in_message(body: bytes) -> int:
    return int.from_bytes(
        attributes(body, 4).get(_NETNSA_NSID, b"\xff"), sys.byteorder, signed=True
    )
