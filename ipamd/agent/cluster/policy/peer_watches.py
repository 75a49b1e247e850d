"""Watches those pods of other nodes, Services and Nodes that the local pods' rules need."""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ipamd.agent.cluster.policy.cluster_size import ClusterSize
from ipamd.agent.cluster.policy.remote_conntrack import RemoteConntrack
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.kube import peers
from ipamd.kube.client import Client, Json
from ipamd.kube.errors import TooMany
from ipamd.kube.events import Recorder
from ipamd.kube.watch import Key, Watch
from ipamd.policy import dialects, needs, reading
from ipamd.policy.api import AddressOwner, Labels, Selector, Workload, selects
from ipamd.policy.index import ClusterIndex
from ipamd.policy.needs import Need, Scope

log = logging.getLogger(__name__)

_Peer = Workload | AddressOwner

# A watch stays for a while after its last use, since a Job's next pod may need it again. The more
# it holds, the more a new list would cost, and the longer it stays.
_KEPT_SECONDS, _KEPT_SECONDS_FOR_EACH, _LONGEST_KEPT_SECONDS = 5.0, 0.01, 600.0
# After a list that was too long, the next try waits this long times IPAMD_POLICY_MAX_PEERS.
_RETRY_SECONDS_FOR_EACH = 0.002


def list_delay(nodes: int) -> float:
    """The seconds over which daemons spread a list of the whole cluster that many need at once.

    That happens in a rollout of the daemon, and when a policy that selects many pods is created.
    """
    return min(0.012 * nodes, 60.0)


@dataclass
class _Running:
    watch: Watch[_Peer]
    hurry: asyncio.Event = field(default_factory=asyncio.Event)  # ends the delay of its first list
    ends_at: float = math.inf
    task: asyncio.Task[None] | None = None


