"""The compiled rules against a naive evaluator, on random clusters that keep changing."""

from collections import Counter
from ipaddress import ip_address
from random import Random

import pytest

from ipamd.policy.api import PROTOCOLS
from ipamd.policy.compiler import Compiler
from ipamd.policy.explanation import Connection, explain
from tests.policy import naive
from tests.policy.clusters import NODE, RandomCluster
from tests.policy.table import Table


def histories(seeds, steps):
    for seed in seeds:
        cluster, table = RandomCluster(Random(seed)), Table()
        compiler = Compiler(cluster.directory)
        for step in range(steps):
            table.apply(compiler.advance())
            assert not compiler.advance()
            yield (seed, step), cluster, table
            cluster.change()


@pytest.mark.parametrize("first", [0, 1000])
def test_the_compiled_rules_agree_with_the_naive_evaluator_after_every_change(first):
    verdicts = Counter()
    for where, cluster, table in histories(range(first, first + 100), 8):
        for connection in cluster.connections(30):
            expected = naive.passes(cluster, NODE, *connection)
            assert table.passes(*connection) == expected, (where, connection)
            verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) > verdicts.total() / 4


def test_changes_add_up_to_what_a_fresh_start_would_make():
    for seed in range(60):
        cluster, changed, fresh = RandomCluster(Random(seed)), Table(), Table()
        compiler = Compiler(cluster.directory)
        for _ in range(25):
            cluster.change()
            changed.apply(compiler.advance())
        fresh.apply(Compiler(cluster.directory).advance())
        assert (changed.sets, changed.chains) == (fresh.sets, fresh.chains), seed


def test_an_explanation_names_the_policies_that_the_naive_evaluator_finds():
    named = 0
    for where, cluster, _ in histories(range(60), 4):
        for source, destination, protocol, port in cluster.connections(20):
            asked = Connection(
                ip_address(source), ip_address(destination), PROTOCOLS[protocol], port
            )
            rulings = {ruling.direction: ruling for ruling in explain(cluster.directory, asked)}
            for direction in ("Egress", "Ingress"):
                ruling, found = rulings.get(direction.lower()), (True, set())
                if ruling:
                    found = ruling.allowed, set(ruling.policies) if ruling.allowed else set()
                expected = naive.side(cluster, direction, source, destination, protocol, port)
                assert found == expected, (where, asked)
                named += bool(expected[1])
    assert named > 300
