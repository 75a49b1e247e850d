"""Which address is used, cooling or free, indexed so that a pick costs the same on a full node."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from ipamd.model import (
    PREFIX_SIZE,
    V4_EGRESS,
    Address,
    Allocation,
    Block,
    Eni,
    Pod,
    Sandbox,
    is_egress,
    is_prefix,
)


@dataclass(eq=False)
class EniAddresses:
    """One ENI's addresses."""

    eni: Eni
    pool: str | None  # the one whose pods it serves, if any
    held: int = 0  # the addresses of all its blocks
    used: int = 0
    used6: int = 0
    cooling: int = 0
    blocks: frozenset[Block] = frozenset()  # the ENI's, less those that are withdrawn
    contested: set[Block] = field(default_factory=set)  # those that another ENI seems to hold too
    # Only blocks that have a free address are in these two.
    singles: dict[IPv4Address, Block] = field(default_factory=dict)
    prefixes: dict[Block, list[IPv4Address]] = field(default_factory=dict)

    @property
    def free(self) -> int:
        return len(self.singles) + sum(map(len, self.prefixes.values()))

    def whole_prefixes(self) -> tuple[Block, ...]:
        return tuple(block for block, free in self.prefixes.items() if len(free) == PREFIX_SIZE)

    def put(self, address: IPv4Address, block: Block) -> None:
        if is_prefix(block):
            self.prefixes.setdefault(block, []).append(address)
        else:
            self.singles[address] = block

    def take(self, address: IPv4Address, block: Block) -> None:
        if is_prefix(block):
            self.prefixes[block].remove(address)
            if not self.prefixes[block]:
                del self.prefixes[block]
        else:
            del self.singles[address]


