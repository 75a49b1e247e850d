"""The NAT rules follow what is declared."""

import asyncio
from dataclasses import replace
from ipaddress import IPv4Network

import pytest

from ipamd.datapath.nat import declared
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
