"""Keeps the checkpoint of amazon-vpc-cni-k8s current, so that a node can go back to that plugin."""

import asyncio
import logging
import math
from collections import Counter
from pathlib import Path

from ipamd import metrics
from ipamd.agent.addresses.events import AllocationChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.model import Allocation, card_of_pool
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
        self._cards = set(checkpoint.cards_in(folder))  # those that have a file

    async def run(self) -> None:
        changed = self._state.events.wakeup(AllocationChanged)
        while True:
            self.write()
            await changed.wait(now() + _RETRY_SECONDS if self._failing else math.inf)
            await asyncio.sleep(_DELAY_SECONDS)

    def write(self) -> None:
        allocations = [each for each in self._state.allocations.values() if not each.branch]
        if allocations == self._written:
            return
        extras = Counter(a.sandbox.container_id for a in allocations if a.sandbox.position)
        known, self._encoded = self._encoded, {}
        by_card: dict[int, list[str]] = {card: [] for card in self._cards}
        for each in allocations:
            interfaces = 1 + extras[each.sandbox.container_id]
            encoded = known.get(id(each)) or (each, checkpoint.encode(each, interfaces))
            self._encoded[id(each)] = encoded
            by_card.setdefault(card_of_pool(each.pool), []).append(encoded[1])
        self._cards = set(by_card)
        try:
            for card, entries in by_card.items():
                checkpoint.write(self._folder, entries, card)
            self._written, self._failing = allocations, False
        except OSError as error:
            metrics.ERRORS.labels("checkpoint").inc()
            if not self._failing:
                path = self._folder / checkpoint.FILE_NAME
                log.error("cannot write %s: %s", path, error.strerror)
            self._failing = True
