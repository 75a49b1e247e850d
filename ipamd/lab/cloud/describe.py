"""DescribeNetworkInterfaces: how an ENI is shown, filtered and paged."""

from collections.abc import Callable, Iterable

from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Attachment, Call, Document, Eni, no_such_eni
from ipamd.lab.cloud.wildcards import is_like

Field = Callable[[Eni], Iterable[object]]
_TOKEN = "after:"


def _of_attachment(read: Callable[[Attachment], object]) -> Field:
    return lambda eni: [read(eni.attachment)] if eni.attachment else []


_FILTERS: dict[str, Field] = {
    "addresses.private-ip-address": lambda eni: eni.addresses,
    "attachment.attachment-id": _of_attachment(lambda each: each.id),
    "attachment.delete-on-termination": _of_attachment(
        lambda each: str(each.delete_on_termination).lower()
    ),
    "attachment.device-index": _of_attachment(lambda each: each.device),
    "attachment.instance-id": _of_attachment(
        lambda each: each.instance_id if each.names_instance else None
    ),
    "attachment.status": _of_attachment(lambda each: each.status),
    "availability-zone": lambda eni: [eni.subnet.zone],
    "description": lambda eni: [eni.description],
    "group-id": lambda eni: eni.groups,
    "interface-type": lambda eni: [eni.interface_type],
    "ipv6-addresses.ipv6-address": lambda eni: eni.ipv6_addresses,
    "mac-address": lambda eni: [eni.mac],
    "network-interface-id": lambda eni: [eni.id],
    "private-ip-address": lambda eni: eni.addresses,
    "requester-managed": lambda eni: ["false"],
    "source-dest-check": lambda eni: [str(eni.source_dest_check).lower()],
    "status": lambda eni: [eni.status],
    "subnet-id": lambda eni: [eni.subnet.id],
    "tag-key": lambda eni: eni.tags,
    "vpc-id": lambda eni: [eni.subnet.vpc_id],
}


def describe(inventory: Inventory, call: Call) -> Document:
    visible = inventory.enis if call.visible is None else call.visible
    ids = call.params.get("NetworkInterfaceIds", [])
    size = _page_size(call.params)
    after = call.params.get("NextToken", _TOKEN)
    if not after.startswith(_TOKEN):
        raise ApiError("InvalidPaginationToken", f"The token '{after}' is not valid.")
    tests = [_test(each) for each in call.params.get("Filters", [])]
    for eni_id in ids:
        if eni_id not in visible:
            raise no_such_eni(eni_id)

    # IDs are random, so this order says nothing about device or age, and neither does EC2's.
    remaining = sorted(each for each in set(ids or visible) if _TOKEN + each > after)
    found = [visible[each] for each in remaining if all(test(visible[each]) for test in tests)]
    page = found[:size]
    result: Document = {"NetworkInterfaces": [eni_document(inventory, eni) for eni in page]}
    if len(page) < len(found):
        result["NextToken"] = _TOKEN + page[-1].id
    return result


def eni_document(inventory: Inventory, eni: Eni) -> Document:
    names = inventory.account.groups(eni.subnet.vpc_id)
    document: Document = {
        "NetworkInterfaceId": eni.id,
        "SubnetId": eni.subnet.id,
        "VpcId": eni.subnet.vpc_id,
        "AvailabilityZone": eni.subnet.zone,
        "OwnerId": inventory.account.id,
        "RequesterManaged": False,
        "Description": eni.description,
        "InterfaceType": eni.interface_type,
        "Status": eni.status,
        "MacAddress": eni.mac,
        "SourceDestCheck": eni.source_dest_check,
        "Groups": [{"GroupId": group, "GroupName": names.get(group, "")} for group in eni.groups],
        "TagSet": [{"Key": key, "Value": value} for key, value in eni.tags.items()],
        **(
            {"PrivateIpAddress": str(own)} if (own := eni.primary_address) else {"Ipv6Native": True}
        ),
        "PrivateIpAddresses": [
            {"PrivateIpAddress": str(address), "Primary": position == 0}
            for position, address in enumerate(eni.addresses)
        ],
        "Ipv6Addresses": [{"Ipv6Address": address} for address in eni.ipv6_addresses],
    }
    # Unlike the other lists, EC2 leaves these out when they are empty.
    if eni.prefixes:
        document["Ipv4Prefixes"] = [{"Ipv4Prefix": str(each)} for each in eni.prefixes]
    if eni.ipv6_prefixes:
        document["Ipv6Prefixes"] = [{"Ipv6Prefix": str(each)} for each in eni.ipv6_prefixes]
    if eni.timeouts:
        document["ConnectionTrackingConfiguration"] = dict(eni.timeouts)
    if eni.attachment:
        document["Attachment"] = {
            "AttachmentId": eni.attachment.id,
            "InstanceId": eni.attachment.instance_id,
            "InstanceOwnerId": inventory.account.id,
            "DeviceIndex": eni.attachment.device,
            "NetworkCardIndex": eni.attachment.card,
            "Status": eni.attachment.status,
            "AttachTime": eni.attachment.time,
            "DeleteOnTermination": eni.attachment.delete_on_termination,
        }
        if eni.attachment.ena_express:
            document["Attachment"]["EnaSrdSpecification"] = eni.attachment.ena_express
        if not eni.attachment.names_instance:
            del document["Attachment"]["InstanceId"]
    return document


def _page_size(params: Document) -> int | None:
    size: int | None = params.get("MaxResults")
    if size is not None and params.get("NetworkInterfaceIds"):
        raise ApiError(
            "InvalidParameterCombination", "MaxResults cannot be used with NetworkInterfaceIds."
        )
    if size is not None and not 5 <= size <= 1000:
        raise ApiError.invalid(f"MaxResults is {size}, and must be 5 to 1000.")
    return size


def _field(name: str) -> Field:
    if name.startswith("tag:"):
        key = name.removeprefix("tag:")
        return lambda eni: [eni.tags[key]] if key in eni.tags else []
    if name not in _FILTERS:
        raise ApiError.invalid(f"The filter '{name}' is invalid")
    return _FILTERS[name]


def _test(wanted: Document) -> Callable[[Eni], bool]:
    field = _field(wanted.get("Name", "null"))
    patterns = wanted.get("Values", [])
    if len(patterns) > 200:
        raise ApiError("FilterLimitExceeded", "The maximum number of filter values is 200.")
    return lambda eni: any(is_like(str(value), each) for value in field(eni) for each in patterns)
