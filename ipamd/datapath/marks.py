"""The packet marks that tell the routing rules through which ENI a packet must leave.

The routing rules are in `routing.declared`, and `nat.declared` sets the marks. Each mark includes
the bits of AWS_VPC_K8S_CNI_CONNMARK, so it cannot be confused with another program's mark.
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
    """Routes the packet with the main table. The default is 0x80."""
    return Mark.bits(connmark)


def by_destination(connmark: int) -> Mark:
    """Like `by_primary_eni`, unless the destination is excluded from SNAT. The default is 0xc0."""
    return Mark.bits(connmark | free_mark_bits(connmark)[6])


def overwritten(connmark: int) -> Mark:
    """Matches a packet whose `by_destination` mark was cleared by other software."""
    return Mark(0, by_destination(connmark).mask)


def cleared_by_upstream(connmark: int) -> Mark:
    """A `by_destination` mark after amazon-vpc-cni-k8s cleared its bits. The default is 0x40."""
    return Mark(free_mark_bits(connmark)[6], by_destination(connmark).mask)


def by_any_eni(connmark: int) -> Mark:
    """Matches `by_eni` for every ENI."""
    return Mark.bits(by_eni(connmark, 0).value)


def by_eni(connmark: int, number: int) -> Mark:
    """Routes the packet with that ENI's table. The default is 0xa0 plus the ENI's number."""
    *digits, flag, _ = free_mark_bits(connmark)
    value = sum(bit for place, bit in enumerate(digits) if number >> place & 1)
    return Mark(connmark | flag | value, connmark | flag | sum(digits))


def could_be_by_eni(mark: Mark) -> bool:
    """Whether `by_eni` can return this mark for some value of `connmark`.

    The mask must have the six lowest bits and at least one more. Only the ENI number has 0 bits.
    """
    zeros = (mark.mask & ~mark.value).bit_count()
    return mark.mask & 0x3F == 0x3F and mark.mask > 0x3F and zeros <= LAST_ENI_NUMBER.bit_length()
