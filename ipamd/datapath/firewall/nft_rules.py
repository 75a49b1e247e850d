"""Evaluates a rule of nftables as the kernel does: its expressions load and test registers.

The numbers of the attributes come from linux/netfilter/nf_tables.h.
"""

import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from ipaddress import ip_address

from ipamd.datapath.firewall import nft_loads as loads
from ipamd.datapath.firewall.chains import MOST_RESULTS, BaseChain, Rule
from ipamd.datapath.firewall.host import Host
from ipamd.datapath.firewall.nft_listing import (
    Element,
    Fields,
    HookedChain,
    ListedRule,
    ListedSet,
    Table,
    number,
    value,
)
from ipamd.datapath.firewall.nft_loads import Value
from ipamd.datapath.firewall.packet import Action, Packet, RuleName, Step
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import attributes

_VERDICTS = {
    0: Action.DROP,
    1: Action.ACCEPT,
    -1: Action.CONTINUE,
    -2: Action.CONTINUE,
    -3: Action.JUMP,
    -4: Action.GOTO,
    -5: Action.RETURN,
}
_ORDERS = {2: operator.lt, 3: operator.le, 4: operator.gt, 5: operator.ge}
# These change nothing that decides a packet's way.
_HARMLESS = ("counter", "log", "last", "dup", "flow_offload")
_HARMLESS_OBJECTS = (1, 3, 7, 8, 9)  # counter, ct helper, ct timeout, secmark, ct expectation
# These let some packets go on to the next expression, depending on earlier traffic.
_RATIONING = ("limit", "quota", "connlimit", "objref", "dynset", "match")
# These load something that is not known. Each has the attribute that names its register.
_OPAQUE = {"exthdr": 1, "rt": 1, "osf": 1, "xfrm": 1, "hash": 2, "socket": 2, "tunnel": 2}
_NETMAP = 64


@dataclass(frozen=True)
class _State:
    packet: Packet
    registers: tuple[int | None, ...] = (None,) * 96

    def read(self, register: bytes, size: int) -> Value:
        return self.registers[_offset(register) :][:size]

    def known(self, register: bytes, size: int) -> bytes | None:
        return _as_bytes(self.read(register, size))

    def storing(self, register: bytes, data: Value) -> "_State":
        at, padded = _offset(register), (*data, *bytes(-len(data) % 4))
        return _State(
            self.packet, self.registers[:at] + padded + self.registers[at + len(padded) :]
        )


_Outcomes = Iterator[_State | Step]  # a state goes on to the next expression; a step ends the rule


def base_chain(chain: HookedChain, host: Host) -> BaseChain:
    table = chain.table

    @cache
    def rules(name: str) -> list[Rule]:
        found = (_Evaluator(table, name, rule, host) for rule in table.rules(name))
        return [Rule(each.name, each.steps) for each in found]

    policy = RuleName("nftables", str(table), chain.name)
    return BaseChain(
        chain.priority, chain.kind == "nat", policy, chain.drops, lambda name, _: rules(name)
    )


