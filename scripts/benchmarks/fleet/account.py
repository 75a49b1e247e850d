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
from ipamd.model import INSTANCE_TAG, Limits, Subnet
from ipamd.pool.subnets import DISCOVERY_TAG
from scripts.benchmarks.fleet.clock import VirtualLoop

INSTANCE_TYPE = "m5.4xlarge"
LIMITS = Limits(enis=8, addresses_per_eni=30, prefixes=True)
PACE = DELAYS["realistic"]
THROTTLED = "RequestLimitExceeded"
DROPPED = "Dropped"  # the connection was dropped, in an outage
SUBNET_FULL = "InsufficientFreeAddressesInSubnet"
_REFUSAL_SECONDS = 0.01

Document = dict[str, Any]


class Refusal(Exception):
    def __init__(self, code: str) -> None:
        self.code = code


class Range:
    """A subnet, with `free` addresses that nobody has yet."""

    def __init__(self, number: int, zone: str, free: int | None = None) -> None:
        self.subnet = Subnet(f"subnet-{number}", IPv4Network(f"10.{number}.0.0/16"))
        self.zone = zone
        self.free = self.subnet.capacity if free is None else free
        self.tagged = False
        self._fresh = itertools.count(int(self.subnet.gateway) + 3)
        self._returned: list[str] = []

    def take(self, count: int) -> list[str]:
        if count > self.free:
            raise Refusal(SUBNET_FULL)
        self.free -= count
        back = self._returned
        return [back.pop() if back else str(IPv4Address(next(self._fresh))) for _ in range(count)]

    def give_back(self, addresses: list[str]) -> None:
        self.free += len(addresses)
        self._returned += addresses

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
    secondary: list[str]
    description: str = ""
    tags: list[Document] = field(default_factory=list)
    device: int | None = None
    delete_on_termination: bool = False
    link_at: float = math.inf
    deletable_at: float = -math.inf

    def describe(self) -> Document:
        described: Document = {
            "NetworkInterfaceId": self.id,
            "MacAddress": self.id,
            "SubnetId": self.range.subnet.id,
            "Description": self.description,
            "PrivateIpAddress": self.address,
            "PrivateIpAddresses": [
                {"PrivateIpAddress": address} for address in (self.address, *self.secondary)
            ],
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
    enis: dict[str, Interface] = field(default_factory=dict)  # also those made for it and detached
    pods: set[str] = field(default_factory=set)  # their addresses
    # Called before each change to `enis` or `pods`.
    changing: Callable[[], None] = lambda: None

    @property
    def idle(self) -> int:
        """Addresses that are assigned but that no pod uses. Cooling addresses are idle too."""
        return sum(len(eni.secondary) for eni in self.enis.values()) - len(self.pods)

    def attached(self) -> list[Interface]:
        return [eni for eni in self.enis.values() if eni.device is not None]


class Account:
    def __init__(self, loop: VirtualLoop, share: float, outage: tuple[float, float]) -> None:
        """Before time 0, calls are neither counted nor throttled."""
        self.ranges: dict[str, Range] = {}
        self.calls: Counter[str] = Counter()
        self.throttled: Counter[str] = Counter()
        self._loop, self._outage = loop, outage
        self._buckets = RateLimits(share)
        self._numbers = itertools.count()

    def launch(self, name: str, where: Range, held: list[int]) -> Machine:
        """`held` is the count of addresses for pods on each ENI, the primary first."""
        machine = Machine(name, where)
        for device, count in enumerate(held):
            eni = self._new_eni(machine, where, count, f"aws-K8S-{name}" if device else "")
            eni.device, eni.delete_on_termination, eni.link_at = device, True, -math.inf
            if any(held):  # a daemon has run here before
                eni.tags = [{"Key": INSTANCE_TAG, "Value": name}]
        return machine

    def call(self, machine: Machine, action: str, query: Document) -> Document:
        """Raises Refusal. The time that it takes is added to the loop's `blocked`."""
        loop = self._loop
        if loop.now >= 0:
            self.calls[action] += 1
            down = self._outage[0] <= loop.now < self._outage[1]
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
            where, count = self.ranges[query["SubnetId"]], query.get(_COUNT, 0)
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
                "MaximumNetworkInterfaces": LIMITS.enis,
                "Ipv4AddressesPerInterface": LIMITS.addresses_per_eni,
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
        machine, now = eni.owner, self._loop.now
        match action:
            case "AssignPrivateIpAddresses":
                if len(eni.secondary) + query[_COUNT] > LIMITS.slots:
                    raise Refusal("PrivateIpAddressLimitExceeded")
                eni.secondary += (new := eni.range.take(query[_COUNT]))
                return {"AssignedPrivateIpAddresses": [{"PrivateIpAddress": a} for a in new]}
            case "UnassignPrivateIpAddresses":
                if not set(gone := query["PrivateIpAddresses"]).issubset(eni.secondary):
                    raise Refusal("InvalidParameterValue")
                _check_unused(machine, gone)
                eni.secondary = [address for address in eni.secondary if address not in gone]
                eni.range.give_back(gone)
            case "AttachNetworkInterface":
                devices = [other.device for other in machine.attached()]
                if eni.device is not None or query["DeviceIndex"] in devices:
                    raise Refusal("InvalidParameterValue")
                if len(devices) >= LIMITS.enis:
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
                eni.range.give_back([eni.address, *eni.secondary])
            case _:
                raise NotImplementedError(action)
        return {}

    def _new_eni(self, machine: Machine, where: Range, count: int, description: str) -> Interface:
        own, *secondary = where.take(1 + count)
        eni = Interface(f"eni-{next(self._numbers)}", machine, where, own, secondary, description)
        machine.enis[eni.id] = eni
        return eni


_COUNT = "SecondaryPrivateIpAddressCount"


def _check_unused(machine: Machine, addresses: list[str]) -> None:
    if used := machine.pods.intersection(addresses):
        raise AssertionError(f"{machine.id} released {sorted(used)}, which pods use")
