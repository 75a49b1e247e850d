"""The life of an ENI: create, attach, modify, detach, delete."""

from collections.abc import Callable
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network

from ipamd.lab.cloud import assignments
from ipamd.lab.cloud.addresses import no_room
from ipamd.lab.cloud.describe import eni_document
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Attachment, Call, Document, Eni, Instance, Subnet
from ipamd.lab.cloud.tags import tags_at_creation, with_tags

_INTERFACE_TYPES = ("interface", "efa", "efa-only", "trunk")
_TRACKING = "ConnectionTrackingSpecification"
_ATTRIBUTES = ("Attachment", _TRACKING, "Description", "Groups", "SourceDestCheck")
# The least and the most seconds.
_TIMEOUTS = {
    "TcpEstablishedTimeout": (60, 432_000),
    "UdpStreamTimeout": (60, 180),
    "UdpTimeout": (30, 60),
}


def create(inventory: Inventory, call: Call) -> Document:
    token = call.params.get("ClientToken", "")
    if len(token) > 64:
        raise ApiError.invalid("A client token has at most 64 characters.")
    if token in inventory.client_tokens:
        params, eni = inventory.client_tokens[token]
        if params != call.params:
            raise ApiError(
                "IdempotentParameterMismatch",
                f"The client token {token} was used before, with different parameters.",
            )
        document = eni_document(inventory, inventory.enis.get(eni.id, eni))
    else:
        eni = build_eni(inventory, call.params)
        inventory.put(eni)
        document = eni_document(inventory, eni) | {"Status": "pending"}
    if not token:
        return {"NetworkInterface": document}
    inventory.client_tokens[token] = (call.params, eni)
    return {"NetworkInterface": document, "ClientToken": token}


def build_eni(inventory: Inventory, params: Document) -> Eni:
    """The ENI that these parameters of CreateNetworkInterface ask for, not stored yet."""
    subnet = inventory.account.subnet(params["SubnetId"])
    interface_type = params.get("InterfaceType", "interface")
    if interface_type not in _INTERFACE_TYPES:
        raise ApiError.invalid(f"InterfaceType must be one of {', '.join(_INTERFACE_TYPES)}.")
    groups = security_groups(inventory, subnet, params.get("Groups", []))
    tags = with_tags({}, tags_at_creation(params))
    ipv4 = [] if interface_type == "efa-only" else _initial_ipv4(inventory, subnet, params)
    return replace(
        inventory.new_eni(subnet, ipv4[0].network_address if ipv4 else None, groups),
        blocks=tuple(ipv4[1:]),
        ipv6_blocks=tuple(_initial_ipv6(inventory, subnet, params)),
        description=_description(params.get("Description", "")),
        interface_type=interface_type,
        tags=tags,
        timeouts=_timeouts(params.get(_TRACKING, {})),
    )


