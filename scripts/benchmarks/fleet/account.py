"""The EC2 that a simulated fleet shares: the lab's delays and token buckets, without its HTTP.

Its actions take and return botocore's documents. A call takes effect when it is sent.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from ipamd.lab.cloud.timing import DELAYS, RateLimits
from ipamd.model import INSTANCE_TAG, PREFIX_SIZE, Limits, Subnet
from ipamd.pool.subnets import DISCOVERY_TAG
from scripts.benchmarks.fleet.clock import VirtualLoop

INSTANCE_TYPE = "m5.4xlarge"
INSTANCE_TYPES = {
    "m5.large": Limits(enis=3, addresses_per_eni=10, prefixes=True),
    "m5.xlarge": Limits(enis=4, addresses_per_eni=15, prefixes=True),
    "m5.4xlarge": Limits(enis=8, addresses_per_eni=30, prefixes=True),
    "m5.16xlarge": Limits(enis=15, addresses_per_eni=50, prefixes=True),
}
PACE = DELAYS["realistic"]
THROTTLED = "RequestLimitExceeded"
DROPPED = "Dropped"  # the connection was dropped, in an outage
SUBNET_FULL = "InsufficientFreeAddressesInSubnet"
# The parameter that says how many blocks a call wants, by the size of a block.
COUNT = {1: "SecondaryPrivateIpAddressCount", PREFIX_SIZE: "Ipv4PrefixCount"}
_REFUSAL_SECONDS = 0.01

Document = dict[str, Any]


class Refusal(Exception):
    def __init__(self, code: str) -> None:
        self.code = code


class Range:
    """A subnet, with `free` addresses that nobody has yet.

    Single addresses come from its start and prefixes from its end, so it is never fragmented.
    """

    def __init__(self, number: int, zone: str, free: int | None = None) -> None:
        self.subnet = Subnet(f"subnet-{number}", IPv4Network(f"10.{number}.0.0/16"))
        self.zone = zone
        self.free = self.subnet.capacity if free is None else free
        self.tagged = False
        self._fresh = itertools.count(int(self.subnet.gateway) + 3)
        last = int(self.subnet.gateway) + self.subnet.capacity + 3
        self._fresh_prefixes = itertools.count(last - 2 * PREFIX_SIZE + 1, -PREFIX_SIZE)
        self._returned: dict[int, list[str]] = {1: [], PREFIX_SIZE: []}  # first addresses, by size

    def take(self, count: int, size: int = 1) -> list[str]:
        """All addresses of `count` blocks of that size."""
        if count * size > self.free:
            raise Refusal(SUBNET_FULL)
        self.free -= count * size
        back, fresh = self._returned[size], self._fresh if size == 1 else self._fresh_prefixes
        firsts = [back.pop() if back else str(IPv4Address(next(fresh))) for _ in range(count)]
        return firsts if size == 1 else addresses_in([f"{first}/28" for first in firsts])

    def give_back(self, addresses: list[str], size: int = 1) -> None:
        self.free += len(addresses)
        self._returned[size] += addresses[::size]

    def describe(self) -> Document:
        return {
            "SubnetId": self.subnet.id,
            "CidrBlock": str(self.subnet.cidr),
            "AvailabilityZone": self.zone,
            "AvailableIpAddressCount": self.free,
            "Tags": [{"Key": DISCOVERY_TAG, "Value": "1"}] if self.tagged else [],
        }


@dataclass(eq=False)
class Interface:
    id: str
    owner: "Machine"
    range: Range
    address: str
    secondary: list[str]  # with prefixes, all addresses of each in turn
    description: str = ""
    tags: list[Document] = field(default_factory=list)
    device: int | None = None
    delete_on_termination: bool = False
    link_at: float = math.inf
    deletable_at: float = -math.inf

    def describe(self) -> Document:
        singles, prefixes = self.owner.blocks(self.secondary)
        described: Document = {
            "NetworkInterfaceId": self.id,
            "MacAddress": self.id,
            "SubnetId": self.range.subnet.id,
            "Description": self.description,
            "PrivateIpAddress": self.address,
            "PrivateIpAddresses": [
                {"PrivateIpAddress": address} for address in (self.address, *singles)
            ],
            "Ipv4Prefixes": [{"Ipv4Prefix": prefix} for prefix in prefixes],
            "TagSet": self.tags,
        }
        if self.device is not None:
            described["Attachment"] = {
                "AttachmentId": self.id,
                "InstanceId": self.owner.id,
                "DeviceIndex": self.device,
                "Status": "attached",
                "DeleteOnTermination": self.delete_on_termination,
            }
        return described


@dataclass(eq=False)
class Machine:
    id: str
    range: Range
    type: str
    block_size: int  # a machine has only single addresses or only prefixes
    enis: dict[str, Interface] = field(default_factory=dict)  # also those made for it and detached
    pods: set[str] = field(default_factory=set)  # their addresses
    # Called before each change to `enis` or `pods`.
    changing: Callable[[], None] = lambda: None

    @property
    def limits(self) -> Limits:
        return INSTANCE_TYPES[self.type]

    @property
    def idle(self) -> int:
        """Addresses that are assigned but that no pod uses. Cooling addresses are idle too."""
        return sum(len(eni.secondary) for eni in self.enis.values()) - len(self.pods)

    def attached(self) -> list[Interface]:
        return [eni for eni in self.enis.values() if eni.device is not None]

    def blocks(self, addresses: list[str]) -> tuple[list[str], list[str]]:
        """The single addresses and the prefixes that these addresses make up."""
        if self.block_size == 1:
            return addresses, []
        return [], [f"{first}/28" for first in addresses[::PREFIX_SIZE]]


class Account:
    def __init__(self, loop: VirtualLoop, share: float, is_down: Callable[[float], bool]) -> None:
        """Before time 0, calls are neither counted nor throttled."""
        self.ranges: dict[str, Range] = {}
        self.calls: Counter[str] = Counter()
        self.throttled: Counter[str] = Counter()
        self._loop, self._is_down = loop, is_down
        self._buckets = RateLimits(share)
        self._numbers = itertools.count()

    def launch(
        self, name: str, where: Range, held: int, kind: str = INSTANCE_TYPE, block_size: int = 1
    ) -> Machine:
        """`held` is the count of addresses for pods. They fill one ENI after another."""
        machine = Machine(name, where, kind, block_size)
        blocks, slots = held // block_size, machine.limits.slots
        for device, first in enumerate(range(0, max(blocks, 1), slots)):
            count = min(slots, blocks - first)
            eni = self._new_eni(machine, where, count, f"aws-K8S-{name}" if device else "")
            eni.device, eni.delete_on_termination, eni.link_at = device, True, -math.inf
            if held:  # a daemon has run here before
                eni.tags = [{"Key": INSTANCE_TAG, "Value": name}]
        return machine

    def call(self, machine: Machine, action: str, query: Document) -> Document:
        """Raises Refusal. The time that it takes is added to the loop's `blocked`."""
        loop = self._loop
        if loop.now >= 0:
            self.calls[action] += 1
            down = self._is_down(loop.now)
            if down or not self._buckets.admits(action, loop.now):
                self.throttled[action] += not down
                loop.blocked += _REFUSAL_SECONDS
                raise Refusal(DROPPED if down else THROTTLED)
        loop.blocked += PACE.reply(action)
        if action.startswith("Describe"):
            return self._describe(machine, action, query)
        if action != "CreateTags":
            machine.changing()
        if action == "CreateNetworkInterface":
            where, count = self.ranges[query["SubnetId"]], query.get(COUNT[machine.block_size], 0)
            eni = self._new_eni(machine, where, count, query["Description"])
            eni.tags = query.get("TagSpecifications", [{"Tags": []}])[0]["Tags"]
            return {"NetworkInterface": eni.describe()}
        if action == "CreateTags":
            machine.enis[query["Resources"][0]].tags = query["Tags"]
            return {}
        if found := machine.enis.get(query.get("NetworkInterfaceId") or query["AttachmentId"]):
            return self._change(found, action, query)
        raise Refusal("InvalidNetworkInterfaceID.NotFound")

    def _describe(self, machine: Machine, action: str, query: Document) -> Document:
        if action == "DescribeSubnets":
            near = [each for each in self.ranges.values() if each.zone == machine.range.zone]
            return {"Subnets": [each.describe() for each in near]}
        if action == "DescribeInstanceTypes":
            network = {
                "MaximumNetworkInterfaces": machine.limits.enis,
                "Ipv4AddressesPerInterface": machine.limits.addresses_per_eni,
            }
            return {"InstanceTypes": [{"NetworkInfo": network, "Hypervisor": "nitro"}]}
        match query["Filters"][0]["Name"]:
            case "attachment.instance-id":
                enis = machine.attached()
            case "status":  # a sweep: no simulated node dies, so none leaks an ENI
                enis = []
            case _:
                enis = [eni for eni in machine.enis.values() if eni.tags]
        return {"NetworkInterfaces": [eni.describe() for eni in enis]}

    def _change(self, eni: Interface, action: str, query: Document) -> Document:
        machine, now, size = eni.owner, self._loop.now, eni.owner.block_size
        match action:
            case "AssignPrivateIpAddresses":
                if len(eni.secondary) // size + query[COUNT[size]] > machine.limits.slots:
                    raise Refusal("PrivateIpAddressLimitExceeded")
                eni.secondary += (new := eni.range.take(query[COUNT[size]], size))
                singles, prefixes = machine.blocks(new)
                return {
                    "AssignedPrivateIpAddresses": [{"PrivateIpAddress": a} for a in singles],
                    "AssignedIpv4Prefixes": [{"Ipv4Prefix": prefix} for prefix in prefixes],
                }
            case "UnassignPrivateIpAddresses":
                gone = query.get("PrivateIpAddresses") or addresses_in(query["Ipv4Prefixes"])
                if not set(gone).issubset(eni.secondary):
                    raise Refusal("InvalidParameterValue")
                _check_unused(machine, gone)
                eni.secondary = [address for address in eni.secondary if address not in gone]
                eni.range.give_back(gone, size)
            case "AttachNetworkInterface":
                devices = [other.device for other in machine.attached()]
                if eni.device is not None or query["DeviceIndex"] in devices:
                    raise Refusal("InvalidParameterValue")
                if len(devices) >= machine.limits.enis:
                    raise Refusal("AttachmentLimitExceeded")
                eni.device, eni.link_at = query["DeviceIndex"], now + PACE.attach + PACE.link
                return {"AttachmentId": eni.id}
            case "ModifyNetworkInterfaceAttribute":
                eni.delete_on_termination = True
            case "DetachNetworkInterface":
                if eni.device is None:
                    raise Refusal("InvalidAttachmentID.NotFound")
                _check_unused(machine, eni.secondary)
                eni.device, eni.delete_on_termination, eni.link_at = None, False, math.inf
                eni.deletable_at = now + PACE.detach
            case "DeleteNetworkInterface":
                if eni.device is not None or now + PACE.change < eni.deletable_at:
                    raise Refusal("InvalidNetworkInterface.InUse")
                del machine.enis[eni.id]
                eni.range.give_back([eni.address])
                eni.range.give_back(eni.secondary, size)
            case _:
                raise NotImplementedError(action)
        return {}

    def _new_eni(self, machine: Machine, where: Range, count: int, description: str) -> Interface:
        if 1 + count * machine.block_size > where.free:
            raise Refusal(SUBNET_FULL)
        [own], secondary = where.take(1), where.take(count, machine.block_size)
        eni = Interface(f"eni-{next(self._numbers)}", machine, where, own, secondary, description)
        machine.enis[eni.id] = eni
        return eni


def addresses_in(prefixes: list[str]) -> list[str]:
    return [str(address) for prefix in prefixes for address in IPv4Network(prefix)]


def _check_unused(machine: Machine, addresses: list[str]) -> None:
    if used := machine.pods.intersection(addresses):
        raise AssertionError(f"{machine.id} released {sorted(used)}, which pods use")
