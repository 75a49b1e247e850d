"""The compiled rules in a real kernel, with real packets."""

import select
import socket
import subprocess
from collections import Counter
from ipaddress import IPv4Address, ip_address
from random import Random

import pytest

from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.datapath.policy import eks_agent, presence
from ipamd.errors import KernelError
from ipamd.model import Pod, Sandbox
from ipamd.policy import reading
from ipamd.policy.api import Workload
from ipamd.policy.compiler import Compiler
from ipamd.policy.index import ClusterIndex, LocalSandbox
from ipamd.policy.ruleset import VETHS, Change, veth_key
from tests import seeds
from tests.nodes import eventually
from tests.policy import naive
from tests.policy.clusters import NODE, OUTSIDE, PROTOCOLS, SLOTS, RandomCluster
from tests.policy.wire import NODE_ADDRESSES, nft, on_a_node

FAMILIES = pytest.mark.parametrize("family", [0, 1], ids=["IPv4", "IPv6"])


def drops(table):
    return {reason: count.packets for reason, count in table.counters().items()}


def listen(table):
    """A monitor, and a function that gives what its listener was told since the last call."""
    monitor, told = TableMonitor(), []
    monitor.watch([presence.POLICY], table.port, lambda changed: told.append(changed))

    def heard():
        monitor.read()
        return [told.pop() for _ in list(told)]

    return monitor, heard


def enforce(table, **spec):
    """Pods `p0` to `p2` are here and `p4` elsewhere, each labelled with its name. It selects p0."""
    index = ClusterIndex()
    index.put_namespace("x", {})
    for slot in (0, 1, 2, 4):
        name, addresses = f"p{slot}", tuple(ip_address(a).packed for a in SLOTS[slot])
        pod = Workload("x", name, name, {"name": name}, addresses, local=slot < 4)
        index.put_pod(None, pod)
        if pod.local:
            local = LocalSandbox(Pod("x", name), name, addresses, (f"pod{slot}",))
            index.put_sandbox(Sandbox(name, "eth0"), local)
    spec["podSelector"] = {"matchLabels": {"name": "p0"}}
    index.put_policy(
        None, reading.policy({"metadata": {"namespace": "x", "name": "only"}, "spec": spec})
    )
    compiler = Compiler(index)
    table.replace(compiler.advance())
    return index, compiler


@on_a_node
def test_packets_pass_as_the_naive_evaluator_says_on_random_clusters(wire, table):
    verdicts = Counter()
    for seed in seeds.some(40):
        cluster = RandomCluster(Random(seed))
        compiler = Compiler(cluster.index)
        table.replace(compiler.advance())
        for step in range(8):
            for connection in cluster.connections(30):
                expected = naive.passes(cluster, NODE, *connection)
                assert wire.crosses(*connection) == expected, (seed, step, connection)
                assert not expected or wire.reply_crosses(*connection), (seed, step, connection)
                verdicts[connection[2], ":" in connection[0], expected] += 1
            cluster.change()
            table.apply(compiler.advance())
        assert table.has_all_rules()
    assert len(verdicts) == 12
    assert min(verdicts.values()) > 300
    dropped = sum(count for key, count in verdicts.items() if not key[2])
    assert sum(drops(table).values()) == dropped


@FAMILIES
@on_a_node
def test_a_forged_source_is_dropped_even_on_a_connection_that_is_open(wire, table, family):
    allowed = {"matchExpressions": [{"key": "name", "operator": "In", "values": ["p1", "p4"]}]}
    enforce(table, ingress=[{"from": [{"podSelector": allowed}]}])
    server, allowed_peer, denied_peer, _, far = (slot[family] for slot in SLOTS[:5])
    assert not wire.crosses(denied_peer, server, "UDP", 80)
    for source in (allowed_peer, far):
        assert wire.crosses(source, server, "UDP", 80)
        assert not wire.crosses(source, server, "UDP", 80, link="pod2")
    assert wire.crosses(server, allowed_peer, "UDP", 80)
    assert not wire.reply_crosses(server, allowed_peer, "UDP", 80, link="pod2")
    assert wire.reply_crosses(server, allowed_peer, "UDP", 80)
    assert not wire.crosses(NODE_ADDRESSES[family], server, "UDP", 80, link="pod2")
    assert drops(table) == {"ingress": 1, "egress": 0, "forged": 4}


