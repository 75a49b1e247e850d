"""The parts of the agent, how they are put together, and their background tasks."""

import asyncio
import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cni import spool
from ipamd.agent import startup
from ipamd.agent.addresses import cooldown, eni_attributes, leaks, metadata_watch
from ipamd.agent.addresses.branches import Branches
from ipamd.agent.addresses.checkpointer import Checkpointer
from ipamd.agent.addresses.ec2_steps import Ec2Steps
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.peering import Peering
from ipamd.agent.addresses.reconciler import Reconciler
from ipamd.agent.addresses.source import Sources
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.repair.nat import NatRepair
from ipamd.agent.repair.routing import RoutingRepair
from ipamd.agent.sandboxes import placement, recovery
from ipamd.agent.sandboxes.add import Adder
from ipamd.agent.sandboxes.lifecycle import Sandboxes
from ipamd.agent.sandboxes.lost_veths import LostVeths
from ipamd.agent.sandboxes.policy import NoPolicy
from ipamd.agent.sandboxes.trial import Trial
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.agent.startup import StartupInfo
from ipamd.agent.supervisor import Job, Supervisor
from ipamd.agent.wakeup import now
from ipamd.aws.metadata import Metadata
from ipamd.config import Settings, has_kubernetes
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.datapath.pods import veth
from ipamd.datapath.policy import presence
from ipamd.errors import NoAddress, Problem
from ipamd.model import NODE_POOL
from ipamd.pool.pool import Pool
from ipamd.pool.subnets import follows_primary_groups
from ipamd.pool.targets import Targets

if TYPE_CHECKING:
    from ipamd.agent.cluster.assembly import Cluster
    from ipamd.agent.cluster.policy import Enforcer

log = logging.getLogger(__name__)

# At SIGTERM, work in progress gets this long to finish. That saves the next daemon EC2 calls.
_FINISH_SECONDS = 2.0


@dataclass(frozen=True)
class Agent:
    settings: Settings
    info: StartupInfo
    state: NodeState
    warm_pool: WarmPool
    branches: Branches
    subnets: SubnetDiscovery
    peering: Peering
    reconciler: Reconciler
    checkpointer: Checkpointer
    wiring: Wiring
    sandboxes: Sandboxes
    lost_veths: LostVeths
    trial: Trial
    adder: Adder
    tables: TableMonitor
    nat: NatRepair
    routing: RoutingRepair
    cluster: "Cluster | None"
    policy: "Enforcer | None"

    async def adopt_pods(self) -> None:
        had_database = self.info.database.stored.node is not None
        recovery.finish(self.wiring.host, self.info.recovered, had_database)

    async def learn_enis(self) -> None:
        """Nothing is served, and no rule is removed, before the node's ENIs are known."""
        await asyncio.gather(self.reconciler.first_describe(), self.subnets.start())
        if self.settings.exclude_peered_vpcs and self.info.database.stored.node is None:
            await self.peering.start()

    async def take_over_kernel(self) -> None:
        """Returns once the kernel is as declared."""
        self.state.store_all()
        asyncio.get_running_loop().add_reader(self.tables.fileno(), self.tables.read)
        if not self.policy and presence.remove_policy_table():
            log.info("removed the rules of NetworkPolicy, since IPAMD_NETWORK_POLICY is off")
        self.sandboxes.finish_spooled_dels()
        await self.routing.start()
        await self.nat.start()
        if not self.info.database.stored.existed:
            # The cooldowns are lost, so any free address may still have conntrack entries.
            enis = self.state.summary().serving
            addresses = (each for eni in enis for block in eni.blocks.values() for each in block)
            await cooldown.clear_conntrack([a.address for a in addresses if not a.allocation])

    def local_tasks(self) -> dict[str, Job]:
        """Those that need neither AWS nor Kubernetes."""
        return {
            "repair": self.routing.run,
            "rules for marks": self.routing.follow_nat,
            "draining": self.routing.end_draining,
            "nat": self.nat.run,
            "legacy iptables": self.nat.run_legacy,
            "link deletion": self.wiring.deleter.run,
            "lost veths": self.lost_veths.run,
            "trial": self.trial.run,
            "spool": self.sandboxes.watch_spool,
            "store": self.state.retry_storing,
            "checkpoint": self.checkpointer.run,
            "conntrack": partial(cooldown.end_flows, self.state),
            "cooldown": partial(cooldown.end_cooldowns, self.state),
        }

    def start_tasks(self, supervisor: Supervisor) -> None:
        settings, state, ec2 = self.settings, self.state, self.info.ec2
        metadata = Metadata(settings.metadata_endpoint)
        tasks = self.local_tasks()
        tasks["metadata"] = partial(metadata_watch.watch, metadata, state, settings.ipv6)
        if not settings.metadata_only:
            tasks["subnets"] = self.subnets.run
        if settings.changes_ec2 and not settings.no_leak_sweep:
            tasks["leak sweep"] = partial(leaks.sweep_for_ever, ec2, settings.leak_sweep_period)
        if settings.changes_ec2:
            tasks["tags"] = partial(eni_attributes.add_missing_tags, ec2, state)
        if follows_primary_groups(settings):
            tasks["security groups"] = partial(eni_attributes.follow_primary_groups, ec2, state)
        if settings.pod_eni:
            tasks["branches"] = partial(self.branches.describe, ec2)
        if settings.exclude_peered_vpcs:
            tasks["peering"] = self.peering.run
        supervisor.start(tasks)
        # A bug here may leave the pool's state inconsistent. A new daemon rebuilds that state.
        supervisor.start({"reconciler": self.reconciler.run}, attempts=1)
        if self.cluster:
            supervisor.start({"kubernetes": partial(self.cluster.start, supervisor)}, attempts=1)

    async def until_ready(self) -> None:
        """Until an ADD can be served."""
        await self.trial.passed_once.wait()
        await self.state.until_ready()
        if self.cluster:
            await self.cluster.until_version_checked()
        if self.policy:
            await self.policy.until_in_force()

    def why_not_ready(self) -> Problem | None:
        """Why no ADD can work on this node. A full node is ready, and so is one without EC2."""
        if problem := self.trial.problem:
            return problem
        if (pool := self.state.unavailable.get(NODE_POOL)) and pool.at > -math.inf:
            return pool.problem
        if not self.state.ready_enis():
            return Problem("no ENI has a link that is up", "run `ipamctl doctor`")
        return None

    def why_add_fails(self) -> NoAddress | None:
        """Why an ADD would fail at once, from what is known already."""
        if self.policy and (problem := self.policy.why_add_fails()):
            return problem
        return self.warm_pool.why_add_fails()

    async def stop(self) -> None:
        await self.reconciler.finish(_FINISH_SECONDS)
        await self.routing.finish(_FINISH_SECONDS)
        await self.nat.finish(_FINISH_SECONDS)
        self.checkpointer.write()
        veth.delete_pending(self.wiring.host)


