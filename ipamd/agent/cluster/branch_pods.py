"""Tells from the cached pods whether a pod has a branch ENI, and waits for its annotation.

A pod asks for a branch by a resource limit, which only Kubernetes shows. So with ENABLE_POD_ENI,
no pod gets an address before the cache has that pod.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from ipamd import metrics
from ipamd.agent.cluster.cache_wait import CacheWait, Unseen
from ipamd.agent.sandboxes import branch_annotation
from ipamd.agent.sandboxes.placement import SOURCE_ANNOTATION
from ipamd.agent.wakeup import now
from ipamd.config import Settings
from ipamd.errors import NoAddress, Problem
from ipamd.kube.node import OwnNode
from ipamd.kube.pods import PodState
from ipamd.kube.watch import Watch
from ipamd.model import POD_ENI, VLANS, Placement, Pod

# By default, the controller keeps the branch of a pod that has ended for this long.
_COOLDOWN_SECONDS = 60.0


class BranchPods:
    def __init__(
        self,
        settings: Settings,
        own_pods: Watch[PodState],
        own_node: Watch[OwnNode],
        trunk_problem: Callable[[], Problem | None],
    ) -> None:
        self._settings, self._pods, self._node = settings, own_pods, own_node
        self._trunk_problem = trunk_problem
        self._ended: deque[float] = deque(maxlen=len(VLANS))  # when branch pods were deleted
        self._cache_wait = CacheWait()
        own_pods.on_update(self._cache_wait.wake)
        own_pods.on_change(self._note)

    def on_annotation(self, listener: Callable[[Pod, str, Placement], None]) -> None:
        """Calls the listener with each pod that has a valid annotation, and with its UID."""

        def note(_: PodState | None, new: PodState | None) -> None:
            if new and new.branch:
                with suppress(ValueError):
                    listener(new.pod, new.uid, branch_annotation.read(self._settings, new.branch))

        self._pods.on_change(note)

    async def place(
        self, pod: Pod, uid: str, passed: Mapping[str, str] | None, deadline: float
    ) -> Placement | None:
        """None for an ordinary pod."""
        passed = passed or {}
        asks = partial(self._asks_for_branch, pod, uid, passed)
        if not await self._cache_wait.until_seen(asks, deadline):
            return None
        branch_annotation.require_feature(self._settings, pod)
        while (text := self._annotation(pod, uid, passed)) is None:
            if now() >= deadline:
                raise self._why_no_annotation(pod)
            await self._cache_wait.until_changed(deadline)
        return branch_annotation.placement(self._settings, pod, text)

    def _cached(self, pod: Pod, uid: str) -> PodState | None:
        state = self._pods.objects.get((pod.namespace, pod.name))
        return state if state and state.matches_uid(uid) else None

    def _asks_for_branch(self, pod: Pod, uid: str, passed: Mapping[str, str]) -> bool:
        if state := self._cached(pod, uid):
            is_annotated = state.branch is not None or POD_ENI in passed
            if is_annotated and self._settings.pod_eni and not state.asks_for_branch:
                raise branch_annotation.refusal(pod, f"is on a pod without the limit {POD_ENI}")
            return state.asks_for_branch
        source = passed.get(SOURCE_ANNOTATION)
        # A static pod has no limit that the controller could see. Its mirror pod comes late.
        is_known = source in ("file", "http") or (source is None and POD_ENI in passed)
        if is_known or not self._settings.pod_eni:
            return POD_ENI in passed
        raise Unseen(f"it is not known whether {pod} asks for a branch ENI", "the pod", self._pods)

    def _annotation(self, pod: Pod, uid: str, passed: Mapping[str, str]) -> str | None:
        state = self._cached(pod, uid)
        return state.branch if state and state.branch is not None else passed.get(POD_ENI)

    def _why_no_annotation(self, pod: Pod) -> NoAddress:
        kind, problem = self._what_is_missing()
        metrics.BRANCH_ERRORS.labels(kind).inc()
        waited = f"{pod} got no branch ENI within {self._settings.add_timeout:g} s"
        return NoAddress(f"{waited}: {problem.cause}", problem.remedy)

    def _what_is_missing(self) -> tuple[str, Problem]:
        if failure := self._pods.failure:
            return "controller", Problem(
                f"its annotation is not seen, as {failure.cause}", failure.remedy
            )
        if problem := self._trunk_problem():
            return "trunk", problem
        node = self._node.objects.get(("", self._settings.node_name))
        used = sum(bool(each.branch) for each in self._pods.objects.values())
        cooling = sum(at > now() - _COOLDOWN_SECONDS for at in self._ended)
        if node and node.most_branches is not None and used + cooling >= node.most_branches:
            return "room", Problem(
                f"the trunk has no room, with {used} of {node.most_branches} branches in use and "
                f"{cooling} cooling",
                "wait for the cooldown (branch-eni-cooldown), or use a larger instance type",
            )
        return "controller", Problem(
            "the node has its trunk, but the VPC resource controller has not annotated the pod",
            "`kubectl describe pod` shows its events; check that the pod's security groups exist, "
            "and that the subnet has free addresses",
        )

    def _note(self, old: PodState | None, new: PodState | None) -> None:
        if old and old.branch and not (new and new.uid == old.uid):
            self._ended.append(now())
