"""Where the daemon's parts are put together, and its background tasks listed."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ipamd.agent import startup
from ipamd.agent.addresses import cooldown, leaks, metadata_watch, peering
from ipamd.agent.addresses.ec2_steps import Ec2Steps
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.reconciler import Reconciler
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.features import Features
from ipamd.agent.repair.routing import Repair
from ipamd.agent.report import report
from ipamd.agent.sandboxes import placement
from ipamd.agent.sandboxes.lifecycle import Sandboxes
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.config import Settings, has_kubernetes
from ipamd.datapath import conntrack
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.policy import presence
from ipamd.errors import KernelError, NoAddress
from ipamd.model import Confirmed, Placement, Pod
from ipamd.pool import shortage
from ipamd.pool.eni_states import EniState
from ipamd.pool.pool import Pool
from ipamd.pool.targets import Targets
from ipamd.store.database import Database

if TYPE_CHECKING:
    from ipamd.agent.cluster.assembly import Cluster
    from ipamd.agent.cluster.policy import Enforcer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agent:
    settings: Settings
    node_state: NodeState
    queue: Queue
    wiring: Wiring
    sandboxes: Sandboxes
    repair: Repair
    reconciler: Reconciler
    checkpointer: cooldown.Checkpointer
    metadata: Metadata
    ec2: Ec2
    discovery: SubnetDiscovery
    cluster: "Cluster | None"
    tables: TableMonitor
    features: Features
    knows_cooldowns: bool

    @classmethod
    async def assemble(cls, given: dict[str, str], folder: Path) -> Self:
        """Accounts for every running pod. Settings that cannot hold are refused here."""
        features = Features(given)
        settings = features.settings
        uses_kubernetes = _uses_kubernetes(settings)
        database = Database(folder)
        stored = database.stored
        metadata = Metadata(settings.metadata_endpoint)
        instance, record = await startup.identify(settings, metadata, stored.node)
        ec2, _ = await asyncio.gather(
            startup.reach_ec2(settings, instance),
            asyncio.to_thread(features.fit_to_host, instance),
        )
        limits = await startup.learn_limits(settings, ec2, instance, record)
        features.fit_to_instance_type(instance.type, limits)
        settings = features.settings

        tables = TableMonitor()
        cluster = _cluster(settings, tables) if uses_kubernetes else None
        policy = cluster.policy if cluster else None
        host = Netlink()
        recovered = startup.take_over_pods(settings, host, stored, folder)
        table = startup.open_table(stored, recovered, settings)
        if policy:
            policy.adopt(table.allocations, recovered.foreign_egress)
        confirmed = record.confirmed if record else Confirmed()
        pool = Pool({}, limits, Targets.of(settings), table, confirmed, now())
        # The look gets a connection of its own, since it runs beside the hints.
        blind = startup.look_in_metadata(Metadata(settings.metadata_endpoint))
        ec2_steps = Ec2Steps(ec2, blind if settings.metadata_only else ec2.look)
        node_state = NodeState(pool, database, instance)
        node_state.overrides |= record.overrides if record and cluster else {}
        node_state.former_sysctls = record.former_sysctls if record else {}
        queue = Queue(node_state, settings.add_timeout)
        discovery = SubnetDiscovery(
            settings, ec2, node_state, queue, record.spec if record else None
        )
        await asyncio.gather(startup.first_look(pool, ec2_steps), discovery.start())

        node_state.rewrite()
        wiring = Wiring(settings, node_state, host, recovered.pods)
        place = cluster.place if cluster else partial(_place_alone, settings)
        sandboxes = Sandboxes(node_state, queue, wiring, place, policy)
        repair = Repair(settings, node_state, wiring, sandboxes, tables)
        reconciler = Reconciler(node_state, queue, ec2_steps, discovery, repair.after_our_change)
        checkpointer = cooldown.Checkpointer(node_state, folder)
        return cls(
            settings,
            node_state,
            queue,
            wiring,
            sandboxes,
            repair,
            reconciler,
            checkpointer,
            metadata,
            ec2,
            discovery,
            cluster,
            tables,
            features,
            knows_cooldowns=stored.continued,
        )

    @property
    def policy(self) -> "Enforcer | None":
        return self.cluster.policy if self.cluster else None

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        tasks = [
            self.reconciler.run(),
            self.repair.watch_routing(),
            self.repair.nat.run(),
            self.repair.nat.run_legacy(),
            self.repair.follow_nat(),
            self.repair.end_draining(),
            self.wiring.delete_cut_veths(),
            self.checkpointer.run(),
            cooldown.end_flows(self.node_state),
            cooldown.end_cooldowns(self.node_state),
            cooldown.catch_up(self.node_state, self.sandboxes),
            metadata_watch.watch(
                self.metadata,
                self.ec2,
                self.node_state,
                self.settings.ipv6,
                self.repair.after_our_change,
            ),
        ]
        if not self.settings.metadata_only:
            tasks.append(self.discovery.run())
        if self.settings.changes_ec2 and not self.settings.no_leak_sweep:
            tasks.append(leaks.sweep_for_ever(self.ec2, self.settings.leak_sweep_period))
        if self.settings.spare_peered_vpcs:
            tasks.append(peering.watch(self.ec2, self.node_state, self.repair.after_our_change))
        if self.cluster:
            # First, so that the Node's last known settings hold before the pool takes a step.
            tasks.insert(
                0, self.cluster.run(self.node_state, self.queue, self._shortage, self.discovery)
            )
        return tasks

    async def until_able(self) -> None:
        await self.node_state.until_able()
        if self.cluster:
            await self.cluster.until_accepted()
        if self.policy:
            await self.policy.until_in_force()

    def obstacle(self) -> NoAddress | None:
        """Why an ADD would fail at once, going by what is known already."""
        return (self.policy.obstacle() if self.policy else None) or self._shortage()

    def explain_policy(self, question: Mapping[str, Any]) -> dict[str, Any]:
        """For `ipamctl trace`: which policies allow or deny a connection."""
        return self.policy.explain(**question) if self.policy else {"rulings": []}

    def _shortage(self) -> NoAddress | None:
        pool, at = self.node_state.pool, now()
        if pool.pick() is not None:
            return None
        deadline = at + self.settings.add_timeout
        return shortage.hopeless(pool, self.node_state.instance.type, 0, 0, deadline, at)

    def report(self, ready: bool) -> dict[str, Any]:
        error, missing = self.reconciler.last_error, self.features.missing
        return report(self.node_state, self.queue, self.discovery, error, ready) | {
            "nat": {"backend": self.settings.nat_backend, "draining": self.repair.draining},
            "missing_features": [feature._asdict() for feature in missing],
        }

    async def take_charge(self) -> None:
        """Returns once the kernel is as declared."""
        asyncio.get_running_loop().add_reader(self.tables.fileno(), self.tables.read)
        if not self.policy and presence.remove_policy_table():
            log.info("removed the rules of NetworkPolicy, since IPAMD_NETWORK_POLICY is off")
        self.sandboxes.finish_spooled()
        await self.repair.start()
        pool, instance = self.node_state.pool, self.node_state.instance
        if not any(e.is_primary and pool.state_of(e.id) is EniState.READY for e in pool.managed()):
            raise KernelError(
                "; ".join(self.repair.unmended)
                or f"no link has the primary ENI's MAC {instance.mac}",
                "run ipamd as root in the host's network namespace, with CAP_NET_ADMIN",
            )
        await self.repair.nat.start()
        if not self.knows_cooldowns:
            held = (a for eni in pool.managed() for block in eni.blocks for a in block)
            if idle := [address for address in held if address not in pool.table.holders]:
                await asyncio.to_thread(conntrack.forget, idle)


async def _place_alone(
    settings: Settings, pod: Pod, uid: str, annotations: Mapping[str, str] | None
) -> Placement:
    return placement.in_node_pool(settings, pod, annotations or {})


def _uses_kubernetes(settings: Settings) -> bool:
    uses = has_kubernetes(settings)
    if settings.service_host and not uses:
        log.warning("not using Kubernetes, which takes MY_NODE_NAME and a service account")
    return uses


def _cluster(settings: Settings, tables: TableMonitor) -> "Cluster":
    from ipamd.agent.cluster.assembly import Cluster

    return Cluster(settings, tables)
