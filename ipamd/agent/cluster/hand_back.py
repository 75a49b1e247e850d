"""What a canary removes when its node loses the label, and so goes back to amazon-vpc-cni-k8s.

That plugin would never remove these, and they would keep pods off the node or cut their traffic.
The rules that pods need meanwhile stay. `ipamctl rollback` removes those later.
"""

import asyncio
import logging

from ipamd.agent.cluster.events import ShortageReporter
from ipamd.datapath.policy import presence
from ipamd.kube import CANARY_LABEL, node
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError
from ipamd.kube.node import OwnNode

log = logging.getLogger(__name__)

_SECONDS = 4.0  # the pod has 10 s to stop
# The time that aws-eks-nodeagent gets to start and to attach its filters, while our rules stay.
_OVERLAP_SECONDS = 120.0


async def if_label_is_gone(
    client: Client,
    name: str,
    cached: OwnNode | None,
    shortages: ShortageReporter,
    to_eks_agent: bool,
) -> None:
    """Call it last: once the event loop runs again, the policy table would be repaired."""
    found = cached
    try:
        async with asyncio.timeout(_SECONDS):
            found = await node.read(client, name)  # the watch may be behind the kubelet's
            if _is_leaving(found):
                shortages.stop()
                await node.remove_condition(client, name)
                if found and found.tainted:
                    await node.set_taint(client, name, False)
    except (ApiError, TimeoutError):
        if _is_leaving(found):
            log.warning("the Node may keep our taint or condition; run `ipamctl rollback`")
    if _is_leaving(found):
        if to_eks_agent and presence.has_policy_table():
            from ipamd.datapath.policy import eks_agent  # only loaded with NetworkPolicy

            eks_agent.retire_table_after(_OVERLAP_SECONDS)
        else:
            presence.remove_policy_table()
        log.info("the Node has no label %s=true, so it goes back", CANARY_LABEL)


def _is_leaving(found: OwnNode | None) -> bool:
    return found is not None and found.labels.get(CANARY_LABEL) != "true"
