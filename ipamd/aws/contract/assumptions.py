"""Each assumption about EC2, with the function that checks it.

A function returns what it saw, or raises Differs. docs/lab-ec2.md gives each one's source.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from pathlib import Path
from typing import TypeVar

from ipamd.aws import descriptions
from ipamd.aws.contract import leftovers
from ipamd.aws.contract.trial import DESCRIPTION, Differs, Document, Skipped, Trial
from ipamd.aws.descriptions import blocks_from, blocks_of, groups_of, tags_of
from ipamd.aws.metadata import Metadata
from ipamd.aws.permissions import NOBODYS_PREFIX6
from ipamd.errors import DEVICE_IN_USE, ENI_IN_USE, ENI_NOT_FOUND, SHORTAGES, MetadataError
from ipamd.model import Block

_INVALID = "InvalidParameterValue"
_MODIFY = "ModifyNetworkInterfaceAttribute"
_MOST_ATTACHED = 16
_PAGE = 5  # the smallest that EC2 allows

_Check = TypeVar("_Check", bound=Callable[[Trial], str])


@dataclass(frozen=True)
class Assumption:
    name: str
    statement: str
    check: Callable[[Trial], str]
    needed: bool  # if not, only the lab assumes it, and the daemon works either way


ALL: list[Assumption] = []


def _assumes(statement: str, needed: bool = True) -> Callable[[_Check], _Check]:
    def register(check: _Check) -> _Check:
        ALL.append(Assumption(check.__name__.replace("_", "-"), statement, check, needed))
        return check

    return register


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Differs(otherwise)


def _assigned(reply: Document) -> frozenset[Block]:
    return blocks_from(
        reply.get("AssignedPrivateIpAddresses", ()), reply.get("AssignedIpv4Prefixes", ())
    )


def _listed(blocks: frozenset[Block]) -> str:
    return ", ".join(str(block).removesuffix("/32") for block in sorted(blocks)) or "nothing"


def _names(blocks: frozenset[Block]) -> Document:
    return {"PrivateIpAddresses": [str(block.network_address) for block in blocks]}


def _one_address(trial: Trial) -> tuple[str, frozenset[Block]]:
    created = trial.create(trial.creation() | {"SecondaryPrivateIpAddressCount": 1})
    return created["NetworkInterfaceId"], blocks_of(created)


def _inner_prefixes(trial: Trial) -> list[IPv4Network]:
    return list(trial.cidr.subnets(new_prefix=28))[1:-1]


# Prefixes come first, while no single address has been scattered over the subnet.


@_assumes("A prefix is an aligned /28 that holds no address of AWS's or of another ENI")
def prefixes(trial: Trial) -> str:
    expected = set(_inner_prefixes(trial))
    created = trial.create(trial.creation() | {"Ipv4PrefixCount": 1})
    got = blocks_of(created) | _assigned(
        trial.assign(created["NetworkInterfaceId"], Ipv4PrefixCount=1)
    )
    _expect(got == expected, f"two prefixes were {_listed(got)}")
    return _listed(got)


@_assumes("A subnet with no free /28 refuses prefixes in a known way, and still gives addresses")
def fragmented_subnet(trial: Trial) -> str:
    spoilers = [str(prefix[1]) for prefix in _inner_prefixes(trial)]
    eni = trial.new_eni()
    trial.assign(eni, PrivateIpAddresses=spoilers)
    calls = partial(trial.assign, eni, Ipv4PrefixCount=1), partial(trial.new_eni, Ipv4PrefixCount=1)
    causes = [trial.refusal(call, *SHORTAGES).cause for call in calls]
    trial.assign(eni, SecondaryPrivateIpAddressCount=1)
    return "; ".join(causes)


@contextlib.contextmanager
def _reserved(trial: Trial, block: IPv4Network) -> Iterator[None]:
    made = trial.call(
        "CreateSubnetCidrReservation",
        SubnetId=trial.subnet_id,
        Cidr=str(block),
        ReservationType="prefix",
        **trial.tagging("subnet-cidr-reservation"),
    )["SubnetCidrReservation"]
    which = {"SubnetCidrReservationId": made["SubnetCidrReservationId"]}
    try:
        yield
    finally:
        trial.account.call("DeleteSubnetCidrReservation", **which)  # also after an interrupt


def _until_free(trial: Trial, count: int) -> None:
    trial.until(f"the subnet has {count} free addresses", lambda: trial.free_addresses() == count)


@_assumes("A prefix comes from a CIDR reservation for prefixes first", needed=False)
def reserved_prefix(trial: Trial) -> str:
    # Each of the two in turn, since EC2 may choose one by chance, or always the lowest.
    for block in _inner_prefixes(trial):
        with _reserved(trial, block):
            got = _assigned(trial.assign(trial.new_eni(), Ipv4PrefixCount=1))
        _expect(got == {block}, f"{block} was reserved, and the prefix was {_listed(got)}")
        trial.delete_enis()
    return "it did so with each of two reservations"


@_assumes("A subnet's count of free addresses leaves CIDR reservations out", needed=False)
def reserved_count(trial: Trial) -> str:
    _until_free(trial, size := trial.cidr.num_addresses - 5)
    with _reserved(trial, block := _inner_prefixes(trial)[0]):
        _until_free(trial, left := size - block.num_addresses)
    return f"{size} free, and {left} with a /28 reserved"


@_assumes("A subnet with too few addresses refuses in a known way, and gives none of them")
def full_subnet(trial: Trial) -> str:
    eni = trial.new_eni(Ipv4PrefixCount=len(_inner_prefixes(trial)))
    _until_free(trial, free := trial.cidr.num_addresses - 5 - 1 - 2 * 16)
    calls = (
        partial(trial.assign, eni, SecondaryPrivateIpAddressCount=free + 1),
        partial(trial.new_eni, SecondaryPrivateIpAddressCount=free),
    )
    causes = [trial.refusal(call, *SHORTAGES).cause for call in calls]
    rest = _assigned(trial.assign(eni, SecondaryPrivateIpAddressCount=free))
    usable = set(list(trial.cidr)[4:-1])
    given = {block.network_address for block in rest}
    _expect(len(given) == free and given <= usable, f"the last {free} were {_listed(rest)}")
    return "; ".join(causes)


@_assumes("One call creates an ENI with its addresses, tags and groups, and its reply shows them")
def create(trial: Trial) -> str:
    created = trial.create(trial.creation() | {"SecondaryPrivateIpAddressCount": 2})
    found = (tags_of(created), groups_of(created), created["Description"], len(blocks_of(created)))
    _expect(
        found == (trial.tags, frozenset([trial.group_id]), DESCRIPTION, 2), f"the reply had {found}"
    )
    trial.until(
        "Describe shows its addresses",
        lambda: blocks_of(trial.described(created["NetworkInterfaceId"])) == blocks_of(created),
        "create, until Describe shows it",
    )
    return f"{created['NetworkInterfaceId']} with {_listed(blocks_of(created))}"


@_assumes("A create that is repeated with its ClientToken gives the same ENI")
def client_token(trial: Trial) -> str:
    parameters = trial.creation()
    parameters.pop("PrivateIpAddress", None)  # which would keep EC2 from making a second one
    first, second = (trial.create(parameters)["NetworkInterfaceId"] for _ in range(2))
    _expect(first == second, f"it gave {first}, and then {second}")
    return f"{first} twice"


@_assumes("The reply to an assign lists just the addresses that it added")
def assign_reply(trial: Trial) -> str:
    eni, held = _one_address(trial)
    added = _assigned(trial.assign(eni, SecondaryPrivateIpAddressCount=2))
    _expect(len(added) == 2 and not added & held, f"asked for 2, it listed {_listed(added)}")
    trial.until(
        "Describe shows them",
        lambda: blocks_of(trial.described(eni)) == held | added,
        "assign, until Describe shows it",
    )
    return _listed(added)


@_assumes("An address that was unassigned can be assigned by name to another ENI at once")
def reclaim(trial: Trial) -> str:
    (eni, held), other = _one_address(trial), trial.new_eni()
    reply = trial.call("UnassignPrivateIpAddresses", NetworkInterfaceId=eni, **_names(held))
    _expect(reply["ResponseMetadata"].get("RequestId"), "the reply to the unassign had no ID")
    trial.assign(other, **_names(held))
    return f"{_listed(held)} moved"


@_assumes("Assigning an address that another ENI has is refused in a known way")
def address_in_use(trial: Trial) -> str:
    (_, held), other = _one_address(trial), trial.new_eni()
    error = trial.refusal(partial(trial.assign, other, **_names(held)), _INVALID)
    _expect(not error.transient, f"{error.cause}, which is not known to last")
    return error.cause


@_assumes("Unassigning an address that the ENI lacks is refused in a known way")
def address_not_assigned(trial: Trial) -> str:
    (_, held), other = _one_address(trial), trial.new_eni()
    what = {"NetworkInterfaceId": other, **_names(held)}
    error = trial.refusal(partial(trial.call, "UnassignPrivateIpAddresses", **what), _INVALID)
    _expect("are not assigned to interface" in error.cause, error.cause)
    return error.cause


@_assumes("An IPv6 prefix is a /80 of the subnet")
def ipv6_prefix(trial: Trial) -> str:
    if not (cidr6 := trial.target.cidr6):
        raise Skipped("it needs a subnet of its own, in a VPC with a free IPv6 /64")
    reply = trial.call("AssignIpv6Addresses", NetworkInterfaceId=trial.new_eni(), Ipv6PrefixCount=1)
    prefix = IPv6Network(reply["AssignedIpv6Prefixes"][0])
    _expect(prefix.prefixlen == 80 and prefix.subnet_of(cidr6), f"it was {prefix}")
    return str(prefix)


@_assumes("The calls with which doctor tests permissions are refused, and change nothing")
def doctor_probes(trial: Trial) -> str:
    router, which = [str(trial.cidr[1])], {"NetworkInterfaceId": trial.new_eni()}
    probes: list[tuple[str, Document, str]] = [
        ("AssignPrivateIpAddresses", {"PrivateIpAddresses": router}, _INVALID),
        ("UnassignPrivateIpAddresses", {"PrivateIpAddresses": router}, _INVALID),
        ("AssignIpv6Addresses", {"Ipv6Prefixes": [NOBODYS_PREFIX6]}, _INVALID),
        ("DeleteNetworkInterface", {"DryRun": True}, "DryRunOperation"),
    ]
    return "; ".join(
        trial.refusal(partial(trial.call, action, **which, **what), code).cause
        for action, what, code in probes
    )


@_assumes("An ENI that does not exist is refused in a known way")
def unknown_eni(trial: Trial) -> str:
    eni = trial.new_eni()
    trial.delete_enis()
    trial.until("Describe no longer shows it", lambda: eni not in _with_our_tag(trial))
    call = partial(trial.assign, eni, SecondaryPrivateIpAddressCount=1)
    return trial.refusal(call, ENI_NOT_FOUND).cause


def _with_our_tag(trial: Trial, in_vpc: bool = True) -> list[str]:
    filters = {f"tag:{leftovers.TAG}": trial.name}
    filters |= {"vpc-id": trial.target.vpc_id} if in_vpc else {}
    found = trial.account.describe("NetworkInterfaces", filters, _PAGE)
    return sorted(eni["NetworkInterfaceId"] for eni in found)


@_assumes("Describe finds ENIs by a tag and their VPC, each once, over several pages")
def describe_by_tag(trial: Trial) -> str:
    enis = sorted(trial.new_eni() for _ in range(_PAGE + 1))
    trial.until(f"it lists just these {len(enis)}", lambda: _with_our_tag(trial) == enis)
    return f"{len(enis)} ENIs, {_PAGE} to a page"


@_assumes("Describe finds an ENI by a tag alone", needed=False)
def describe_without_vpc(trial: Trial) -> str:
    eni = trial.new_eni()
    trial.until("it lists the ENI", lambda: eni in _with_our_tag(trial, in_vpc=False))
    return eni


@_assumes("A new ENI takes timeouts for tracked connections, and Describe shows them")
def conntrack_timeouts(trial: Trial) -> str:
    timeouts = {"TcpEstablishedTimeout": 600, "UdpStreamTimeout": 120, "UdpTimeout": 45}
    eni = trial.new_eni(ConnectionTrackingSpecification=timeouts)
    found = descriptions.timeouts_of(trial.described(eni))
    _expect(found == timeouts, f"Describe showed {found}")
    return ", ".join(f"{name} {seconds}" for name, seconds in found.items())


@_assumes("An attached ENI is found by its instance, and is kept at termination until that is set")
def attach(trial: Trial) -> str:
    eni, attachment = trial.attached_eni()
    found = descriptions.attachment_of(trial.until_attached(eni))
    _expect(found == attachment, f"Describe showed {found}, not {attachment}")
    device = attachment.place.device
    trial.until("the instance's ID finds it", lambda: device in trial.devices_in_use())
    change = {"AttachmentId": attachment.id, "DeleteOnTermination": True}
    trial.call(_MODIFY, NetworkInterfaceId=eni, Attachment=change)
    trial.until(
        "it is deleted on termination",
        lambda: trial.described(eni)["Attachment"]["DeleteOnTermination"],
    )
    return f"{eni} as device {device}"


@_assumes("An attached ENI's groups can be replaced, and tags can be added to it")
def groups_and_tags(trial: Trial) -> str:
    (eni, _), group = trial.attached_eni(), trial.new_group()
    trial.call(_MODIFY, NetworkInterfaceId=eni, Groups=[group])
    trial.call("CreateTags", Resources=[eni], Tags=[{"Key": "routed-eni/added", "Value": "yes"}])

    def shown() -> bool:
        found = trial.described(eni)
        return groups_of(found) == {group} and tags_of(found).keys() > trial.tags.keys()

    trial.until("Describe shows both changes", shown)
    return f"{eni} has {group}"


@_assumes("Deleting an attached ENI is refused in a known way")
def eni_in_use(trial: Trial) -> str:
    eni, _ = trial.attached_eni()
    trial.until_attached(eni)
    call = partial(trial.call, "DeleteNetworkInterface", NetworkInterfaceId=eni)
    return trial.refusal(call, ENI_IN_USE).cause


@_assumes("A device index that is in use is refused in a known way, and a high one is accepted")
def device_index(trial: Trial) -> str:
    if trial.target.free_places < 2:
        raise Skipped("the instance has no room for two more ENIs")
    eni, attachment = trial.attached_eni(start=trial.target.limits.enis)
    trial.until_attached(eni)
    call = partial(trial.attach, trial.new_eni(), attachment.place.device)
    return trial.refusal(call, DEVICE_IN_USE).cause


@_assumes("An ENI holds as many addresses as DescribeInstanceTypes says, and no more")
def address_limit(trial: Trial) -> str:
    slots = trial.target.limits.slots
    if slots + 2 > trial.cidr.num_addresses - 5:
        raise Skipped("an ENI of this type holds more addresses than the subnet")
    eni, _ = trial.attached_eni()
    trial.until_attached(eni)
    trial.assign(eni, SecondaryPrivateIpAddressCount=slots)
    one_more = partial(trial.assign, eni, SecondaryPrivateIpAddressCount=1)
    return f"{slots + 1} fit; {trial.refusal(one_more, 'PrivateIpAddressLimitExceeded').cause}"


@_assumes("The instance takes as many ENIs as DescribeInstanceTypes says, and no more")
def eni_limit(trial: Trial) -> str:
    limit = trial.target.limits.enis
    if (free := limit - len(trial.devices_in_use())) > _MOST_ATTACHED:
        raise Skipped(f"it would attach more than {_MOST_ATTACHED} ENIs")
    for _ in range(free):
        trial.until_attached(trial.attached_eni()[0])
    one_more = partial(trial.attach, trial.new_eni(), trial.free_device())
    return f"{limit} fit; {trial.refusal(one_more, 'AttachmentLimitExceeded').cause}"


def _metadata_of_target(trial: Trial) -> Metadata:
    if endpoint := trial.account.metadata_endpoint:
        with contextlib.suppress(MetadataError):
            if (metadata := Metadata(endpoint)).instance().id == trial.target.id:
                return metadata
    raise Skipped("it must run on the instance itself, with --instance-role")


@_assumes("A link with the ENI's MAC appears in the instance")
def link(trial: Trial) -> str:
    _metadata_of_target(trial)
    mac = trial.described(trial.attached_eni()[0])["MacAddress"].lower()

    def name() -> str | None:
        for path in Path("/sys/class/net").glob("*/address"):
            with contextlib.suppress(OSError):  # udev may be renaming it
                if path.read_text().strip() == mac:
                    return path.parent.name
        return None

    return trial.until(f"a link has {mac}", name, "attach, until the link shows")


@_assumes("Instance metadata shows an ENI's device, addresses and groups, and follows changes")
def metadata(trial: Trial) -> str:
    service = _metadata_of_target(trial)
    eni, attachment = trial.attached_eni()
    described, group = trial.until_attached(eni), trial.new_group()
    mac, own = described["MacAddress"].lower(), IPv4Address(described["PrivateIpAddress"])
    trial.call(_MODIFY, NetworkInterfaceId=eni, Groups=[group])
    added = _assigned(trial.assign(eni, SecondaryPrivateIpAddressCount=1))

    def shown() -> bool:
        with contextlib.suppress(MetadataError):  # while it has only a part of the ENI
            listed = {(e.id, e.mac, e.place, e.address, e.blocks) for e in service.enis()}
            wanted = eni, mac, attachment.place, own, added
            return wanted in listed and service.security_groups(mac) == (group,)
        return False

    trial.until("metadata shows the ENI as it is", shown, "a change, until metadata shows it")
    return f"{eni} with {_listed(added)}"
