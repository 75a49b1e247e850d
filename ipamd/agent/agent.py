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

    @classmethod
    async def start(cls, settings: Settings, folder: Path) -> Self:
        """Returns once the kernel is as declared, with every running pod accounted for."""
        cluster = _cluster(settings)
        policy = cluster.policy if cluster else None
        database = Database(folder)
        stored = database.stored
        metadata = Metadata(settings.metadata_endpoint)
        instance, record = await startup.identify(settings, metadata, stored.node)
        ec2 = await startup.reach_ec2(settings, instance)
        limits = await startup.learn_limits(settings, ec2, instance, record)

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
        queue = Queue(ledger, settings.add_timeout)
        surveyor = Surveyor(settings, ec2, ledger, queue, record.spec if record else None)
        await asyncio.gather(startup.first_look(pool, errands), surveyor.start())

        ledger.rewrite()
        wiring = Wiring(settings, ledger, host, recovered.pods)
        place = cluster.place if cluster else partial(_place_alone, settings)
        sandboxes = Sandboxes(ledger, queue, wiring, place, policy)
        repair = Repair(settings, ledger, wiring, sandboxes)
        reconciler = Reconciler(ledger, queue, errands, surveyor, repair.after_our_change)
        checkpointer = upkeep.Checkpointer(ledger, folder)
        agent = cls(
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
        )
        await agent._take_charge(knows_cooldowns=stored.continued)
        return agent

    @property
    def policy(self) -> "Enforcer | None":
        return self.cluster.policy if self.cluster else None

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        tasks = [
            self.reconciler.run(),
            self.repair.watch_routing(),
            self.repair.watch_nat(),
            self.wiring.delete_cut_veths(),
            self.checkpointer.run(),
            upkeep.end_cooldowns(self.ledger),
            upkeep.catch_up(self.ledger, self.sandboxes),
            hints.watch(
                self.metadata, self.ec2, self.ledger, self.settings.ipv6, self.repair.declare_nat
            ),
        ]
        if not self.settings.metadata_only:
            tasks.append(self.surveyor.run())
        if self.settings.changes_ec2 and not self.settings.no_leak_sweep:
            tasks.append(leaks.sweep_for_ever(self.ec2, self.settings.leak_sweep_period))
        if self.settings.spare_peered_vpcs:
            tasks.append(peering.watch(self.ec2, self.ledger, self.repair.declare_nat))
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
        return report(self.ledger, self.queue, self.surveyor, self.reconciler.last_error, ready)

    async def _take_charge(self, knows_cooldowns: bool) -> None:
        if not self.policy and nftables.remove_policy_table():
            log.info("removed the rules of NetworkPolicy, since IPAMD_NETWORK_POLICY is off")
        self.sandboxes.finish_spooled()
        self.repair.converge(expected=True)
        pool, instance = self.ledger.pool, self.ledger.instance
        if not any(eni.is_primary and eni.id in pool.linked for eni in pool.managed()):
            raise KernelError(
                "; ".join(self.repair.unmended)
                or f"no link has the primary ENI's MAC {instance.mac}",
                "run ipamd as root in the host's network namespace, with CAP_NET_ADMIN",
            )
        await self.repair.converge_nat()
        if not knows_cooldowns:
            held = (a for eni in pool.managed() for block in eni.blocks for a in block)
            if idle := [address for address in held if address not in pool.book.holders]:
                await asyncio.to_thread(conntrack.forget, idle)


async def _place_alone(
    settings: Settings, pod: Pod, uid: str, annotations: Mapping[str, str] | None
) -> Placement:
    return placement.in_node_pool(settings, pod, annotations or {})


def _cluster(settings: Settings) -> "Cluster | None":
    if not has_kubernetes(settings):
        if settings.service_host:
            log.warning("not using Kubernetes, which takes MY_NODE_NAME and a service account")
        return None
    from ipamd.agent.cluster import Cluster

    return Cluster(settings)
