"""Traces a packet from each pod, to find other programs' rules and routes that block it."""

from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address

from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose import packet_path
from ipamd.diagnose.doctor import routing
from ipamd.diagnose.doctor.finding import Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.model import Address

# These addresses are reserved for documentation, so no host has a special route or rule for them.
_OUTSIDE = IPv4Address("198.51.100.1")
_OUTSIDE6 = IPv6Address("2001:db8:ffff:ffff::1")
# A drop in one of these chains comes from a NetworkPolicy, and is no fault.
_POLICY_CHAINS = ("cali-", "KUBE-")


def check(node: NodeSnapshot) -> Results:
    earlier = (*routing.check(node), *routing.check_aliases(node))
    faulty = {item.subject for item in earlier if isinstance(item, Finding)}
    pods = [
        pod
        for pod in node.declared.pods
        if all(map(pod.eni_of, pod.allocation.vpc_addresses))
        if faulty.isdisjoint((str(pod.allocation), *(e.id for e in (pod.eni, pod.eni6) if e)))
    ]
    primary = {eni.id for eni in node.declared.enis if eni.is_primary}
    if node.nat_changes or faulty & {"the node", *primary}:
        raise Unknown("the host is not as declared, or is changing", "repair that first")
    for pod in pods:
        for address, destination in _probes(node, pod):
            try:
                found = packet_path.follow(node, pod, address, destination)
            except Unknown:
                break  # the pods check reports a namespace that cannot be found
            leg = found.back or found.out
            by_policy = leg.verdict and leg.verdict.chain.name.startswith(_POLICY_CHAINS)
            if not found.dropped or (leg.dropped and leg.verdict and (by_policy or leg.undecided)):
                continue
            link = node.refreshed().kernel.links.get(pod.ifindex)
            if not (link and link.up):
                break  # the pod was deleted meanwhile; a new one of that name could be too
            where = "outside" if destination in (_OUTSIDE, _OUTSIDE6) else "in"
            rule = found.out.way.rule if found.out.way and not found.back else None
            yield Finding(
                str(pod.allocation),
                f"for a packet to a host {where} the VPC, {found.dropped}"
                + (f"; {rule} chose its way" if rule and not found.out.dropped else ""),
                "remove the rule or route at fault, which is not ours; "
                f"`ipamctl trace {address} {destination}` shows the way",
            )
            break
    yield f"traced {len(pods)} of {len(node.declared.pods)} pods to the VPC and beyond, and back"


def _probes(node: NodeSnapshot, pod: WiredPod) -> Iterator[tuple[Address, Address]]:
    for address in pod.allocation.addresses:
        if address.version == 4:
            # AWS reserves the address after the router's, so no pod has it.
            yield address, node.instance.subnet.gateway + 1
        yield address, _OUTSIDE if address.version == 4 else _OUTSIDE6
