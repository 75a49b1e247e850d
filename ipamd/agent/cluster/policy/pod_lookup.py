"""Asks the API server which pod has an address, for pods that no watch of this node holds.

Each question makes the API server read all pods in its cache, so their rate is limited.
"""

import asyncio
import contextlib
import random
from collections.abc import Collection
from typing import NamedTuple

from ipamd.agent.cluster.policy.cluster_size import ClusterSize
from ipamd.agent.wakeup import now
from ipamd.kube import peers
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError
from ipamd.model import Address
from ipamd.policy.api import Workload

_ANSWER_SECONDS = 2.0
_FOUND_SECONDS, _NOT_FOUND_SECONDS = 60.0, 5.0  # how long an answer is used
_MOST_REMEMBERED = 1024
_BURST_SECONDS = 30.0  # a burst may use this many seconds of the rate limit at once
_PER_SECOND_IN_THE_CLUSTER = 5


class _Budget:
    def __init__(self) -> None:
        self._full_at = 0.0

    def take(self, spacing: float) -> bool:
        """Whether a question may be asked, if the limit is one in `spacing` seconds."""
        if self._full_at > now() + _BURST_SECONDS:
            return False
        # In a large cluster, one change of policy can make all nodes ask at the same moment.
        may_ask = random.random() < _BURST_SECONDS / spacing
        self._full_at = max(self._full_at, now()) + spacing
        return may_ask


class _Answer(NamedTuple):
    pod: Workload | None
    valid_until: float


class PodLookup:
    def __init__(self, client: Client, size: ClusterSize) -> None:
        self._client, self._size = client, size
        self._answers: dict[Address, _Answer] = {}  # the oldest first
        self._for_the_log, self._for_a_reader = _Budget(), _Budget()

    async def find(self, addresses: Collection[Address], is_read: bool) -> dict[Address, Workload]:
        """Leaves out what it cannot find out within its limit of questions, or in time.

        All nodes write flow logs all the time, so those lookups share one limit for the cluster.
        `is_read` is for `ipamctl flows`, which runs on one node and has a limit of its own.
        """
        found: dict[Address, Workload | None] = {}
        budget, spacing = self._for_a_reader if is_read else self._for_the_log, 1.0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                if addresses and not is_read:
                    spacing = max(spacing, await self._size.nodes() / _PER_SECOND_IN_THE_CLUSTER)
                for address in addresses:
                    known = self._answers.get(address)
                    if known and known.valid_until > now():
                        found[address] = known.pod
                    elif budget.take(spacing):
                        found[address] = await self.ask(address)
        return {address: pod for address, pod in found.items() if pod}

    async def ask(self, address: Address) -> Workload | None:
        pod = None
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                pod = await peers.pod_at(self._client, address)
        seconds = _FOUND_SECONDS if pod else _NOT_FOUND_SECONDS
        self._answers.pop(address, None)
        self._answers[address] = _Answer(pod, now() + seconds)
        if len(self._answers) > _MOST_REMEMBERED:
            del self._answers[next(iter(self._answers))]
        return pod
