"""The watches that always run: of policies, namespaces, this node's pods and the Service ranges."""

from collections.abc import Callable, Iterator
from ipaddress import collapse_addresses
from typing import Any

from ipamd.agent.cluster.cache_wait import Unseen
from ipamd.agent.cluster.policy.custom_kinds import CustomKind
from ipamd.agent.supervisor import Job
from ipamd.kube import peers, policies
from ipamd.kube.client import Client
from ipamd.kube.watch import Watch
from ipamd.model import Pod
from ipamd.policy import kinds
from ipamd.policy.api import Labels, Network, Workload
from ipamd.policy.index import ClusterIndex

_NOTHING_KNOWN = "no pod's NetworkPolicy is known"


class Sources:
    """Puts what the watches report into the index, and then calls `on_update`."""

    def __init__(
        self, client: Client, node: str, index: ClusterIndex, on_update: Callable[[], None]
    ) -> None:
        self._index = index
        self._tell = on_update
        # The UIDs of pods that appeared while the watch of policies or of namespaces was behind.
        self._early: set[str] = set()
        self._policies = policies.watch(client)
        self._pods = peers.watch_local_pods(client, node)
        self.namespaces = peers.watch_namespaces(client)
        self._ranges = peers.watch_service_ranges(client)
        self._custom = [
            CustomKind(client, kind, index.put_policy, self._on_update) for kind in kinds.CUSTOM
        ]
        self._policies.on_change(index.put_policy)
        self._pods.on_change(self._note_pod)
        self.namespaces.on_change(self._note_namespace)
        self._ranges.on_update(self._note_ranges)
        for watch in (self._policies, self._pods, self.namespaces, self._ranges):
            watch.on_update(self._on_update)

    def tasks(self) -> dict[str, Job]:
        tasks: dict[str, Job] = {
            "policy's watch of policies": self._policies.run,
            "policy's watch of pods": self._pods.run,
            "policy's watch of namespaces": self.namespaces.run,
        }
        if not self._index.policies.dialect.eks:
            tasks["policy's watch of Service ranges"] = self._ranges.run
        for each in self._custom:
            tasks[f"policy's watch of {each.name}"] = each.run
            tasks[f"policy's watch of the definition of {each.name}"] = each.definition.run
        return tasks

    @property
    def are_live(self) -> bool:
        return self._pods.live and not self._behind()

    @property
    def lack_service_ranges(self) -> bool:
        """The API server is older than ServiceCIDRs, or the daemon may not read them."""
        failure = self._ranges.failure
        return bool(failure and failure.status in (403, 404) and not self._ranges.synced)

    def unlisted(self) -> Unseen | None:
        """What has yet to be listed for the first time."""
        for what, watch in (
            ("the NetworkPolicies", self._policies),
            ("this node's pods", self._pods),
            ("the namespaces", self.namespaces),
        ):
            if not watch.synced:
                return Unseen(_NOTHING_KNOWN, what, watch)
        for each in self._custom:
            if not each.is_known:
                return Unseen(_NOTHING_KNOWN, f"the {each.name}", each.watch or each.definition)
        if not (
            self._ranges.synced or self.lack_service_ranges or self._index.policies.dialect.eks
        ):
            return Unseen(_NOTHING_KNOWN, "the Service ranges", self._ranges)
        return None

    def why_add_fails(self) -> Unseen | None:
        if problem := self.unlisted():
            return problem
        for watch in self._of_policies():
            if watch.nameless:  # it could be for any namespace
                return Unseen(_NOTHING_KNOWN, "every policy", watch)
        return None

    def local_pod(self, pod: Pod, uid: str) -> Workload:
        """Raises Unseen until the pod, and all that could select it, has been seen."""
        unknown = f"the NetworkPolicy of {pod} is not known"
        if (found := self._index.local_pod(pod, uid)) is None:
            raise Unseen(unknown, "that pod on this node", self._pods)
        if pod.namespace not in self._index.namespaces:
            raise Unseen(unknown, f"namespace {pod.namespace}", self.namespaces)
        if found.uid in self._early and (behind := self._behind()):
            raise Unseen(unknown, "the policies and namespaces since that pod came", behind)
        return found

    def _of_policies(self) -> Iterator[Watch[Any]]:
        yield self._policies
        yield from filter(None, (each.watch for each in self._custom))

    def _behind(self) -> Watch[Any] | None:
        return next((w for w in (*self._of_policies(), self.namespaces) if not w.live), None)

    def _on_update(self) -> None:
        if not self._behind():
            self._early.clear()
        self._tell()

    def _note_pod(self, old: Workload | None, new: Workload | None) -> None:
        self._index.put_pod(old, new)
        if new and not (old and old.uid == new.uid):
            self._early.add(new.uid)

    def _note_namespace(
        self, old: tuple[str, Labels] | None, new: tuple[str, Labels] | None
    ) -> None:
        if new:
            self._index.put_namespace(*new)
        elif old:
            self._index.put_namespace(old[0], None)

    def _note_ranges(self) -> None:
        if not self._ranges.synced:
            return
        found: list[Any] = [cidr for each in self._ranges.objects.values() for cidr in each]
        ranges: list[Network] = []
        for family in (4, 6):
            ranges += collapse_addresses(cidr for cidr in found if cidr.version == family)
        self._index.put_dialect(self._index.policies.dialect._replace(service_ranges=tuple(ranges)))