class _Evaluator:
    def __init__(self, table: Table, chain: str, rule: ListedRule, host: Host) -> None:
        self.name = RuleName("nftables", str(table), chain, rule.comment, rule.handle)
        self._table, self._expressions, self._host = table, rule.expressions, host

    def steps(self, packet: Packet) -> Iterator[Step]:
        states = [_State(packet)]
        for kind, fields in self._expressions:
            outcomes = [each for state in states for each in self._evaluate(kind, fields, state)]
            yield from (each for each in outcomes if isinstance(each, Step))
            if not (states := [each for each in outcomes if isinstance(each, _State)]):
                return
        yield from (Step(state.packet) for state in states)

    def _evaluate(self, kind: str, fields: Fields, state: _State) -> _Outcomes:
        if (loaded := self._load(kind, fields, state)) is not None:
            yield state.storing(*loaded)
        elif kind == "immediate":
            yield _verdict(attributes(fields[2]), state.packet)
        elif kind in ("cmp", "range"):
            yield from self._if(state, (_compare if kind == "cmp" else _in_range)(fields, state))
        elif kind == "lookup":
            yield from self._look_up(fields, state)
        elif kind == "numgen" and (count := number(fields[2])) <= MOST_RESULTS:
            first = number(fields.get(4, b""))
            yield from (state.storing(fields[1], nft.word(first + n)) for n in range(count))
        elif kind in ("meta", "ct"):
            yield _set_mark(kind, fields, state)
        elif kind == "reject":
            yield Step(state.packet, Action.DROP)
        elif kind == "nat":
            yield _translate(fields, state)
        elif kind == "masq" and (address := self._host.masquerade_address(state.packet)):
            yield Step(state.packet.with_snat(address), Action.TRANSLATE)
        elif _is_harmless(kind, fields):
            yield state
        elif kind in _RATIONING:
            yield from self._if(state, None)
        else:
            yield Step(state.packet, Action.UNKNOWN)

    def _load(self, kind: str, fields: Fields, state: _State) -> tuple[bytes, Value] | None:
        """The register and its new value, for an expression that only loads one."""
        packet, field = state.packet, partial(_number_of, fields)
        match kind:
            case "immediate" if field(1):  # register 0 is the verdict
                return fields[1], value(fields[2])
            case "payload" if 1 in fields:
                return fields[1], loads.payload(packet, field(2), field(3), field(4))
            case "meta" if 1 in fields:
                return fields[1], loads.meta(packet, field(2))
            case "ct" if 1 in fields:
                return fields[1], loads.connection(packet, field(2), bool(field(3)))
            case "fib":
                return fields[1], loads.fib(packet, self._host, field(2), field(3))
            case "bitwise":
                return fields[2], _bitwise(fields, state.read(fields[1], field(3)))
            case "byteorder":
                data, size = state.read(fields[1], field(4)), field(5)
                step = -1 if sys.byteorder == "little" else 1
                units = (data[at : at + size][::step] for at in range(0, len(data), size))
                return fields[2], [byte for unit in units for byte in unit]
            case _ if _OPAQUE.get(kind) in fields:
                return fields[_OPAQUE[kind]], [None] * 16
        return None

    def _if(self, state: _State, holds: bool | None) -> _Outcomes:
        if not holds:
            yield Step(state.packet)
        if holds is not False:
            yield state if holds else replace(state, packet=state.packet.assuming(self.name))

    def _look_up(self, fields: Fields, state: _State) -> _Outcomes:
        listed = self._table.set(fields[1])
        found, is_certain = _search(listed, state.read(fields[2], listed.key_size))
        results: list[Fields | None] = [each.data for each in found]
        if not (found and is_certain):
            results.append(listed.otherwise)
        if 3 not in fields:  # it is not a map
            answers = {(each is None) == bool(_number_of(fields, 5)) for each in results}
            yield from self._if(state, answers.pop() if len(answers) == 1 else None)
            return
        matched = state if is_certain else replace(state, packet=state.packet.assuming(self.name))
        for data in results:
            if data is None:
                yield Step(state.packet)
            elif 2 in data:
                yield _verdict(data, matched.packet)
            else:
                yield matched.storing(fields[3], data[1])


def _search(listed: ListedSet, key: Value) -> tuple[list[Element], bool]:
    """The elements that can have the key, and whether the key is known well enough to be sure."""
    if (whole := _as_bytes(key)) is not None and not listed.ranges:
        return [listed.singles[whole]] if whole in listed.singles else [], True
    found = [
        each
        for each in (*listed.singles.values(), *listed.ranges)
        if all(_may_be_within(key[f], each.first[f], each.last[f]) for f in listed.fields)
    ]
    return found, whole is not None or not found