class PeerWatches:
    """Puts what the watches report into the index, and then calls `on_update`."""

    def __init__(
        self,
        settings: Settings,
        client: Client,
        index: ClusterIndex,
        events: Recorder,
        conntrack: RemoteConntrack,
        size: ClusterSize,
        on_update: Callable[[], None],
    ) -> None:
        self.estimates_service_range = False
        self._size = size
        self._settings, self._client, self._index = settings, client, index
        self._events, self._conntrack, self._on_update = events, conntrack, on_update
        self._running: dict[Scope, _Running] = {}  # the oldest first
        self._wanted: set[Need] | None = None  # None if the plan must be made again
        self._planned: set[Scope] = set()
        self._matching: dict[Selector, set[str]] = {}  # names of namespaces
        self._finished_uid = ""
        self._wakeup = Wakeup()

    @property
    def held(self) -> int:
        return sum(len(each.watch.objects) for each in self._running.values())

    @property
    def are_live(self) -> bool:
        return all(self._running[scope].watch.live for scope in self._planned)

    def want(self, wanted: Collection[Need], is_shared: bool) -> None:
        """`is_shared`: many nodes may come to need the same list at this moment."""
        if (real := self._real(wanted)) == self._wanted:
            return
        self._wanted = real
        self._planned = needs.plan({need: self._scopes(need) for need in real})
        used = {need.peer.namespaces for need in real}
        self._matching = {each: names for each, names in self._matching.items() if each in used}
        for scope in sorted(self._planned - self._running.keys(), key=repr):
            self._running[scope] = running = _Running(self._watch(scope))
            if scope.namespace or not is_shared:
                running.hurry.set()
        self._wakeup.notify()

    def hurry(self) -> None:
        """Starts the delayed lists, because an ADD is waiting."""
        for each in self._running.values():
            each.hurry.set()

    def note_namespace(
        self, old: tuple[str, Labels] | None, new: tuple[str, Labels] | None
    ) -> None:
        name = next(each[0] for each in (old, new) if each)
        for selector, names in self._matching.items():
            if bool(new and selects(selector, new[1])) != (name in names):
                names ^= {name}
                self._wanted = None

    def missing(self, wanted: Collection[Need]) -> Watch[Any] | None:
        """A watch that these needs require and that has not listed yet. Call `want` first."""
        if not (real := self._real(wanted)):
            return None
        held = {
            scope
            for scope, each in self._running.items()
            if each.watch.synced and not isinstance(each.watch.failure, TooMany)
        }
        for need in real:
            if needs.is_held(need, narrowest := self._scopes(need), held):
                continue
            for scope, each in self._running.items():
                serves = scope in narrowest or scope.covers(needs.widest(need))
                if scope in self._planned - held and serves:
                    # Without the right to read Services, an ipBlock works as it does for pods.
                    refused = each.watch.failure and each.watch.failure.status == 403
                    if not (refused and need == needs.SERVICE_RANGE):
                        return each.watch
        return None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                for scope, each in list(self._running.items()):
                    if each.task is None or each.task.done():
                        each.task = group.create_task(self._follow(each))
                    self._end_if_unused(scope, each)
                ends = (each.ends_at for each in self._running.values())
                await self._wakeup.wait(min(ends, default=math.inf))

    async def _follow(self, running: _Running) -> None:
        if not running.hurry.is_set():
            nodes = await self._size.nodes()
            seconds = random.uniform(0, list_delay(nodes))
            log.debug("in a cluster of %d nodes, a list waits for %.2f s", nodes, seconds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(running.hurry.wait(), seconds)
        await running.watch.run()

    def _end_if_unused(self, scope: Scope, running: _Running) -> None:
        watch = running.watch
        # Until the planned watches have listed, an older one may be what holds their objects.
        is_replaced = all(self._running[each].watch.synced for each in self._planned)
        if scope in self._planned or (watch.synced and not is_replaced):
            running.ends_at = math.inf
            return
        kept = min(
            _KEPT_SECONDS + _KEPT_SECONDS_FOR_EACH * len(watch.objects), _LONGEST_KEPT_SECONDS
        )
        running.ends_at = min(running.ends_at, now() + kept)
        if running.ends_at <= now() or not watch.synced:
            if running.task:
                running.task.cancel()
            while watch.objects:
                self._note(scope, watch.objects.popitem()[1], None, is_unwatched=True)
            del self._running[scope]
            self._on_update()

    def _real(self, wanted: Collection[Need]) -> set[Need]:
        return set(wanted) - (set() if self.estimates_service_range else {needs.SERVICE_RANGE})

    def _scopes(self, need: Need) -> list[Scope]:
        return needs.scopes(need, self._namespaces_matching)

    def _namespaces_matching(self, selector: Selector) -> set[str]:
        if selector not in self._matching:
            known = self._index.namespaces.values()
            self._matching[selector] = {
                each.name for each in known if selects(selector, each.labels)
            }
        return self._matching[selector]

    def _watch(self, scope: Scope) -> Watch[_Peer]:
        readers: dict[str, Callable[[Json], _Peer | None]] = {
            "pods": self._read_pod,
            "services": peers.service,
            "nodes": peers.node,
        }
        watch = peers.watch_scope(
            self._client, scope, readers[scope.kind], partial(self._admit, scope)
        )
        watch.on_change(partial(self._note, scope))
        watch.on_list(self._wakeup.notify)
        watch.on_update(self._on_update)
        return watch

    def _read_pod(self, item: Json) -> _Peer | None:
        settings = self._settings
        if found := peers.workload(item, settings.node_name, settings.annotate_pod_ip):
            return None if found.local or not found.addresses else found
        if reading.has_finished(item):
            self._finished_uid = item["metadata"]["uid"]
        return reading.host_network_pod(item) if self._index.policies.dialect.eks else None

    def _admit(self, scope: Scope, count: int) -> None:
        """Raises TooMany if this watch may not hold so many objects."""
        ceiling = self._settings.policy_max_peers
        others = (
            each.watch.size
            for other, each in self._running.items()
            if not (scope.covers(other) or other.covers(scope))
        )
        if count + sum(others) <= ceiling:
            return
        error = TooMany(
            f"the policies of this node's pods refer to more than {ceiling} pods, Services and "
            "Nodes, so the last rules stay",
            "use narrower selectors, or raise IPAMD_POLICY_MAX_PEERS and the daemon's memory limit",
            ceiling * _RETRY_SECONDS_FOR_EACH,
        )
        if not isinstance(self._running[scope].watch.failure, TooMany):
            log.error("%s", error)
        self._events.warn(self._events.node, "PolicyTooLarge", str(error))
        raise error

    def _note(
        self, scope: Scope, old: _Peer | None, new: _Peer | None, is_unwatched: bool = False
    ) -> None:
        """If several watches hold an object, the index gets the oldest watch's version."""
        key: Key = next((each.namespace, each.name) for each in (old, new) if each)
        is_older = True
        for other, running in self._running.items():
            if other is scope:
                is_older = False
            elif other.kind == scope.kind and (held := running.watch.objects.get(key)):
                if is_older:
                    return
                old, new = old or held, new or held
                break
        if isinstance(old, Workload) and not new:
            has_ended = old.terminating or old.uid == self._finished_uid or not scope.labels
            if is_unwatched or not has_ended:
                self._conntrack.spare(old.uid)
        self._put(old, new)

    def _put(self, old: _Peer | None, new: _Peer | None) -> None:
        """A host-network pod can replace an ordinary pod of the same name."""
        index = self._index
        index.put_pod(*(each if isinstance(each, Workload) else None for each in (old, new)))
        index.put_owner(*(each if isinstance(each, AddressOwner) else None for each in (old, new)))
        if (
            self.estimates_service_range
            and isinstance(new, AddressOwner)
            and new.kind == "services"
        ):
            ranges = index.policies.dialect.service_ranges
            for address in new.addresses:
                ranges = dialects.widened(ranges, address)
            index.put_dialect(index.policies.dialect._replace(service_ranges=ranges))
