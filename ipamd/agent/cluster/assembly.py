"""Where the parts that use Kubernetes are put together. Imported only when there is a cluster."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.cluster import pools
from ipamd.agent.cluster.annotations import Annotator
from ipamd.agent.cluster.demand import Forecast
from ipamd.agent.cluster.events import Notices, record_refusal
from ipamd.agent.cluster.node_settings import NodeSettings
from ipamd.agent.cluster.pool_choice import Placer
from ipamd.agent.sandboxes.placement import POOL_ANNOTATION
from ipamd.config import Settings
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.errors import NoAddress
from ipamd.kube import access, eniconfigs, namespaces, node, pods, version
from ipamd.kube.client import Client
from ipamd.kube.events import Recorder
from ipamd.kube.node import OwnNode
from ipamd.model import Placement, Pod

if TYPE_CHECKING:
    from ipamd.agent.cluster.policy import Enforcer

log = logging.getLogger(__name__)

# How long the network configuration may wait for the API server to say its version. The question
# was sent when the daemon began to start.
_VERSION_SECONDS = 1.0


class Cluster:
    def __init__(self, settings: Settings, monitor: TableMonitor) -> None:
        """Raises SettingsError if the way to the API server is given wrongly."""
        if settings.kubeconfig:
            from ipamd.kube import kubeconfig  # with YAML, which a DaemonSet has no need of

            way = kubeconfig.load(Path(settings.kubeconfig), access.endpoint(settings))
        else:
            way = access.service_account(settings)
        self._settings = settings
        self._client = client = Client(way)
        self._events = Recorder(client, settings.node_name)
        # A watch asks nothing of the API server until it is run.
        self._pods = pods.watch(client, settings.node_name)
        self._node = node.watch(client, settings.node_name)
        self._namespaces = namespaces.watch(client, POOL_ANNOTATION)
        self._configs = eniconfigs.watch(client)
        self._placer = Placer(settings, self._pods, self._node, self._namespaces, self._configs)
        self.policy: Enforcer | None = None
        if settings.network_policy:
            from ipamd.agent.cluster import policy

            self.policy = policy.Enforcer(settings, client, monitor)
        self._version = asyncio.create_task(version.ask(self._client))
        self._accepted = asyncio.Event()

    @property
    def eni_config(self) -> str:
        """The name of the node's ENIConfig, as far as the Node has been seen."""
        state = self._node.objects.get(("", self._settings.node_name))
        return pools.own_config(self._settings, state) if state else "default"

    async def place(self, pod: Pod, uid: str, annotations: Mapping[str, str] | None) -> Placement:
        """Raises NoAddress. It suspends only while a watch lacks something that decides the pool.

        `annotations` are None if the runtime passes none.
        """
        try:
            return await self._placer.place(pod, uid, annotations)
        except NoAddress as error:
            record_refusal(self._events, self._pods, pod, error, uid)
            raise

    async def until_accepted(self) -> None:
        """Never returns if the server says promptly that it is too old."""
        await asyncio.wait([self._version], timeout=_VERSION_SECONDS)
        if self._version.done():
            await self._accepted.wait()

    async def run(
        self,
        node_state: NodeState,
        queue: Queue,
        obstacle: Callable[[], NoAddress | None],
        discovery: SubnetDiscovery,
    ) -> None:
        """Ends only by raising a Problem, if Kubernetes is too old."""
        settings, client, events = self._settings, self._client, self._events
        own_pods, own_node, configs = self._pods, self._node, self._configs
        self._placer.zone = node_state.instance.zone
        forecast = Forecast(queue, own_pods, self._placer)
        notices = Notices(
            settings, client, events, node_state, queue, own_pods, own_node, obstacle, forecast
        )
        self._follow_node(node_state)
        version.check(await self._version)
        self._accepted.set()
        async with asyncio.TaskGroup() as tasks:
            for part in (own_pods, own_node, forecast, notices, events):
                tasks.create_task(part.run())
            if self.policy:
                tasks.create_task(self.policy.run())
            if settings.annotate_pod_ip:
                tasks.create_task(Annotator(client, node_state, own_pods).run())
            if settings.custom_networking:
                pools.CustomNetworking(settings, own_node, configs, discovery)
            if settings.namespace_pools:
                pools.declare_each(configs, discovery)
                tasks.create_task(self._namespaces.run())
            if settings.custom_networking or settings.namespace_pools:
                tasks.create_task(configs.run())

    def _follow_node(self, node_state: NodeState) -> None:
        settings, own_node = self._settings, self._node

        def follow_cordon(_: OwnNode | None, state: OwnNode | None) -> None:
            if node_state.pool.cordoned != (cordoned := bool(state and state.cordoned)):
                log.info("the node is %s", "cordoned: no more ENIs" if cordoned else "uncordoned")
                node_state.pool.cordoned = cordoned
                node_state.changed()

        def look_for_node() -> None:
            if not own_node.objects:
                log.warning(
                    "the cluster has no Node %r; unless it is yet to join, correct MY_NODE_NAME",
                    settings.node_name,
                )

        own_node.on_list(look_for_node)
        if not settings.manage_cordoned:
            own_node.on_change(follow_cordon)
        NodeSettings(settings, node_state, own_node, self._events)
