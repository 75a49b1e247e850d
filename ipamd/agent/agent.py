"""Where the daemon's parts are put together, and its background tasks listed."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ipamd.agent import hints, leaks, peering, placement, startup, upkeep
from ipamd.agent.bell import now
from ipamd.agent.errands import Errands
from ipamd.agent.features import Features
from ipamd.agent.ledger import Ledger
from ipamd.agent.queue import Queue
from ipamd.agent.reconciler import Reconciler
from ipamd.agent.repair import Repair
from ipamd.agent.report import report
from ipamd.agent.sandboxes import Sandboxes
from ipamd.agent.surveyor import Surveyor
from ipamd.agent.wiring import Wiring
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.config import Settings, has_kubernetes
from ipamd.datapath import conntrack, nftables
from ipamd.datapath.netlink import Netlink
from ipamd.datapath.nft_monitor import TableMonitor
from ipamd.errors import KernelError, NoAddress
from ipamd.model import Confirmed, Placement, Pod
from ipamd.pool import outlook
from ipamd.pool.pool import Pool
from ipamd.pool.targets import Targets
from ipamd.store.database import Database

if TYPE_CHECKING:
    from ipamd.agent.cluster import Cluster
    from ipamd.agent.cluster_policy import Enforcer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agent:
    settings: Settings
    ledger: Ledger
    queue: Queue
    wiring: Wiring
    sandboxes: Sandboxes
    repair: Repair
    reconciler: Reconciler
    checkpointer: upkeep.Checkpointer
    metadata: Metadata
    ec2: Ec2
    surveyor: Surveyor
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
            startup.reach_ec2(settings, instance, folder),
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
        book = startup.open_book(stored, recovered, settings)
        if policy:
            policy.adopt(book.allocations, recovered.foreign_egress)
        confirmed = record.confirmed if record else Confirmed()
        pool = Pool({}, limits, Targets.of(settings), book, confirmed, now())
        # The look gets a connection of its own, since it runs beside the hints.
        blind = startup.look_in_metadata(Metadata(settings.metadata_endpoint))
        errands = Errands(ec2, blind if settings.metadata_only else ec2.look)
        ledger = Ledger(pool, database, instance)
        ledger.overrides |= record.overrides if record and cluster else {}
        ledger.former_sysctls = record.former_sysctls if record else {}
        queue = Queue(ledger, settings.add_timeout)
        surveyor = Surveyor(settings, ec2, ledger, queue, record.spec if record else None)
        await asyncio.gather(startup.first_look(pool, errands), surveyor.start())

        ledger.rewrite()
        wiring = Wiring(settings, ledger, host, recovered.pods)
        place = cluster.place if cluster else partial(_place_alone, settings)
        sandboxes = Sandboxes(ledger, queue, wiring, place, policy)
        repair = Repair(settings, ledger, wiring, sandboxes, tables)
        reconciler = Reconciler(ledger, queue, errands, surveyor, repair.after_our_change)
        checkpointer = upkeep.Checkpointer(ledger, folder)
        return cls(
            settings,
            ledger,
            queue,
            wiring,
            sandboxes,
            repair,
            reconciler,
            checkpointer,
            metadata,
            ec2,
            surveyor,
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
            self.repair.follow_nat(),
            self.repair.end_draining(),
            self.wiring.delete_cut_veths(),
            self.checkpointer.run(),
            upkeep.end_flows(self.ledger),
            upkeep.end_cooldowns(self.ledger),
            upkeep.catch_up(self.ledger, self.sandboxes),
            hints.watch(
                self.metadata,
                self.ec2,
                self.ledger,
                self.settings.ipv6,
                self.repair.after_our_change,
            ),
        ]
        if not self.settings.metadata_only:
            tasks.append(self.surveyor.run())
        if self.settings.changes_ec2 and not self.settings.no_leak_sweep:
            tasks.append(leaks.sweep_for_ever(self.ec2, self.settings.leak_sweep_period))
        if self.settings.spare_peered_vpcs:
            tasks.append(peering.watch(self.ec2, self.ledger, self.repair.after_our_change))
        if self.cluster:
            # First, so that the Node's last known settings hold before the pool takes a step.
            tasks.insert(
                0, self.cluster.run(self.ledger, self.queue, self._shortage, self.surveyor)
            )
        return tasks

    async def until_able(self) -> None:
        await self.ledger.until_able()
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
        pool, at = self.ledger.pool, now()
        if pool.pick() is not None:
            return None
        deadline = at + self.settings.add_timeout
        return outlook.hopeless(pool, self.ledger.instance.type, 0, 0, deadline, at)

    def report(self, ready: bool) -> dict[str, Any]:
        error, missing = self.reconciler.last_error, self.features.missing
        return report(self.ledger, self.queue, self.surveyor, error, ready) | {
            "nat": {"backend": self.settings.nat_backend, "draining": self.repair.draining},
            "missing_features": [feature._asdict() for feature in missing],
        }

    async def take_charge(self) -> None:
        """Returns once the kernel is as declared."""
        asyncio.get_running_loop().add_reader(self.tables.fileno(), self.tables.read)
        if not self.policy and nftables.remove_policy_table():
            log.info("removed the rules of NetworkPolicy, since IPAMD_NETWORK_POLICY is off")
        self.sandboxes.finish_spooled()
        await self.repair.start()
        pool, instance = self.ledger.pool, self.ledger.instance
        if not any(eni.is_primary and eni.id in pool.linked for eni in pool.managed()):
            raise KernelError(
                "; ".join(self.repair.unmended)
                or f"no link has the primary ENI's MAC {instance.mac}",
                "run ipamd as root in the host's network namespace, with CAP_NET_ADMIN",
            )
        await self.repair.nat.converge()
        if not self.knows_cooldowns:
            held = (a for eni in pool.managed() for block in eni.blocks for a in block)
            if idle := [address for address in held if address not in pool.book.holders]:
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
    from ipamd.agent.cluster import Cluster

    return Cluster(settings, tables)
