"""The pool in virtual time comes to rest where amazon-vpc-cni-k8s does, and sizes a subnet."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipamd import config
from ipamd.model import Limits
from ipamd.pool.simulation import Footprint, Layout, simulate, subnet_length
from ipamd.pool.targets import Sizing, Targets
from tests.pool.world import T3_SMALL

PREFIXES = "ENABLE_PREFIX_DELEGATION=true"


@pytest.mark.parametrize(
    ("settings", "pods", "enis", "held"),
    [
        ("WARM_ENI_TARGET=1", (0, 5, 9), (1, 3, 3), (3, 9, 9)),
        ("WARM_IP_TARGET=1 MINIMUM_IP_TARGET=1", (0, 5, 9), (1, 2, 3), (1, 6, 9)),
        ("WARM_IP_TARGET=2 MINIMUM_IP_TARGET=5", (0, 5, 9), (2, 3, 3), (5, 7, 9)),
        (
            f"{PREFIXES} WARM_PREFIX_TARGET=1",
            (0, 5, 16, 17, 58),
            (1, 1, 1, 1, 2),
            (16, 32, 32, 48, 80),
        ),
        (
            f"{PREFIXES} WARM_IP_TARGET=1 MINIMUM_IP_TARGET=1",
            (0, 5, 17, 58),
            (1, 1, 1, 2),
            (16, 16, 32, 64),
        ),
    ],
)
def test_a_t3_small_settles_as_under_the_plugin_it_replaces(settings, pods, enis, held):
    targets = Targets.of(config.load(dict(word.split("=") for word in settings.split())))
    assert [simulate(T3_SMALL, targets, n).rest for n in pods] == list(map(Footprint, enis, held))


def test_by_demand_a_node_holds_more_while_it_fills():
    outcome = simulate(Limits(4, 15, True), Targets(), 20)
    assert 22 <= outcome.rest.held <= 25 < outcome.peak.held


@given(
    limits=st.builds(Limits, st.integers(1, 4), st.integers(2, 6), st.just(True)),
    sizing=st.sampled_from(Sizing),
    warm=st.integers(0, 3),
    minimum=st.integers(0, 20),
    prefixes=st.booleans(),
    max_enis=st.integers(0, 3),
    pods=st.integers(0, 40),
)
def test_every_pod_that_fits_is_served(limits, sizing, warm, minimum, prefixes, max_enis, pods):
    prefixes = {Sizing.PREFIXES: True, Sizing.ENIS: False}.get(sizing, prefixes)
    targets = Targets(sizing, warm, minimum, prefixes, max_enis)
    room = targets.eni_limit(limits) * limits.slots * (16 if prefixes else 1)
    outcome = simulate(limits, targets, pods)
    assert min(pods, room) == outcome.pods <= outcome.rest.held <= room


@pytest.mark.parametrize(
    ("each", "nodes", "prefixes", "length"),
    [
        (Footprint(1, 0), 1, False, 28),
        (Footprint(1, 0), 251, False, 24),
        (Footprint(1, 0), 252, False, 23),
        (Footprint(1, 16), 7, True, 24),
        (Footprint(1, 16), 8, True, 23),
        (Footprint(3, 27), 5000, False, 14),
    ],
)
def test_the_subnet_allows_for_what_ec2_keeps_and_for_unusable_prefixes(
    each, nodes, prefixes, length
):
    assert subnet_length(each, nodes, prefixes) == length


@pytest.mark.parametrize(
    ("layout", "pools", "node"),
    [
        (Layout((6,)), [(1, 0, 1)], (1, 0, 1)),
        (Layout((6,), primary=False), [(1, 0, 1)], (2, 0, 1)),
        (Layout((6,), extra=(2,)), [(1, 0, 1), (1, 0, 1)], (2, 0, 2)),
        (Layout((4, 6)), [(2, 5, 1)], (2, 5, 1)),
        (Layout(primary=False), [(2, 5, 0)], (3, 5, 0)),
    ],
)
def test_each_pool_has_its_own_enis_and_one_ipv6_prefix(layout, pools, node):
    outcome = simulate(T3_SMALL, Targets(Sizing.ADDRESSES, warm=1), 4, layout)
    assert [pool.rest for pool in outcome.pools] == [Footprint(*each) for each in pools]
    assert (outcome.pods, outcome.rest) == (4, Footprint(*node))


def test_a_pool_with_one_pod_takes_a_whole_eni_from_the_others():
    outcome = simulate(T3_SMALL, Targets(Sizing.ENIS, warm=2), 9, Layout(extra=(1,)))
    assert [(pool.pods, pool.rest.enis) for pool in outcome.pools] == [(6, 2), (1, 1)]


@given(
    slots=st.integers(1, 5),
    full_enis=st.integers(1, 3),
    extra_pools=st.integers(0, 3),
    primary=st.booleans(),
    families=st.sampled_from([(4,), (6,), (4, 6)]),
    sizing=st.sampled_from([Sizing.DEMAND, Sizing.ADDRESSES, Sizing.ENIS]),
    warm=st.integers(0, 3),
    data=st.data(),
)
def test_what_max_pods_promises_fits_however_it_is_split(
    slots, full_enis, extra_pools, primary, families, sizing, warm, data
):
    limits = Limits(full_enis + extra_pools + (not primary), slots + 1, True)
    pods = full_enis * slots
    extra = []
    for _ in range(extra_pools):
        extra.append(data.draw(st.integers(0, pods - sum(extra))))
    layout = Layout(families, primary, tuple(extra))
    assert simulate(limits, Targets(sizing, warm), pods, layout).pods == pods
