"""What is learnt from DNS answers, and the limits on it."""

import struct
from ipaddress import ip_address
from random import Random

import dns.message
import dns.rcode
import dns.rrset
import pytest

from ipamd.policy import dns_answers, dns_streams, learnt
from ipamd.policy.groups import Domain
from ipamd.policy.learnt import Entry, LearntAddresses
from tests import seeds

PATTERNS = ("a.org", "*.a.org", "cdn.net")
SYN, ACK = 2, 16


def answer(question, *records, rcode=dns.rcode.NOERROR):
    message = dns.message.make_response(dns.message.make_query(question, "A"))
    message.set_rcode(rcode)
    for name, ttl, kind, value in map(str.split, records):
        message.answer.append(dns.rrset.from_text(name, int(ttl), "IN", kind, value))
    return message.to_wire()


def read(wire):
    found = dns_answers.addresses(wire, PATTERNS)
    return sorted((pattern, str(ip_address(address)), ttl) for pattern, address, ttl in found)


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("A.Org.", ["a.org"]),
        ("x.y.a.org.", ["*.a.org"]),
        ("xa.org.", []),
        ("a.org.evil.", []),
        (r"x\.a.org.", []),
    ],
)
def test_a_pattern_matches_whole_labels(name, patterns):
    assert [found[0] for found in read(answer(name, f"{name} 9 A 192.0.2.1"))] == patterns


def test_each_name_of_a_chain_gets_its_addresses_with_the_least_ttl_on_the_way():
    records = ["cdn.net. 60 AAAA 2001:db8::1", "a.org. 20 CNAME cdn.net.", "x.a.org. 9 A 192.0.2.9"]
    assert read(answer("a.org", *records)) == [
        ("a.org", "2001:db8::1", 20),
        ("cdn.net", "2001:db8::1", 60),
    ]


def test_a_loop_a_failure_and_a_query_teach_nothing():
    record = "a.org. 9 A 192.0.2.1"
    assert read(answer("a.org", "a.org. 9 CNAME cdn.net.", "cdn.net. 9 CNAME a.org.")) == []
    assert read(answer("a.org", record, rcode=dns.rcode.SERVFAIL)) == []
    assert read(b"\0\0\0" + answer("a.org", record)[3:]) == []


def test_a_damaged_answer_raises_nothing():
    whole, readable = answer("a.org", "a.org. 9 CNAME cdn.net.", "cdn.net. 9 A 192.0.2.1"), 0
    for seed in seeds.some(1000):
        random, wire = Random(seed), bytearray(whole)
        for _ in range(random.randint(1, 3)):
            wire[random.randrange(len(wire))] = random.choice([0, 1, 28, 41, 250, 255, seed % 256])
        readable += bool(read(bytes(wire[: random.choice([None, None, seed % len(wire)])])))
    assert readable > 20


def segment(sequence, data=b"", flags=ACK):
    return struct.pack("!HHI4xBB6x", 53, 4000, sequence % 2**32, 5 << 4, flags) + data


def test_tcp_gives_each_message_once_however_it_is_cut_repeated_and_reordered():
    for seed in seeds.some(100):
        random, streams, first = Random(seed), dns_streams.Streams(), 2**32 - seed % 100 - 1
        messages = [random.randbytes(random.randint(0, 60)) for _ in range(4)]
        sent = b"".join(len(each).to_bytes(2) + each for each in messages)
        streams.feed(b"r", b"p", segment(first - 1, flags=SYN | ACK))
        found, received, early = [], 0, set()
        while received < len(sent):
            start = random.randint(max(received - 20, 0), min(received + 10, len(sent) - 1))
            if start > received and (start, received) in early:
                continue  # a sender fills the gap before it repeats what comes after it
            early.add((start, received))
            data = sent[start : start + random.randint(1, 40)]
            completed = streams.feed(b"r", b"p", segment(first + start, data))
            assert (completed is None) == (start > received)
            if completed is not None:
                found, received = found + completed, max(received, start + len(data))
        assert found == messages


def test_a_segment_of_a_connection_whose_start_was_not_seen_teaches_nothing():
    assert dns_streams.Streams().feed(b"r", b"p", segment(7, b"\0\1x")) == []


def test_a_connection_goes_on_after_a_segment_has_passed_unseen():
    streams = dns_streams.Streams()
    streams.feed(b"r", b"p", segment(0, flags=SYN | ACK))
    tries = [streams.feed(b"r", b"p", segment(50, b"\0\1x")) for _ in range(5)]
    assert tries == [None, None, None, [], []]


def entries(pod, count):
    which = Domain("a.org").sets[4]
    return [Entry(which, pod, n.to_bytes(4)) for n in range(count)]


def test_a_ttl_is_kept_within_bounds_and_a_repeated_answer_changes_nothing():
    known, (brief, long) = LearntAddresses(), entries(b"p", 2)
    known.add(known.lacking([(brief, 0), (long, 2**31)], 100), 100)
    assert known.lacking([(brief, 0), (long, 600)], 101) == {}
    assert (known.expired(105), known.expired(110)) == ([], [brief])
    assert known.expired(100 + learnt.LONGEST_SECONDS + 10) == [brief, long]


def test_past_a_limit_the_pod_that_has_most_loses_its_oldest():
    known, [modest] = LearntAddresses(), entries(b"modest", 1)
    known.add({modest: 60}, 0)
    first = entries(b"p", learnt.MOST_OF_A_POD + 2)
    assert known.add(dict.fromkeys(first, 60), 0) == first[:2]
    for pod in range(learnt.MOST_OF_THE_NODE // learnt.MOST_OF_A_POD):
        known.add({entry._replace(pod=bytes([pod])): 60 for entry in first[2:]}, 0)
    assert (len(known), known.has(modest, 0)) == (learnt.MOST_OF_THE_NODE, True)
