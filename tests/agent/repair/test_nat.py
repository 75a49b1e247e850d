"""The NAT rules follow what is declared."""

import asyncio
import re
import socket
from contextlib import closing
from dataclasses import replace
from ipaddress import IPv4Network

import pytest

from ipamd.datapath.nat import declared
from ipamd.datapath.nat.backend import Backend
from ipamd.datapath.netlink import queries
from ipamd.datapath.routing.declared import Node
from tests.agent.node import INSTANCE, eni, sh, stop_clock, until
from tests.nodes import eventually

PEERED = IPv4Network("10.7.0.0/16")
LISTINGS = {"nftables": "nft list ruleset", "iptables": "iptables-save"}


@pytest.mark.parametrize("backend", LISTINGS)
async def test_a_peered_vpc_is_excluded_from_snat_without_any_timer(node, backend):
    await node.start(IPAMD_NAT_BACKEND=backend)
    stop_clock()
    node.agent.state.set_peered_cidrs((PEERED,))
    await until(lambda: str(PEERED) in sh(LISTINGS[backend]))
    assert str(PEERED) in sh("ip rule")


async def test_a_change_that_comes_while_another_is_being_written_is_not_delayed(node):
    await node.start()
    nat, found = node.agent.nat, queries.snapshot(node.agent.wiring.host)

    def rules(*peered):
        instance = replace(INSTANCE, peered_cidrs=peered)
        return declared.declare(Node(node.agent.settings, instance, [eni(0, 4)], []), found)

    await asyncio.sleep(0.5)  # the comparison that follows the start is over
    stop_clock()
    nat.declare(rules(PEERED))
    await asyncio.sleep(0)  # the write begins, in a thread
    nat.declare(rules())
    eventually(lambda: str(PEERED) in sh("nft list ruleset"), 5)  # the event loop stands still
    await until(lambda: str(PEERED) not in sh("nft list ruleset"), 3)


async def iptables_in_order(node):
    """A back end that has just found the kernel's rules as declared, and those rules."""
    await node.start(IPAMD_NAT_BACKEND="iptables")
    await node.stop()
    found = queries.snapshot(node.agent.wiring.host)
    wanted = declared.declare(Node(node.agent.settings, INSTANCE, [eni(0, 4)], []), found)
    backend = Backend("iptables")
    assert backend.compare(wanted) == []
    return backend, wanted


async def test_traffic_and_kube_proxys_rules_make_the_daemon_run_no_program(node, monkeypatch):
    backend, wanted = await iptables_in_order(node)
    sh("iptables -t nat -N KUBE-SVC-WEB; iptables -t nat -A KUBE-SVC-WEB -j RETURN")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"", ("127.0.0.1", 9))
    assert re.search(r"^\[[1-9].* -A POSTROUTING", sh("iptables-save -c -t nat"), re.M)
    monkeypatch.setenv("PATH", "/nowhere")
    with closing(backend):
        assert backend.compare(wanted) == []


@pytest.mark.parametrize(
    "damage",
    [
        "iptables -t nat -F",
        "iptables -t nat -R AWS-SNAT-CHAIN-0 1 -j RETURN",
        "iptables -D FORWARD 1",
    ],
)
async def test_iptables_damage_is_found_each_time_that_it_is_done(node, damage):
    backend, wanted = await iptables_in_order(node)
    with closing(backend):
        for _ in range(2):
            sh(damage)
            [change] = backend.compare(wanted)
            change.apply()
        assert backend.compare(wanted) == []
