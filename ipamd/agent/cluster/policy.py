"""Keeps the kernel's NetworkPolicy rules in step with the cluster and with the node's sandboxes.

Imported only when the feature is on. What an earlier daemon left in the kernel stays as it is until
policies, pods and namespaces have all been listed.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

from cni import spool
from ipamd import metrics
from ipamd.agent.cluster.cache_wait import CacheWait, Unseen
from ipamd.agent.cluster.remote_conntrack import RemoteConntrack
from ipamd.agent.supervisor import Job
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.datapath.pods import naming
from ipamd.datapath.policy.presence import POLICY
from ipamd.datapath.policy.table import PolicyTable
from ipamd.errors import KernelError, Problem, some
from ipamd.kube import policies
from ipamd.kube.client import Client
from ipamd.kube.watch import Watch
from ipamd.model import Address, Allocation, Pod, Sandbox
from ipamd.policy.api import DIRECTIONS, PROTOCOLS, Labels, Workload
from ipamd.policy.compiler import Compiler
from ipamd.policy.explanation import Connection, explain
from ipamd.policy.index import ClusterIndex, LocalSandbox
from ipamd.policy.ruleset import Change

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_MANY_ELEMENTS = 1000


class Enforcer:
    def __init__(self, settings: Settings, client: Client, monitor: TableMonitor) -> None:
        self._settings = settings
        self._index = index = ClusterIndex(settings.enforcing_mode == "strict")
        self._allocations: Mapping[Sandbox, Allocation] = {}
        self._by_veth: dict[str, Sandbox] = {}
        self._table = PolicyTable()
        self._monitor = monitor
        monitor.watch([POLICY], self._table.port, self._on_table_change)
        self._remote_conntrack = RemoteConntrack(index)
        self._compiler: Compiler | None = None  # None while the table is not known to be ours
        self._failure: KernelError | None = None
        self._must_check_table = False
        self._changed = Wakeup()
        self._cache_wait = CacheWait()
        self._in_force = asyncio.Event()
        # The UIDs of pods that appeared while the watch of policies or of namespaces was behind.
        self._early: set[str] = set()
        self._policies = policies.watch(client)
        self._pods = policies.watch_pods(client, settings.node_name, settings.annotate_pod_ip)
        self._namespaces = policies.watch_namespaces(client)
        self._watches: dict[str, Watch[Any]] = {
            "the NetworkPolicies": self._policies,
            "the cluster's pods": self._pods,
            "the namespaces": self._namespaces,
        }
        self._policies.on_change(index.put_policy)
        self._pods.on_change(self._note_pod)
        self._namespaces.on_change(self._note_namespace)
        for watch in self._watches.values():
            watch.on_update(self._on_watch_update)
        metrics.REPAIRS.labels("policy")
        metrics.ERRORS.labels("policy")

    def adopt(
        self, allocations: Mapping[Sandbox, Allocation], foreign: Collection[Address]
    ) -> None:
        """Call this at start. `allocations` must be a view that stays current.

        `foreign` are the egress addresses on veths that are not ours.
        """
        if foreign:
            log.warning(
                "NetworkPolicy does not cover the second veth, for egress, that "
                "amazon-vpc-cni-k8s gave to %d pods; replace those pods",
                len(foreign),
            )
        self._allocations = allocations
        if bypassing := sorted(
            repr(str(allocation))
            for sandbox, allocation in allocations.items()
            if allocation.datapath != "veth"
            and not spool.holds(sandbox.container_id, sandbox.ifname)
        ):
            raise Problem(
                "IPAMD_NETWORK_POLICY is 'true', and pods that were wired with ipvlan would "
                f"bypass it: {some(bypassing)}",
                "delete those pods first, or leave it false until they have been replaced",
            )
        for allocation in allocations.values():
            self._note_sandbox(allocation)

    def tasks(self) -> dict[str, Job]:
        return {
            "policy": self._run,
            "policy's watch of policies": self._policies.run,
            "policy's watch of pods": self._pods.run,
            "policy's watch of namespaces": self._namespaces.run,
            "remote conntrack": self._remote_conntrack.run,
        }

    async def until_in_force(self) -> None:
        await self._in_force.wait()

    async def until_known(self, pod: Pod | None, uid: str, deadline: float) -> None:
        await self._cache_wait.until_seen(lambda: self._check_known(pod, uid), deadline)

    def why_add_fails(self) -> Unseen | None:
        """Why no pod can start."""
        for what, watch in self._watches.items():
            if not watch.synced:
                return Unseen("no pod's NetworkPolicy is known", what, watch)
        if self._policies.nameless:  # it could be for any namespace
            return Unseen("no pod's NetworkPolicy is known", "every policy", self._policies)
        return None

    @contextmanager
    def with_rules(self, allocation: Allocation) -> Iterator[None]:
        older = self._by_veth.get(allocation.veth)
        self._note_sandbox(allocation)
        try:
            self._enforce()
            yield
        except BaseException:
            self.remove_rules(allocation)
            raise
        finally:
            if older:
                self._note_sandbox(self._allocations[older])
        if older:  # the new veth has its old name, and must not be allowed to use its address
            with suppress(KernelError):  # which has been logged, and is tried again
                self._enforce()

    def remove_rules(self, allocation: Allocation) -> None:
        if self._by_veth.get(allocation.veth) == allocation.sandbox:
            del self._by_veth[allocation.veth]
        self._index.put_sandbox(allocation.sandbox, None)
        self._changed.notify()

    def drops(self) -> dict[str, int]:
        try:
            return self._table.drops()
        except KernelError:
            return {}

    def isolated(self) -> dict[str, int]:
        return {way: self._compiler.isolated(way) for way in DIRECTIONS} if self._compiler else {}

    @property
    def is_current(self) -> bool:
        return bool(self._compiler) and all(watch.live for watch in self._watches.values())

    def explain(self, source: str, destination: str, protocol: str, port: int) -> dict[str, Any]:
        if problem := self.why_add_fails() or self._failure:
            return {"cause": problem.cause, "remedy": problem.remedy}
        ends = ip_address(source), ip_address(destination)
        rulings = explain(self._index, Connection(*ends, PROTOCOLS[protocol], port))
        return {"rulings": [ruling._asdict() for ruling in rulings]}

    async def _run(self) -> None:
        self._compiler = None  # after a bug, the whole table is written again
        while True:
            began = now()
            try:
                self._enforce()
            except KernelError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            # During many changes, half of the time is left for ADDs and for the watches.
            await asyncio.sleep(min(now() - began, 1))
            await self._changed.wait()

    def _enforce(self) -> None:
        if not all(watch.synced for watch in self._watches.values()):
            return
        if not self._compiler or self._compiler.isolates_any:
            self._remote_conntrack.note(self._index.before)
        try:
            self._commit()
        except KernelError as error:
            metrics.ERRORS.labels("policy").inc()
            if not self._failure:
                log.error("%s", error)
            self._compiler, self._failure = None, error
            self._changed.notify()
            raise
        self._failure = None

    def _commit(self) -> None:
        must_check, self._must_check_table = self._must_check_table, False
        if self._compiler and (not must_check or self._table.has_all_rules()):
            try:
                return self._send(self._table.apply, self._compiler.advance())
            except KernelError as error:
                log.debug("%s", error.cause)
        self._compiler = Compiler(self._index)
        self._send(self._table.replace, self._compiler.advance())
        if self._in_force.is_set():
            metrics.REPAIRS.labels("policy").inc()
            log.warning("repaired the nftables table of NetworkPolicy")
        else:
            count, mode = len(self._policies.objects), self._settings.enforcing_mode
            log.info("enforcing NetworkPolicy (%s); the cluster has %d", mode, count)
            self._in_force.set()
        return None

    def _send(self, send: Callable[[Change], None], change: Change) -> None:
        if change.elements < _MANY_ELEMENTS:
            send(change)
            return
        with self._monitor.unsubscribed():
            send(change)

    def _note_sandbox(self, allocation: Allocation) -> None:
        # A running veth gets its spare name when a newer sandbox of the same pod is added.
        spare = naming.spare_name(self._settings.veth_prefix, allocation.sandbox)
        addresses = tuple(address.packed for address in allocation.addresses)
        local = LocalSandbox(
            allocation.pod, allocation.pod_uid, addresses, (allocation.veth, spare)
        )
        self._index.put_sandbox(allocation.sandbox, local)
        self._by_veth[allocation.veth] = allocation.sandbox

    def _check_known(self, pod: Pod | None, uid: str) -> None:
        if problem := self.why_add_fails():
            raise problem
        if pod is None:
            return
        unknown = f"the NetworkPolicy of {pod} is not known"
        if (found := self._index.local_pod(pod, uid)) is None:
            raise Unseen(unknown, "that pod on this node", self._pods)
        if not self._index.knows_namespace(pod.namespace):
            raise Unseen(unknown, f"namespace {pod.namespace}", self._namespaces)
        if found.uid in self._early:
            behind = self._namespaces if self._policies.live else self._policies
            raise Unseen(unknown, "the policies and namespaces since that pod came", behind)

    def _note_pod(self, old: Workload | None, new: Workload | None) -> None:
        self._index.put_pod(old, new)
        if new and new.local and not (old and old.uid == new.uid):
            self._early.add(new.uid)

    def _note_namespace(
        self, old: tuple[str, Labels] | None, new: tuple[str, Labels] | None
    ) -> None:
        if new:
            self._index.put_namespace(*new)
        elif old:
            self._index.put_namespace(old[0], None)

    def _on_watch_update(self) -> None:
        if self._policies.live and self._namespaces.live:
            self._early.clear()
        if self._index.before or self._index.namespaces_to_compile or not self._compiler:
            self._changed.notify()
        self._cache_wait.wake()

    def _on_table_change(self, changed: bool) -> None:
        if changed:
            self._compiler = None
        else:
            self._must_check_table = True
        self._changed.notify()
