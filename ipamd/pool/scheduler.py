"""Which steps are due on a node: first unfinished work, then the plan of each pool."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from ipamd.model import NODE_POOL, PREFIX_SIZE, block_size, card_of_pool, is_default_pool
from ipamd.pool.activity import Activity
from ipamd.pool.eni_states import LEAVING, EniState
from ipamd.pool.plan import plan, release_unused
from ipamd.pool.release_delay import ReleaseDelay
from ipamd.pool.state import PoolState
from ipamd.pool.steps import GROWTH, Attach, Create, Remove, SetDeleteOnTermination, Step, Unassign
from ipamd.pool.targets import Counts, Demand, shortfall
from ipamd.pool.view import LINK_LATE_SECONDS, NodeView

# An ENI whose link is not up after this long is removed. The time doubles with each such ENI.
_LINK_TIMEOUT_SECONDS = 180.0


class Scheduler:
    def __init__(self, node: PoolState) -> None:
        self.activity: defaultdict[str, Activity] = defaultdict(Activity)
        self._node = node
        # By pool; None is for the ENIs that are in none.
        self._release_delays: defaultdict[str | None, ReleaseDelay] = defaultdict(ReleaseDelay)
        self._link_timeout = _LINK_TIMEOUT_SECONDS

    def due(self, view: NodeView, wanted: Mapping[str, int], now: float) -> Iterator[Step]:
        """A generator, so that each pool's plan sees the steps that earlier pools began."""
        node, table = self._node, self._node.table
        yield from list(self._unfinished(now))
        present = {eni.pool for eni in node.inventory.enis.values()} | wanted.keys()
        present |= {table.allocations[table.holders[address]].pool for address in table.stranded}
        in_demand = {name for name, count in wanted.items() if count}
        # A free place for an ENI goes to pods that need it, before any warm target.
        names = [name for name in node.specs if name in present or is_default_pool(name)]
        for name in sorted(names, key=lambda name: (name not in in_demand, name)):
            demand = self.demand(name, wanted.get(name, 0), now)
            planned = plan(view.pool(name), demand, node.limits, node.targets_of(name))
            yield from planned.now
            if self._release_delays[name].allows(bool(planned.release), now):
                yield from planned.release
            # Free a place for the waiting pods, by removing one idle ENI of another pool.
            if (planned.needs_place and demand.wanted) and not (
                node.states.leaving() or node.cordoned or node.create_refused(name, now)
            ):
                idle = [v.eni for v in view.others(name) if v.is_idle]
                spare = [eni for eni in idle if node.pool_of(eni) not in in_demand]
                yield from (Remove(eni.id) for eni in spare[:1])
        unwanted = self._unwanted(view)
        if self._release_delays[None].allows(bool(unwanted), now):
            yield from unwanted

    def demand(self, name: str, wanted: int, now: float) -> Demand:
        throttled = now < self._node.backoff.throttled_until
        has_pods = any(entry.used for entry in self._node.table.entries_of(name))
        return self.activity[name].demand(wanted, throttled, has_pods, now)

    def begun(self, step: Step, now: float) -> None:
        node = self._node
        if isinstance(step, GROWTH):
            name = step.pool if isinstance(step, Create) else node.inventory.enis[step.eni_id].pool
            self._release_delays[name].grew(self.activity[name].last_arrival, now)
        elif isinstance(step, Remove) and self._link_timed_out(step.eni_id, now):
            self._link_timeout *= 2

    def release_throttled(self, step: Unassign | Remove, now: float) -> None:
        node = self._node
        self._release_delays[node.pool_of(node.inventory.enis[step.eni_id])].double(now)

    def times(self) -> list[float]:
        """The times at which a step may become due without any other event."""
        times = [delay.ends for delay in self._release_delays.values()]
        for since in self._node.states.unlinked_since().values():
            times += (since + LINK_LATE_SECONDS, since + self._link_timeout)
        return times

    def demand_ends(self, now: float) -> float:
        ends = (end for activity in self.activity.values() for end in activity.ends())
        return min((end for end in ends if end > now), default=math.inf)

    def plan_inputs(self, now: float) -> object:
        """A summary of what `due` depends on, while no pod waits and no step runs.

        An empty plan stays empty while this is unchanged. It is None, so that planning always runs,
        unless the node has a single pool, one kind of block, and no failures.
        """
        node, table, prefixes = self._node, self._node.table, self._node.targets.prefixes
        failing = node.backoff.refusals or node.backoff.shortages
        if failing or table.stranded or node.states.unlinked_since() or NODE_POOL not in node.specs:
            return None
        whole = fragments = taken = slots = 0
        emptied = False  # an ENI might be removed
        for entry in table.entries.values():
            if entry.pool != NODE_POOL or (entry.singles if prefixes else entry.prefixes):
                return None
            whole += len(entry.singles)
            for free in entry.prefixes.values():
                whole += len(free) == PREFIX_SIZE
                fragments += len(free) % PREFIX_SIZE
            taken += entry.used + entry.cooling
            slots += len(entry.blocks)
            if not (entry.used or entry.cooling or entry.eni.is_primary):
                emptied = True
        size, targets = block_size(prefixes), node.targets_of(NODE_POOL)
        spare, demand = whole * size + fragments, self.demand(NODE_POOL, 0, now)
        counts = Counts(spare + taken, spare, fragments, table.returning(NODE_POOL))
        short = shortfall(counts, demand, node.limits, targets)
        full = slots == node.limits.enis * node.limits.slots
        if not emptied and (short <= 0 or full):
            return node.targets, node.cordoned, bool(whole) and -short >= size
        if prefixes or table.kept:
            return None
        by_eni = [(len(e.singles), e.cooling, e.used6) for e in table.entries.values()]
        return node.targets, node.cordoned, demand, by_eni

    def _link_timed_out(self, eni_id: str, now: float) -> bool:
        return self._node.states.unlinked_since().get(eni_id, now) + self._link_timeout <= now

    def _unfinished(self, now: float) -> Iterator[Step]:
        """Steps that must follow earlier ones, also those from before a restart."""
        node, inventory = self._node, self._node.inventory
        busy, places = node.busy(), cache(lambda card: list(node.free_places(card)))
        for eni in inventory.enis.values():
            if eni.id in busy:
                continue
            entry = node.table.entries.get(eni.id)
            modifying = bool(node.running) and SetDeleteOnTermination(eni.id) in node.running
            state, ours = node.state_of(eni.id), eni.is_removable
            unused = entry and not entry.used + entry.used6
            if state in LEAVING or (ours and unused and self._link_timed_out(eni.id, now)):
                if not any(getattr(step, "eni_id", None) == eni.id for step in node.running):
                    yield Remove(eni.id)
            elif eni.attachment is None:
                if state is EniState.CREATED:
                    free = places(card_of_pool(eni.pool))
                    yield Attach(eni.id, free.pop(0)) if free else Remove(eni.id)
            elif withdrawn := eni.blocks & inventory.withdrawn:
                yield Unassign(eni.id, withdrawn)
            elif ours and not eni.attachment.deleted_on_termination and not modifying:
                yield SetDeleteOnTermination(eni.id)

    def _unwanted(self, view: NodeView) -> list[Step]:
        """Releases what matches no pool; or else the idle ENIs above the limit."""
        node = self._node
        unwanted = list(release_unused(view.attached(None)))
        unwanted += [Remove(eni.id) for eni in view.detached(None)]
        if unwanted:
            return unwanted
        for card in node.cards():
            # Others' ENIs do not count against MAX_ENI, but they can have the trunk's place.
            staying = [e for e in node.on_card(card) if node.state_of(e.id) not in LEAVING]
            keeps_place = node.eni_limit(card) < node.targets.eni_limit(node.limits, card)
            counted = sum(eni.is_managed or keeps_place for eni in staying)
            if (beyond_limit := counted - node.eni_limit(card)) > 0:
                pools = [name for name in node.specs if card_of_pool(name) == card]
                idle = [v for name in pools for v in view.attached(name) if v.is_idle]
                unwanted += [Remove(v.eni.id) for v in idle[-beyond_limit:]]
        return unwanted
