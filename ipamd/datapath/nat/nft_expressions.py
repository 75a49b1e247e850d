"""Encodes a rule as nftables expressions. None of them needs an xtables module."""

from typing import assert_never

from ipamd.datapath.family import AF, Ip, Network, is_single
from ipamd.datapath.marks import Mark
from ipamd.datapath.nat import rules
from ipamd.datapath.nat.rules import Action, Chain, Is, Match, Rule, Verdict
from ipamd.datapath.netlink import nftcode as nft

_LINK_NAME_BYTES = 16
# From linux/netfilter/nf_conntrack_common.h, nf_tables.h and nf_nat.h.
_CONFIRMED, _HAS_SNAT, _HAS_DNAT = 8, 16, 32
_ORIGINAL, _REPLY = b"\0", b"\1"
_CT_DESTINATION = {4: 20, 6: 22}
_ADDRESS_TYPE, _OF_DESTINATION, _ON_ARRIVAL_LINK, _LOCAL = 3, 2, 8, 2
_PORT_UNREACHABLE = {4: b"\3", 6: b"\4"}
_PORTS = {"prng": 16, "hashrandom": 4, "none": 0}


def chain_name(chain: Chain) -> str:
    if chain.is_ours:
        return chain.name.removeprefix("ROUTED-ENI-").removeprefix("AWS-").lower()
    return f"{chain.table}-{chain.name.lower()}"


def expressions(family: int, rule: Rule) -> bytes:
    action = _action(family, rule.action) if rule.action else b""
    return b"".join(map(_match, rule.matches)) + action


def _match(match: Match) -> bytes:
    match match:
        case Is():
            return _condition(match)
        case rules.Source(network):
            return _within("source", network)
        case rules.Destination(network):
            return _within("destination", network)
        case rules.ArrivesOn(link):
            return nft.packet(nft.IN_LINK_NAME) + nft.equals(_link_name(link))
        case rules.LeavesBy(link, negated):
            test = nft.differs if negated else nft.equals
            return nft.packet(nft.OUT_LINK_NAME) + test(_link_name(link))
        case rules.HasMark(mark):
            return nft.packet(nft.MARK) + _has(mark)
        case rules.HasConnmark(mark):
            return nft.connection(nft.MARK) + _has(mark)
        case rules.ReplyAs(address):
            return _translated(_HAS_DNAT, _REPLY, _ORIGINAL, address)
        case rules.SentAs(address):
            return _translated(_HAS_SNAT, _ORIGINAL, _REPLY, address)
    assert_never(match)


def _condition(condition: Is) -> bytes:
    match condition:
        case Is.NEW:
            return nft.connection(nft.STATE) + nft.has_any(nft.NEW)
        case Is.INVALID:
            return nft.connection(nft.STATE) + nft.has_any(nft.INVALID)
        case Is.FIRST_PACKET:
            return nft.connection(nft.STATUS) + _has(Mark(0, _CONFIRMED))
        case Is.TRANSLATED:
            return nft.connection(nft.STATUS) + nft.has_any(_HAS_SNAT | _HAS_DNAT)
        case Is.FOR_THIS_LINK:
            return _address_type(_OF_DESTINATION | _ON_ARRIVAL_LINK) + nft.equals(nft.word(_LOCAL))
        case Is.NOT_FOR_NODE:
            return _address_type(_OF_DESTINATION) + nft.differs(nft.word(_LOCAL))
    assert_never(condition)


def _action(family: int, action: Action) -> bytes:
    match action:
        case Verdict.REJECT:
            return nft.expression("reject", (1, 0), (2, _PORT_UNREACHABLE[family]))
        case Verdict():
            return {Verdict.ACCEPT: nft.ACCEPT, Verdict.DROP: nft.DROP}.get(action, nft.RETURN)
        case rules.Jump(chain):
            return nft.jump(chain_name(chain))
        case rules.SetMark(mark):
            return nft.mark_packet(*mark)
        case rules.SetConnmark(mark):
            return nft.mark_connection(*mark)
        case rules.Snat(address, ports):
            load = nft.expression("immediate", (1, 1), (2, nft.data(address.packed)))
            return load + nft.expression("nat", (1, 0), (2, AF[family]), (3, 1), (7, _PORTS[ports]))
    assert_never(action)


def _within(which: str, network: Network) -> bytes:
    mask = b"" if is_single(network) else nft.masked(network.netmask.packed)
    return nft.address(which, network.version) + mask + nft.equals(network.network_address.packed)


def _link_name(link: str) -> bytes:
    """The kernel compares only as many bytes as it is given."""
    name = link.encode()
    return name[:-1] if link.endswith("+") else name.ljust(_LINK_NAME_BYTES, b"\0")


def _has(mark: Mark) -> bytes:
    return nft.masked(nft.word(mark.mask)) + nft.equals(nft.word(mark.value))


def _translated(status: int, direction: bytes, other_direction: bytes, address: Ip) -> bytes:
    """After NAT, a packet's source is the destination of the other direction."""
    key = _CT_DESTINATION[address.version]
    has_nat = nft.connection(nft.STATUS) + nft.has_any(status)
    in_direction = nft.connection(nft.DIRECTION) + nft.equals(direction)
    source_after_nat = nft.expression("ct", (1, 1), (2, key), (3, other_direction))
    return has_nat + in_direction + source_after_nat + nft.equals(address.packed)


def _address_type(flags: int) -> bytes:
    return nft.expression("fib", (1, 1), (2, _ADDRESS_TYPE), (3, flags))
