"""Takes pods over from EKS's policy agent, aws-eks-nodeagent, and hands them back.

That agent enforces with two tc filters on each host veth. They go on working after it has stopped.
"""

import errno
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER, NLM_F_CREATE, rtnl

from ipamd.datapath.family import AF
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.datapath.policy import hooks, messages, presence
from ipamd.datapath.policy.presence import POLICY
from ipamd.policy import ruleset

_TC = struct.Struct("=4xiIII")  # struct tcmsg: link, handle, parent, and priority with protocol
_KIND, _OPTIONS, _BPF_NAME = 1, 2, 7
# By parent. What the host's end of a veth receives is the pod's egress.
_NAMES = {0xFFFFFFF2: "handle_egress", 0xFFFFFFF3: "handle_ingress"}
_GONE = (errno.ENOENT, errno.ENODEV)
_DEADLINE = ruleset.Set("in-force", 0, ("protocol",), "expiring")


def remove_filters(veths: Iterable[str]) -> list[str]:
    """Returns the veths that had some. Call it only while our own rules are in force.

    The empty qdisc stays, because a link drops packets while the kernel deletes one.
    """
    cleared = []
    with closing(Netlink()) as netlink:
        for name, link in _links(veths):
            if not (filters := _agents_filters(netlink, link)):
                continue
            kind = nft.encode((_KIND, "bpf"))
            deletions = [request(rtnl.RTM_DELTFILTER, each[: _TC.size] + kind) for each in filters]
            netlink.change(f"delete the tc filters of {name}", deletions, _GONE)
            cleared.append(name)
    return cleared


def wait_for_filters(seconds: float) -> list[str]:
    """Waits until the agent filters each veth that our table has rules for. Returns the others."""
    deadline = time.monotonic() + seconds
    while (unfiltered := _unfiltered_veths()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return unfiltered


def _unfiltered_veths() -> list[str]:
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        isolated = [each for way in ruleset.ISOLATED.values() for each in way.values()]
        addresses = {key for each in isolated for key in presence.elements(netlink, each.name)}
        pairs = (presence.elements(netlink, each.name) for each in ruleset.OWN_SOURCES.values())
        veths = {nft.text(key) for keys in pairs for key in keys if key[16:] in addresses}
    with closing(Netlink()) as netlink:
        return [name for name, link in _links(veths) if len(_agents_filters(netlink, link)) < 2]


def retire_table_after(seconds: float) -> None:
    """Makes the table let everything through after that time, even if nobody removes it."""
    # A set of the two families, whose elements the kernel removes when their time is over.
    families = {ruleset.protocol_key(number): seconds for number in AF.values()}
    is_over = nft.packet(nft.FAMILY) + nft.expression(
        "lookup", (1, _DEADLINE.name), (2, nft.FIRST_REGISTER), (5, True)
    )
    first_rules = (  # without NLM_F_APPEND, a rule goes to the top of its chain
        POLICY.message(nft.NEW_RULE, NLM_F_CREATE, (2, chain), (4, is_over + nft.ACCEPT))
        for chain in hooks.HOOKS
    )
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        deadline = [messages.new_set(_DEADLINE), *messages.expiring_keys(_DEADLINE, families)]
        nft.commit(netlink, [*deadline, *first_rules], "set an end for the rules of NetworkPolicy")


def _links(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    present = {name: link for link, name in socket.if_nameindex()}
    return ((name, present[name]) for name in sorted(set(names)) if name in present)


def _agents_filters(netlink: Netlink, link: int) -> list[bytes]:
    return [
        body
        for parent, name in _NAMES.items()
        for body in netlink.dump(rtnl.RTM_GETTFILTER, _TC.pack(link, 0, parent, 0))
        if _bpf_name(body) == name
    ]


def _bpf_name(body: bytes) -> str:
    """Empty for a filter of another kind, and for the entry that stands for a whole priority."""
    fields = attributes(body, _TC.size)
    if nft.text(fields.get(_KIND, b"")) != "bpf":
        return ""
    return nft.text(attributes(fields.get(_OPTIONS, b"")).get(_BPF_NAME, b""))
