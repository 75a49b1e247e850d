"""Reading what EC2 says of an ENI or an instance type, and judging how far an ENI is ours."""

from datetime import datetime, timedelta
from ipaddress import IPv4Network
from typing import Any

from ipamd.model import (
    CREATED_TAG,
    INSTANCE_TAG,
    NO_MANAGE_TAG,
    PRIMARY_PLACE,
    Attachment,
    Block,
    Limits,
    Ownership,
    Place,
)

DESCRIPTION = "aws-K8S-"
# A detached ENI that is any younger may be about to be attached.
_LEAK_AGE = timedelta(minutes=10)


def limits_from(found: dict[str, Any]) -> Limits:
    network = found["NetworkInfo"]
    default_card = network.get("DefaultNetworkCardIndex", 0)
    cards = {
        card["NetworkCardIndex"]: card["MaximumNetworkInterfaces"]
        for card in network.get("NetworkCards", ())
    }
    return Limits(
        enis=cards.get(default_card, network["MaximumNetworkInterfaces"]),
        addresses_per_eni=network["Ipv4AddressesPerInterface"],
        prefixes=found.get("Hypervisor") == "nitro" or bool(found.get("BareMetal")),
    )


def tags_of(described: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in described.get("TagSet", ())}


def blocks_of(described: dict[str, Any]) -> frozenset[Block]:
    addresses = [a for a in described.get("PrivateIpAddresses", ()) if not a.get("Primary")]
    return blocks_from(addresses, described.get("Ipv4Prefixes", ()))


def attachment_of(described: dict[str, Any]) -> Attachment | None:
    if (a := described.get("Attachment")) and a.get("Status") in ("attaching", "attached"):
        card, bound = a.get("NetworkCardIndex", 0), a.get("DeleteOnTermination", False)
        return Attachment(a["AttachmentId"], Place(card, a["DeviceIndex"]), bound)
    return None


def ownership_of(described: dict[str, Any], instance_id: str) -> Ownership:
    attachment = attachment_of(described)
    if attachment and attachment.place == PRIMARY_PLACE:
        return Ownership.ADOPTED  # whatever its tags say, SNAT and NodePorts need it
    if (
        _forbidden(described)
        or (attachment and attachment.place.card)
        or "PrivateIpAddress" not in described
    ):
        return Ownership.UNMANAGED
    if described.get("Description") == DESCRIPTION + instance_id:
        return Ownership.CREATED
    if tags_of(described).get(INSTANCE_TAG) == instance_id:
        return Ownership.ADOPTED
    return Ownership.UNTAGGED


def created_at(described: dict[str, Any]) -> datetime | None:
    try:
        parsed = datetime.fromisoformat(tags_of(described).get(CREATED_TAG, ""))
    except ValueError:
        return None
    return parsed if parsed.tzinfo else None


def why_spared(described: dict[str, Any], now: datetime) -> str | None:
    """Why a detached ENI must not be deleted as leaked, if there is a reason."""
    if _opted_out(described):
        return "tagged no_manage"
    by_a_node = described.get("Description", "").startswith(DESCRIPTION)
    if not by_a_node or INSTANCE_TAG not in tags_of(described) or _forbidden(described):
        return "not a node's"
    if (created := created_at(described)) is None:
        return "age unknown"
    return "too new" if now - created <= _LEAK_AGE else None


def _opted_out(described: dict[str, Any]) -> bool:
    return tags_of(described).get(NO_MANAGE_TAG, "").strip().lower() == "true"


def _forbidden(described: dict[str, Any]) -> bool:
    return _opted_out(described) or described.get("InterfaceType", "interface") != "interface"


def blocks_from(addresses: Any, prefixes: Any) -> frozenset[Block]:
    names = [a["PrivateIpAddress"] for a in addresses] + [p["Ipv4Prefix"] for p in prefixes]
    return frozenset(map(IPv4Network, names))
