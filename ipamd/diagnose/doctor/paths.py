"""Traces packets from and to each pod, to find other programs' rules and routes that block them."""

from collections.abc import Iterator
from socket import IPPROTO_TCP, IPPROTO_UDP
from typing import NamedTuple

from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose.arguments import OUTSIDE
from ipamd.diagnose.doctor import routing
from ipamd.diagnose.doctor.finding import Finding, Results, Unjudged
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.diagnose.packet_path import PacketPath, Paths
from ipamd.model import Address

# A drop in one of these chains comes from a NetworkPolicy, and is no fault.
_POLICY_CHAINS = ("cali-", "KUBE-")
# If only some ports are blocked, that is a finding for the ports that nearly every pod needs.
_NEEDED = {"443/tcp": (IPPROTO_TCP, 443), "53/udp": (IPPROTO_UDP, 53)}


class _Probe(NamedTuple):
    what: str
    source: Address
    destination: Address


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
    paths = Paths(node)
    results = [(pod, _judge_all(paths, pod, _beyond_the_node(node, pod))) for pod in pods]
    # A pod that reaches nothing must not make its neighbour look faulty too.
    sound = [pod for pod, result in results if not isinstance(result, Finding)]
    for pod, neighbour in zip(sound, sound[1:] + sound[:1], strict=True):
        results.append((pod, _judge_all(paths, pod, _to_neighbour(pod, neighbour))))
    findings = [(pod, result) for pod, result in results if isinstance(result, Finding)]
    links = node.refreshed().kernel.links if findings else {}
    for pod, finding in findings:
        if (link := links.get(pod.ifindex)) and link.up:  # otherwise it was deleted meanwhile
            yield finding
    yield from [result for _, result in results if isinstance(result, Unjudged)][:1]
    yield (
        f"traced {len(pods)} of {len(node.declared.pods)} pods to each other, to the VPC and "
        "beyond, and from the VPC"
    )


def _beyond_the_node(node: NodeSnapshot, pod: WiredPod) -> Iterator[_Probe]:
    for address in pod.allocation.addresses:
        outside = OUTSIDE[address.version]
        # AWS reserves the address after the router's, so no pod has it.
        in_vpc = node.instance.subnet.gateway + 1 if address.version == 4 else outside
        if address.version == 4:
            yield _Probe("to a host in the VPC", address, in_vpc)
        yield _Probe("to a host outside the VPC", address, outside)
        if address in pod.allocation.vpc_addresses:
            yield _Probe("from another host", in_vpc, address)


def _to_neighbour(pod: WiredPod, neighbour: WiredPod) -> Iterator[_Probe]:
    for address in pod.allocation.vpc_addresses:
        for other in neighbour.allocation.vpc_addresses:
            if other.version == address.version and other != address:
                yield _Probe("to another pod of the node", address, other)


def _judge_all(paths: Paths, pod: WiredPod, probes: Iterator[_Probe]) -> Finding | Unjudged | None:
    """The first finding, or else the first result that is unknown."""
    undecided = None
    for probe in probes:
        try:
            result = _judge(paths, pod, probe)
        except Unknown as unknown:
            result = Unjudged(unknown.cause)
        if isinstance(result, Finding):
            return result
        undecided = undecided or result
    return undecided


def _judge(paths: Paths, pod: WiredPod, probe: _Probe) -> Finding | Unjudged | None:
    found = paths.follow(probe.source, probe.destination, None)
    stopped = [path for path in found if path.dropped or path.unknown]
    if not stopped:
        return None
    if _is_fault(found):
        return _finding(pod, probe, found[0], "")
    for name, service in _NEEDED.items():
        if _is_fault(on_port := paths.follow(probe.source, probe.destination, service)):
            return _finding(pod, probe, on_port[0], name)
    why = stopped[0].dropped or stopped[0].unknown
    return Unjudged(f"{pod.allocation}, for some packets {probe.what}: {why}")


def _is_fault(found: list[PacketPath]) -> bool:
    by_policy = any(path.rule and path.rule.chain.startswith(_POLICY_CHAINS) for path in found)
    return all(path.dropped for path in found) and not by_policy


def _finding(pod: WiredPod, probe: _Probe, path: PacketPath, port: str) -> Finding:
    chose = path.out.way.rule if path.out.way and not (path.back or path.rule) else None
    return Finding(
        str(pod.allocation),
        f"for a packet {probe.what}{port and f' on port {port}'}, {path.dropped}"
        + (f"; {chose} chose its way" if chose else ""),
        "remove the rule or route at fault, which is not ours; "
        f"`ipamctl trace {probe.source} {probe.destination}{port and f' {port}'}` shows the way",
    )
