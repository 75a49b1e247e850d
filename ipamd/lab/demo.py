"""The demo: starts pods on primary and secondary ENIs, and checks the connections among them."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from ipamd.errors import Problem
from ipamd.lab.client import INTERNET_ADDRESS, Lab, LabSpec, Node
from ipamd.lab.spec import Address

# Its ENIs hold three pods each, so the fourth and fifth land on a secondary ENI.
INSTANCE_TYPE = "t3.small"
_PODS_PER_NODE = 5
_APPS = ("web", "db")


@dataclass(frozen=True)
class Pod:
    name: str
    target: str
    address: Address


@dataclass(frozen=True)
class Eni:
    id: str
    device: int
    address: IPv4Address
    pods: tuple[Pod, ...]


@dataclass(frozen=True)
class Check:
    """A TCP connection, with the source address that its server should see and did see."""

    path: str
    source: str
    destination: str
    expected: Address
    seen: Address | None

    @property
    def passed(self) -> bool:
        return self.seen == self.expected


Layout = Mapping[Node, Sequence[Eni]]


def spec(env: Mapping[str, str]) -> LabSpec:
    return LabSpec(nodes=len(_APPS), instance_type=INSTANCE_TYPE, env=env)


def start_pods(lab: Lab) -> Layout:
    """Fill the nodes, and learn from EC2 which ENI holds each pod's address."""
    nodes = list(lab.nodes.values())
    with ThreadPoolExecutor() as threads:
        pods = list(threads.map(lambda node, app: _start(lab, node, app), nodes, _APPS))
    return {node: _enis(lab, node, its) for node, its in zip(nodes, pods, strict=True)}


def check_traffic(lab: Lab, layout: Layout) -> Iterator[Check]:
    here, there = layout
    primary, secondary = _one_of_each(here, layout[here])
    far_primary, far_secondary = _one_of_each(there, layout[there])

    def to_pod(path: str, source: Pod, pod: Pod) -> Check:
        seen = lab.connect(source.target, pod.target, pod.address)
        return Check(path, source.name, pod.name, source.address, seen)

    yield to_pod("pod to pod, one node", primary, secondary)
    yield to_pod("pod to pod, across nodes", primary, far_primary)
    yield to_pod("pod to pod, across nodes", secondary, far_secondary)
    yield to_pod("pod to pod, across nodes", far_secondary, primary)
    for pod in (secondary, far_secondary):
        seen = lab.connect(here.name, pod.target, pod.address)
        yield Check("node to pod", here.name, pod.name, here.address, seen)
    for pod in (primary, secondary):
        seen = lab.connect(pod.target, "internet", INTERNET_ADDRESS)
        yield Check("pod to internet", pod.name, "internet", here.address, seen)


def _start(lab: Lab, node: Node, app: str) -> list[Pod]:
    pods = []
    for number in range(1, _PODS_PER_NODE + 1):
        [added] = lab.pod_add(node.name, f"{app}-{number}")
        if added.address is None:
            raise Problem(f"{added.name} did not start on {node.name}", added.complaint)
        pods.append(Pod(added.name, f"{node.name}/{added.name}", added.address))
    return pods


def _enis(lab: Lab, node: Node, pods: Sequence[Pod]) -> list[Eni]:
    attached = [{"Name": "attachment.instance-id", "Values": [node.instance_id]}]
    enis = []
    for eni in lab.ec2("DescribeNetworkInterfaces", Filters=attached)["NetworkInterfaces"]:
        blocks = [IPv4Network(each["PrivateIpAddress"]) for each in eni["PrivateIpAddresses"]]
        blocks += [IPv4Network(each["Ipv4Prefix"]) for each in eni.get("Ipv4Prefixes", ())]
        enis.append(
            Eni(
                eni["NetworkInterfaceId"],
                eni["Attachment"]["DeviceIndex"],
                IPv4Address(eni["PrivateIpAddress"]),
                tuple(pod for pod in pods if any(pod.address in block for block in blocks)),
            )
        )
    return sorted(enis, key=lambda eni: eni.device)


def _one_of_each(node: Node, enis: Sequence[Eni]) -> tuple[Pod, Pod]:
    """A pod on the primary ENI, and one on a secondary ENI."""
    primary = [pod for eni in enis if eni.device == 0 for pod in eni.pods]
    secondary = [pod for eni in enis if eni.device != 0 for pod in eni.pods]
    if not primary or not secondary:
        raise Problem(
            f"{node.name} has {len(primary)} pods on its primary ENI and {len(secondary)} on "
            "secondary ones, and the demo needs both kinds",
            "leave out any --env that changes where pods go, such as prefix delegation",
        )
    return primary[0], secondary[0]