def _may_be_within(part: Value, first: bytes, last: bytes) -> bool:
    if (whole := _as_bytes(part)) is not None:
        return first <= whole <= last
    return first != last or _equals(part, first) is not False


def _compare(fields: Fields, state: _State) -> bool | None:
    how, other = number(fields[2]), value(fields[3])
    own = state.read(fields[1], len(other))
    if how in _ORDERS:
        whole = _as_bytes(own)
        return None if whole is None else bool(_ORDERS[how](whole, other))
    equal = _equals(own, other)
    return None if equal is None else equal != bool(how)


def _in_range(fields: Fields, state: _State) -> bool | None:
    first, last = value(fields[3]), value(fields[4])
    own = state.known(fields[1], len(first))
    return None if own is None else (first <= own <= last) != bool(number(fields[2]))


def _equals(own: Value, other: bytes) -> bool | None:
    if any(a is not None and a != b for a, b in zip(own, other, strict=True)):
        return False
    return None if None in own else True


def _bitwise(fields: Fields, data: Value) -> Value:
    if _number_of(fields, 6):  # a shift, or an operation on two registers
        return [None] * len(data)
    parts = zip(data, value(fields[4]), value(fields[5]), strict=False)
    return [None if own is None and mask else (own or 0) & mask ^ flip for own, mask, flip in parts]


def _verdict(data: Fields, packet: Packet) -> Step:
    verdict = attributes(data[2])
    action = _VERDICTS.get(int.from_bytes(verdict[1], signed=True), Action.UNKNOWN)
    return Step(packet, action, nft.text(verdict.get(2, b"")))


def _set_mark(kind: str, fields: Fields, state: _State) -> _State | Step:
    """What else `meta` and `ct` can set, such as a priority or a helper, does not matter here."""
    if number(fields[2]) != nft.MARK:
        return state
    if (data := state.known(fields[3 if kind == "meta" else 4], 4)) is None:
        return Step(state.packet, Action.UNKNOWN)
    packet, mark = state.packet, int.from_bytes(data, sys.byteorder)
    marked = replace(packet, mark=mark) if kind == "meta" else replace(packet, connmark=mark)
    return replace(state, packet=marked)


def _translate(fields: Fields, state: _State) -> Step:
    packet, is_dnat = state.packet, bool(number(fields[1]))
    own = (packet.header.destination if is_dnat else packet.header.source).packed
    address, last_address = (
        state.known(fields[n], len(own)) if n in fields else own for n in (3, 4)
    )
    port, last_port = (state.known(fields[n], 2) if n in fields else b"" for n in (5, 6))
    if address is None or _number_of(fields, 7) & _NETMAP:
        return Step(packet, Action.UNKNOWN)
    if not is_dnat:
        return Step(packet.with_snat(ip_address(address)), Action.TRANSLATE)
    if port is None or (address, port) != (last_address, last_port):
        return Step(packet, Action.UNKNOWN)
    return Step(packet.with_dnat(ip_address(address), number(port)), Action.TRANSLATE)


def _is_harmless(kind: str, fields: Fields) -> bool:
    match kind:
        case "objref":
            return _number_of(fields, 1) in _HARMLESS_OBJECTS
        case "dynset":  # it can have expressions of its own, such as a limit
            return not fields.keys() & {7, 10}
        case "match":
            return nft.text(fields[1]) == "comment"
        case "exthdr":  # it sets a TCP option, such as the maximum segment size
            return True
    return kind in _HARMLESS


def _offset(register: bytes) -> int:
    """Registers 1 to 4 have 16 bytes each. From number 8 on, the same bytes are in fours."""
    index = number(register)
    return 16 * index if index < nft.FIRST_REGISTER else 16 + 4 * (index - nft.FIRST_REGISTER)


def _number_of(fields: Fields, attribute: int) -> int:
    return number(fields.get(attribute, b""))


def _as_bytes(data: Value) -> bytes | None:
    return None if None in data else bytes(byte or 0 for byte in data)