@FAMILIES
@pytest.mark.parametrize("protocol", PROTOCOLS)
@on_a_node
def test_a_reply_without_a_connection_is_checked_like_any_other_packet(
    wire, table, family, protocol
):
    enforce(table, policyTypes=["Ingress"])
    connection = SLOTS[0][family], OUTSIDE[0][family], protocol, 80
    assert not wire.reply_crosses(*connection)
    assert wire.crosses(*connection)
    assert wire.reply_crosses(*connection)


@on_a_node
def test_egress_rules_hold_towards_the_node_also_from_a_link_local_address(wire, table):
    enforce(table, policyTypes=["Egress"], egress=[{"ports": [{"protocol": "UDP", "port": 81}]}])
    subprocess.run(["ip", "address", "add", "fe80::1/64", "dev", "pod0", "nodad"], check=True)
    with (
        socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as closed,
        socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as opened,
    ):
        closed.bind(("::", 80))
        opened.bind(("::", 81))
        opened.settimeout(30)
        wire.send("fe80::2", "fe80::1", "UDP", (5000, 80), link="pod0")
        for ends in zip(SLOTS[0], NODE_ADDRESSES, strict=True):
            wire.send(*ends, "UDP", (5000, 80))
            wire.send(*ends, "UDP", (5000, 81))
            opened.recv(9)
        assert not select.select([closed], [], [], 0)[0]
    assert drops(table)["egress"] == 2


@on_a_node
def test_more_peers_make_no_more_rules_and_fit_one_transaction(wire, table):
    index, compiler = enforce(table, ingress=[{"from": [{"podSelector": {}}]}])
    peers = [IPv4Address("10.128.0.0") + n for n in range(30_000)]
    for peer in peers:
        index.put_pod(None, Workload("x", str(peer), str(peer), {}, (peer.packed,)))
    change = compiler.advance()
    assert change.new_chains == change.new_sets == []
    table.apply(change)
    assert wire.crosses(str(peers[-1]), SLOTS[0][0], "TCP", 80)
    assert not wire.crosses(str(peers[-1] + 1), SLOTS[0][0], "TCP", 80)


@on_a_node
def test_a_change_that_the_kernel_refuses_changes_nothing(wire, table):
    enforce(
        table, ingress=[{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"port": 8}]}]
    )
    before = nft("list", "ruleset")
    assert all(text in before for text in ("10.0.0.0/8", "dport 8", '"x/only"', '"pod0"'))
    change = Change()
    change.removed[VETHS] += [veth_key("pod0"), veth_key("absent")]
    with pytest.raises(KernelError, match="refused to take the rules"):
        table.apply(change)
    assert nft("list", "ruleset") == before


@pytest.mark.parametrize(
    "command",
    [
        "flush ruleset",
        "flush table inet TABLE",
        "add element inet TABLE hairpins-v4 { 10.0.0.2 . 10.0.0.1 }",
        "add table inet TABLE { flags dormant; }",
        "insert rule inet TABLE ingress accept",
    ],
)
@on_a_node
def test_what_others_do_to_the_table_is_noticed_and_can_be_undone(wire, table, command):
    (_, heard), connection = listen(table), (SLOTS[1][0], SLOTS[0][0], "TCP", 80)
    enforce(table)
    nft("add", "table", "inet", f"{presence.POLICY_TABLE}-not")
    assert heard() == []
    nft(command.replace("TABLE", presence.POLICY_TABLE))
    assert wire.crosses(*connection)
    assert heard() == [True]
    enforce(table)
    assert not wire.crosses(*connection)
    assert heard() == []


@FAMILIES
@on_a_node
def test_a_retired_table_filters_until_its_time_is_over_or_a_daemon_returns(wire, table, family):
    connection = SLOTS[1][family], SLOTS[0][family], "TCP", 80
    enforce(table)
    eks_agent.retire_table_after(600)
    assert not wire.crosses(*connection)
    enforce(table)
    eks_agent.retire_table_after(0.05)
    eventually(lambda: wire.crosses(*connection))
    assert wire.crosses(*connection, link="pod2")
    enforce(table)
    assert not wire.crosses(*connection)


@on_a_node
def test_a_deaf_monitor_asks_the_kernel_for_no_notices_and_then_hears_again(wire, table):
    monitor, heard = listen(table)
    enforce(table)
    with monitor.unsubscribed(table.generation):
        enforce(table)
    assert heard() == []
    with monitor.unsubscribed(table.generation):
        enforce(table)
        nft("flush", "ruleset")
    assert heard() == [False]
    assert not table.has_all_rules()
    enforce(table)
    nft("flush", "ruleset")
    assert heard() == [True]
