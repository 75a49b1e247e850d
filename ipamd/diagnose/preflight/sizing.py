"""What an inherited warm target costs in idle addresses, by simulating each node both ways."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache

from ipamd.aws import instance_types
from ipamd.diagnose.preflight.cloud import Cloud
from ipamd.diagnose.preflight.finding import Results, warning
from ipamd.diagnose.preflight.installation import Installation
from ipamd.errors import Problem
from ipamd.model import Limits
from ipamd.pool.simulation import Layout, simulate
from ipamd.pool.targets import Sizing, Targets

_TARGETS = ("WARM_ENI_TARGET", "WARM_PREFIX_TARGET", "WARM_IP_TARGET", "MINIMUM_IP_TARGET")


def check(found: Installation, cloud: Cloud) -> Results:
    settings = found.settings
    inherited = Targets.of(settings)
    if inherited.sizing is Sizing.DEMAND or not (settings.ipv4 and settings.changes_ec2):
        yield "no warm target is in force"
        return
    names = " and ".join(name for name in _TARGETS if name in found.environment.values)
    remedy = f"to size the pool by demand, remove {names} from the values' env"
    cause = f"{inherited} turns sizing by demand off"
    nodes = _nodes(found, cloud)
    if not nodes:
        yield warning(
            f"{cause}, so nodes keep idle addresses. Their instance types are unknown here; "
            "`ipamctl plan` shows how many",
            remedy,
        )
        return

    def idle(targets: Targets) -> int:
        layout = Layout((4,), not settings.custom_networking)
        total = 0
        for (limits, pods), count in nodes.items():
            fitted = replace(targets, prefixes=targets.prefixes and limits.prefixes, egress=None)
            outcome = simulate(limits, fitted, pods, layout)
            total += count * (outcome.rest.held - outcome.pods)
        return total

    now = idle(inherited)
    by_demand = idle(replace(inherited, sizing=Sizing.DEMAND, warm=0, minimum=0))
    cost = (
        f"{cause}. With today's pods, {nodes.total()} nodes keep {now} idle addresses with it, "
        f"and would keep {by_demand} without it"
    )
    yield warning(cost, remedy) if now > by_demand else cost


def _nodes(found: Installation, cloud: Cloud) -> Counter[tuple[Limits, int]]:
    """How many nodes have these limits and this many pods. Those of unknown type are left out."""
    types = {
        node["metadata"]["name"]: node["metadata"]
        .get("labels", {})
        .get("node.kubernetes.io/instance-type")
        for node in found.nodes
    }
    has_ec2 = False
    with suppress(Problem):
        types |= {each.node: each.instance["InstanceType"] for each in cloud.machines}
        has_ec2 = True

    @cache
    def limits(name: str) -> Limits | None:
        with suppress(Problem):
            if has_ec2:
                return instance_types.from_ec2(cloud.account, name).limits
            if listed := instance_types.moto_list():
                return instance_types.from_moto(listed, name).limits
        return None

    return Counter(
        (known, found.pods.per_node[node])
        for node, name in types.items()
        if name and (known := limits(name))
    )
