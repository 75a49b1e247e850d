"""Makes pools of ENIConfigs: the node's own in custom networking, and those for namespaces."""

from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.kube.eniconfigs import EniConfig, name_for
from ipamd.kube.node import OwnNode
from ipamd.kube.watch import Watch
from ipamd.model import NODE_POOL, PoolChoice


def own_config(settings: Settings, node: OwnNode) -> str:
    return name_for(settings, node.labels, node.annotations)


def choice_of(config: EniConfig) -> PoolChoice | Problem:
    return config.choice or Problem(
        f"ENIConfig {config.name} {config.fault}",
        f"correct it with `kubectl edit eniconfig {config.name}`",
    )


def unreadable(configs: Watch[EniConfig]) -> Problem | None:
    """Why ENIConfigs cannot be read, if waiting will not help."""
    failure = configs.failure
    if failure and failure.status == 404:
        return Problem(
            "the cluster has no CustomResourceDefinition eniconfigs.crd.k8s.amazonaws.com",
            "apply the chart's crds/eniconfigs.yaml",
        )
    return failure if failure and not (failure.transient or configs.synced) else None


def declare_each(configs: Watch[EniConfig], discovery: SubnetDiscovery) -> None:
    def declare(old: EniConfig | None, new: EniConfig | None) -> None:
        if new:
            discovery.choose(new.name, choice_of(new))
        elif old:
            discovery.choose(old.name, None)

    configs.on_change(declare)


class CustomNetworking:
    """Makes the node's own pool follow the node's ENIConfig."""

    def __init__(
        self,
        settings: Settings,
        own_node: Watch[OwnNode],
        configs: Watch[EniConfig],
        discovery: SubnetDiscovery,
    ) -> None:
        self._settings = settings
        self._node = own_node
        self._configs = configs
        self._discovery = discovery
        own_node.on_update(self._declare)
        configs.on_update(self._declare)

    def _declare(self) -> None:
        if choice := self._choice():
            self._discovery.choose(NODE_POOL, choice)

    def _choice(self) -> PoolChoice | Problem | None:
        """None until the Node and the ENIConfigs have been read."""
        settings = self._settings
        if problem := unreadable(self._configs):
            return problem
        node = self._node.objects.get(("", settings.node_name))
        if not (node and self._configs.synced):
            return None
        name = own_config(settings, node)
        if config := self._configs.objects.get(("", name)):
            return choice_of(config)
        return Problem(
            f"the node's ENIConfig {name[:253]} does not exist",
            f"create it, or name another in the Node's label {settings.eni_config_label}",
        )
