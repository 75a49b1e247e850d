"""The nftables rules inside an ipvlan pod, which keep each connection on the link where it began.

Routes are not enough. The route to a NodePort's client in the VPC uses the ipvlan link, but the
reply must go through the host's NAT. Also, ipvlan delivers replies from a Service's backend
directly to the pod, which must forward them to the host so that the host reverses its DNAT.
"""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.family import Ip
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods.ipvlan_declared import BY_ENI, BY_HOST, PodLinks
from ipamd.datapath.pods.veth_declared import GATEWAYS

_ARRIVE, _LEAVE, _HAND_OVER = "arrive", "leave", "hand_over"
_HOOKS = {
    _HAND_OVER: None,
    _ARRIVE: nft.Hook(nft.PREROUTING, -150),
    _LEAVE: nft.Hook(nft.OUTPUT, -150, "route"),
}
# A UDP packet does not show whether it is a reply, so this set holds the ports that expect one.
_UDP_PORTS = "asking"
_UDP_PORT_SECONDS = 600  # longer than conntrack and IPVS remember a UDP flow
_SYN, _SYN_AND_ACK = b"\x02", b"\x12"


def _rules(ifname: str, address: Ip, links: PodLinks) -> list[tuple[str, str, bytes]]:
    """Returns each rule as (chain, comment, expressions)."""
    own, veth, ipvlan = address.packed, nft.word(links.veth), nft.word(links.ipvlan)
    source, destination = (nft.address(end, address.version) for end in ("source", "destination"))
    source_port, port = (nft.header(nft.TRANSPORT_HEADER, offset, 2) for offset in (0, 2))
    arrives, leaves = nft.packet(nft.IN_LINK), nft.packet(nft.OUT_LINK)
    tcp, udp = nft.protocol(socket.IPPROTO_TCP), nft.protocol(socket.IPPROTO_UDP)
    new, invalid, known = (
        nft.connection(nft.STATE) + nft.has_any(states)
        for states in (nft.NEW, nft.INVALID, nft.ESTABLISHED | nft.RELATED | nft.UNTRACKED)
    )
    by_host, by_eni = (nft.connection(nft.MARK) + nft.has_any(bit) for bit in (BY_HOST, BY_ENI))
    outbound = nft.connection(nft.DIRECTION) + nft.equals(b"\0")
    no_syn = nft.header(nft.TRANSPORT_HEADER, 13, 1) + nft.masked(_SYN_AND_ACK) + nft.differs(_SYN)
    # Routes prefer eth0, whose ENI would drop another interface's packets. Send those to the host.
    for_host = leaves + (nft.equals(veth) if ifname == "eth0" else nft.differs(ipvlan))
    stay_with_host, hand_over = nft.mark_connection(BY_HOST), nft.goto(_HAND_OVER)
    note_port = nft.keep_in(_UDP_PORTS)
    chains = {
        _HAND_OVER: {"to the host": nft.copy_to(GATEWAYS[address.version], links.veth) + nft.DROP},
        _ARRIVE: {
            "begun from the host": arrives + nft.equals(veth) + new + stay_with_host,
            "not from the ENI": arrives + nft.differs(ipvlan) + nft.ACCEPT,
            "not for the pod": destination + nft.differs(own) + nft.ACCEPT,
            "the host has seen the rest": by_host + hand_over,
            "under way": known + nft.ACCEPT,
            "reply of a backend": invalid + hand_over,
            "TCP of a backend": tcp + no_syn + hand_over,
            "UDP of a backend": udp + port + nft.is_in(_UDP_PORTS) + note_port + hand_over,
            "begun from afar": nft.link_back() + nft.equals(bytes(4)) + nft.mark_connection(BY_ENI),
        },
        _LEAVE: {
            "not from the pod's address": source + nft.differs(own) + nft.ACCEPT,
            "begun towards the host": for_host + new + stay_with_host,
            "awaits a reply": udp + by_host + outbound + source_port + note_port,
            "back by the host": by_host + leaves + nft.differs(veth) + nft.mark_packet(BY_HOST),
            "back by the ENI": by_eni + nft.mark_packet(BY_ENI),
        },
    }
    return [(chain, *rule) for chain, rules in chains.items() for rule in rules.items()]


def table_name(ifname: str) -> str:
    return f"routed-eni-{ifname}"


def install(namespace: PodNamespace, ifname: str, address: Ip, links: PodLinks) -> None:
    """Atomically replaces the interface's table for the family of `address`."""
    table = nft.Table(address.version, table_name(ifname))
    messages = [
        table.create(),
        table.ports(_UDP_PORTS, _UDP_PORT_SECONDS),
        *(table.chain(*chain) for chain in _HOOKS.items()),
        *(table.rule(*rule) for rule in _rules(ifname, address, links)),
    ]
    with _netfilter(namespace) as netfilter:
        if refusals := netfilter.attempt(nft.transaction(*messages)):
            first = [table.delete()] if refusals[0].errno == errno.EEXIST else []
            netfilter.change("add the pod's nftables rules", nft.transaction(*first, *messages))


def remove(namespace: PodNamespace, ifname: str, family: int) -> None:
    deletion = nft.transaction(nft.Table(family, table_name(ifname)).delete())
    with _netfilter(namespace) as netfilter:
        netfilter.change("delete the pod's nftables rules", deletion, tolerate=[errno.ENOENT])


def is_installed(namespace: PodNamespace, ifname: str, address: Ip, links: PodLinks) -> bool:
    with _netfilter(namespace) as netfilter:
        table = nft.Table(address.version, table_name(ifname))
        found = [rule.comment for rule in table.rules(netfilter)]
    return found == [comment for _, comment, _ in _rules(ifname, address, links)]


@contextmanager
def _netfilter(namespace: PodNamespace) -> Iterator[Netlink]:
    with namespace.entered():
        netfilter = Netlink(NETLINK_NETFILTER)
    try:
        yield netfilter
    finally:
        # close() waits for an RCU grace period if a rule was deleted in any namespace.
        threading.Thread(target=netfilter.close).start()
