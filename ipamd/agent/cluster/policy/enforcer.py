"""Keeps the kernel's policy rules in step with the cluster and with the node's sandboxes.

What an earlier daemon left in the kernel stays as it is until the policies, and all that the
running pods' rules refer to, have been listed.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from cni import spool
from ipamd import metrics
from ipamd.agent.cluster.cache_wait import CacheWait, Unseen
from ipamd.agent.cluster.policy.cluster_size import ClusterSize
from ipamd.agent.cluster.policy.flows import FlowLog
from ipamd.agent.cluster.policy.peer_watches import PeerWatches
from ipamd.agent.cluster.policy.pod_lookup import PodLookup
from ipamd.agent.cluster.policy.pod_needs import PodNeeds
from ipamd.agent.cluster.policy.remote_conntrack import RemoteConntrack
from ipamd.agent.cluster.policy.sources import Sources
from ipamd.agent.supervisor import Job
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.datapath.pods import naming
from ipamd.datapath.policy import eks_agent, hooks, to_daemon
from ipamd.datapath.policy.presence import POLICY
from ipamd.datapath.policy.table import Count, PolicyTable
from ipamd.errors import KernelError, Problem, is_host_shortage, some
from ipamd.kube.client import Client
from ipamd.kube.events import Recorder
from ipamd.model import Address, Allocation, Pod, Sandbox
from ipamd.policy.api import DIRECTIONS, PROTOCOLS, Network
from ipamd.policy.chains import Logged
from ipamd.policy.compiler import Compiler
from ipamd.policy.dialects import Dialect
from ipamd.policy.explanation import Connection, explain
from ipamd.policy.index import ClusterIndex, Endpoint, LocalSandbox
from ipamd.policy.needs import Need
from ipamd.policy.ruleset import Change

if TYPE_CHECKING:
    from ipamd.agent.cluster.policy.domain_names import DomainNames

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_MANY_ELEMENTS = 1000
# The kernel's sets may hold this many members for each peer that IPAMD_POLICY_MAX_PEERS allows.
_MEMBERS_FOR_EACH_PEER = 3


class Enforcer:
    def __init__(
        self,
        settings: Settings,
        client: Client,
        monitor: TableMonitor,
        events: Recorder,
        primary_addresses: Collection[Address] = (),
        vpc_cidrs: Collection[Network] = (),
    ) -> None:
        self._settings, self._monitor, self._events = settings, monitor, events
        eks = settings.policy_dialect == "eks"
        open_addresses = tuple(address.packed for address in primary_addresses if eks)
        resolvers = tuple(address.packed for address in settings.policy_resolvers)
        dialect = Dialect(eks, (), open_addresses, resolvers)
        self._index = index = ClusterIndex(settings.enforcing_mode == "strict", dialect)
        self._allocations: Mapping[Sandbox, Allocation] = {}
        self._last_compiler: Compiler | None = None  # the one whose rules the kernel last took
        self._by_veth: dict[str, Sandbox] = {}

        self._remote_conntrack = conntrack = RemoteConntrack(index)
        self._sources = Sources(client, settings.node_name, index, self._on_source_update)
        size = ClusterSize(client)
        self._peers = PeerWatches(settings, client, index, events, conntrack, size, self._on_update)
        self._sources.namespaces.on_change(self._peers.note_namespace)
        self._needs = PodNeeds(index, events)
        self._lookup = PodLookup(client, size)
        self.flows = self._flow_log(vpc_cidrs)
        self._domain_names: DomainNames | None = None
        self._can_queue = True

        options = hooks.Options(settings.policy_audit, bool(self.flows), open_addresses)
        self._table = PolicyTable(options)
        monitor.watch([POLICY], self._table.port, self._on_table_change)
        self._compiler: Compiler | None = None  # None while the table is not known to be ours
        self._failure: KernelError | None = None
        self._must_check_table = False
        self._needs_are_stale = True
        self._planned_revision = -1  # of the policies
        self._changed = Wakeup()
        self._cache_wait = CacheWait()
        self._in_force = asyncio.Event()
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
            **self._sources.tasks(),
            "policy's watch of peers": self._peers.run,
            "remote conntrack": self._remote_conntrack.run,
        }

    def optional_tasks(self) -> dict[str, Job]:
        """Tasks whose failure does not make the rules wrong."""
        flows = {"flow log": self.flows.run} if self.flows else {}
        return {"policy takeover": self._take_over, **flows}

    async def until_in_force(self) -> None:
        await self._in_force.wait()

    async def until_known(self, pod: Pod | None, uid: str, deadline: float) -> None:
        await self._cache_wait.until_seen(lambda: self._check_known(pod, uid), deadline)

    def why_add_fails(self) -> Unseen | None:
        """Why no pod can start."""
        if problem := self._sources.why_add_fails():
            return problem
        if self._in_force.is_set():
            return None
        return self._unloaded("the running pods' rules are", self._needs.of_running())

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

    def update_rules(self, allocation: Allocation) -> None:
        self._note_sandbox(allocation)
        self._on_source_update()

    def remove_rules(self, allocation: Allocation) -> None:
        if self._by_veth.get(allocation.veth) == allocation.sandbox:
            del self._by_veth[allocation.veth]
        self._index.put_sandbox(allocation.sandbox, None)
        self._on_source_update()

    def counters(self) -> dict[str, Count]:
        try:
            return self._table.counters()
        except KernelError:
            return {}

    def sizes(self) -> tuple[int, int]:
        """The peers that the watches hold, and the addresses that DNS has given to pods."""
        return self._peers.held, len(self._domain_names.learnt) if self._domain_names else 0

    def isolated(self) -> dict[str, int]:
        return {way: self._compiler.isolated(way) for way in DIRECTIONS} if self._compiler else {}

    @property
    def is_current(self) -> bool:
        is_complete = self._compiler is not None and not self._compiler.waiting
        return is_complete and self._sources.are_live and self._peers.are_live

    async def explain(
        self,
        source: str,
        destination: str,
        protocol: str,
        port: int,
        dialled: tuple[str, int] | None = None,
    ) -> dict[str, Any]:
        """`dialled` is the address and port of the Service that leads to the destination."""
        index, start, end = self._index, ip_address(source), ip_address(destination)
        service = (ip_address(dialled[0]), int(dialled[1])) if dialled else None
        connection = Connection(start, end, PROTOCOLS[protocol], port, service)
        if problem := self.why_add_fails() or self._failure or self._unloaded_at(start, end):
            return {"cause": problem.cause, "remedy": problem.remedy}
        unwatched = {}
        if end.packed not in index.endpoints and (pod := await self._lookup.ask(end)):
            unwatched[end.packed] = Endpoint(pod, index.namespace(pod.namespace))
        names, asked = self._domain_names, service[0] if service else end
        learnt = names.patterns(start.packed, asked.packed) if names else ()
        rulings = explain(index, connection, unwatched, learnt, self._settings.policy_audit)
        return {"rulings": [ruling._asdict() for ruling in rulings]}

    async def _run(self) -> None:
        self._compiler = None  # after a bug, the whole table is written again
        while True:
            began = now()
            try:
                self._enforce()
            except KernelError:
                await asyncio.sleep(max(_RETRY_SECONDS, 10 * (now() - began)))
                continue
            # During many changes, half of the time is left for ADDs and for the watches.
            await asyncio.sleep(min(now() - began, 1))
            await self._changed.wait()

    async def _take_over(self) -> None:
        """Removes the filters of EKS's agent once our rules are in force. Until then both apply."""
        await self._in_force.wait()
        names = (name for each in self._allocations.values() for name in self._veths(each))
        if cleared := eks_agent.remove_filters(names):
            log.info("removed the filters of aws-eks-nodeagent from %d pods", len(cleared))

    def _enforce(self) -> None:
        is_first = not self._in_force.is_set()
        if is_first and self._sources.unlisted():
            return
        self._update_needs()
        if is_first and self._peers.missing(self._needs.of_running()):
            return
        has_rules = not self._compiler or self._compiler.has_rules
        self._remote_conntrack.note(self._index.before if has_rules else {})
        try:
            self._commit()
        except KernelError as error:
            metrics.ERRORS.labels("policy").inc()
            if not self._failure:
                log.error("%s", error)
                self._events.warn(self._events.node, "PolicyNotApplied", str(error))
            self._compiler, self._failure = None, error
            self._changed.notify()
            raise
        finally:
            if is_first:
                self._cache_wait.wake()
        self._failure = None

    def _update_needs(self) -> None:
        if not self._needs_are_stale:
            return
        older = self._last_compiler.needs_of_waiting() if self._last_compiler else set()
        revision = self._index.policies.revision
        self._peers.estimates_service_range = self._sources.lack_service_ranges
        self._peers.want(self._needs.of_all() | older, revision != self._planned_revision)
        self._needs_are_stale, self._planned_revision = False, revision

    def _commit(self) -> None:
        must_check, self._must_check_table = self._must_check_table, False
        if self._compiler and (not must_check or self._table.has_all_rules()):
            try:
                return self._advance(self._compiler, is_whole=False)
            except KernelError as error:
                log.debug("%s", error.cause)
        most_members = _MEMBERS_FOR_EACH_PEER * self._settings.policy_max_peers
        logged = self._logged if self.flows else "off"
        self._compiler = Compiler(
            self._index, logged, self._is_loaded, most_members, self._last_compiler
        )
        self._advance(self._compiler, is_whole=True)
        if self._in_force.is_set():
            metrics.REPAIRS.labels("policy").inc()
            log.warning("repaired the nftables table of NetworkPolicy")
            return None
        settings, count = self._settings, len(self._index.policies)
        mode = f"{settings.enforcing_mode}, {settings.policy_dialect} dialect"
        log.info("enforcing NetworkPolicy (%s); the cluster has %d", mode, count)
        if settings.policy_audit:
            log.warning("IPAMD_POLICY_AUDIT is on: what policies deny is only logged, and passes")
        self._in_force.set()
        return None

    def _advance(self, compiler: Compiler, is_whole: bool) -> None:
        waiting, change = compiler.waiting, compiler.advance()
        if not self._domain_names and any(which.kind == "expiring" for which in change.new_sets):
            self._start_domain_names(change, is_whole)
        if self._domain_names:
            self._domain_names.amend(change, is_whole)
        self._send(self._table.replace if is_whole else self._table.apply, change)
        self._last_compiler = compiler
        if self._domain_names:
            self._domain_names.follow(compiler)
        if self.flows:
            self.flows.note(change, is_whole)
        if compiler.waiting != waiting:  # waiting pods keep the watches of their old rules
            self._on_source_update()

    def _start_domain_names(self, change: Change, is_whole: bool) -> None:
        if not self._can_queue:
            return
        from ipamd.agent.cluster.policy.domain_names import DomainNames  # its parser takes memory

        try:
            self._domain_names = DomainNames(self._index, self._table, is_in_place=not is_whole)
        except KernelError as error:
            if is_host_shortage(error) or not is_whole:
                raise  # the table may have been changed by others. It is written anew
            self._can_queue = False
            message = f"domain names in policies allow nothing on this node: {error}"
            log.error("%s", message)
            self._events.warn(self._events.node, "PolicyFailsClosed", message)
            return
        if is_whole:
            self._domain_names.adopt(each for each in change.new_sets if each.kind == "expiring")

    @property
    def _logged(self) -> Logged:
        """Which flows are logged. An audit always logs denials, or it would show nothing."""
        chosen = self._settings.policy_log
        return "denied" if chosen == "off" and self._settings.policy_audit else chosen

    def _flow_log(self, vpc_cidrs: Collection[Network]) -> FlowLog | None:
        if self._logged == "off":
            return None
        try:
            to_daemon.check_logging()
            return FlowLog(self._index, self._lookup, self._settings.policy_audit, vpc_cidrs)
        except KernelError as error:
            log.warning("there is no flow log: %s", error)
            return None

    def _send(self, send: Callable[[Change], None], change: Change) -> None:
        if change.elements < _MANY_ELEMENTS:
            send(change)
            return
        with self._monitor.unsubscribed(self._table.generation):
            send(change)

    def _veths(self, allocation: Allocation) -> tuple[str, str]:
        """A running veth gets its spare name when a newer sandbox of the same pod is added."""
        prefix = naming.prefix_for(self._settings.veth_prefix, allocation.branch)
        return allocation.veth, naming.spare_name(prefix, allocation.sandbox)

    def _note_sandbox(self, allocation: Allocation) -> None:
        addresses = tuple(address.packed for address in allocation.addresses)
        local = LocalSandbox(allocation.pod, allocation.pod_uid, addresses, self._veths(allocation))
        self._index.put_sandbox(allocation.sandbox, local)
        self._by_veth[allocation.veth] = allocation.sandbox
        self._needs_are_stale = True

    def _check_known(self, pod: Pod | None, uid: str) -> None:
        if problem := self._sources.why_add_fails():
            raise problem
        wanted = self._needs.of(self._sources.local_pod(pod, uid)) if pod else ()
        if problem := self.why_add_fails() or self._unloaded(f"the rules of {pod} are", wanted):
            self._peers.hurry()
            raise problem
        # Write the running pods' rules first, because this pod may reuse an address.
        if not self._in_force.is_set():
            self._enforce()

    def _is_loaded(self, wanted: Collection[Need]) -> bool:
        return self._peers.missing(wanted) is None

    def _unloaded(self, subject: str, wanted: Collection[Need]) -> Unseen | None:
        self._update_needs()
        if watch := self._peers.missing(wanted):
            return Unseen(f"{subject} not known", "the peers in those rules", watch)
        return None

    def _unloaded_at(self, *addresses: Address) -> Unseen | None:
        found = (self._index.endpoints.get(address.packed) for address in addresses)
        wanted = {
            need for each in found if each and each.veths for need in self._needs.of(each.pod)
        }
        return self._unloaded("the pod's newest rules are", wanted)

    def _on_source_update(self) -> None:
        self._needs_are_stale = True
        self._changed.notify()
        self._cache_wait.wake()

    def _on_update(self) -> None:
        if self._index.has_changed or not self._compiler or self._compiler.waiting:
            self._changed.notify()
        self._cache_wait.wake()

    def _on_table_change(self, changed: bool) -> None:
        if changed:
            self._compiler = None
        else:
            self._must_check_table = True
        self._changed.notify()
