"""The packet marks by which netfilter tells the routing rules which ENI a packet must leave by.

The routing rules are in `routing.declared`, and `nat.declared` sets the marks. Each mark includes
the bits of AWS_VPC_K8S_CNI_CONNMARK, so a mark of other software is never taken for one of ours.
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


def overwritten(connmark: int) -> Mark:
    """Other software has replaced the whole of a `by_destination` mark."""
    return Mark(0, by_destination(connmark).mask)


def cleared_by_upstream(connmark: int) -> Mark:
    """amazon-vpc-cni-k8s has taken its own bits off a `by_destination` mark. By default 0x40."""
    return Mark(free_mark_bits(connmark)[6], by_destination(connmark).mask)


def by_any_eni(connmark: int) -> Mark:
    """Matches `by_eni` for every ENI."""
    return Mark.bits(by_eni(connmark, 0).value)


def by_eni(connmark: int, number: int) -> Mark:
    """The packet goes by that ENI's table. By default it is 0xa0 plus the ENI's number."""
    *digits, flag, _ = free_mark_bits(connmark)
    value = sum(bit for place, bit in enumerate(digits) if number >> place & 1)
    return Mark(connmark | flag | value, connmark | flag | sum(digits))


def could_be_by_eni(mark: Mark) -> bool:
    """Whether `by_eni` could give it under some connmark.

    Its mask has the six lowest bits and at least one more. Only the ENI's number may have zeros.
    """
    zeros = (mark.mask & ~mark.value).bit_count()
    return mark.mask & 0x3F == 0x3F and mark.mask > 0x3F and zeros <= LAST_ENI_NUMBER.bit_length()
