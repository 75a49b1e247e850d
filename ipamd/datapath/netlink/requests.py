"""The rtnetlink requests that we send, encoded by pyroute2's message classes."""

from typing import Any

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, rtnl
from pyroute2.netlink.rtnl.fibmsg import (
    FR_ACT_GOTO,
    FR_ACT_NOP,
    FR_ACT_PROHIBIT,
    FR_ACT_TO_TBL,
    fibmsg,
)
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, IFA_F_NOPREFIXROUTE, ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_NOARP, IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from ipamd.datapath.family import AF, Ip
from ipamd.datapath.marks import Mark
from ipamd.datapath.netlink.template import templated

_IPVLAN_L2 = 0


def _attributes(**values: Any) -> dict[str, Any]:
    return {
        "attrs": [
            (name, str(value) if isinstance(value, Ip) else value)
            for name, value in values.items()
            if value is not None
        ]
    }


def _encode(form: Any, kind: int, flags: int, fields: dict[str, Any], **attributes: Any) -> bytes:
    message = form()
    message.update(fields | _attributes(**attributes))
    message["header"].update(type=kind, flags=NLM_F_REQUEST | flags)
    message.encode()
    return bytes(message.data)


@templated
def add_veth(
    *, name: str, mac: bytes, peer_name: str, peer_mac: bytes, peer_netns: int, mtu: int
) -> bytes:
    """Sets the MAC of both ends, because udev replaces a MAC that the kernel generated."""
    # By default a veth gets one queue for each CPU. A pod does not use the extra queues.
    both = {"IFLA_MTU": mtu, "IFLA_NUM_TX_QUEUES": 1, "IFLA_NUM_RX_QUEUES": 1}
    peer = _attributes(
        IFLA_IFNAME=peer_name, IFLA_ADDRESS=peer_mac.hex(":"), IFLA_NET_NS_FD=peer_netns, **both
    )
    return _encode(
        ifinfmsg,
        rtnl.RTM_NEWLINK,
        NLM_F_CREATE | NLM_F_EXCL,
        {},
        IFLA_IFNAME=name,
        IFLA_ADDRESS=mac.hex(":"),
        IFLA_LINKINFO=_attributes(
            IFLA_INFO_KIND="veth", IFLA_INFO_DATA=_attributes(VETH_INFO_PEER=peer)
        ),
        **both,
    )


@templated
def add_ipvlan(*, name: str, parent: int, netns: int, mtu: int) -> bytes:
    return _encode(
        ifinfmsg,
        rtnl.RTM_NEWLINK,
        NLM_F_CREATE | NLM_F_EXCL,
        {},
        IFLA_IFNAME=name,
        IFLA_LINK=parent,
        IFLA_NET_NS_FD=netns,
        IFLA_MTU=mtu,
        IFLA_LINKINFO=_attributes(
            IFLA_INFO_KIND="ipvlan", IFLA_INFO_DATA=_attributes(IFLA_IPVLAN_MODE=_IPVLAN_L2)
        ),
    )


def add_vlan(name: str, parent: int, vlan: int, mac: str, mtu: int) -> bytes:
    return _encode(
        ifinfmsg,
        rtnl.RTM_NEWLINK,
        NLM_F_CREATE | NLM_F_EXCL,
        {},
        IFLA_IFNAME=name,
        IFLA_LINK=parent,
        IFLA_ADDRESS=mac,
        IFLA_MTU=mtu,
        IFLA_LINKINFO=_attributes(
            IFLA_INFO_KIND="vlan", IFLA_INFO_DATA=_attributes(IFLA_VLAN_ID=vlan)
        ),
    )


@templated
def set_link(
    up: bool | None,
    /,
    *,
    index: int,
    name: str | None = None,
    alias: str | None = None,
    mtu: int | None = None,
    group: int | None = None,
    mac: bytes | None = None,
    master: int | None = None,
) -> bytes:
    fields = {"index": index, "flags": IFF_UP if up else 0, "change": 0 if up is None else IFF_UP}
    return _encode(
        ifinfmsg,
        rtnl.RTM_SETLINK,
        0,
        fields,
        IFLA_IFNAME=name,
        IFLA_IFALIAS=alias,
        IFLA_MTU=mtu,
        IFLA_GROUP=group,
        IFLA_ADDRESS=mac and mac.hex(":"),
        IFLA_MASTER=master,
    )


@templated
def turn_arp_on(*, index: int) -> bytes:
    return _encode(ifinfmsg, rtnl.RTM_SETLINK, 0, {"index": index, "change": IFF_NOARP})


@templated
def find_link(*, name: str) -> bytes:
    return _encode(ifinfmsg, rtnl.RTM_GETLINK, 0, {}, IFLA_IFNAME=name)


