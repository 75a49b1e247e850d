"""How the daemon lists subnets while EC2 throttles. EC2 is the lab's, and time is virtual."""

import asyncio
import time

import pytest

from ipamd import config
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.source import Claim
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.wakeup import now
from ipamd.errors import NoAddress
from ipamd.model import Confirmed, Limits, Placement, PoolChoice, Sandbox
from ipamd.pool.address_table import AddressTable
from ipamd.pool.pool import Pool
from ipamd.pool.targets import Targets
from ipamd.store.database import Database, NodeRecord
from scripts.benchmarks.fleet.clock import VirtualLoop


@pytest.fixture
def loop():
    return VirtualLoop(time.monotonic())


@pytest.fixture
def start(region, loop, tmp_path):
    async def start():
        settings, limits = config.load({}), Limits(enis=3, addresses_per_eni=4, prefixes=True)
        pool = Pool({}, limits, Targets.of(settings), AddressTable([]), Confirmed(), now())
        record = NodeRecord(region.instance, limits, Confirmed())
        state = NodeState(pool, Database(tmp_path), record)
        warm_pool = WarmPool(state, settings.add_timeout)
        subnets = SubnetDiscovery(settings, region.ec2(), state, warm_pool, None)
        await subnets.start()
        loop.spawn(subnets.run())
        return subnets, warm_pool

    return start


def test_only_a_recent_count_replaces_a_throttled_listing(region, loop, start):
    async def scenario():
        subnets, _ = await start()
        subnet, free = region.instance.subnet.id, subnets.free
        assert free > 0
        region.cloud.fault("throttle")
        await asyncio.sleep(110)
        assert await subnets.read(subnet) == free
        await asyncio.sleep(20)
        assert await subnets.read(subnet) is None
        region.cloud.clear_faults()
        await asyncio.sleep(1)
        assert await subnets.read(subnet) == free

    loop.run(scenario())


def test_a_pod_that_waits_for_a_named_pool_causes_listings_with_backoff(region, loop, start):
    async def scenario():
        subnets, warm_pool = await start()
        subnets.choose("web", PoolChoice("ENIConfig web", subnet_ids=("subnet-new",)))
        await asyncio.sleep(5)
        region.cloud.fault("throttle")
        region.cloud.reset_calls()
        began = now()
        claim = Claim(Sandbox("a", "eth0"), None, Placement("web"), began + 60, None)
        with pytest.raises(NoAddress):
            async with warm_pool.acquire(claim):
                pass
        assert round(now() - began) == 60
        # After the first few, the pauses are 4 to 12 s.
        assert 5 <= region.cloud.calls()["DescribeSubnets"] <= 20

    loop.run(scenario())
