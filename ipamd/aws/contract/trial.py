"""One run of the checks: its tagged resources, its timed calls, and its waits for EC2."""

import contextlib
import itertools
import secrets
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from ipaddress import IPv4Network
from typing import Any, TypeVar

from ipamd.aws.account import Account
from ipamd.aws.contract import leftovers
from ipamd.aws.contract.target import Target
from ipamd.aws.descriptions import attachment_of
from ipamd.errors import DENIED, ENI_IN_USE, THROTTLED, Ec2Error
from ipamd.model import NO_MANAGE_TAG, Attachment, Place

ACTIONS = (
    "CreateSecurityGroup",
    "CreateSubnet",
    "CreateSubnetCidrReservation",
    "DeleteSubnet",
    "DeleteSubnetCidrReservation",
    "DescribeVpcs",
)
DESCRIPTION = "ipamctl verify-ec2"

Document = dict[str, Any]
_T = TypeVar("_T")


class Differs(Exception):
    """EC2 did not do what is assumed. The message says what it did."""


class Skipped(Exception):
    """The check does not apply to this instance. The message says why."""


class Interrupted(Exception):
    """The user has asked to stop."""


def is_answer(error: Ec2Error) -> bool:
    """Whether EC2 judged the request. An outage or a denial says nothing about an assumption."""
    of_the_caller = (DENIED, THROTTLED, "AuthFailure", "RequestExpired")
    return " failed with " in error.cause and not (error.uncertain or error.code in of_the_caller)


