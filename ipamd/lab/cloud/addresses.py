"""Which addresses of a subnet are free, and which ones EC2 would choose next.

Choosing marks nothing, so a call that is refused halfway has nothing to undo.
"""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network
from random import Random

from ipamd.lab.cloud.model import ApiError

PREFIX_LENGTH = 28
IPV6_PREFIX_LENGTH = 80
_PREFIX_SIZE = 16
_NOT_ENOUGH = "The specified subnet does not have enough free {} to satisfy the request."


def no_room() -> ApiError:
    """EC2's other answer for a subnet that is full or fragmented."""
    return ApiError.invalid("There aren't sufficient free Ipv4 addresses or prefixes")


class AddressSpace:
    """The IPv4 addresses of one subnet. Single addresses are /32 blocks."""

    def __init__(self, cidr: IPv4Network, random: Random) -> None:
        self._cidr = cidr
        self._base = int(cidr.network_address)
        self._random = random
        self._taken = bytearray(cidr.num_addresses)
        # EC2 keeps the first four addresses of every subnet, and the last.
        self._taken[:4] = b"\1" * 4
        self._taken[-1] = 1
        # The subnet's CIDR reservations, each with its type: "prefix" or "explicit".
        self.reservations: dict[IPv4Network, str] = {}

    @property
    def free(self) -> int:
        """The addresses that EC2 may choose as single ones."""
        return self._taken_with(self.reservations).count(0)

    @property
    def unused(self) -> int:
        """Includes those in CIDR reservations."""
        return self._taken.count(0)

    def is_usable(self, block: IPv4Network) -> bool:
        """Whether the block lies in the subnet and clear of the reserved addresses."""
        return self._cidr[3] < block[0] and block[-1] < self._cidr[-1]

    def is_free(self, block: IPv4Network) -> bool:
        return self.is_usable(block) and 1 not in self._taken[self._span(block)]

    def take(self, block: IPv4Network) -> None:
        self._mark(self._taken, block, 1)

    def release(self, block: IPv4Network) -> None:
        self._mark(self._taken, block, 0)

    def free_prefixes(self) -> list[IPv4Network]:
        return [self._block(offset, PREFIX_LENGTH) for offset in _free_prefix_offsets(self._taken)]

    def choose_addresses(
        self, count: int, besides: Iterable[IPv4Network] = ()
    ) -> list[IPv4Network]:
        """Free addresses from all over the subnet, which is how subnets get fragmented."""
        taken = self._taken_with([*besides, *self.reservations])
        free = taken.count(0)
        if count > free:
            raise ApiError("InsufficientFreeAddressesInSubnet", _NOT_ENOUGH.format("addresses"))
        if free - count < len(taken) // 4:
            offsets = self._random.sample([at for at, bit in enumerate(taken) if not bit], count)
        else:
            # While many addresses are free, random tries are far cheaper than listing a /16.
            offsets = []
            while len(offsets) < count:
                at = self._random.randrange(len(taken))
                if not taken[at]:
                    taken[at] = 1
                    offsets.append(at)
        return [self._block(offset, 32) for offset in offsets]

    def choose_prefixes(self, count: int, besides: Iterable[IPv4Network] = ()) -> list[IPv4Network]:
        """They come from `prefix` reservations first, and never from `explicit` ones."""
        besides = [*besides, *(b for b, kind in self.reservations.items() if kind == "explicit")]
        usable = _free_prefix_offsets(self._taken_with(besides))
        if count > len(usable):
            raise ApiError("InsufficientCidrBlocks", _NOT_ENOUGH.format("cidr blocks"))
        others = _free_prefix_offsets(self._taken_with([*besides, *self.reservations]))
        reserved = sorted(set(usable) - set(others))
        offsets = self._random.sample(reserved, min(count, len(reserved)))
        offsets += self._random.sample(others, count - len(offsets))
        return [self._block(at, PREFIX_LENGTH) for at in offsets]

    def _taken_with(self, blocks: Iterable[IPv4Network]) -> bytearray:
        taken = self._taken.copy()
        for block in blocks:
            self._mark(taken, block, 1)
        return taken

    def _block(self, offset: int, length: int) -> IPv4Network:
        return IPv4Network((self._base + offset, length))

    def _span(self, block: IPv4Network) -> slice:
        start = int(block.network_address) - self._base
        return slice(start, start + (1 << (32 - block.prefixlen)))

    def _mark(self, taken: bytearray, block: IPv4Network, bit: int) -> None:
        span = self._span(block)
        taken[span] = bytes([bit]) * (span.stop - span.start)


def _free_prefix_offsets(taken: bytearray) -> list[int]:
    starts = range(0, len(taken), _PREFIX_SIZE)
    return [at for at in starts if taken.find(1, at, at + _PREFIX_SIZE) < 0]


def is_usable_ipv6(block: IPv6Network, cidr: IPv6Network) -> bool:
    return cidr[3] < block.network_address and block.broadcast_address < cidr.broadcast_address


def choose_ipv6(
    cidr: IPv6Network, held: list[IPv6Network], length: int, count: int, random: Random
) -> list[IPv6Network]:
    """Blocks of that length that overlap nothing held. A /64 is too large for a bitmap."""
    chosen: list[IPv6Network] = []
    for _ in range(min(count, 1000) * 8):
        offset = random.getrandbits(length - cidr.prefixlen) << (128 - length)
        block = IPv6Network((int(cidr.network_address) + offset, length))
        if is_usable_ipv6(block, cidr) and not any(map(block.overlaps, held + chosen)):
            chosen.append(block)
        if len(chosen) == count:
            return chosen
    raise ApiError("InsufficientCidrBlocks", _NOT_ENOUGH.format("cidr blocks"))
