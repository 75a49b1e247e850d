"""Makes conntrack forget the pods that have gone from other nodes.

An established connection passes every policy, so the next pod with that address could continue it.
`addresses.cooldown` does the same for the pods of this node.
"""

import asyncio
from collections.abc import Mapping
from ipaddress import ip_address

from ipamd.agent.addresses.cooldown import clear_conntrack
from ipamd.agent.wakeup import Wakeup, now
from ipamd.policy.api import Packed
from ipamd.policy.index import ClusterIndex, Endpoint

# Each clearing reads the whole table. These pauses stay well below the usual cooldown of 30 s.
_GATHER_SECONDS = 1.0
_LONGEST_REST_SECONDS = 10.0


class RemoteConntrack:
    def __init__(self, index: ClusterIndex) -> None:
        self._index = index
        self._left: dict[Packed, str] = {}  # with the UID of the pod that was there
        self._spared: set[str] = set()
        self._wakeup = Wakeup()

    def spare(self, uid: str) -> None:
        """That pod is no longer watched, but may still run. Its connections stay open."""
        self._spared.add(uid)

    def note(self, before: Mapping[Packed, Endpoint | None]) -> None:
        spared, self._spared = self._spared, set()
        for address, old in before.items():
            # Whoever writes an annotation must not be able to end others' connections.
            if old is None or old.veths or old.pod.from_annotation:
                continue
            if old.pod.uid not in spared and self._uid_at(address) != old.pod.uid:
                self._left.setdefault(address, old.pod.uid)
                self._wakeup.notify()

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            left, self._left, began = self._left, {}, now()
            gone = [ip_address(at) for at, uid in left.items() if self._uid_at(at) != uid]
            await clear_conntrack(gone)
            await asyncio.sleep(min(20 * (now() - began), _LONGEST_REST_SECONDS))

    def _uid_at(self, address: Packed) -> str:
        endpoint = self._index.endpoints.get(address)
        return endpoint.pod.uid if endpoint else ""