class Trial:
    def __init__(
        self, account: Account, target: Target, patience: float, stop: threading.Event
    ) -> None:
        """`patience` is how many seconds a change may take to show."""
        self.account, self.target = account, target
        self.name = f"{target.id}/{secrets.token_hex(4)}"
        # A daemon on the instance must leave our ENIs alone.
        self.tags = {leftovers.TAG: self.name, NO_MANAGE_TAG: "true"}
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)  # by step
        self._patience, self._stop = patience, stop
        self._made: dict[str, float] = {}  # what exists, and since when
        self._attached: set[str] = set()
        self._numbers = itertools.count()

    # Calls

    def call(self, action: str, **parameters: Any) -> Document:
        """An interrupt takes effect between calls, so that no call's outcome is unknown."""
        safe = action.startswith(("Describe", "Delete")) or "ClientToken" in parameters
        send = self.account.call if safe else self.account.call_once
        while True:
            if self._stop.is_set():
                raise Interrupted
            began = time.monotonic()
            try:
                reply = send(action, **parameters)
            except Ec2Error as error:
                if not self._is_too_new(error):
                    raise
                self._stop.wait(0.3)
                continue
            self.seconds[action].append(time.monotonic() - began)
            return reply

    def refusal(self, call: Callable[[], object], *codes: str) -> Ec2Error:
        """The error of a call that must fail, with one of these codes as the daemon reads them."""
        try:
            call()
        except Ec2Error as error:
            if error.code in codes:
                return error
            if not is_answer(error):
                raise
            raise Differs(f"{error.cause}, which is not read as {' or '.join(codes)}") from None
        raise Differs("EC2 accepted the call")

    def until(self, what: str, condition: Callable[[], _T | None], step: str = "") -> _T:
        """Waits for a change to show. `step` names the wait among the latencies."""
        began = time.monotonic()
        while not (value := condition()):
            if (waited := time.monotonic() - began) > self._patience:
                raise Differs(f"after {self._patience:g} s, it was still not true that {what}")
            if self._stop.wait(min(max(waited / 10, 0.1), 1)):
                raise Interrupted
        if step:
            self.seconds[step].append(time.monotonic() - began)
        return value

    def described(self, eni_id: str) -> Document:
        reply = self.call("DescribeNetworkInterfaces", NetworkInterfaceIds=[eni_id])
        return dict(reply["NetworkInterfaces"][0])

    def free_addresses(self) -> int:
        reply = self.call("DescribeSubnets", SubnetIds=[self.subnet_id])
        return int(reply["Subnets"][0]["AvailableIpAddressCount"])

    # Resources

    @property
    def cidr(self) -> IPv4Network:
        """For checks that name addresses or use them all up."""
        if self.target.cidr is None:
            raise Skipped("it needs a subnet of its own")
        return self.target.cidr

    @cached_property
    def subnet_id(self) -> str:
        target = self.target
        if target.cidr is None:
            return target.subnet_id
        reply = self.call(
            "CreateSubnet",
            VpcId=target.vpc_id,
            AvailabilityZone=target.zone,
            CidrBlock=str(target.cidr),
            **({"Ipv6CidrBlock": str(target.cidr6)} if target.cidr6 else {}),
            **self.tagging("subnet"),
        )
        return self._note(reply["Subnet"]["SubnetId"])

    @cached_property
    def group_id(self) -> str:
        return self.new_group()

    def new_group(self) -> str:
        """It has no inbound rule."""
        reply = self.call(
            "CreateSecurityGroup",
            VpcId=self.target.vpc_id,
            GroupName=f"verify-ec2-{secrets.token_hex(6)}",
            Description=DESCRIPTION,
            **self.tagging("security-group"),
        )
        return self._note(reply["GroupId"])

    def tagging(self, kind: str) -> Document:
        tags = [{"Key": key, "Value": value} for key, value in self.tags.items()]
        return {"TagSpecifications": [{"ResourceType": kind, "Tags": tags}]}

    def creation(self) -> Document:
        """The parameters for a new ENI. Its primary address is outside the /28s for prefixes."""
        own = {}
        if cidr := self.target.cidr:
            ends = [*list(cidr)[4:16], *list(cidr)[-16:-1]]
            own = {"PrivateIpAddress": str(ends[next(self._numbers) % len(ends)])}
        return {
            "SubnetId": self.subnet_id,
            "Groups": [self.group_id],
            "Description": DESCRIPTION,
            "ClientToken": str(uuid.uuid4()),
            **own,
            **self.tagging("network-interface"),
        }

    def create(self, parameters: Document) -> Document:
        created: Document = self.call("CreateNetworkInterface", **parameters)["NetworkInterface"]
        self._note(created["NetworkInterfaceId"])
        return created

    def new_eni(self, **parameters: Any) -> str:
        return str(self.create(self.creation() | parameters)["NetworkInterfaceId"])

    def assign(self, eni_id: str, **what: Any) -> Document:
        return self.call("AssignPrivateIpAddresses", NetworkInterfaceId=eni_id, **what)

    def devices_in_use(self) -> set[int]:
        enis = self.account.describe(
            "NetworkInterfaces", {"attachment.instance-id": self.target.id}
        )
        places = [eni["Attachment"] for eni in enis]
        return {each["DeviceIndex"] for each in places if not each.get("NetworkCardIndex")}

    def free_device(self, start: int = 1) -> int:
        taken = self.devices_in_use()
        return next(device for device in itertools.count(start) if device not in taken)

    def attach(self, eni_id: str, device: int) -> Attachment:
        reply = self.call(
            "AttachNetworkInterface",
            NetworkInterfaceId=eni_id,
            InstanceId=self.target.id,
            DeviceIndex=device,
            NetworkCardIndex=0,
        )
        self._attached.add(eni_id)
        return Attachment(reply["AttachmentId"], Place(0, device))

    def attached_eni(self, start: int = 1) -> tuple[str, Attachment]:
        """Attaches a new ENI, and returns before the attachment is complete."""
        if self.target.free_places < 1:
            raise Skipped("the instance has no room for another ENI")
        eni_id = self.new_eni()
        return eni_id, self.attach(eni_id, self.free_device(start))

    def until_attached(self, eni_id: str) -> Document:
        def attached() -> Document | None:
            eni = self.described(eni_id)
            return eni if eni.get("Attachment", {}).get("Status") == "attached" else None

        return self.until(f"{eni_id} is attached", attached, "attach, until Describe shows it")

    def delete_enis(self) -> None:
        """Gives the next check an empty subnet and the instance's free places."""
        enis = [each for each in self._made if each.startswith("eni-")]
        detaching = sorted(self._attached)
        for eni_id in detaching:
            if attachment := attachment_of(self.until_attached(eni_id)):
                self.call("DetachNetworkInterface", AttachmentId=attachment.id)
            self._attached.remove(eni_id)
        for eni_id in sorted(enis, key=lambda each: each not in detaching):
            step = "detach, until the delete works" if [eni_id] == detaching else ""
            self.until(f"{eni_id} can be deleted", partial(self._deleted, eni_id), step)
            del self._made[eni_id]

    def clean_up(self) -> dict[str, str]:
        """Returns what could not be deleted, with the reason."""
        return leftovers.delete(self.account, self.target.vpc_id, self.name, self._made)

    def _deleted(self, eni_id: str) -> bool:
        try:
            self.call("DeleteNetworkInterface", NetworkInterfaceId=eni_id)
        except Ec2Error as error:
            if not error.transient:
                raise
            # An attach whose reply was lost may have taken effect.
            if error.code == ENI_IN_USE and (found := attachment_of(self.described(eni_id))):
                with contextlib.suppress(Ec2Error):  # or the Describe was stale
                    self.call("DetachNetworkInterface", AttachmentId=found.id)
            return error.code.endswith(".NotFound")
        return True

    def _note(self, resource_id: str) -> str:
        self._made.setdefault(resource_id, time.monotonic())
        return resource_id

    def _is_too_new(self, error: Ec2Error) -> bool:
        """EC2 is eventually consistent, so it may not find what it has just created."""
        return error.code.endswith(".NotFound") and any(
            resource_id in error.cause and time.monotonic() < since + self._patience
            for resource_id, since in self._made.items()
        )
