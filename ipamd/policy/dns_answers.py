"""Reads addresses from a resolver's answers. It is imported only once a rule has a domain name."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.opcode
import dns.rcode
import dns.ttl
import dns.wire
from dns.name import Name
from dns.rdataclass import IN
from dns.rdatatype import AAAA, CNAME, A

from ipamd.policy import domains
from ipamd.policy.api import Packed

MOST_RECORDS = 1000
LONGEST_CHAIN = 16
_SIZES = {A: 4, AAAA: 16}

_Labels = tuple[bytes, ...]


class _Answer(NamedTuple):
    """Each target and each address comes with its TTL."""

    question: _Labels
    aliases: dict[_Labels, tuple[_Labels, int]]
    addresses: dict[_Labels, dict[Packed, int]]


class Answered(NamedTuple):
    pattern: str
    address: Packed
    ttl: int


def addresses(wire: bytes, patterns: Container[str]) -> Iterator[Answered]:
    """The addresses at the end of the question's CNAME chain, for each name of that chain.

    Other records count for nothing. A name's TTL is the least on its way to the address.
    """
    try:
        if (answer := _parse(wire)) is None:
            return
    except (dns.exception.DNSException, ValueError):
        return
    name = answer.question
    ttls: dict[str, int] = {}  # by the patterns that the chain has matched so far
    for _ in range(LONGEST_CHAIN + 1):
        ttls |= {each: dns.ttl.MAX_TTL for each in domains.matching(name[:-1]) if each in patterns}
        if name not in answer.aliases:
            break
        name, alias_ttl = answer.aliases[name]
        ttls = {each: min(ttl, alias_ttl) for each, ttl in ttls.items()}
    else:
        return
    for address, own_ttl in answer.addresses[name].items():
        yield from (Answered(p, address, min(ttl, own_ttl)) for p, ttl in ttls.items())


def _parse(wire: bytes) -> _Answer | None:
    """None unless it is a successful answer to one question for addresses.

    It decodes only what it needs. A pod can choose the zone, and dnspython's parser for whole
    messages takes seconds for an answer that was made to be slow.
    """
    parser = dns.wire.Parser(wire)
    _, flags, questions, records, _, _ = parser.get_struct("!6H")
    is_success = (
        flags & dns.flags.QR
        and dns.opcode.from_flags(flags) == dns.opcode.QUERY
        and dns.rcode.from_flags(flags, 0) == dns.rcode.NOERROR
    )
    if not is_success or questions != 1 or not 0 < records <= MOST_RECORDS:
        return None
    answer = _Answer(_labels(parser.get_name(decompress=True)), {}, defaultdict(dict))
    if parser.get_struct("!HH") not in ((A, IN), (AAAA, IN)):
        return None
    for _ in range(records):
        name = _labels(parser.get_name(decompress=True))
        kind, network, ttl, size = parser.get_struct("!HHIH")
        ttl = ttl if ttl < 1 << 31 else 0  # RFC 2181
        with parser.restrict_to(size):
            if (kind, network) == (CNAME, IN):
                answer.aliases[name] = _labels(parser.get_name(decompress=True)), ttl
            elif (data := parser.get_remaining()) and network == IN and _SIZES.get(kind) == size:
                answer.addresses[name][data] = ttl
    return answer


def _labels(name: Name) -> _Labels:
    return tuple(label.lower() for label in name.labels)
