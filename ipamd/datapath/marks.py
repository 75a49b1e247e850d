"""The packet marks by which netfilter tells the routing rules which ENI a packet must leave by.

The rules are in `declared`, and `nat.declared` sets the marks. Each mark includes the bits of
AWS_VPC_K8S_CNI_CONNMARK, so a mark of other software is never taken for one of ours.
"""

from typing import NamedTuple, Self

from ipamd.config.kinds import free_mark_bits

# kube-proxy sets this on the first packet of a connection that it will masquerade.
KUBE_MASQUERADE = 0x4000
LAST_ENI_NUMBER = 31


class Mark(NamedTuple):
    value: int
    mask: int

    @classmethod
    def bits(cls, bits: int) -> Self:
        return cls(bits, bits)

    def is_on(self, mark: int) -> bool:
        return mark & self.mask == self.value

    def __str__(self) -> str:
        return f"{self.value:#x}/{self.mask:#x}"


def by_primary_eni(connmark: int) -> Mark:
    """The packet goes by the main table. By default it is 0x80."""
    return Mark.bits(connmark)


def by_destination(connmark: int) -> Mark:
    """Like `by_primary_eni`, unless the destination is spared SNAT. By default it is 0xc0."""
    return Mark.bits(connmark | free_mark_bits(connmark)[6])


def by_eni(connmark: int, number: int) -> Mark:
    """The packet goes by that ENI's table. By default it is 0xa0 plus the ENI's number."""
    *digits, flag, _ = free_mark_bits(connmark)
    value = sum(bit for place, bit in enumerate(digits) if number >> place & 1)
    return Mark(connmark | flag | value, connmark | flag | sum(digits))
