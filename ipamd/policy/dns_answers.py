"""Reads addresses from a resolver's answers. It is imported only once a rule has a domain name."""

import struct
from collections.abc import Container, Iterator
from ipaddress import ip_address
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.ttl
from dns.rdataclass import IN
from dns.rdatatype import AAAA, CNAME, A

from ipamd.policy import domains
from ipamd.policy.api import Packed

MOST_RECORDS = 1000
LONGEST_CHAIN = 16


class Answered(NamedTuple):
    pattern: str
    address: Packed
    ttl: int


def addresses(wire: bytes, patterns: Container[str]) -> Iterator[Answered]:
    """The addresses at the end of the question's CNAME chain, for each name of that chain.

    Other records count for nothing. A name's TTL is the least on its way to the address.
    """
    if (message := _parse(wire)) is None:
        return
    name = message.question[0].name
    ttls: dict[str, int] = {}  # by the patterns that the chain has matched so far
    for _ in range(LONGEST_CHAIN + 1):
        matching = domains.matching(name.labels[:-1])
        ttls |= {pattern: dns.ttl.MAX_TTL for pattern in matching if pattern in patterns}
        if not (alias := message.get_rrset(message.answer, name, IN, CNAME)):
            break
        name, ttls = alias[0].target, {each: min(ttl, alias.ttl) for each, ttl in ttls.items()}
    else:
        return
    for kind in (A, AAAA) if ttls else ():
        if records := message.get_rrset(message.answer, name, IN, kind):
            for address in (ip_address(record.address).packed for record in records):
                yield from (Answered(p, address, min(ttl, records.ttl)) for p, ttl in ttls.items())


def _parse(wire: bytes) -> dns.message.Message | None:
    """None unless it is a successful answer to one question."""
    if len(wire) < 12:
        return None
    # The header says enough to spare the parser most answers: those of a search path are empty.
    flags, questions, answers, *others = struct.unpack_from("!2x5H", wire)
    is_success = (
        flags & dns.flags.QR
        and dns.opcode.from_flags(flags) == dns.opcode.QUERY
        and dns.rcode.from_flags(flags, 0) == dns.rcode.NOERROR
    )
    if not is_success or questions != 1 or not answers or answers + sum(others) > MOST_RECORDS:
        return None
    try:
        message = dns.message.from_wire(wire, ignore_trailing=True)
    except (dns.exception.DNSException, ValueError, NotImplementedError):
        return None
    return message if message.rcode() == dns.rcode.NOERROR else None
