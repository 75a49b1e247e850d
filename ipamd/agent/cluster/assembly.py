"""Puts together the parts that use Kubernetes. It is imported only when there is a cluster."""

import asyncio
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.cluster import hand_back, pools
from ipamd.agent.cluster.annotations import Annotator
from ipamd.agent.cluster.branch_pods import BranchPods
from ipamd.agent.cluster.demand import Forecast
from ipamd.agent.cluster.events import ShortageReporter, record_refusal
from ipamd.agent.cluster.node_settings import NodeSettings
from ipamd.agent.cluster.pool_choice import PoolChooser
from ipamd.agent.cluster.trunk import TrunkRequest
from ipamd.agent.sandboxes.placement import POOL_ANNOTATION
from ipamd.agent.supervisor import Job, Supervisor
from ipamd.config import Settings
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.errors import NoAddress, Problem
from ipamd.kube import eniconfigs, namespaces, node, pods, version
from ipamd.kube.connection import connect
from ipamd.kube.events import Recorder
from ipamd.model import Placement, Pod

if TYPE_CHECKING:
    from ipamd.agent.cluster.policy import Enforcer

log = logging.getLogger(__name__)

# How long the node's readiness may wait for the API server to report its version.
_VERSION_SECONDS = 1.0


class Cluster:
    def __init__(
        self,
        settings: Settings,
        state: NodeState,
        warm_pool: WarmPool,
        subnets: SubnetDiscovery,
        tables: TableMonitor,
    ) -> None:
        """Raises SettingsError if the API server's address or credentials are given wrongly."""
        self._settings = settings
        self._client = client = connect(settings)
        self._version = asyncio.create_task(version.ask(client), name="version")
        self._accepted = asyncio.Event()

        self._events = events = Recorder(client, settings.node_name)
        self._pods = own_pods = pods.watch(client, settings.node_name)
        self._node = own_node = node.watch(client, settings.node_name)
        spaces, configs = namespaces.watch(client, POOL_ANNOTATION), eniconfigs.watch(client)
        zone = state.instance.zone
        self._chooser = PoolChooser(settings, own_pods, own_node, spaces, configs, zone)
        forecast = Forecast(warm_pool, own_pods, self._chooser)
        self._shortages = shortages = ShortageReporter(
            settings, client, events, state, warm_pool, own_pods, own_node, forecast
        )
        NodeSettings(settings, state, own_node, events)
        own_node.on_list(self._warn_without_node)
        if not settings.manage_cordoned:
            own_node.on_change(lambda _, new: state.set_cordoned(bool(new and new.cordoned)))

        self._tasks: dict[str, Job] = {
            "watch of pods": own_pods.run,
            "watch of the Node": own_node.run,
            "forecast": forecast.run,
            "node condition": shortages.run,
            "events": events.run,
        }
        self._trunk = TrunkRequest(settings, client, state, own_node) if settings.pod_eni else None
        self.branch_pods = BranchPods(settings, own_pods, own_node, self.trunk_problem)
        if self._trunk:
            self._tasks |= {"watch of the CNINode": self._trunk.watch.run, "trunk": self._trunk.run}
        if settings.annotate_pod_ip:
            self._tasks["annotations"] = Annotator(client, state, own_pods).run
        if settings.custom_networking:
            pools.CustomNetworking(settings, own_node, configs, subnets)
        if settings.namespace_pools:
            pools.declare_each(configs, subnets)
            self._tasks["watch of namespaces"] = spaces.run
        if settings.custom_networking or settings.namespace_pools:
            self._tasks["watch of ENIConfigs"] = configs.run
        self.policy: Enforcer | None = None
        if settings.network_policy:
            from ipamd.agent.cluster import policy

            own = state.instance
            primary = [address for address in (own.address, own.address6) if address]
            self.policy = policy.Enforcer(settings, client, tables, events, primary, own.vpc_cidrs)

    @property
    def eni_config(self) -> str:
        """The name of the node's ENIConfig."""
        found = self._node.objects.get(("", self._settings.node_name))
        return pools.own_config(self._settings, found) if found else "default"

    @property
    def most_branches(self) -> int | None:
        found = self._node.objects.get(("", self._settings.node_name))
        return found.most_branches if found else None

    def trunk_problem(self) -> Problem | None:
        return self._trunk.problem() if self._trunk else None

    async def start(self, supervisor: Supervisor) -> None:
        """Raises Problem if Kubernetes is too old."""
        version.check(await self._version)
        self._accepted.set()
        supervisor.start(self._tasks)
        if self.policy:  # rules that no longer follow the cluster are worse than a restart
            supervisor.start(self.policy.tasks(), attempts=5)
            supervisor.start(self.policy.optional_tasks())

    async def until_version_checked(self) -> None:
        """It never returns if the server answers in time and is too old."""
        await asyncio.wait([self._version], timeout=_VERSION_SECONDS)
        if self._version.done():
            await self._accepted.wait()

    async def stop(self) -> None:
        if self._settings.canary:
            name = self._settings.node_name
            cached = self._node.objects.get(("", name))
            to_eks = bool(self.policy) and self._settings.policy_dialect == "eks"
            await hand_back.if_label_is_gone(self._client, name, cached, self._shortages, to_eks)

    async def place(
        self, pod: Pod, uid: str, annotations: Mapping[str, str] | None, deadline: float
    ) -> Placement:
        try:
            on_branch = await self.branch_pods.place(pod, uid, annotations, deadline)
            return on_branch or await self._chooser.place(pod, uid, annotations, deadline)
        except NoAddress as error:
            record_refusal(self._events, self._pods, pod, error, uid)
            raise

    def _warn_without_node(self) -> None:
        if not (self._node.objects or self._node.unreadable or self._node.nameless):
            log.warning(
                "the cluster has no Node %r; unless it is yet to join, correct MY_NODE_NAME",
                self._settings.node_name,
            )
