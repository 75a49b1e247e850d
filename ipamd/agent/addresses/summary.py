"""A frozen copy of the node's addresses and ENIs, for `ipamctl`, metrics and introspection."""

from ipaddress import IPv4Address
from typing import NamedTuple

from ipamd.model import NODE_POOL, Allocation, Block, Eni, Limits, Pod
from ipamd.pool import shortage
from ipamd.pool.eni_states import EniState
from ipamd.pool.pool import Pool


class AddressSummary(NamedTuple):
    address: IPv4Address
    allocation: Allocation | None
    cooling_until: float | None
    kept_for: Pod | None
    leaving: bool  # it is being given back to EC2


class EniSummary(NamedTuple):
    eni: Eni
    state: EniState
    serves_pods: bool  # if not, the fields below are empty
    pool: str | None
    used: int
    used6: int
    warm: int
    cooling: int
    blocks: dict[Block, list[AddressSummary]]


class Summary(NamedTuple):
    enis: list[EniSummary]  # those that are attached
    limits: Limits
    capacity: int  # the most pods that the node's own pool could have
    room: int  # how many more it could have now
    assigned: int  # addresses of pods, in both families, but not those on branch ENIs
    stranded: int  # those of them that no ENI holds

    @property
    def serving(self) -> list[EniSummary]:
        return [each for each in self.enis if each.serves_pods]


def summarize(pool: Pool) -> Summary:
    enis = [_eni(pool, eni) for eni in pool.inventory.enis.values() if eni.attachment]
    enis.sort(key=lambda each: each.eni.place)
    table, capacity = pool.table, shortage.capacity(pool)
    own = [each for each in enis if each.pool == NODE_POOL]
    used = max(sum(each.used for each in own), sum(each.used6 for each in own))
    room = max(capacity - used, 0) if NODE_POOL in pool.specs else 0
    on_branches = sum(len(each.addresses) for each in table.allocations.values() if each.branch)
    assigned = len(table.holders) - on_branches
    return Summary(enis, pool.limits, capacity, room, assigned, len(table.stranded))


def _eni(pool: Pool, eni: Eni) -> EniSummary:
    state = pool.state_of(eni.id)
    if (entry := pool.table.entries.get(eni.id)) is None:
        return EniSummary(eni, state, False, None, 0, 0, 0, 0, {})
    blocks = {block: [_address(pool, each) for each in block] for block in sorted(eni.blocks)}
    return EniSummary(
        eni, state, True, entry.pool, entry.used, entry.used6, entry.free, entry.cooling, blocks
    )


def _address(pool: Pool, address: IPv4Address) -> AddressSummary:
    table = pool.table
    sandbox = table.holders.get(address)
    return AddressSummary(
        address,
        table.allocations[sandbox] if sandbox else None,
        table.cooling.get(address),
        table.kept.get(address),
        leaving=table.eni_of(address) is None,
    )
