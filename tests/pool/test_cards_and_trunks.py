"""Where the pool attaches ENIs, on nodes with several network cards or with a trunk."""

from collections import Counter
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from ipamd import model
from ipamd.model import Attachment, Eni, Limits, Ownership, Place, PoolSpec, Sandbox, Subnet
from ipamd.pool import shortage, steps
from ipamd.pool.address_table import AddressTable
from ipamd.pool.pool import Pool
from ipamd.pool.targets import Sizing, Targets

SUBNET = Subnet("subnet-0", IPv4Network("10.0.0.0/16"))


class Node:
    """Answers each step at once, and checks it as EC2 would."""

    def __init__(self, limits, targets):
        self.now, self._numbers = 0.0, count(10)
        self.pool = Pool({}, limits, targets, AddressTable(), model.Confirmed(), self.now)
        self.pool.configure(model.NODE_POOL, PoolSpec((SUBNET,)), self.now)
        self._primary = self._eni(Ownership.ADOPTED, Attachment("a", Place(0, 0), True))
        self.work()

    def work(self, wanted=None):
        while due := self.pool.next_steps(self.now, wanted, self.now if wanted else None):
            for step in due:
                self.pool.succeeded(step, self._reply(step), self.now)
            self.pool.set_linked([eni.id for eni in self.pool.managed()], self.now)

    def fill(self, name):
        """Adds pods until the pool has no address. Returns the card of each."""
        cards = []
        while self.work({name: 1}) or (picked := self.pool.pick(name)):
            sandbox = Sandbox(f"c{next(self._numbers)}", "eth0")
            self.pool.table.hold(model.Allocation(sandbox, picked[0], "v", pool=name))
            cards.append(self.pool.table.eni_of(picked[0]).place.card)
        return cards

    def _reply(self, step):
        match step:
            case steps.Describe():
                return list(self.pool.inventory.enis.values()) or [self._primary]
            case steps.Assign():
                return self._blocks(step.count)
            case steps.Create():
                eni = self._eni(Ownership.CREATED, None)
                return replace(eni, blocks=self._blocks(step.count), pool=step.pool)
            case steps.Attach(eni_id, place):
                on_card = [eni.place for eni in self.pool.on_card(place.card)]
                assert place not in on_card
                assert len(on_card) < self.pool.limits.enis_on(place.card)
                return Attachment(eni_id, place)

    def _blocks(self, number):
        return frozenset(IPv4Network(SUBNET.cidr[next(self._numbers)]) for _ in range(number))

    def _eni(self, ownership, attachment):
        address = IPv4Address(SUBNET.cidr[next(self._numbers)])
        return Eni(f"eni-{address}", "", SUBNET, address, frozenset(), ownership, attachment)


@given(
    st.lists(st.integers(2, 4), min_size=1, max_size=4),
    st.integers(2, 4),
    st.sampled_from([Sizing.DEMAND, Sizing.ENIS]),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_each_card_fills_to_its_own_limit_less_a_place_for_a_trunk(enis, size, sizing, trunk, rng):
    limits = Limits(enis[0], size, True, tuple(enis[1:]), trunk=True)
    node = Node(limits, Targets(sizing, 1, trunk=trunk, all_cards=True))
    assert all(node.pool.pick(model.pool_of_card(card)) for card in range(len(enis)))
    for card in rng.sample(range(len(enis)), len(enis)):
        name, most = model.pool_of_card(card), (enis[card] - (trunk and not card)) * (size - 1)
        assert shortage.capacity(node.pool, name) == most
        assert Counter(node.fill(name)) == {card: most}
        refusal = shortage.reason_to_fail(
            node.pool, "t", 0, node.now, node.now + 60, node.now, name
        )
        assert (f"for network card {card}" in refusal.cause) == bool(card)
        assert ("for a trunk" in refusal.cause) == (trunk and not card)


def test_an_idle_eni_is_removed_to_make_a_place_for_a_trunk():
    node = Node(Limits(3, 4, True, trunk=True), Targets(Sizing.ENIS, 3))
    assert len(node.pool.on_card(0)) == 3
    node.pool.targets = replace(node.pool.targets, trunk=True)
    for _ in range(20):
        node.work()
        node.now += 10
    assert len(node.pool.on_card(0)) == 2
