"""Tells the cluster why a pod cannot get an address: by events, a condition and a taint.

The condition and the taint concern only the node's own pool, since they keep all pods away.
"""

import asyncio
import logging
import math

from ipamd.agent.addresses.events import AddressRefused, Event
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.cluster.demand import Forecast
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.errors import NoAddress
from ipamd.kube import node
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError, NotAdmitted
from ipamd.kube.events import Recorder, Subject
from ipamd.kube.node import OwnNode
from ipamd.kube.pods import PodState
from ipamd.kube.watch import Watch
from ipamd.model import NODE_POOL, Pod

log = logging.getLogger(__name__)

_REASON = "NoAddress"
# Each write goes to every watcher of Nodes in the cluster, so writes are rate-limited.
_PACE_SECONDS = 1.0
_REWORD_SECONDS = 60.0
# After a webhook has refused the taint, the daemon does not ask again for this long.
_REFUSED_SECONDS = 3600.0


class ShortageReporter:
    def __init__(
        self,
        settings: Settings,
        client: Client,
        events: Recorder,
        node_state: NodeState,
        warm_pool: WarmPool,
        pods: Watch[PodState],
        own_node: Watch[OwnNode],
        forecast: Forecast,
    ) -> None:
        self._events = events
        self._name = settings.node_name
        self._taints = settings.taint_when_full
        self._client = client
        self._state = node_state
        self._warm_pool = warm_pool
        self._pods = pods
        self._forecast = forecast
        self._node: OwnNode | None = None
        # It stays until an address is free. `why_add_fails` is None during each retry in EC2.
        self._message = ""
        self._reword_at = 0.0
        self._stopped = False
        self._taint_refused_at = -math.inf
        self._wakeup = Wakeup()
        node_state.events.subscribe(Event, self._pool_changed)
        node_state.events.subscribe(AddressRefused, self._refused)
        own_node.on_change(self._node_changed)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            if problem := self._warm_pool.why_add_fails():
                self._message = str(problem)
            self._forecast.want_one_more(bool(self._message))
            # Both are tried, even if the first fails.
            if not all([await self._show_condition(), await self._show_taint()]):
                await backoff.pause()
                continue
            backoff.reset()
            await asyncio.sleep(_PACE_SECONDS)
            outdated = self._node and self._node.trouble != self._message
            await self._wakeup.wait(self._reword_at if outdated else math.inf)

    def stop(self) -> None:
        """From now on, it leaves the condition and the taint alone."""
        self._stopped = True

    async def _show_condition(self) -> bool:
        shown, trouble = self._node, self._message
        if self._stopped or shown is None or shown.trouble == trouble:
            return True
        if shown.trouble and trouble and now() < self._reword_at:
            return True
        try:
            self._node = await node.set_condition(self._client, self._name, shown, trouble)
        except ApiError:
            return False
        self._reword_at = now() + _REWORD_SECONDS
        return True

    async def _show_taint(self) -> bool:
        wanted, shown = bool(self._message), self._node
        if self._stopped or not self._taints or shown is None or shown.tainted == wanted:
            return True
        if wanted and now() < self._taint_refused_at + _REFUSED_SECONDS:
            return True
        try:
            self._node = await node.set_taint(self._client, self._name, wanted)
        except NotAdmitted as refusal:
            if self._taint_refused_at == -math.inf:
                self._events.warn(self._events.node, "TaintRefused", str(refusal))
            self._taint_refused_at = now()
            return wanted  # a taint that stays keeps pods away, so its removal is tried again
        except ApiError:
            return False
        log.info("%s the taint %s", "added" if wanted else "removed", node.TAINT)
        return True

    def _pool_changed(self, _: Event) -> None:
        # This cannot wait for `run`: a waiting pod may take the address first.
        if self._message and self._state.pick() is not None:
            self._message = ""
        self._wakeup.notify()

    def _node_changed(self, old: OwnNode | None, new: OwnNode | None) -> None:
        self._node = new
        if new and not old:
            # Keep the last daemon's message until an address is free.
            if self._state.pick() is None:
                self._message = self._message or new.trouble
            if new.tainted and not self._taints:
                log.warning(
                    "the node has our taint, and IPAMD_TAINT_WHEN_FULL is off; remove it with "
                    "`kubectl taint node %s %s-`",
                    *(self._name, node.TAINT),
                )
        self._wakeup.notify()

    def _refused(self, refusal: AddressRefused) -> None:
        if refusal.pool == NODE_POOL and self._state.pick() is None:
            self._message = str(refusal.error)
        record_refusal(self._events, self._pods, refusal.pod, refusal.error)


def record_refusal(
    events: Recorder, pods: Watch[PodState], pod: Pod | None, error: NoAddress, uid: str = ""
) -> None:
    events.warn(events.node, _REASON, f"{pod or 'a sandbox'} got no address: {error}")
    if pod:
        known = pods.objects.get((pod.namespace, pod.name))
        if known and (not uid or known.matches_uid(uid)):
            uid = known.uid
        events.warn(Subject("Pod", pod.namespace, pod.name, uid), _REASON, str(error))