def assemble(info: StartupInfo) -> Agent:
    """Only builds the parts. Raises Problem if the settings do not fit the running pods."""
    settings, record, ec2 = info.features.settings, info.record, info.ec2
    uses_kubernetes = has_kubernetes(settings)
    if not uses_kubernetes:
        record = replace(record, overrides={})
        if settings.service_host:
            log.warning("not using Kubernetes, which takes MY_NODE_NAME and a service account")

    table = startup.address_table(info.database.stored, info.recovered, settings)
    pool = Pool({}, record.limits, Targets.of(settings), table, record.confirmed, now())
    state = NodeState(pool, info.database, record)
    warm_pool = WarmPool(state, settings.add_timeout)
    subnets = SubnetDiscovery(settings, ec2, state, warm_pool, record.spec)
    describe = (
        startup.describe_from_metadata(settings, ec2.all_cards)
        if settings.metadata_only
        else ec2.describe_enis
    )
    reconciler = Reconciler(state, warm_pool, Ec2Steps(ec2, describe), subnets)

    tables, cluster = TableMonitor(), None
    if uses_kubernetes:
        from ipamd.agent.cluster.assembly import Cluster  # its libraries take memory

        cluster = Cluster(settings, state, warm_pool, subnets, tables)
    enforcer = cluster.policy if cluster else None
    if enforcer:
        enforcer.adopt(state.allocations, info.recovered.foreign_egress)

    place = cluster.place if cluster else partial(placement.without_kubernetes, settings)
    policy = enforcer or NoPolicy()
    wiring = Wiring(settings, state, info.host, info.recovered.pods)
    spool_folder = str(info.folder / Path(spool.FOLDER).name)
    branches = Branches(state, wiring.trunk_is_up, settings.add_timeout)
    sources = Sources(warm_pool, branches)
    sandboxes = Sandboxes(state, sources, policy, wiring, spool_folder)
    if cluster:
        cluster.branch_pods.on_annotation(sandboxes.name_adopted)
    lost_veths = LostVeths(state, wiring, sandboxes)
    nat = NatRepair(settings.nat_backend, tables)
    return Agent(
        settings=settings,
        info=info,
        state=state,
        warm_pool=warm_pool,
        branches=branches,
        subnets=subnets,
        peering=Peering(ec2, state),
        reconciler=reconciler,
        checkpointer=Checkpointer(state, info.folder),
        wiring=wiring,
        sandboxes=sandboxes,
        lost_veths=lost_veths,
        trial=Trial(info.folder, info.database.try_writing),
        adder=Adder(settings, state, place, sources, policy, wiring, sandboxes),
        tables=tables,
        nat=nat,
        routing=RoutingRepair(settings, state, wiring, lost_veths, nat),
        cluster=cluster,
        policy=enforcer,
    )
