"""Every kind of policy in both dialects, against the naive evaluator, on changing clusters."""

from collections import Counter
from contextlib import closing
from ipaddress import ip_address
from random import Random

import pytest

from ipamd.datapath.policy.hooks import Options
from ipamd.datapath.policy.table import PolicyTable
from ipamd.model import Pod, Sandbox
from ipamd.policy import cluster_reading, kinds, reading
from ipamd.policy.api import PROTOCOLS, Workload
from ipamd.policy.compiler import Compiler
from ipamd.policy.explanation import Connection, explain
from ipamd.policy.index import ClusterIndex, LocalSandbox
from tests import seeds
from tests.policy import naive
from tests.policy.clusters import NODE, SLOTS
from tests.policy.table import Table
from tests.policy.tiered_clusters import SERVICES, TARGETS, TieredCluster
from tests.policy.wire import nft, on_a_node


def test_the_rules_and_the_explanation_agree_with_the_naive_evaluator_after_every_change():
    seen = Counter()
    for seed in seeds.some(80):
        cluster, table = TieredCluster(Random(seed)), Table()
        compiler = Compiler(cluster.index, ("off", "denied", "all")[seed % 3])
        for step in range(5):
            table.apply(compiler.advance())
            for connection in cluster.connections(20):
                where = seed, step, connection
                assert table.passes(*connection) == naive.passes(cluster, NODE, *connection), where
                for verdict in explain(cluster.index, question(*connection)):
                    found = verdict.allowed, set(verdict.policies) if verdict.allowed else set()
                    assert found == naive.side(cluster, verdict.direction.title(), *connection), (
                        where
                    )
                    seen[verdict.tier, verdict.allowed] += 1
                    seen["passed"] += bool(verdict.passed)
            cluster.change()
        table.apply(compiler.advance())
        fresh = Table()
        fresh.apply(Compiler(cluster.index, ("off", "denied", "all")[seed % 3]).advance())
        assert (table.sets, table.chains) == (fresh.sets, fresh.chains), seed
    assert len(seen) == 9
    assert min(seen.values()) > 50


def question(source, destination, protocol, port, dialled):
    service = dialled and (ip_address(dialled[0]), dialled[1])
    return Connection(
        ip_address(source), ip_address(destination), PROTOCOLS[protocol], port, service
    )


@on_a_node
def test_packets_pass_as_the_naive_evaluator_says_also_through_services(wire, table):
    translations = [
        f"{ip} daddr {service} meta l4proto {{ tcp, udp, sctp }} th dport {port} "
        f"dnat {ip} to {form.format(behind)}:{target};"
        for services, endpoints in SERVICES.items()
        for ip, form, service, behind in zip(
            ("ip", "ip6"), ("{}", "[{}]"), services, endpoints, strict=True
        )
        for port, target in TARGETS.items()
    ]
    hook = "type nat hook prerouting priority dstnat;"
    nft(f"table inet services {{ chain translate {{ {hook} {' '.join(translations)} }}; }}")
    verdicts = Counter()
    with closing(PolicyTable(Options(logs=True))) as logging:
        for seed in seeds.some(25):
            cluster = TieredCluster(Random(seed))
            compiler = Compiler(cluster.index, ("denied", "all")[seed % 2])
            logging.replace(compiler.advance())
            for step in range(4):
                for *connection, dialled in cluster.connections(30):
                    expected = naive.passes(cluster, NODE, *connection, dialled)
                    if dialled:
                        crosses = wire.crosses_service(*connection, dialled)
                    else:
                        crosses = wire.crosses(*connection)
                    assert crosses == expected, (seed, step, connection, dialled)
                    verdicts[connection[2], cluster.eks, bool(dialled), expected] += 1
                cluster.change()
                logging.apply(compiler.advance())
            assert logging.has_all_rules()
    assert len(verdicts) == 24


EVERYONE = {"namespaces": {}}


def open_to_p1(*specs, labels=(), kind=kinds.CLUSTER):
    """Whether `p1` reaches `p0` under these policies, and their faults."""
    index, table, faults = ClusterIndex(), Table(), []
    index.put_namespace("x", {})
    for slot in (0, 1):
        name, addresses = f"p{slot}", (ip_address(SLOTS[slot][0]).packed,)
        if labels is not None or slot:
            index.put_pod(None, Workload("x", name, name, {}, addresses, local=True))
        index.put_sandbox(
            Sandbox(name, "e"), LocalSandbox(Pod("x", name), name, addresses, (name,))
        )
    for priority, spec in enumerate(specs):
        spec = {"tier": "Admin", "priority": priority, "subject": EVERYONE} | spec
        policy = cluster_reading.policy({"metadata": {"name": str(priority)}, "spec": spec}, kind)
        index.put_policy(None, policy)
        faults += policy.faults
    table.apply(Compiler(index).advance())
    return table.passes(SLOTS[1][0], SLOTS[0][0], "TCP", 80), " ".join(faults)


def ingress(action, **rule):
    return {"ingress": [{"action": action, "from": [EVERYONE]} | rule]}


@pytest.mark.parametrize(
    "unknown",
    [
        {"from": [{}]},
        {"from": [{"serviceAccounts": {}}]},
        {"from": [{"namespaces": {"matchExpressions": [{"key": "k", "operator": "Like"}]}}]},
        {"protocols": [{"icmp": {}}]},
        {"protocols": [{"udp": {"sourcePort": {"number": 53}}}]},
        {"during": "night"},
    ],
    ids=str,
)
def test_a_rule_that_is_not_understood_fails_closed(unknown):
    assert open_to_p1(ingress("Accept"), ingress("Deny")) == (True, "")
    passes, fault = open_to_p1(ingress("Accept", **unknown), ingress("Deny"))
    assert (passes, "ingress rule 1 matches nothing" in fault) == (False, True)
    for action in ("Deny", "Pass"):
        passes, fault = open_to_p1(ingress(action, **unknown), ingress("Accept"))
        assert (passes, "ingress rule 1 denies everything" in fault) == (False, True)


@pytest.mark.parametrize("unknown", [{"subject": {"serviceAccounts": {}}}, {"tier": "Platform"}])
def test_a_policy_whose_subject_or_tier_is_not_understood_only_denies(unknown):
    for policies in ([ingress("Accept"), ingress("Deny")], [ingress("Pass"), ingress("Accept")]):
        passes, fault = open_to_p1(policies[0] | unknown, policies[1])
        assert (passes, bool(fault)) == (False, True)


def test_a_pod_whose_labels_are_unknown_gets_the_denials_of_any_policy_that_might_select_it():
    some = {"subject": {"pods": {"podSelector": {"matchLabels": {"k": "v"}}}}}
    assert open_to_p1(ingress("Deny") | some)[0]
    assert not open_to_p1(ingress("Deny") | some, labels=None)[0]
    assert not open_to_p1(ingress("Accept") | some, ingress("Deny"), labels=None)[0]


def test_a_domain_name_cannot_be_denied_or_be_malformed():
    denial = {"egress": [{"action": "Deny", "to": [{"domainNames": ["a.org"]}]}]}
    passes, fault = open_to_p1(denial)
    assert (passes, "domainNames work only with Accept" in fault) == (False, True)
    spec = {"egress": [{"to": [{"domainNames": ["a.*.org"]}]}]}
    metadata = {"namespace": "x", "name": "a"}
    policy = reading.policy({"metadata": metadata, "spec": spec}, kinds.EKS_APPLICATION)
    assert (policy.egress[0].anyone, policy.egress[0].domains) == (False, ())
    assert "'a.*.org' is not a domain name" in policy.faults[0]
