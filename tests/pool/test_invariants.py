"""Random pods, time, replies, lost replies, restarts and outside changes, against the invariants.

The checks at the moment of handing out and of releasing are in `World`.
"""

import math
from collections import Counter
from dataclasses import replace

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ipamd.model import NODE_POOL, Limits, Pod
from ipamd.pool import shortage
from ipamd.pool.address_table import AddressTable
from ipamd.pool.backoff import backoff_key
from ipamd.pool.eni_states import LEAVING, TRANSITIONS, EniState
from ipamd.pool.steps import Attach, Describe, Reclaim, Remove, Unassign
from ipamd.pool.targets import Sizing, Targets
from tests import seeds
from tests.pool.world import DENIED, LOST, STICKY_SECONDS, THROTTLED, World

TARGETS = st.builds(
    lambda how, prefixes, most: Targets(
        Sizing.PREFIXES if how[0] is Sizing.ENIS and prefixes else how[0], *how[1:], prefixes, most
    ),
    st.one_of(
        st.just((Sizing.DEMAND, 0, 0)),
        st.tuples(st.just(Sizing.ENIS), st.integers(0, 2), st.just(0)),
        st.tuples(st.just(Sizing.ADDRESSES), st.integers(1, 5), st.integers(0, 8)),
    ),
    st.booleans(),
    st.sampled_from([0, 0, 2]),
)
INDEX = st.integers(0, 50)
STAYING = set(EniState) - {EniState.ABSENT, *LEAVING}
LISTED = {
    (source, each)
    for sources, target in TRANSITIONS.values()
    for source in sources
    for each in ([target] if target else STAYING)
}


def one_of(items, index):
    items = list(items)
    return items[index % len(items)]


def summary(table):
    entries = table.entries.values()
    counts = [(s.pool, s.held, s.used, s.used6, s.cooling, s.free, s.singles) for s in entries]
    return counts, table.stranded, table.pods


