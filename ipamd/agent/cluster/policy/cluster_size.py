"""Counts the cluster's nodes, so that each daemon can limit its share of the API server's load."""

import contextlib
import math

from ipamd.agent.wakeup import now
from ipamd.kube import peers
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError

_VALID_SECONDS = 600.0


class ClusterSize:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._nodes, self._counted_at = 0, -math.inf

    async def nodes(self) -> int:
        """The last count if the API server does not answer, or 0 if there is none."""
        if now() > self._counted_at + _VALID_SECONDS:
            with contextlib.suppress(ApiError):
                self._nodes, self._counted_at = await peers.count_nodes(self._client), now()
        return self._nodes
