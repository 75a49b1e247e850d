"""How often instance metadata is read. The test plays that service, and time is virtual."""

import asyncio
import itertools
import time
from ipaddress import IPv4Network

from ipamd.agent.addresses import metadata_watch
from ipamd.aws.metadata import Metadata
from ipamd.lab.cloud.servers import Reply, Server
from scripts.benchmarks.fleet.clock import VirtualLoop
from tests.agent.node import INSTANCE, eni


class Service:
    """It shows the node's one ENI as the daemon knows it."""

    def __init__(self, loop):
        self._loop, self._polls = loop, []
        own = eni(0, 4)
        self.values = {
            "token": "token",
            "macs": f"{own.mac}/",
            "local-ipv4s": " ".join(map(str, [own.address, *(block[0] for block in own.blocks)])),
            "vpc-ipv4-cidr-blocks": str(INSTANCE.vpc_cidrs[0]),
        }

    def answer(self, request):
        key = request.path.rstrip("/").rpartition("/")[2]
        if key == "macs":
            self._polls.append(self._loop.time())
        return Reply(200, self.values[key]) if key in self.values else Reply(404, "")

    async def pauses_in(self, seconds):
        """Between the polls of the next seconds."""
        self._polls.clear()
        await asyncio.sleep(seconds)
        return [round(later - earlier) for earlier, later in itertools.pairwise(self._polls)]


def test_a_quiet_node_polls_less_often_and_still_notices_a_change(node):
    asyncio.run(node.start())
    state, loop = node.agent.state, VirtualLoop(time.monotonic())
    service = Service(loop)
    server = Server("127.0.0.1", 0, service.answer)

    async def scenario():
        loop.spawn(metadata_watch.watch(Metadata(server.url), state, ipv6=False))
        assert set(await service.pauses_in(61)) == {5}
        await asyncio.sleep(30)
        assert set(await service.pauses_in(60)) == {15}

        service.values["vpc-ipv4-cidr-blocks"] += " 10.9.0.0/16"
        service.values["local-ipv4s"] = service.values["local-ipv4s"].rpartition(" ")[0]
        await asyncio.sleep(15)
        assert IPv4Network("10.9.0.0/16") in state.instance.vpc_cidrs
        assert max(await service.pauses_in(30)) == 5

    try:
        loop.run(scenario())
    finally:
        server.stop()
