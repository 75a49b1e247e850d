"""Counts the cluster's nodes, so that each daemon can limit its share of the API server's load."""

import contextlib
import math

from ipamd.agent.wakeup import now
from ipamd.kube import peers
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError

_VALID_SECONDS = 600.0
# An API server that cannot even count is probably overloaded.
_ASSUMED_NODES = 1000


class ClusterSize:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._nodes, self._counted_at = _ASSUMED_NODES, -math.inf

    async def nodes(self) -> int:
        """The last count if the API server does not answer."""
        if now() > self._counted_at + _VALID_SECONDS:
            with contextlib.suppress(ApiError):
                self._nodes, self._counted_at = await peers.count_nodes(self._client), now()
        return self._nodes
