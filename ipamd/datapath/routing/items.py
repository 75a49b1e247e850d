"""The kinds of item that the host's declared configuration consists of."""

from typing import NamedTuple

from ipamd.datapath.netlink.kernel import Address, Route, Rule


class LinkUp(NamedTuple):
    ifindex: int
    mtu: int  # 0 for any
    # An empty string stands for any.
    name: str = ""
    mac: str = ""
    alias: str = ""
    # A port of a bridge or a bond gives its packets to that. The primary ENI's link is the host's.
    may_be_port: bool = False


class VlanLink(NamedTuple):
    name: str
    parent: int
    vlan: int
    mac: str
    mtu: int


class Sysctl(NamedTuple):
    name: str
    value: str


Item = LinkUp | VlanLink | Address | Route | Rule | Sysctl


def ipv6_on(link: str) -> list[Sysctl]:
    """Enables IPv6 on a link, but not router advertisements: only we may add its routes."""
    return [Sysctl(f"net/ipv6/conf/{link}/{name}", "0") for name in ("accept_ra", "disable_ipv6")]


def without_dad(link: str) -> Sysctl:
    """Until its link-local address has passed DAD, a link cannot ask for the router's MAC."""
    return Sysctl(f"net/ipv6/conf/{link}/accept_dad", "0")


def forwards(link: str) -> Sysctl:
    """For IPv4, the kernel uses the forwarding setting of the link on which a packet arrives."""
    return Sysctl(f"net/ipv4/conf/{link}/forwarding", "1")


def loose(link: str) -> Sysctl:
    """The link accepts a packet even if the route to its source uses another link."""
    return Sysctl(f"net/ipv4/conf/{link}/rp_filter", "2")