@templated
def delete_links(*, group: int, nsid: int | None = None) -> bytes:
    """Deletes all links in a group. With `nsid`, does so in the namespace that has that ID."""
    return _encode(ifinfmsg, rtnl.RTM_DELLINK, 0, {}, IFLA_GROUP=group, IFLA_IF_NETNSID=nsid)


@templated
def delete_link(*, index: int, nsid: int | None) -> bytes:
    return _encode(ifinfmsg, rtnl.RTM_DELLINK, 0, {"index": index}, IFLA_IF_NETNSID=nsid)


@templated
def add_address(length: int, scope: int = 0, /, *, index: int, address: Ip) -> bytes:
    """Adds the address without a subnet route, and without duplicate address detection."""
    return _encode(
        ifaddrmsg,
        rtnl.RTM_NEWADDR,
        NLM_F_CREATE | NLM_F_REPLACE,
        {"family": AF[address.version], "prefixlen": length, "scope": scope, "index": index},
        IFA_LOCAL=address,
        IFA_ADDRESS=address,
        IFA_FLAGS=IFA_F_NOPREFIXROUTE | (IFA_F_NODAD if address.version == 6 else 0),
    )


@templated
def delete_address(length: int, /, *, index: int, address: Ip) -> bytes:
    fields = {"family": AF[address.version], "prefixlen": length, "index": index}
    return _encode(ifaddrmsg, rtnl.RTM_DELADDR, 0, fields, IFA_LOCAL=address, IFA_ADDRESS=address)


@templated
def add_neighbour(*, index: int, address: Ip, mac: bytes) -> bytes:
    return _encode(
        ndmsg,
        rtnl.RTM_NEWNEIGH,
        NLM_F_CREATE | NLM_F_REPLACE,
        {"family": AF[address.version], "ifindex": index, "state": NUD_PERMANENT},
        NDA_DST=address,
        NDA_LLADDR=mac.hex(":"),
    )


@templated
def delete_neighbour(*, index: int, address: Ip) -> bytes:
    fields = {"family": AF[address.version], "ifindex": index}
    return _encode(ndmsg, rtnl.RTM_DELNEIGH, 0, fields, NDA_DST=address)


@templated
def route(
    kind: int,
    flags: int,
    length: int,
    /,
    *,
    table: int,
    destination: Ip,
    index: int,
    gateway: Ip | None,
    metric: int,
) -> bytes:
    fields = {"family": AF[destination.version], "dst_len": length}
    if kind == rtnl.RTM_DELROUTE:
        fields["scope"] = rtnl.rt_scope["nowhere"]  # matches a route of any scope
    else:
        fields["scope"] = rtnl.rt_scope["link" if gateway is None else "universe"]
        fields["proto"] = rtnl.rt_proto["boot"]
        fields["type"] = rtnl.rt_type["unicast"]
    return _encode(
        rtmsg,
        kind,
        flags,
        fields,
        RTA_TABLE=table,
        RTA_DST=destination,
        RTA_OIF=index,
        RTA_GATEWAY=gateway,
        RTA_PRIORITY=metric,
    )


@templated
def find_route(*, destination: Ip) -> bytes:
    fields = {"family": AF[destination.version], "dst_len": destination.max_prefixlen}
    return _encode(rtmsg, rtnl.RTM_GETROUTE, 0, fields, RTA_DST=destination)


@templated
def rule(
    kind: int,
    family: int,
    source_length: int,
    destination_length: int,
    mark: Mark | None = None,
    goto: int | None = None,
    skips_default: bool = False,
    prohibits: bool = False,
    ip_protocol: int = 0,
    as_kernels: bool = False,
    /,
    *,
    priority: int,
    table: int,
    source: Ip | None,
    destination: Ip | None,
    arrives_on: str | None = None,
) -> bytes:
    action = {None: FR_ACT_TO_TBL, 0: FR_ACT_NOP}.get(goto, FR_ACT_GOTO)
    return _encode(
        fibmsg,
        kind,
        NLM_F_CREATE | NLM_F_EXCL if kind == rtnl.RTM_NEWRULE else 0,
        {
            "family": AF[family],
            "src_len": source_length,
            "dst_len": destination_length,
            "action": FR_ACT_PROHIBIT if prohibits else action,
        },
        FRA_PRIORITY=priority,
        FRA_TABLE=table,
        FRA_SRC=source,
        FRA_DST=destination,
        FRA_FWMARK=mark and mark.value,
        FRA_FWMASK=mark and mark.mask,
        FRA_GOTO=goto or None,
        FRA_SUPPRESS_PREFIXLEN=0 if skips_default else None,
        FRA_IIFNAME=arrives_on,
        FRA_IP_PROTO=ip_protocol or None,
        FRA_PROTOCOL=rtnl.rt_proto["kernel"] if as_kernels else None,
    )
