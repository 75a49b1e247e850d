"""Background work that follows ADDs and DELs, kept off their path."""

import asyncio
import logging
import math
from collections.abc import Callable
from pathlib import Path

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.sandboxes.lifecycle import Sandboxes
from ipamd.agent.wakeup import now
from ipamd.datapath import conntrack
from ipamd.errors import KernelError
from ipamd.model import Address, Allocation
from ipamd.store import checkpoint

log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 0.25
_SPOOL_SECONDS = 2.0
# Each scrub reads the whole conntrack table, so addresses that ripen close together share one.
_SCRUB_SECONDS = 0.05
_GATHER_SECONDS = 0.25


async def end_flows(node_state: NodeState) -> None:
    """Makes conntrack forget a pod soon after its DEL.

    Otherwise a UDP sender that was translated to that pod would stay with it while it cools.
    """
    wakeup = node_state.wakeup()
    done: dict[Address, float] = {}  # with the end of the cooldown, which tells two DELs apart
    while True:
        cooling = dict(node_state.table.cooling)
        began = now()
        if freed := [address for address, until in cooling.items() if done.get(address) != until]:
            await _forget(freed, conntrack.forget)
        done = cooling
        # Reading a large table takes a while, so DELs that come close together share one reading.
        rest = min(4 * (now() - began), 2.0)
        await wakeup.wait()
        await asyncio.sleep(max(_GATHER_SECONDS, rest))


async def end_cooldowns(
    node_state: NodeState, scrub: Callable[[list[Address]], object] = conntrack.forget
) -> None:
    """Conntrack is scrubbed once more, since traffic for the old pod goes on arriving."""
    wakeup = node_state.wakeup()
    while True:
        if ripe := node_state.table.cooled_down(now()):
            await _forget(ripe, scrub)
            # A sticky pod may have come back for one meanwhile.
            node_state.end_cooldown(
                [a for a in ripe if node_state.table.cooling.get(a, math.inf) <= now()]
            )
            await asyncio.sleep(_SCRUB_SECONDS)
        await wakeup.wait(node_state.table.next_cooldown_end())


async def _forget(addresses: list[Address], scrub: Callable[[list[Address]], object]) -> None:
    try:
        await asyncio.to_thread(scrub, addresses)
    except (KernelError, OSError) as error:
        # Stale entries expire by themselves, where an address held back is lost for good.
        metrics.ERRORS.labels("conntrack").inc()
        log.error("cannot clear conntrack for %d addresses: %s", len(addresses), error)


class Checkpointer:
    def __init__(self, node_state: NodeState, folder: Path) -> None:
        self._node_state = node_state
        self._folder = folder
        self._written: list[Allocation] | None = None
        self._encoded: dict[int, tuple[Allocation, str]] = {}
        self._failing = False

    async def run(self) -> None:
        wakeup = self._node_state.wakeup()
        while True:
            self.write()
            await wakeup.wait(now() + _SPOOL_SECONDS if self._failing else math.inf)
            await asyncio.sleep(_CHECKPOINT_SECONDS)

    def write(self) -> None:
        allocations = list(self._node_state.table.allocations.values())
        if allocations == self._written:
            return
        # Only new allocations are encoded. Each is kept with its text, so its ID stays its own.
        known = self._encoded
        self._encoded = {id(a): known.get(id(a)) or (a, checkpoint.encode(a)) for a in allocations}
        try:
            checkpoint.write_encoded(self._folder, [text for _, text in self._encoded.values()])
            self._written, self._failing = allocations, False
        except OSError as error:
            metrics.ERRORS.labels("checkpoint").inc()
            if not self._failing:
                log.error(
                    "cannot write %s: %s", self._folder / checkpoint.FILE_NAME, error.strerror
                )
            self._failing = True


async def catch_up(node_state: NodeState, sandboxes: Sandboxes) -> None:
    """A DEL can be spooled just as the daemon comes back, and a full folder can get room."""
    while True:
        await asyncio.sleep(_SPOOL_SECONDS)
        try:
            sandboxes.finish_spooled()
        except KernelError as error:
            log.error("%s", error)
        node_state.catch_up()
