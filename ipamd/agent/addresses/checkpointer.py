"""Keeps the checkpoint of amazon-vpc-cni-k8s current, so that a node can go back to that plugin."""

import asyncio
import logging
import math
from pathlib import Path

from ipamd import metrics
from ipamd.agent.addresses.events import AllocationChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.model import Allocation
from ipamd.store import checkpoint

log = logging.getLogger(__name__)

_DELAY_SECONDS = 0.25
_RETRY_SECONDS = 2.0


class Checkpointer:
    def __init__(self, state: NodeState, folder: Path) -> None:
        self._state = state
        self._folder = folder
        self._written: list[Allocation] | None = None
        # By `id`, which is much faster than a hash. Keeping the allocation keeps its `id` unique.
        self._encoded: dict[int, tuple[Allocation, str]] = {}
        self._failing = False

    async def run(self) -> None:
        changed = self._state.events.wakeup(AllocationChanged)
        while True:
            self.write()
            await changed.wait(now() + _RETRY_SECONDS if self._failing else math.inf)
            await asyncio.sleep(_DELAY_SECONDS)

    def write(self) -> None:
        allocations = list(self._state.allocations.values())
        if allocations == self._written:
            return
        known = self._encoded
        self._encoded = {id(a): known.get(id(a)) or (a, checkpoint.encode(a)) for a in allocations}
        try:
            checkpoint.write(self._folder, [text for _, text in self._encoded.values()])
            self._written, self._failing = allocations, False
        except OSError as error:
            metrics.ERRORS.labels("checkpoint").inc()
            if not self._failing:
                path = self._folder / checkpoint.FILE_NAME
                log.error("cannot write %s: %s", path, error.strerror)
            self._failing = True