def delete(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    if eni.status == "in-use":
        raise ApiError.invalid(f"Network interface '{eni.id}' is currently in use.")
    inventory.drop(eni.id)
    return {}


def attach(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    instance = inventory.instance(call.params["InstanceId"])
    attachment = Attachment(
        id=inventory.new_id("eni-attach"),
        instance_id=instance.id,
        device=call.params["DeviceIndex"],
        card=call.params.get("NetworkCardIndex", 0),
        status="attaching",
        has_link=False,
        ena_express=call.params.get("EnaSrdSpecification"),
    )
    _check_attachable(inventory, eni, instance, attachment, "NetworkCardIndex" in call.params)
    inventory.put(replace(eni, attachment=attachment))

    def finish(now: Attachment) -> Attachment:
        return replace(now, status="attached") if now.status == "attaching" else now

    _advance(inventory, eni.id, call.attaching_for, finish)
    _advance(inventory, eni.id, call.link_after, lambda now: replace(now, has_link=True))
    return {"AttachmentId": attachment.id, "NetworkCardIndex": attachment.card}


def detach(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni_by_attachment(call.params["AttachmentId"])
    if eni.attachment and eni.attachment.is_primary:
        raise ApiError(
            "OperationNotPermitted", "The network interface at device index 0 cannot be detached."
        )
    _advance(inventory, eni.id, 0, lambda now: replace(now, status="detaching"))
    _advance(inventory, eni.id, call.detaching_for, lambda _: None)
    return {}


def modify(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    given = [name for name in call.params if name not in ("NetworkInterfaceId", "DryRun")]
    if len(given) != 1:
        raise ApiError("InvalidParameterCombination", "Specify exactly one attribute at a time.")
    value = call.params[given[0]]
    match given[0]:
        case "Description":
            eni = replace(eni, description=_description(value.get("Value", "")))
        case "SourceDestCheck":
            eni = replace(eni, source_dest_check=value.get("Value", True))
        case "Groups":
            eni = replace(eni, groups=security_groups(inventory, eni.subnet, value))
        case "ConnectionTrackingSpecification":
            eni = replace(eni, timeouts={**eni.timeouts, **_timeouts(value)})
        case "Attachment":
            eni = replace(eni, attachment=_modified_attachment(eni, value))
        case _:
            raise ApiError("UnsupportedOperation", f"The lab models {', '.join(_ATTRIBUTES)}.")
    inventory.put(eni)
    return {}


def security_groups(inventory: Inventory, subnet: Subnet, ids: list[str]) -> tuple[str, ...]:
    """The groups named, or else the VPC's default group."""
    names = inventory.account.groups(subnet.vpc_id)
    for group in ids:
        if group not in names:
            raise ApiError(
                "InvalidGroup.NotFound",
                f"The security group '{group}' does not exist in VPC '{subnet.vpc_id}'",
            )
    return tuple(dict.fromkeys(ids or [group for group in names if names[group] == "default"]))


def _initial_ipv4(inventory: Inventory, subnet: Subnet, params: Document) -> list[IPv4Network]:
    """The primary address, then the other blocks."""
    listed = params.get("PrivateIpAddresses", [])
    primaries = [each.get("PrivateIpAddress", "") for each in listed if each.get("Primary")]
    primaries += [params["PrivateIpAddress"]] if "PrivateIpAddress" in params else []
    if len(primaries) > 1:
        raise ApiError("InvalidParameterCombination", "Only one address can be the primary.")
    secondaries = [each.get("PrivateIpAddress", "") for each in listed if not each.get("Primary")]
    prefixes = [each.get("Ipv4Prefix", "") for each in params.get("Ipv4Prefixes", [])]
    params = {**params, "PrivateIpAddresses": secondaries, "Ipv4Prefixes": prefixes}
    option = assignments.chosen_option(params, assignments.IPV4_OPTIONS)
    if subnet.cidr is None and not (primaries or option):
        return []

    space = inventory.space(subnet)
    primary = assignments.named_ipv4(inventory, subnet, "PrivateIpAddress", primaries)
    if option == "SecondaryPrivateIpAddressCount":
        blocks = space.choose_addresses(params[option], besides=primary)
    elif option == "Ipv4PrefixCount":
        try:
            blocks = space.choose_prefixes(params[option], besides=primary)
        except ApiError:
            raise no_room() from None  # a create gets another error than an assign
    else:
        blocks = assignments.named_ipv4(inventory, subnet, option, params[option]) if option else []
    if not all(map(space.is_free, primary + blocks)) or any(
        block.overlaps(address) for block in blocks for address in primary
    ):
        raise ApiError("InvalidIPAddress.InUse", "The specified address is already in use.")
    # The primary is chosen last, so that it cannot spoil the last free prefix.
    return (primary or space.choose_addresses(1, besides=blocks)) + blocks


def _initial_ipv6(inventory: Inventory, subnet: Subnet, params: Document) -> list[IPv6Network]:
    listed = [each.get("Ipv6Address", "") for each in params.get("Ipv6Addresses", [])]
    prefixes = [each.get("Ipv6Prefix", "") for each in params.get("Ipv6Prefixes", [])]
    params = {**params, "Ipv6Addresses": listed, "Ipv6Prefixes": prefixes}
    if params.get("Ipv6AddressCount") == 0:
        # The documented way to decline the address that a subnet may give by default.
        del params["Ipv6AddressCount"]
    option = assignments.chosen_option(params, assignments.IPV6_OPTIONS)
    blocks = assignments.new_ipv6(inventory, subnet.id, option, params[option]) if option else []
    if subnet.cidr is None and all(block.prefixlen < 128 for block in blocks):
        # An IPv6-only subnet always has AssignIpv6AddressOnCreation.
        blocks += assignments.new_ipv6(inventory, subnet.id, "Ipv6AddressCount", 1)
    return blocks


def _check_attachable(
    inventory: Inventory, eni: Eni, instance: Instance, new: Attachment, names_card: bool
) -> None:
    if eni.status == "in-use":
        raise ApiError("InvalidNetworkInterface.InUse", f"Interface: [{eni.id}] in use.")
    if eni.interface_type == "trunk" and not instance.type.branches:
        raise ApiError.invalid(f"A {instance.type.name} cannot have a trunk interface.")
    if new.ena_express and new.ena_express.get("EnaSrdEnabled") and not instance.type.ena_express:
        raise ApiError("UnsupportedOperation", f"A {instance.type.name} has no ENA Express.")
    if (eni.subnet.zone, eni.subnet.vpc_id) != (instance.subnet.zone, instance.subnet.vpc_id):
        raise ApiError(
            "InvalidParameterCombination",
            "The network interface and the instance must be in one availability zone and VPC.",
        )
    if new.device < 0 or new.card not in instance.type.enis_by_card:
        raise ApiError.invalid(
            f"A {instance.type.name} has no device {new.device} on network card {new.card}."
        )
    others = [other.attachment for other in inventory.attached_to(instance.id) if other.attachment]
    devices = {other.device for other in others if other.card == new.card}
    if new.card == 0:
        devices.add(0)  # if it is not the primary ENI, it is one that this account cannot see
    if new.device in (devices if names_card else devices | {other.device for other in others}):
        raise ApiError.invalid(
            f"Instance '{instance.id}' already has an interface attached"
            f" at device index '{new.device}'."
        )
    if len(devices) >= instance.type.enis_by_card[new.card]:
        raise ApiError(
            "AttachmentLimitExceeded",
            f"Interface count {len(devices) + 1} exceeds the limit for {instance.type.name}",
        )
    assignments.check_limits(
        instance.type,
        ipv4=1 + len(eni.blocks),
        ipv6=len(eni.ipv6_blocks),
        prefixes=bool(eni.prefixes or eni.ipv6_prefixes),
    )


def _advance(
    inventory: Inventory,
    eni_id: str,
    seconds: float,
    step: Callable[[Attachment], Attachment | None],
) -> None:
    """Changes the ENI's attachment after a delay, unless it has been detached by then."""
    began = inventory.enis[eni_id].attachment

    def change() -> None:
        eni = inventory.enis.get(eni_id)
        if began and eni and eni.attachment and eni.attachment.id == began.id:
            inventory.put(replace(eni, attachment=step(eni.attachment)))

    inventory.later(seconds, change)


def _modified_attachment(eni: Eni, changes: Document) -> Attachment:
    if "AttachmentId" not in changes or "DeleteOnTermination" not in changes:
        raise ApiError("MissingParameter", "Specify AttachmentId and DeleteOnTermination.")
    if not eni.attachment or eni.attachment.id != changes["AttachmentId"]:
        raise ApiError(
            "InvalidAttachmentID.NotFound",
            f"Interface {eni.id} has no attachment '{changes['AttachmentId']}'",
        )
    return replace(eni.attachment, delete_on_termination=changes["DeleteOnTermination"])


def _description(text: str) -> str:
    if len(text) > 255:
        raise ApiError.invalid("A description has at most 255 characters.")
    return text


def _timeouts(given: Document) -> dict[str, int]:
    for name, seconds in given.items():
        least, most = _TIMEOUTS[name]
        if not least <= seconds <= most:
            raise ApiError.invalid(f"{name} must be from {least} to {most} seconds.")
    return dict(given)
