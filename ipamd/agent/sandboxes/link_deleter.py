"""Deletes the links of disconnected pods in a thread, since the kernel takes tens of ms for it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing

from ipamd.agent.wakeup import AFTER_REPLY, Wakeup
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods.interface import WIRERS
from ipamd.errors import KernelError
from ipamd.model import Allocation, Datapath

log = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 2.0


class LinkDeleter:
    def __init__(self, datapath: Datapath) -> None:
        self._datapaths = {datapath}  # of all the links that may need deletion
        self._deleted: dict[str, asyncio.Future[None]] = {}  # by the name of the host's veth
        self._wakeup = Wakeup()

    def schedule(self, allocation: Allocation) -> None:
        self._datapaths.add(allocation.datapath)
        if allocation.veth not in self._deleted:
            self._deleted[allocation.veth] = asyncio.get_running_loop().create_future()
        self._wakeup.notify()

    async def until_deleted(self, veths: Iterable[str]) -> None:
        """Returns at once unless a link with one of these names is waiting for deletion."""
        if deleted := [self._deleted[veth] for veth in veths if veth in self._deleted]:
            await asyncio.wait(deleted, timeout=_LONGEST_WAIT_SECONDS)

    @asynccontextmanager
    async def after_failure(self) -> AsyncIterator[None]:
        """If the block raises, this waits until the links that it left are deleted."""
        try:
            yield
        except Exception:
            await self.until_deleted(self._deleted)
            raise

    async def run(self) -> None:
        with closing(Netlink()) as netlink:  # the event loop's socket must stay free
            while True:
                names = list(self._deleted)
                for datapath in list(self._datapaths):
                    try:
                        await asyncio.to_thread(WIRERS[datapath].delete_pending, netlink)
                    except KernelError as error:
                        log.error("%s", error)
                for name in names:
                    self._deleted.pop(name).set_result(None)
                await self._wakeup.wait()
                await asyncio.sleep(AFTER_REPLY)
