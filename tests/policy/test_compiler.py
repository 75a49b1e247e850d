"""The compiled rules against a naive evaluator, on random clusters that keep changing."""

import weakref
from collections import Counter
from ipaddress import ip_address
from random import Random

import pytest

from ipamd.errors import KernelError
from ipamd.model import Pod, Sandbox
from ipamd.policy import reading
from ipamd.policy.api import PROTOCOLS, Workload
from ipamd.policy.compiler import Compiler
from ipamd.policy.explanation import Connection, explain
from ipamd.policy.index import ClusterIndex, LocalSandbox
from tests import seeds
from tests.policy import naive
from tests.policy.clusters import NODE, RandomCluster
from tests.policy.table import Table


def histories(chosen, steps):
    for seed in chosen:
        cluster, table = RandomCluster(Random(seed)), Table()
        compiler = Compiler(cluster.index)
        for step in range(steps):
            table.apply(compiler.advance())
            assert not compiler.advance()
            yield (seed, step), cluster, table
            cluster.change()


def test_the_compiled_rules_agree_with_the_naive_evaluator_after_every_change():
    verdicts = Counter()
    for where, cluster, table in histories(seeds.some(200), 8):
        for connection in cluster.connections(30):
            expected = naive.passes(cluster, NODE, *connection)
            assert table.passes(*connection) == expected, (where, connection)
            verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) > verdicts.total() / 4


def test_changes_add_up_to_what_a_fresh_start_would_make():
    for seed in seeds.some(60):
        cluster, changed, fresh = RandomCluster(Random(seed)), Table(), Table()
        compiler = Compiler(cluster.index)
        for _ in range(25):
            cluster.change()
            changed.apply(compiler.advance())
        fresh.apply(Compiler(cluster.index).advance())
        assert (changed.sets, changed.chains) == (fresh.sets, fresh.chains), seed


def test_a_table_that_is_written_anew_keeps_the_rules_of_pods_whose_new_peers_are_not_listed():
    waited = 0
    for seed in seeds.some(60):
        cluster, kept, anew, listed = RandomCluster(Random(seed)), Table(), Table(), [True]
        compiler = Compiler(cluster.index, is_loaded=lambda _, listed=listed: listed[0])
        kept.apply(compiler.advance())
        listed[0] = False
        for _ in range(5):
            cluster.change()
            kept.apply(compiler.advance())
        waited += bool(compiler.waiting)
        anew.apply(Compiler(cluster.index, "off", lambda _: False, previous=compiler).advance())
        for connection in cluster.connections(30):
            assert anew.passes(*connection) == kept.passes(*connection), (seed, connection)
    assert waited > 5


def test_an_explanation_names_the_policies_that_the_naive_evaluator_finds():
    named = 0
    for where, cluster, _ in histories(seeds.some(60), 4):
        for source, destination, protocol, port in cluster.connections(20):
            asked = Connection(
                ip_address(source), ip_address(destination), PROTOCOLS[protocol], port
            )
            verdicts = {verdict.direction: verdict for verdict in explain(cluster.index, asked)}
            for direction in ("Egress", "Ingress"):
                verdict, found = verdicts.get(direction.lower()), (True, set())
                if verdict:
                    found = verdict.allowed, set(verdict.policies) if verdict.allowed else set()
                expected = naive.side(cluster, direction, source, destination, protocol, port)
                assert found == expected, (where, asked)
                named += bool(expected[1])
    assert named > 300


def node_with_a_pod():
    index, address = ClusterIndex(), ip_address("10.0.0.1").packed
    index.put_sandbox(Sandbox("c", "eth0"), LocalSandbox(Pod("x", "p"), "u", (address,), ("v",)))
    return index, Compiler(index)


def rule_for_each(addresses):
    rules = [{"to": [{"ipBlock": {"cidr": f"{a}/32"}}], "ports": [{"port": 1}]} for a in addresses]
    spec = {"policyTypes": ["Egress"], "egress": rules}
    return reading.policy({"metadata": {"namespace": "x", "name": "a"}, "spec": spec})


def test_a_policy_that_is_rewritten_leaves_nothing_of_its_revisions_in_memory():
    (index, compiler), policy, networks = node_with_a_pod(), None, []
    for number in range(3):
        index.put_policy(policy, policy := rule_for_each([f"192.0.2.{number}"]))
        networks.append(weakref.ref(policy.egress[0].blocks[0].cidr))
        assert compiler.advance().new_sets
    assert [each() is not None for each in networks] == [False, False, True]


def test_a_rule_for_each_cidr_makes_one_lookup_of_them_all():
    (index, compiler), table = node_with_a_pod(), Table()
    index.put_policy(None, rule_for_each(f"192.0.2.{n}" for n in range(0, 200, 2)))
    table.apply(change := compiler.advance())
    assert len(change.new_sets) == 1
    assert max(len(chain.rules) for chain in change.new_chains) < 5
    passing = [n for n in range(256) if table.passes("10.0.0.1", f"192.0.2.{n}", "TCP", 1)]
    assert passing == list(range(0, 200, 2))


def test_sets_past_their_ceiling_are_refused_and_members_that_have_gone_do_not_count():
    index, _ = node_with_a_pod()
    spec = {"ingress": [{"from": [{"podSelector": {}}]}]}
    index.put_policy(
        None, reading.policy({"metadata": {"namespace": "x", "name": "a"}, "spec": spec})
    )
    compiler, last = Compiler(index, most_members=20), None
    pods = [Workload("x", str(n), str(n), {}, (n.to_bytes(4),)) for n in range(60)]
    for pod in pods[:30]:
        index.put_pod(last, last := pod)
        compiler.advance()
    for pod in pods[30:]:
        index.put_pod(None, pod)
    with pytest.raises(KernelError, match="more than 20 members, so the last rules stay"):
        compiler.advance()
