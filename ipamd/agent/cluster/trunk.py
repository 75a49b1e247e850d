"""Asks EKS's VPC resource controller for a trunk ENI, and knows why the node has none."""

import logging
import math

from ipamd import metrics
from ipamd.agent.addresses.events import EnisChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.cluster.pools import own_config
from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.kube import cninodes
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client, Json
from ipamd.kube.cninodes import CUSTOM_NETWORKING, TRUNK, CniNode
from ipamd.kube.errors import ApiError
from ipamd.kube.node import OwnNode
from ipamd.kube.watch import Watch

log = logging.getLogger(__name__)

_CONTROLLER = (
    "EKS's VPC resource controller does that; check that this is an EKS cluster, and that its role "
    "has the policy AmazonEKSVPCResourceController"
)


class TrunkRequest:
    def __init__(
        self, settings: Settings, client: Client, state: NodeState, own_node: Watch[OwnNode]
    ) -> None:
        self.watch = cninodes.watch(client, settings.node_name)
        self._settings, self._client, self._state, self._node = settings, client, state, own_node
        self._key = "", settings.node_name
        self._refusal: ApiError | None = None
        self._wakeup = state.events.wakeup(EnisChanged)
        self.watch.on_update(self._wakeup.notify)
        own_node.on_change(self._note_node)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            found = self.watch.objects.get(self._key)
            if found and (features := self._missing_features(found)):
                try:
                    await cninodes.add_features(self._client, self._key[1], found, features)
                except ApiError as error:
                    if error.status != 409:  # after a conflict, the watch brings the new version
                        metrics.BRANCH_ERRORS.labels("cninode").inc()
                        self._refusal = error
                    await backoff.pause()
                    continue
                log.info("asked for a trunk ENI, in CNINode %s", self._key[1])
                self._refusal = None
                backoff.reset()
            await self._wakeup.wait(math.inf)

    def problem(self) -> Problem | None:
        """Why the node has no trunk. None if it has one."""
        state, name, lacks = self._state, self._key[1], "the node has no trunk ENI"
        found = self.watch.objects.get(self._key)
        if state.trunk():
            return None
        if found and found.has(TRUNK):
            return Problem(f"{lacks}: it has asked for one, and none was attached", _CONTROLLER)
        if not state.summary().limits.trunk:
            cause = f"{lacks}: a {state.instance.type} cannot have one"
            return Problem(cause, "use a Nitro instance type that is not of the family T")
        if error := self._refusal or self.watch.failure:
            if error.status == 404:
                return Problem(f"{lacks}: nothing has defined the kind CNINode", _CONTROLLER)
            return Problem(f"{lacks}: {error.cause}", error.remedy)
        if not found:
            return Problem(f"{lacks}: nothing has created the CNINode {name}", _CONTROLLER)
        if not state.has_room_for_trunk():
            return Problem(
                f"{lacks}: other ENIs have all its places, and none is idle",
                "drain the node; ipamd then frees a place",
            )
        return Problem(f"{lacks}: ipamd is about to ask for one", "wait")

    def _missing_features(self, found: CniNode) -> list[Json]:
        state, node = self._state, self._node.objects.get(self._key)
        can_have = state.trunk() or (state.summary().limits.trunk and state.has_room_for_trunk())
        if found.has(TRUNK) or not (node and can_have):
            return []
        # The controller reads the ENIConfig when it creates the trunk, so that comes first.
        config = own_config(self._settings, node) if self._settings.custom_networking else "default"
        is_named = config == "default" or found.has(CUSTOM_NETWORKING)
        return [
            *(() if is_named else [{"name": CUSTOM_NETWORKING, "value": config}]),
            {"name": TRUNK},
        ]

    def _note_node(self, old: OwnNode | None, new: OwnNode | None) -> None:
        self._wakeup.notify()
        # The controller has attached the trunk. Metadata would show that some seconds later.
        if (
            new
            and new.most_branches
            and not (old and old.most_branches)
            and not self._state.trunk()
        ):
            self._state.request_resync()
