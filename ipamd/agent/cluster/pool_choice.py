"""Chooses a pod's pool from the cached Kubernetes objects. If one is missing, the ADD waits."""

from collections.abc import Callable, Mapping
from typing import Any

from ipamd.agent.cluster.cache_wait import CacheWait, Unseen
from ipamd.agent.cluster.pools import choice_of, own_config, unreadable
from ipamd.agent.sandboxes import placement
from ipamd.agent.sandboxes.placement import POOL_ANNOTATION
from ipamd.config import Settings
from ipamd.errors import NoAddress, Problem
from ipamd.kube.eniconfigs import NAMESPACES, PODS_MAY_CHOOSE, EniConfig
from ipamd.kube.node import OwnNode
from ipamd.kube.pods import PodState
from ipamd.kube.watch import Watch
from ipamd.model import NODE_POOL, Placement, Pod


class PoolChooser:
    def __init__(
        self,
        settings: Settings,
        own_pods: Watch[PodState],
        own_node: Watch[OwnNode],
        namespaces: Watch[str],
        configs: Watch[EniConfig],
        zone: str,
    ) -> None:
        self._zone = zone
        self._settings = settings
        self._pods = own_pods
        self._node = own_node
        self._namespaces = namespaces
        self._configs = configs
        self._cache_wait = CacheWait()
        own_pods.on_update(self._cache_wait.wake)
        self.on_change(self._cache_wait.wake)

    def on_change(self, listener: Callable[[], None]) -> None:
        """Called when a Node, a namespace or an ENIConfig has changed."""
        for watch in (self._node, self._namespaces, self._configs):
            watch.on_update(listener)

    async def place(
        self, pod: Pod, uid: str, annotations: Mapping[str, str] | None, deadline: float
    ) -> Placement:
        return await self._cache_wait.until_seen(
            lambda: self._decide(pod, self._annotations(pod, uid, annotations)), deadline
        )

    def expected_pool(self, pod: Pod) -> str | None:
        """The pool that a scheduled pod will use, unless it would be refused."""
        state = self._pods.objects.get((pod.namespace, pod.name))
        try:
            return (
                self._decide(pod, state.requests).pool
                if state and not state.asks_for_branch
                else None
            )
        except NoAddress:
            return None

    def _annotations(
        self, pod: Pod, uid: str, passed: Mapping[str, str] | None
    ) -> Mapping[str, str]:
        if passed is not None:
            return passed
        state = self._pods.objects.get((pod.namespace, pod.name))
        if state and state.matches_uid(uid):
            return state.requests
        if self._settings.namespace_pools or self._settings.multi_nic:
            raise _unseen(pod, "the pod", self._pods)
        return {}

    def _decide(self, pod: Pod, annotations: Mapping[str, str]) -> Placement:
        if not self._settings.namespace_pools:
            return placement.in_node_pool(self._settings, pod, annotations)
        pool = self._pool(pod, annotations.get(POOL_ANNOTATION, "").strip())
        return placement.in_pool(self._settings, pod, annotations, pool)

    def _pool(self, pod: Pod, by_pod: str) -> str:
        by_namespace = self._namespaces.objects.get(("", pod.namespace))
        if by_namespace is None:
            raise _unseen(pod, f"namespace {pod.namespace}", self._namespaces)
        if not (by_pod or by_namespace):
            return NODE_POOL
        asker = str(pod) if by_pod else f"namespace {pod.namespace}"
        config = self._find(pod, by_pod or by_namespace, asker)
        own = self._own(pod)
        given = self._resolve(by_namespace) if by_namespace else own
        # A pod needs no permission to name the pool that it would get anyway.
        if config.name != given:
            _check_namespace(pod, config)
            _check_choice(pod, config)
        elif config.name != own:
            _check_namespace(pod, config)
        if isinstance(fault := choice_of(config), Problem):
            raise NoAddress(fault.cause, fault.remedy)
        return NODE_POOL if config.name == own else config.name

    def _find(self, pod: Pod, name: str, asker: str) -> EniConfig:
        asks = f"{asker} asks for ENIConfig {name[:253]!r}"
        if problem := unreadable(self._configs):
            raise NoAddress(f"{asks}, and {problem.cause}", problem.remedy)
        if not self._configs.synced:
            raise _unseen(pod, "the ENIConfigs", self._configs)
        if config := self._configs.objects.get(("", self._resolve(name))):
            return config
        raise NoAddress(
            f"{asks}, which does not exist",
            f"create it or {name[:253]}-{self._zone}, or correct the annotation {POOL_ANNOTATION}",
        )

    def _resolve(self, name: str) -> str:
        """An ENIConfig has one subnet, so a pool that spans zones has one for each."""
        zonal = f"{name}-{self._zone}"
        return zonal if ("", zonal) in self._configs.objects else name

    def _own(self, pod: Pod) -> str | None:
        if not self._settings.custom_networking:
            return None
        if node := self._node.objects.get(("", self._settings.node_name)):
            return own_config(self._settings, node)
        raise _unseen(pod, f"Node {self._settings.node_name}", self._node)


def _unseen(pod: Pod, what: str, watch: Watch[Any]) -> Unseen:
    return Unseen(f"the pool of {pod} is not known", what, watch)


def _check_namespace(pod: Pod, config: EniConfig) -> None:
    if not config.admits(pod.namespace):
        raise NoAddress(
            f"namespace {pod.namespace} may not use ENIConfig {config.name}",
            f"add it to that ENIConfig's annotation {NAMESPACES}",
        )


def _check_choice(pod: Pod, config: EniConfig) -> None:
    if not config.pods_may_choose:
        raise NoAddress(
            f"{pod} may not choose ENIConfig {config.name} for itself",
            f"put {POOL_ANNOTATION} on its namespace instead, or annotate that ENIConfig "
            f"{PODS_MAY_CHOOSE}=true",
        )
