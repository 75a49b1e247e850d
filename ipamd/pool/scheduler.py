"""Which steps are due on a node: what earlier ones left undone, then each pool's plan in turn."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ipamd.model import NODE_POOL, PREFIX_SIZE
from ipamd.pool.backoff import HoldDown
from ipamd.pool.eni_states import LEAVING, EniState
from ipamd.pool.plan import plan, retire
from ipamd.pool.steps import GROWTH, Attach, Create, Remove, SetDeleteOnTermination, Step, Unassign
from ipamd.pool.targets import Arrivals, Demand, Tally, shortfall
from ipamd.pool.view import LINK_LATE_SECONDS, Holdings, View

# An ENI whose link has not shown by then is given back. The time doubles with each such ENI.
_LINK_LOST_SECONDS = 180.0


class Scheduler:
    def __init__(self, node: Holdings) -> None:
        self.arrivals: defaultdict[str, Arrivals] = defaultdict(Arrivals)
        self._node = node
        # By pool; None is for the ENIs that are in none.
        self._hold_downs: defaultdict[str | None, HoldDown] = defaultdict(HoldDown)
        self._link_patience = _LINK_LOST_SECONDS

    def due(self, view: View, wanted: Mapping[str, int], now: float) -> Iterator[Step]:
        """Lazy, so that each pool plans with what those before it have begun."""
        node, table = self._node, self._node.table
        yield from list(self._unfinished(now))
        present = {eni.pool for eni in node.inventory.enis.values()} | wanted.keys()
        present |= {table.allocations[table.holders[address]].pool for address in table.stranded}
        in_demand = {name for name, count in wanted.items() if count}
        # A free place for an ENI goes to pods that need it, before any warm target.
        for name in sorted(
            node.specs.keys() & {NODE_POOL, *present}, key=lambda n: (n not in in_demand, n)
        ):
            demand = self.demand(name, wanted.get(name, 0), now)
            planned = plan(view.stock(name), demand, node.limits, node.targets_of(name))
            yield from planned.now
            if self._hold_downs[name].allows(bool(planned.release), now):
                yield from planned.release
            if (planned.starved and demand.wanted) and not (
                node.states.leaving() or node.cordoned or node.futile(name, now)
            ):
                idle = [
                    h
                    for h in view.others(name)
                    if h.is_idle and node.pool_of(h.eni) not in in_demand
                ]
                yield from (Remove(h.eni.id) for h in idle[:1])
        unwanted = self._unwanted(view)
        if self._hold_downs[None].allows(bool(unwanted), now):
            yield from unwanted

    def demand(self, name: str, wanted: int, now: float) -> Demand:
        return Demand(wanted, self.arrivals[name].recent(now), now < self._node.backoff.calm_at)

    def begun(self, step: Step, now: float) -> None:
        node = self._node
        if isinstance(step, GROWTH):
            name = step.pool if isinstance(step, Create) else node.inventory.enis[step.eni_id].pool
            self._hold_downs[name].grew(self.arrivals[name].last, now)
        elif isinstance(step, Remove) and self._link_is_lost(step.eni_id, now):
            self._link_patience *= 2

    def times(self) -> list[float]:
        """When something may be due, though nothing else has happened."""
        times = [hold_down.ends for hold_down in self._hold_downs.values()]
        for since in self._node.states.unlinked_since().values():
            times += (since + LINK_LATE_SECONDS, since + self._link_patience)
        return times

    def demand_fades(self, now: float) -> float:
        ends = [arrivals.ends for arrivals in self.arrivals.values() if arrivals.ends > now]
        return min(ends, default=math.inf)

    def gist(self, now: float) -> object:
        """All that `due` reads of pods and settings, while nothing is wanted or under way.

        It is None but for the usual node: one pool, with blocks of one kind, that is in order.
        """
        node, table, prefixes = self._node, self._node.table, self._node.targets.prefixes
        failing = node.backoff.refusals or node.backoff.shortages
        if failing or table.stranded or node.states.unlinked_since() or NODE_POOL not in node.specs:
            return None
        whole = scraps = taken = slots = 0
        emptied = False  # an ENI might go back
        for entry in table.entries.values():
            if entry.pool != NODE_POOL or (entry.singles if prefixes else entry.prefixes):
                return None
            whole += len(entry.singles)
            for free in entry.prefixes.values():
                whole += len(free) == PREFIX_SIZE
                scraps += len(free) % PREFIX_SIZE
            taken += entry.used + entry.cooling
            slots += len(entry.blocks)
            if not (entry.used or entry.cooling or entry.eni.is_primary):
                emptied = True
        size, targets = PREFIX_SIZE if prefixes else 1, node.targets_of(NODE_POOL)
        spare, demand = whole * size + scraps, self.demand(NODE_POOL, 0, now)
        short = shortfall(Tally(spare + taken, spare, scraps), demand, node.limits, targets)
        full = slots == node.limits.enis * node.limits.slots
        if not emptied and (short <= 0 or full):
            return node.targets, node.cordoned, bool(whole) and -short >= size
        if prefixes or table.kept:
            return None
        entries = table.entries.values()
        return node.targets, node.cordoned, demand, [(len(s.singles), s.used6) for s in entries]

    def _link_is_lost(self, eni_id: str, now: float) -> bool:
        return self._node.states.unlinked_since().get(eni_id, now) + self._link_patience <= now

    def _unfinished(self, now: float) -> Iterator[Step]:
        """What an earlier step, perhaps an earlier daemon's, has left to do."""
        node, inventory = self._node, self._node.inventory
        busy, places = node.busy(), list(node.free_places())
        for eni in inventory.enis.values():
            if eni.id in busy:
                continue
            entry = node.table.entries.get(eni.id)
            binding = bool(node.running) and SetDeleteOnTermination(eni.id) in node.running
            state, ours = node.state_of(eni.id), eni.is_removable
            unused = entry and not entry.used + entry.used6
            if state in LEAVING or (ours and unused and self._link_is_lost(eni.id, now)):
                if not binding:
                    yield Remove(eni.id)
            elif eni.attachment is None:
                if state is EniState.CREATED:
                    yield Attach(eni.id, places.pop(0)) if places else Remove(eni.id)
            elif withdrawn := eni.blocks & inventory.withdrawn:
                yield Unassign(eni.id, withdrawn)
            elif ours and not eni.attachment.deleted_on_termination and not binding:
                yield SetDeleteOnTermination(eni.id)

    def _unwanted(self, view: View) -> list[Step]:
        """What suits no pool; or else the idle ENIs above MAX_ENI."""
        node = self._node
        unwanted = [*retire(view.holdings(None)), *(Remove(eni.id) for eni in view.loose(None))]
        attached = len(node.managed()) - len(node.states.leaving())
        if (beyond_limit := attached - node.targets.eni_limit(node.limits)) > 0 and not unwanted:
            idle = [h for name in node.specs for h in view.holdings(name) if h.is_idle]
            return [Remove(h.eni.id) for h in idle[-beyond_limit:]]
        return unwanted
