"""Predicts a node's ENIs and addresses, by running the pool in virtual time with an ideal EC2.

Pods arrive one a second, those of all pools mixed evenly, and EC2 grants everything at once.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from itertools import count

from ipamd import model
from ipamd.model import NODE_POOL, PREFIX_SIZE, Attachment, Block, Eni, Limits, Ownership
from ipamd.pool.address_table import AddressTable
from ipamd.pool.pool import NEVER, Pool, Reply
from ipamd.pool.steps import Assign, AssignPrefix6, Attach, Create, Describe, Step
from ipamd.pool.targets import Targets

_CIDR = IPv4Network("10.0.0.0/8")
_SUBNET = model.Subnet("subnet-ideal", _CIDR)
_SUBNET6 = IPv6Network("2001:db8::/64")


@dataclass(frozen=True)
class Layout:
    """Which pools a node's pods use."""

    families: tuple[int, ...] = (4,)
    primary: bool = True  # whether pods may use the primary ENI
    extra: tuple[int, ...] = ()  # the pods of each named pool; the rest are in the node's own


_PLAIN = Layout()


@dataclass(frozen=True)
class Footprint:
    enis: int
    held: int  # IPv4 addresses for pods, used or free
    prefixes6: int = 0

    @property
    def addresses(self) -> int:
        """All that the node takes from the subnet, with each ENI's primary address."""
        return self.enis + self.held


@dataclass(frozen=True)
class Outcome:
    pods: int  # those that got an address
    rest: Footprint
    peak: Footprint  # while the pods were arriving
    pools: tuple["Outcome", ...] = ()  # each one's share, the node's own first


def simulate(limits: Limits, targets: Targets, pods: int, layout: Layout = _PLAIN) -> Outcome:
    shares = {NODE_POOL: pods - sum(layout.extra)}
    shares |= {f"pool-{n}": share for n, share in enumerate(layout.extra, 1)}
    node = _Node(limits, targets, layout, shares.keys())
    node.work()
    served = dict.fromkeys(shares, 0)
    turns = sorted((n / share, name) for name, share in shares.items() for n in range(share))
    full = set()
    for _, name in turns:
        if name in full:
            continue
        if node.add(name, model.Sandbox(f"{served[name]}-{name}", "eth0")):
            served[name] += 1
        else:
            full.add(name)
    while node.pool.wake_at != NEVER:
        node.now = node.pool.wake_at
        node.work()
    pools = tuple(Outcome(n, node.footprint(name), node.peaks[name]) for name, n in served.items())
    return Outcome(sum(served.values()), node.footprint(None), node.peaks[None], pools)


def subnet_length(each: Footprint, nodes: int, prefixes: bool) -> int:
    """The prefix length of the smallest block that is sure to hold that many nodes."""
    if prefixes:
        # Each ENI's primary address may make one /28 unusable. AWS reserves part of two more.
        needed = nodes * (each.held + each.enis * PREFIX_SIZE) + 2 * PREFIX_SIZE
    else:
        needed = nodes * each.addresses + _CIDR.num_addresses - _SUBNET.capacity
    return min(32 - (needed - 1).bit_length(), 28)


class _Node:
    def __init__(
        self, limits: Limits, targets: Targets, layout: Layout, names: Collection[str]
    ) -> None:
        self.now = 0.0
        spec = model.PoolSpec((_SUBNET,), families=layout.families, primary=False)
        specs = dict.fromkeys(names, spec) | {NODE_POOL: replace(spec, primary=layout.primary)}
        self.pool = Pool(specs, limits, targets, AddressTable(), model.Confirmed(), self.now)
        self.peaks: dict[str | None, Footprint] = dict.fromkeys((None, *names), Footprint(0, 0))
        self._starts = count(int(_SUBNET.gateway) - 1 + PREFIX_SIZE, PREFIX_SIZE)
        self._prefixes6 = _SUBNET6.subnets(new_prefix=80)
        attachment = Attachment("primary", model.PRIMARY_PLACE, deleted_on_termination=True)
        self._primary = self._eni(frozenset(), Ownership.ADOPTED, attachment)

    def footprint(self, name: str | None) -> Footprint:
        """One pool's, or with None the whole node's."""
        enis = [eni for eni in self.pool.managed() if name in (None, self.pool.pool_of(eni))]
        held = sum(block.num_addresses for eni in enis for block in eni.blocks)
        trunks = self.pool.targets.trunk and self.pool.limits.trunk and name in (None, NODE_POOL)
        return Footprint(len(enis) + trunks, held, sum(len(eni.prefixes6) for eni in enis))

    def add(self, name: str, sandbox: model.Sandbox) -> bool:
        self.now += 1
        self.pool.arrive(name, self.now)
        if self.pool.pick(name) is None:
            self.work(waiting=name)
        if (addresses := self.pool.pick(name)) is None:
            self.work()
            return False
        second = addresses[1] if addresses[1:] else None
        allocation = model.Allocation(sandbox, addresses[0], veth="", second=second, pool=name)
        self.pool.table.hold(allocation)
        self.work()
        return True

    def work(self, waiting: str | None = None) -> None:
        """Runs steps until none is due. `waiting` is the pool of a pod that has no address."""
        pool = self.pool
        wanted = {} if waiting is None else {waiting: 1}
        while steps := pool.next_steps(self.now, wanted, self.now if wanted else None):
            for step in steps:
                pool.succeeded(step, self._reply(step), self.now)
            pool.set_linked([eni.id for eni in pool.managed()], self.now)
            for name, peak in self.peaks.items():
                self.peaks[name] = max(peak, self.footprint(name), key=lambda each: each.addresses)

    def _reply(self, step: Step) -> Reply:
        match step:
            case Describe():
                return list(self.pool.inventory.enis.values()) or [self._primary]
            case Assign(_, number, prefixes):
                return self._blocks(number, prefixes)
            case AssignPrefix6():
                return next(self._prefixes6)
            case Create(_, number, prefixes):
                eni = self._eni(self._blocks(number, prefixes), Ownership.CREATED, None)
                return replace(eni, subnet=step.subnet, groups=step.groups, pool=step.pool)
            case Attach(eni_id, place):
                return Attachment(eni_id, place)
            case _:
                return None

    def _blocks(self, number: int, prefixes: bool) -> frozenset[Block]:
        length = 28 if prefixes else 32
        return frozenset(IPv4Network((next(self._starts), length)) for _ in range(number))

    def _eni(
        self, blocks: frozenset[Block], ownership: Ownership, attachment: Attachment | None
    ) -> Eni:
        address = IPv4Address(next(self._starts))
        return Eni(f"eni-{address}", "", _SUBNET, address, blocks, ownership, attachment)
