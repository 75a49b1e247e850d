"""Builds the input of `plan` for each pool, from the node's state and its running steps."""

from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from ipamd.model import PREFIX_SIZE, Block, Eni, PoolSpec, Subnet, block_size, card_of_pool
from ipamd.pool.address_table import EniAddresses
from ipamd.pool.backoff import BackoffKey, Failure
from ipamd.pool.eni_states import EniState
from ipamd.pool.plan import EniView, PoolView
from ipamd.pool.state import PoolState
from ipamd.pool.steps import (
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Reclaim,
    SetDeleteOnTermination,
    Unassign,
)

# If an ENI's link is not up after this long, its addresses stop counting as spare.
LINK_LATE_SECONDS = 10.0


class NodeView:
    def __init__(
        self,
        node: PoolState,
        now: float,
        in_backoff: Mapping[BackoffKey, Failure],
        ceilings: Mapping[tuple[str, bool], int],
    ) -> None:
        self._node, self._now, self._ceilings = node, now, ceilings
        self._lasting = {key for key, failure in in_backoff.items() if not failure.error.transient}
        self._in_backoff = in_backoff

    def pool(self, name: str) -> PoolView:
        node, enis, slots = self._node, self._node.inventory.enis, self._node.limits.slots
        spec, attached = node.specs[name], self.attached(name)
        arriving = [eni for eni in self._arriving() if node.pool_of(eni) == name]
        creates = [s for s in node.running if isinstance(s, Create) and s.pool == name]
        changes = [
            step
            for step in node.running
            if isinstance(step, Assign | AssignPrefix6) and enis[step.eni_id].pool == name
        ]
        ordered: list[Assign | Create] = [step for step in changes if isinstance(step, Assign)]
        ordered += creates
        subnets = {s.id for s in spec.subnets} | {v.eni.subnet.id for v in attached}
        shortages = {key: s for key, s in node.backoff.shortages.items() if key[0] in subnets}
        stranded, stranded6 = self._stranded(name, arriving)
        card = card_of_pool(name)
        unclaimed = {e.id for e in self._arriving() if card_of_pool(e.pool) == card} - node.busy()
        missing: list[Block | IPv6Network] = [*stranded, *stranded6]
        lost = {
            b
            for b in missing
            if (s := node.backoff.refusals.get((Reclaim, b))) and not s.error.transient
        }
        cordoned = node.cordoned and not (stranded or stranded6)
        # Replace one ENI whose link is late. If the second is late too, a third would not help.
        late = len(self._late_links())
        return PoolView(
            name=name,
            spec=spec,
            attached=tuple(attached),
            places=() if cordoned else node.free_places(card)[len(unclaimed) :],
            may_attach=(Attach, card or None) not in self._lasting and late < 2,
            detached=tuple(self.detached(name)),
            cooling=node.table.returning(name),
            pending=sum(step.count * block_size(step.prefixes) for step in ordered)
            + sum(block.num_addresses for eni in arriving for block in eni.blocks),
            pending_room=sum(slots - step.count for step in creates)
            + sum(slots - len(eni.blocks) for eni in arriving),
            growing=bool(creates or changes or arriving),
            pending6=any(isinstance(step, AssignPrefix6) for step in changes),
            stranded=stranded,
            lost=frozenset(lost),
            stranded6={
                prefix: self._subnet_of_prefix6(prefix, spec, attached) for prefix in stranded6
            },
            ceilings=self._ceilings,
            refusing=frozenset(node.create_refusals(name)),
            lacks_prefixes=any(prefixes and not s.most for (_, prefixes), s in shortages.items()),
            can_refill=all(prefixes for _, prefixes in shortages)
            and not any(kind is Assign for kind, _ in node.backoff.refusals),
        )

    def attached(self, name: str | None) -> list[EniView]:
        late, busy = self._late_links(), self._node.busy()
        return [
            self._eni_view(entry, entry.eni.id in busy)
            for entry in self._node.table.entries_of(name)
            if entry.eni.id not in late
        ]

    def others(self, name: str) -> list[EniView]:
        """The other ENIs of this pool's network card. Those that are in no pool come first."""
        names = {entry.pool for entry in self._node.table.entries.values()} - {name, None}
        views = (v for other in (None, *sorted(names, key=str)) for v in self.attached(other))
        return [v for v in views if v.eni.place.card == card_of_pool(name)]

    def detached(self, name: str | None) -> list[Eni]:
        node, arriving = self._node, self._arriving()
        return [e for e in node.detached() if node.pool_of(e) == name and e not in arriving]

    def _arriving(self) -> list[Eni]:
        """The ENIs that are being attached, or will be next."""
        node, busy = self._node, self._node.busy()
        return [
            e for e in node.detached() if e.id in busy or node.state_of(e.id) is EniState.CREATED
        ]

    def _late_links(self) -> set[str]:
        unlinked = self._node.states.unlinked_since()
        return {id for id, since in unlinked.items() if since + LINK_LATE_SECONDS <= self._now}

    def _eni_view(self, entry: EniAddresses, busy: bool) -> EniView:
        node, eni = self._node, entry.eni
        withdrawn = len(eni.blocks & node.inventory.withdrawn)
        filling = sum(
            step.count if isinstance(step, Assign) else 1
            for step in node.running
            if isinstance(step, Assign | Reclaim) and step.eni_id == eni.id
        )
        other_calls = any(
            isinstance(s, SetDeleteOnTermination | AssignPrefix6) and s.eni_id == eni.id
            for s in node.running
        )
        unassign_refused = (Unassign, eni.id) in self._lasting
        stuck = (Assign, eni.id) in self._lasting or (unassign_refused and withdrawn)
        whole = entry.whole_prefixes()
        return EniView(
            eni=eni,
            taken=entry.used + entry.cooling,
            singles=tuple(entry.singles.values()),
            prefixes=whole,
            fragments=entry.free - len(entry.singles) - len(whole) * PREFIX_SIZE,
            room=0 if stuck else max(node.limits.slots - len(eni.blocks) + withdrawn - filling, 0),
            busy=busy or bool(withdrawn),
            unassign_refused=unassign_refused,
            throttled=(Assign, eni.id) in self._in_backoff
            and node.backoff.favours_create(eni.id, self._now),
            pinned=bool(entry.used6)
            or other_calls
            or any(address in prefix for prefix in eni.prefixes6 for address in node.table.kept),
        )

    def _subnet_of_prefix6(
        self, prefix: IPv6Network, spec: PoolSpec, attached: list[EniView]
    ) -> Subnet:
        """A daemon that never saw the prefix on an ENI tries each subnet in turn."""
        if known := self._node.former_subnets.get(prefix):
            return known
        block = prefix.supernet(new_prefix=64)
        for eni in self._node.inventory.enis.values():
            if any(other.subnet_of(block) for other in eni.prefixes6):
                return eni.subnet
        subnets = list(dict.fromkeys(v.eni.subnet for v in attached)) or spec.subnets
        refusal = self._node.backoff.refusals.get((Reclaim, prefix))
        return subnets[(refusal.failures if refusal else 0) % len(subnets)]

    def _stranded(
        self, name: str, arriving: list[Eni]
    ) -> tuple[tuple[Block, ...], tuple[IPv6Network, ...]]:
        """The blocks to reclaim for the pool's pods, except those in progress or in backoff."""
        node, table = self._node, self._node.table
        if not table.stranded:
            return (), ()
        in_progress: list[IPv4Network | IPv6Network] = [
            *(step.block for step in node.running if isinstance(step, Reclaim)),
            *(block for eni in arriving for block in eni.blocks),
            *(prefix for eni in arriving for prefix in eni.prefixes6),
        ]
        # An ENI that became unmanaged while pods used it still carries their traffic.
        attached = [eni for eni in node.inventory.enis.values() if eni.attachment]
        blocks, prefixes6 = set(), set()
        for address in table.stranded:
            if table.allocations[table.holders[address]].pool != name:
                continue
            if any(address in block for block in in_progress) or any(
                e.holds(address) for e in attached
            ):
                continue
            if isinstance(address, IPv4Address):
                blocks.add(node.former_blocks.get(address) or IPv4Network(address))
            else:
                prefixes6.add(IPv6Network((address, 80), strict=False))
        return (
            tuple(sorted(b for b in blocks if (Reclaim, b) not in self._lasting)),
            tuple(sorted(p for p in prefixes6 if (Reclaim, p) not in self._lasting)),
        )
