"""Finds what amazon-vpc-cni-k8s could not take over on this node."""

from collections.abc import Iterator

from ipamd.datapath.pods import naming
from ipamd.datapath.routing import branches
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.model import Allocation, is_default_pool, is_egress

_DEMUX = "DISABLE_TCP_EARLY_DEMUX"


def obstacles(node: NodeSnapshot) -> Iterator[dict[str, str]]:
    if node.stored.node and node.stored.node.instance.address is None:
        yield {"subject": "the node", "cause": "it has no IPv4 address, which that plugin needs"}
    for allocation in (pod.allocation for pod in node.sandboxes):
        if cause := _cause(allocation, node.settings.veth_prefix):
            yield {"subject": str(allocation), "cause": cause}
    if any(branches.is_strict(pod.allocation) for pod in node.sandboxes):
        yield {
            "subject": "the node",
            "cause": f"probes of its branch pods would fail without {_DEMUX}=true on that "
            "plugin's init container",
            "unless_set": _DEMUX,
        }
    for eni in node.stored.node.confirmed.enis if node.stored.node else ():
        if not is_default_pool(eni.pool) and eni.attachment:
            cause = f"any pod could get this ENI, and the security groups of the pool {eni.pool}"
            yield {"subject": eni.id, "cause": cause}


def _cause(allocation: Allocation, veth_prefix: str) -> str | None:
    if allocation.datapath != "veth":
        return f"it uses {allocation.datapath}"
    if not is_default_pool(allocation.pool):
        return f"it is in the pool {allocation.pool}"
    if allocation.second and is_egress(allocation.second):
        return f"another pod could get its egress address, {allocation.second}"
    if allocation.second:
        return "it is dual-stack"
    usual = naming.usual_name(veth_prefix, allocation.sandbox, allocation.pod)
    if allocation.pod and allocation.veth != usual and not allocation.branch:
        # amazon-vpc-cni-k8s drops a checkpoint entry whose veth it cannot find by that name.
        return f"its veth is not named {usual}, so another pod could get its address"
    return None