class AddressTable:
    def __init__(
        self,
        allocations: Iterable[Allocation] = (),
        cooling: Mapping[Address, float] | None = None,
        kept: Mapping[Address, Pod] | None = None,
        foreign: Collection[Address] = (),
    ) -> None:
        """`foreign` are egress addresses that an earlier plugin gave to pods."""
        # While amazon-vpc-cni-k8s has a pod, the range's first address is the node's own.
        self._foreign = frozenset([*foreign, V4_EGRESS[1]])
        self.allocations = {allocation.sandbox: allocation for allocation in allocations}
        self.pods = Counter(allocation.pod for allocation in self.allocations.values())
        self.holders = {
            address: allocation.sandbox
            for allocation in self.allocations.values()
            for address in allocation.addresses
        }
        # When each may be used again.
        self.cooling = {a: until for a, until in (cooling or {}).items() if a not in self.holders}
        # A heap of the above. An entry that no longer agrees with it is dropped when it is met.
        self._ends = sorted((until, a.version, a) for a, until in self.cooling.items())
        # Cooling addresses that their last pod may come back to.
        self.kept = {
            address: pod for address, pod in (kept or {}).items() if address in self.cooling
        }
        self.entries: dict[str, EniAddresses] = {}
        # Addresses that pods have and no ENI of the node holds.
        self.stranded = {address for address in self.holders if not is_egress(address)}
        self._homes: dict[Address, tuple[EniAddresses, Block]] = {}
        self._prefixes6: set[tuple[str, IPv6Network]] = set()  # each with its ENI's ID
        self._cursors: dict[IPv4Network | IPv6Network, int] = {}

    def stock(
        self,
        enis: Iterable[Eni],
        withdrawn: Collection[Block],
        pool_of: Callable[[Eni], str | None],
    ) -> None:
        """Brings the index in line with what the ENIs hold, at the cost of what has changed."""
        before, enis = self.entries, list(enis)
        blocks = {eni.id: eni.blocks.difference(withdrawn) for eni in enis}
        prefixes6 = {(eni.id, prefix) for eni in enis for prefix in eni.prefixes6}
        for eni_id, entry in before.items():
            for block in entry.blocks - blocks.get(eni_id, frozenset()):
                self._remove_block(entry, block)
        self.entries = {eni.id: before.get(eni.id) or EniAddresses(eni, None) for eni in enis}
        for eni in enis:
            entry = self.entries[eni.id]
            if eni.blocks is not entry.eni.blocks or not entry.held:
                entry.held = sum(PREFIX_SIZE if is_prefix(block) else 1 for block in eni.blocks)
            entry.eni, entry.pool = eni, pool_of(eni)
            new = blocks[eni.id] - (entry.blocks - entry.contested)
            entry.blocks, entry.contested = blocks[eni.id], set()
            for block in sorted(new, key=lambda block: int(block.network_address)):
                self._add_block(entry, block)
        if prefixes6 != self._prefixes6:
            self._prefixes6 = prefixes6
            self._recount6()

    def entry_of(self, address: Address) -> EniAddresses | None:
        if address.version == 4:
            home = self._homes.get(address)
            return home[0] if home else None
        for entry in self.entries.values():
            if any(address in prefix for prefix in entry.eni.prefixes6):
                return entry
        return None

    def eni_of(self, address: Address) -> Eni | None:
        entry = self.entry_of(address)
        return entry.eni if entry else None

    def block_of(self, address: Address) -> Block | None:
        home = self._homes.get(address)
        return home[1] if home else None

    def entries_of(self, pool: str | None) -> list[EniAddresses]:
        return [entry for entry in self.entries.values() if entry.pool == pool]

    def next_in(self, network: IPv4Network | IPv6Network) -> Address | None:
        """For a range that is too large to index: the first free address after the last taken."""
        size = network.num_addresses - 2  # less its first and its last
        start = self._cursors.get(network, 0)
        taken: tuple[Collection[Address], ...] = (self.holders, self.cooling, self._foreign)
        for offset in range(start, start + min(size, sum(map(len, taken)) + 1)):
            address = network.network_address + 1 + offset % size
            if not any(address in addresses for addresses in taken):
                self._cursors[network] = offset % size
                return address
        return None

    def kept_for(self, pod: Pod) -> list[Address]:
        return [address for address, keeper in self.kept.items() if keeper == pod]

    def hold(self, allocation: Allocation) -> None:
        """Takes addresses that are free, or that were kept for its pod."""
        self.end_cooldown([address for address in allocation.addresses if address in self.kept])
        self.allocations[allocation.sandbox] = allocation
        self.pods[allocation.pod] += 1
        for address in allocation.addresses:
            self.holders[address] = allocation.sandbox
            self._count(address, 1)
            if isinstance(address, IPv4Address) and (home := self._homes.get(address)):
                home[0].take(address, home[1])

    def release(self, sandbox: Sandbox, until: float, keep_until: float | None = None) -> None:
        allocation = self.allocations.pop(sandbox)
        self.pods[allocation.pod] -= 1
        if self.pods[allocation.pod] <= 0:
            del self.pods[allocation.pod]
        keeper = allocation.pod if keep_until else None
        if keeper:  # what was kept for it before goes on cooling, for nobody
            self.kept = {address: pod for address, pod in self.kept.items() if pod != keeper}
        for address in allocation.addresses:
            del self.holders[address]
            self.stranded.discard(address)
            self._count(address, -1)
            self.cooling[address] = until
            if keeper and keep_until and not is_egress(address):
                self.cooling[address], self.kept[address] = max(until, keep_until), keeper
            heapq.heappush(self._ends, (self.cooling[address], address.version, address))
            if home := self._homes.get(address):
                home[0].cooling += 1

    def ripe(self, now: float) -> list[Address]:
        """Those whose cooldown is over. They go on cooling until they are thawed."""
        if self.next_ripe() > now:
            return []
        return [address for address, until in self.cooling.items() if until <= now]

    def next_ripe(self) -> float:
        ends = self._ends
        while ends and self.cooling.get(ends[0][2]) != ends[0][0]:
            heapq.heappop(ends)
        return ends[0][0] if ends else math.inf

    def end_cooldown(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            del self.cooling[address]
            self.kept.pop(address, None)
            if isinstance(address, IPv4Address) and (home := self._homes.get(address)):
                home[0].cooling -= 1
                home[0].put(address, home[1])

    def cooldowns(self, pool: str | None = None) -> list[float]:
        """When each cooling IPv4 address of a pool, or of the node, comes free; soonest first."""
        return sorted(
            until
            for address, until in self.cooling.items()
            if (home := self._homes.get(address)) and pool in (None, home[0].pool)
        )

    def _add_block(self, entry: EniAddresses, block: Block) -> None:
        for address in _addresses(block):
            if address == entry.eni.address:
                continue
            if home := self._homes.get(address):
                if home != (entry, block):
                    entry.contested.add(block)
                continue
            self._homes[address] = entry, block
            if address in self.holders:
                entry.used += 1
                self.stranded.discard(address)
            elif address in self.cooling:
                entry.cooling += 1
            else:
                entry.put(address, block)

    def _remove_block(self, entry: EniAddresses, block: Block) -> None:
        for address in _addresses(block):
            if self._homes.get(address) != (entry, block):
                continue
            del self._homes[address]
            if address in self.holders:
                entry.used -= 1
                self.stranded.add(address)
            elif address in self.cooling:
                entry.cooling -= 1
            else:
                entry.take(address, block)

    def _recount6(self) -> None:
        for entry in self.entries.values():
            entry.used6 = 0
        for address in self.holders:
            if address.version == 6 and not is_egress(address):
                if self._count(address, 1):
                    self.stranded.discard(address)
                else:
                    self.stranded.add(address)

    def _count(self, address: Address, change: int) -> bool:
        entry = self.entry_of(address)
        if entry and address.version == 4:
            entry.used += change
        elif entry:
            entry.used6 += change
        return entry is not None


def _addresses(block: Block) -> Iterable[IPv4Address]:
    return block if is_prefix(block) else (block.network_address,)


def fullest_first(entries: Iterable[EniAddresses], prefixes: bool) -> IPv4Address | None:
    """Fills the fullest prefixes and ENIs, so that whole ones can go back.

    The primary ENI counts as the fullest, since it never goes back. Blocks of the other kind than
    `prefixes` asks for are the last resort.
    """
    choices = []
    for entry in entries:
        if not (entry.singles or entry.prefixes):
            continue
        rank = (not entry.eni.is_primary, -entry.used, entry.eni.place)
        if entry.singles:
            choices.append((prefixes, 0, rank, next(iter(entry.singles))))
        if entry.prefixes:
            free = min(entry.prefixes.values(), key=len)
            choices.append((not prefixes, len(free), rank, free[0]))
    return min(choices)[-1] if choices else None