class PoolUnderFaults(RuleBasedStateMachine):
    world = None

    @initialize(
        sizing=TARGETS,
        limits=st.builds(Limits, st.integers(1, 4), st.integers(2, 6), st.just(True)),
        length=st.sampled_from([25, 26, 28]),
        families=st.sampled_from([(4,), (4,), (4, 6), (6,)]),
    )
    def launch(self, sizing, limits, length, families):
        self.world = World(sizing, limits, f"10.0.0.0/{length}", families)

    @rule(count=st.integers(1, 6), pool=st.sampled_from([NODE_POOL, NODE_POOL, "red", "blue"]))
    def pods_arrive(self, count, pool):
        self.world.add(count, pool)

    @rule(
        name=st.sampled_from(["db-0", "db-1"]),
        pool=st.sampled_from([NODE_POOL, NODE_POOL, "red"]),
        replacing=st.booleans(),
    )
    def a_sticky_pod_arrives(self, name, pool, replacing):
        pod, world = Pod("default", name), self.world
        for sandbox in [s for s, each in world.pods.items() if each.pod == pod and replacing]:
            world.delete(sandbox)
        world.add_sticky(pod, pool)

    @precondition(lambda self: self.world.pods)
    @rule(index=INDEX, count=st.integers(1, 6))
    def pods_leave(self, index, count):
        for _ in range(min(count, len(self.world.pods))):
            self.world.delete(one_of(self.world.pods, index))

    @rule(seconds=st.sampled_from([0.3, 2, 11, 21, 31, 100]))
    def time_passes(self, seconds):
        # A call does not stay on its way for ever: EC2 refuses a request that is too old.
        for call in [call for call in self.world.calls if call.orphan and seconds > 2]:
            self.world.answer(call)
        self.world.now += seconds
        self.world.turn()

    @precondition(lambda self: self.world.calls)
    @rule(index=INDEX)
    def a_call_takes_effect(self, index):
        self.world.apply(one_of(self.world.calls, index))

    @precondition(lambda self: self.world.calls)
    @rule(index=INDEX, failure=st.sampled_from([None, None, LOST, THROTTLED, DENIED]))
    def a_call_is_answered(self, index, failure):
        self.world.answer(one_of(self.world.calls, index), failure)

    @rule()
    def all_calls_are_answered(self):
        self.world.answer_all()

    @rule(sizing=st.none() | TARGETS)
    def the_daemon_restarts(self, sizing):
        # Calls from before the restart take effect before the new daemon is up.
        self.world.restart(sizing)
        for call in [call for call in self.world.calls if call.orphan]:
            self.world.apply(call)

    @precondition(lambda self: self.world.cloud.assigned())
    @rule(index=INDEX, how=st.sampled_from(["unassign", "keep", "detach", "delete"]))
    def somebody_else_changes_an_eni(self, index, how):
        cloud = self.world.cloud
        eni = one_of((e for e in cloud.enis.values() if e.blocks and e.attachment), index)
        taken = eni.blocks | eni.prefixes6
        if how in ("unassign", "keep") or eni.is_primary:
            taken = {one_of(sorted(eni.blocks), index)}
            cloud.enis[eni.id] = replace(eni, blocks=eni.blocks - taken)
        elif how == "detach":
            cloud.enis[eni.id] = replace(eni, attachment=None)
        else:
            del cloud.enis[eni.id]
        self.world.taken_from_outside |= taken
        cloud.others |= (
            {address for block in taken for address in block} if how == "keep" else set()
        )
        self.world.pool.resync_at(self.world.now + 5)  # as the metadata watch would
        self.world.turn()

    @rule(show=st.booleans())
    def links_come_or_go(self, show):
        self.world.links_come_up = show
        self.world.turn()

    @invariant()
    def only_listed_transitions_happen(self):
        if self.world:
            assert self.world.transitions <= LISTED

    @invariant()
    def each_state_agrees_with_ec2_and_the_kernel(self):
        if not (world := self.world):
            return
        pool = world.pool
        assert set(pool.states) == pool.inventory.enis.keys()
        for eni in pool.inventory.enis.values():
            if not eni.attachment:
                expected = {EniState.CREATED, EniState.DETACHED}
            elif eni.id in world.linked:
                expected = {EniState.READY}
            elif eni.id in world.ever_linked:
                expected = {EniState.LINK_LOST}
            else:
                expected = {EniState.WAITING_FOR_LINK}
            assert pool.states.ignoring_removal(eni.id) in expected
            if Remove(eni.id) in pool.running:
                expected = LEAVING
            assert pool.state_of(eni.id) in {*expected, EniState.MUST_REMOVE}

    @invariant()
    def the_counts_add_up(self):
        if self.world:
            table = self.world.pool.table
            assert len(table.holders) == sum(len(pod.addresses) for pod in self.world.pods.values())
            used = sum(entry.used + entry.used6 for entry in table.entries.values())
            assert used + len(table.stranded) == len(table.holders)

    @invariant()
    def the_index_is_what_it_would_be_if_made_afresh(self):
        if self.world:
            pool, table = self.world.pool, self.world.pool.table
            fresh = AddressTable(table.allocations.values(), table.cooling, table.kept)
            fresh.update(
                [s.eni for s in table.entries.values()], pool.inventory.withdrawn, pool.pool_of
            )
            assert summary(table) == summary(fresh)
            assert table.next_cooldown_end() == min(table.cooling.values(), default=math.inf)

    @invariant()
    def a_plan_that_was_skipped_had_nothing_to_do(self):
        if self.world and not self.world.calls:
            self.world.pool.configure(NODE_POOL, self.world.specs[NODE_POOL], self.world.now)
            assert self.world.next_steps() == []

    def teardown(self):
        if not (world := self.world):
            return
        world.links_come_up = True
        world.answer_all()
        world.pool.resync_at(world.now + 5)
        world.turn()
        world.wait(STICKY_SECONDS + 60)
        assert not world.waiting
        world.wait(2000)
        pool, cloud = world.pool, world.cloud
        assert world.transitions <= LISTED
        assert pool.inventory.enis == cloud.enis
        assert all(eni.attachment.deleted_on_termination for eni in cloud.enis.values())
        assert not pool.inventory.withdrawn
        one_pool = all(pod.pool == NODE_POOL for pod in world.pods.values())
        if one_pool and len(world.pods) < shortage.capacity(pool) and not pool.targets.prefixes:
            # One that somebody else had for a while is asked for again only if a slot is free.
            given_up = {about[0] for kind, about in pool.backoff.refusals if kind is Reclaim}
            assert pool.table.stranded.intersection(cloud.free()) <= given_up

        # At rest it changes nothing. Only a need that EC2 cannot meet is tried again now and then.
        before, calls = dict(cloud.enis), len(world.history)
        world.wait(1500)
        assert cloud.enis == before
        if not (pool.backoff.shortages or pool.table.stranded):
            assert world.history[calls:] == []
        retries = Counter(
            backoff_key(step) for step in world.history[calls:] if not isinstance(step, Describe)
        )
        assert not any(
            isinstance(step, Attach | Remove | Unassign) for step in world.history[calls:]
        )
        assert max(retries.values(), default=0) < 25


TestPoolUnderFaults = PoolUnderFaults.TestCase
TestPoolUnderFaults.settings = settings(
    max_examples=seeds.scaled(150),
    stateful_step_count=40,
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
