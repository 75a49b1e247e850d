"""Egress by domain name: reads a pod's DNS answers, and admits their addresses before it gets them.

It is imported only once a rule of a local pod has a domain name.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping

from ipamd import metrics
from ipamd.agent.wakeup import now
from ipamd.datapath.policy.packets import Packet, QueuedPackets
from ipamd.datapath.policy.table import PolicyTable
from ipamd.errors import KernelError
from ipamd.policy import dns_answers
from ipamd.policy.api import PROTOCOLS, Packed, family_of
from ipamd.policy.compiler import Compiler
from ipamd.policy.dns_streams import Streams
from ipamd.policy.groups import Domain
from ipamd.policy.index import ClusterIndex
from ipamd.policy.learnt import Entry, LearntAddresses
from ipamd.policy.ruleset import Change, Set

log = logging.getLogger(__name__)

_UDP_HEADER = 8
_PRUNE_SECONDS = 10.0
# Reading one pod's answers may take this share of a core. A burst may use 10 s of that at once.
_SHARE_OF_A_CORE, _BURST_SECONDS = 0.2, 10.0


class DomainNames:
    def __init__(self, index: ClusterIndex, table: PolicyTable, is_in_place: bool) -> None:
        """Raises KernelError if the kernel cannot queue packets."""
        self.learnt = LearntAddresses()
        self._index, self._table = index, table
        self._streams = Streams()
        # The domain names of each pod, as the kernel has them.
        self._domains: dict[Packed, Mapping[str, Domain]] = {}
        # If the veths at an address change, another pod has that address now.
        self._veths: dict[Packed, tuple[str, ...]] = {}
        self._paid_at: dict[Packed, float] = {}  # when each pod's CPU budget is full again
        self._pruned_at = now()
        self._queue = QueuedPackets()
        try:
            table.queue_answers(is_in_place)
        except KernelError:
            self._queue.close()
            raise
        asyncio.get_running_loop().add_reader(self._queue.fileno(), self._read)

    def adopt(self, sets: Iterable[Set]) -> None:
        """Reads what an earlier daemon has learnt."""
        for which in sets:
            for key, seconds in self._table.lifetimes(which).items():
                pod, address = key[: len(key) // 2], key[len(key) // 2 :]
                if veths := self._veths_at(pod):
                    self._veths[pod] = veths
                    self.learnt.add({Entry(which, pod, address): seconds}, now())

    def amend(self, change: Change, is_whole: bool) -> None:
        """Adds learnt addresses to the change: all for a new table, else the ones to remove."""
        learnt = self.learnt
        if is_whole:
            gone = {entry.domain for entry in learnt.all()}.difference(change.new_sets)
        else:
            gone = {which for which in change.old_sets if which.kind == "expiring"}
        if gone:
            learnt.remove([entry for entry in learnt.all() if entry.domain in gone])
        for pod in learnt.pods():
            if self._veths_at(pod) != self._veths.get(pod):
                learnt.remove(stale := learnt.of_pod(pod))
                for entry in () if is_whole else stale:
                    change.removed[entry.domain].append(entry.key)
        for entry, seconds in learnt.lifetimes(now()).items() if is_whole else ():
            change.expiring[entry.domain][entry.key] = seconds

    def follow(self, compiler: Compiler) -> None:
        """Call this after each change that the kernel has taken."""
        self._domains = compiler.domains()
        self._paid_at = {pod: at for pod, at in self._paid_at.items() if at > now()}
        self._veths = {pod: self._veths_at(pod) for pod in (*self._domains, *self.learnt.pods())}

    def patterns(self, pod: Packed, address: Packed) -> list[str]:
        """The domain patterns for which DNS has given the pod this address."""
        return [
            pattern
            for pattern, domain in self._domains.get(pod, {}).items()
            if self.learnt.has(Entry(domain.sets[family_of(address)], pod, address), now())
        ]

    def _read(self) -> None:
        """One packet for each turn of the event loop, so that a flood of answers delays no ADD."""
        for packet_id, packet in self._queue.read():
            answers: list[bytes] | None = []
            try:
                if packet and packet.protocol == PROTOCOLS["TCP"]:
                    answers = self._streams.feed(packet.source, packet.destination, packet.segment)
                elif packet:
                    answers = [packet.segment[_UDP_HEADER:]]
                if packet and answers:
                    self._learn_within_budget(packet, answers)
            finally:
                self._queue.release(packet_id, accept=answers is not None)

    def _learn_within_budget(self, packet: Packet, answers: list[bytes]) -> None:
        pod, began = packet.destination, time.thread_time()
        if (paid_at := max(self._paid_at.get(pod, 0), now())) < now() + _BURST_SECONDS:
            self._learn(packet, answers)
            self._paid_at[pod] = paid_at + (time.thread_time() - began) / _SHARE_OF_A_CORE

    def _learn(self, packet: Packet, answers: list[bytes]) -> None:
        domains = self._domains.get(packet.destination, {})
        # A pod may ask over one family for the addresses of the other.
        own = self._index.addresses_of_pod_at(packet.destination)
        answered = [
            (Entry(domains[pattern].sets[family_of(pod)], pod, address), ttl)
            for answer in answers
            for pattern, address, ttl in dns_answers.addresses(answer, domains)
            for pod in own
            if len(pod) == len(address)
        ]
        if lacking := self.learnt.lacking(answered, now()):
            self._admit(lacking)

    def _admit(self, lifetimes: dict[Entry, float]) -> None:
        learnt, change = self.learnt, Change()
        if now() > self._pruned_at + _PRUNE_SECONDS:
            learnt.remove(learnt.expired(now()))
            self._pruned_at = now()
        evicted = learnt.add(lifetimes, now())
        added = {entry: seconds for entry, seconds in lifetimes.items() if learnt.has(entry, now())}
        for entry in evicted:
            change.removed[entry.domain].append(entry.key)
        for entry, seconds in added.items():
            change.expiring[entry.domain][entry.key] = seconds
        try:
            try:
                self._table.apply(change)
            except KernelError:  # a key can expire in the middle of the transaction
                self._table.apply(change)
        except KernelError as error:
            learnt.remove(added)
            metrics.ERRORS.labels("policy").inc()
            log.debug("the addresses of a DNS answer were not admitted: %s", error.cause)

    def _veths_at(self, address: Packed) -> tuple[str, ...]:
        found = self._index.endpoints.get(address)
        return found.veths if found else ()
