"""Which address is used, cooling or free, indexed so that a pick costs the same on a full node."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from ipamd import model
from ipamd.model import Address, Allocation, Block, Eni, Pod, Sandbox, is_egress, is_prefix


@dataclass(eq=False)
class EniAddresses:
    """One ENI's addresses."""

    eni: Eni
    pool: str | None  # None if it matches no pool
    held: int = 0  # the addresses of all its blocks
    used: int = 0
    used6: int = 0
    cooling: int = 0
    blocks: frozenset[Block] = frozenset()  # the ENI's, less those that are withdrawn
    duplicated: set[Block] = field(default_factory=set)  # blocks that another ENI lists too
    # Only blocks that have a free address are in these two.
    singles: dict[IPv4Address, Block] = field(default_factory=dict)
    prefixes: dict[Block, list[IPv4Address]] = field(default_factory=dict)

    @property
    def free(self) -> int:
        return len(self.singles) + sum(map(len, self.prefixes.values()))

    def whole_prefixes(self) -> tuple[Block, ...]:
        return tuple(
            block for block, free in self.prefixes.items() if len(free) == model.PREFIX_SIZE
        )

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
        self._foreign = frozenset([*foreign, model.V4_EGRESS[1]])
        self.allocations = {allocation.sandbox: allocation for allocation in allocations}
        self.pods = Counter(allocation.pod for allocation in self.allocations.values())
        self.holders = {
            address: allocation.sandbox
            for allocation in self.allocations.values()
            for address in allocation.addresses
        }
        # When the cooldown of each address ends.
        self.cooling = {a: until for a, until in (cooling or {}).items() if a not in self.holders}
        # The same times as a heap. An outdated item is dropped when it reaches the top.
        self._ends = sorted((until, a.version, a) for a, until in self.cooling.items())
        # Cooling addresses that are reserved for the sticky pod that last had them.
        self.kept = {
            address: pod for address, pod in (kept or {}).items() if address in self.cooling
        }
        self.entries: dict[str, EniAddresses] = {}
        # Addresses that pods have and no ENI of the node holds.
        self.stranded = set(filter(self._needs_eni, self.holders))
        self._locations: dict[Address, tuple[EniAddresses, Block]] = {}
        self._prefixes6: set[tuple[str, IPv6Network]] = set()  # each with its ENI's ID
        self._cursors: dict[IPv4Network | IPv6Network, int] = {}

    def update(
        self,
        enis: Iterable[Eni],
        withdrawn: Collection[Block],
        pool_of: Callable[[Eni], str | None],
    ) -> None:
        """Updates the index to what the ENIs hold. Only blocks that changed are indexed again."""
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
                entry.held = sum(
                    model.PREFIX_SIZE if is_prefix(block) else 1 for block in eni.blocks
                )
            entry.eni, entry.pool = eni, pool_of(eni)
            new = blocks[eni.id] - (entry.blocks - entry.duplicated)
            entry.blocks, entry.duplicated = blocks[eni.id], set()
            for block in sorted(new, key=lambda block: int(block.network_address)):
                self._add_block(entry, block)
        if prefixes6 != self._prefixes6:
            self._prefixes6 = prefixes6
            self._recount6()

    def entry_of(self, address: Address) -> EniAddresses | None:
        if address.version == 4:
            found = self._locations.get(address)
            return found[0] if found else None
        for entry in self.entries.values():
            if any(address in prefix for prefix in entry.eni.prefixes6):
                return entry
        return None

    def eni_of(self, address: Address) -> Eni | None:
        entry = self.entry_of(address)
        return entry.eni if entry else None

    def block_of(self, address: Address) -> Block | None:
        found = self._locations.get(address)
        return found[1] if found else None

    def entries_of(self, pool: str | None) -> list[EniAddresses]:
        return [entry for entry in self.entries.values() if entry.pool == pool]

    def next_in(self, network: IPv4Network | IPv6Network) -> Address | None:
        """For a range that is too large to index: the first free address after the last taken."""
        size = network.num_addresses - 2  # without its first and last address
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
        """Takes addresses that are free, that were kept for its pod, or that its branch has."""
        self.end_cooldown([address for address in allocation.addresses if address in self.cooling])
        self.allocations[allocation.sandbox] = allocation
        self.pods[allocation.pod] += 1
        for address in allocation.addresses:
            self.holders[address] = allocation.sandbox
            self._count(address, 1)
            if isinstance(address, IPv4Address) and (found := self._locations.get(address)):
                found[0].take(address, found[1])

    def amend(self, allocation: Allocation) -> None:
        """For the same sandbox and addresses."""
        self._uncount(self.allocations[allocation.sandbox].pod)
        self.allocations[allocation.sandbox] = allocation
        self.pods[allocation.pod] += 1
        if allocation.branch:
            self.stranded.difference_update(allocation.addresses)

    def _uncount(self, pod: Pod | None) -> None:
        self.pods[pod] -= 1
        if self.pods[pod] <= 0:
            del self.pods[pod]

    def release(self, sandbox: Sandbox, until: float, keep_until: float | None = None) -> None:
        allocation = self.allocations.pop(sandbox)
        self._uncount(allocation.pod)
        keeper = allocation.pod if keep_until else None
        if keeper:  # the pod's earlier addresses go on cooling, but are no longer reserved
            self.kept = {address: pod for address, pod in self.kept.items() if pod != keeper}
        for address in allocation.addresses:
            del self.holders[address]
            self.stranded.discard(address)
            self._count(address, -1)
            self.cooling[address] = until
            if keeper and keep_until and not is_egress(address):
                self.cooling[address], self.kept[address] = max(until, keep_until), keeper
            heapq.heappush(self._ends, (self.cooling[address], address.version, address))
            if found := self._locations.get(address):
                found[0].cooling += 1

    def cooled_down(self, now: float) -> list[Address]:
        """Addresses whose cooldown is over. They are not free until `end_cooldown` is called."""
        if self.next_cooldown_end() > now:
            return []
        return [address for address, until in self.cooling.items() if until <= now]

    def next_cooldown_end(self) -> float:
        ends = self._ends
        while ends and self.cooling.get(ends[0][2]) != ends[0][0]:
            heapq.heappop(ends)
        return ends[0][0] if ends else math.inf

    def end_cooldown(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            del self.cooling[address]
            self.kept.pop(address, None)
            if isinstance(address, IPv4Address) and (found := self._locations.get(address)):
                found[0].cooling -= 1
                found[0].put(address, found[1])

    def cooldowns(self, pool: str | None = None) -> list[float]:
        """When each cooling IPv4 address of a pool, or of the node, comes free; soonest first."""
        return sorted(
            until
            for address, until in self.cooling.items()
            if (found := self._locations.get(address)) and pool in (None, found[0].pool)
        )

    def returning(self, pool: str) -> int:
        """Counts a pool's cooling IPv4 addresses, without those kept for sticky pods."""
        kept = (found[0] for found in map(self._locations.get, self.kept) if found)
        cooling = sum(entry.cooling for entry in self.entries_of(pool))
        return cooling - sum(entry.pool == pool for entry in kept)

    def _add_block(self, entry: EniAddresses, block: Block) -> None:
        for address in _addresses(block):
            if address == entry.eni.address:
                continue
            if found := self._locations.get(address):
                if found != (entry, block):
                    entry.duplicated.add(block)
                continue
            self._locations[address] = entry, block
            if address in self.holders:
                entry.used += 1
                self.stranded.discard(address)
            elif address in self.cooling:
                entry.cooling += 1
            else:
                entry.put(address, block)

    def _remove_block(self, entry: EniAddresses, block: Block) -> None:
        for address in _addresses(block):
            if self._locations.get(address) != (entry, block):
                continue
            del self._locations[address]
            if address in self.holders:
                entry.used -= 1
                self.stranded.update(filter(self._needs_eni, [address]))
            elif address in self.cooling:
                entry.cooling -= 1
            else:
                entry.take(address, block)

    def _recount6(self) -> None:
        for entry in self.entries.values():
            entry.used6 = 0
        for address in self.holders:
            if address.version == 6 and self._needs_eni(address):
                if self._count(address, 1):
                    self.stranded.discard(address)
                else:
                    self.stranded.add(address)

    def _needs_eni(self, address: Address) -> bool:
        """Whether one of the node's own ENIs must hold this address of a pod."""
        return not (is_egress(address) or self.allocations[self.holders[address]].branch)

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
    """Picks from the fullest prefix and ENI, so that others empty and can be released.

    The primary ENI comes first, since it is never released. Single addresses come last in prefix
    mode, and prefixes come last otherwise.
    """
    choices = []
    for entry in entries:
        if not (entry.singles or entry.prefixes):
            continue
        place = entry.eni.place
        rank = (place != model.PRIMARY_PLACE, -entry.used, place)
        if entry.singles:
            choices.append((prefixes, 0, rank, next(iter(entry.singles))))
        if entry.prefixes:
            free = min(entry.prefixes.values(), key=len)
            choices.append((not prefixes, len(free), rank, free[0]))
    return min(choices)[-1] if choices else None
