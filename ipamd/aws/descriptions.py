"""Parses EC2's descriptions of ENIs and instance types, and decides which ENIs we manage."""

from datetime import datetime, timedelta
from ipaddress import IPv4Network
from typing import Any

from ipamd import model
from ipamd.model import Attachment, Block, Limits, Ownership, Place

DESCRIPTION = "aws-K8S-"
# A younger detached ENI has not leaked: its node may be about to attach it.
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
    tags = described.get("TagSet") or described.get("Tags", ())  # only ENIs have a TagSet
    return {tag["Key"]: tag.get("Value", "") for tag in tags}


def blocks_of(described: dict[str, Any]) -> frozenset[Block]:
    addresses = [a for a in described.get("PrivateIpAddresses", ()) if not a.get("Primary")]
    return blocks_from(addresses, described.get("Ipv4Prefixes", ()))


def attachment_of(described: dict[str, Any]) -> Attachment | None:
    if (a := described.get("Attachment")) and a.get("Status") in ("attaching", "attached"):
        card, auto_delete = a.get("NetworkCardIndex", 0), a.get("DeleteOnTermination", False)
        return Attachment(a["AttachmentId"], Place(card, a["DeviceIndex"]), auto_delete)
    return None


def ownership_of(described: dict[str, Any], instance_id: str) -> Ownership:
    attachment = attachment_of(described)
    if attachment and attachment.place == model.PRIMARY_PLACE:
        return Ownership.ADOPTED  # SNAT and NodePorts need the primary ENI, whatever its tags
    if (
        _is_excluded(described)
        or (attachment and attachment.place.card)
        or "PrivateIpAddress" not in described
    ):
        return Ownership.UNMANAGED
    if described.get("Description") == DESCRIPTION + instance_id:
        return Ownership.CREATED
    if tags_of(described).get(model.INSTANCE_TAG) == instance_id:
        return Ownership.ADOPTED
    return Ownership.UNTAGGED


def created_at(described: dict[str, Any]) -> datetime | None:
    try:
        parsed = datetime.fromisoformat(tags_of(described).get(model.CREATED_TAG, ""))
    except ValueError:
        return None
    return parsed if parsed.tzinfo else None


def why_spared(described: dict[str, Any], now: datetime) -> str | None:
    """The reason to keep a detached ENI, or None if it has leaked and may be deleted."""
    if _opted_out(described):
        return "tagged no_manage"
    by_a_node = described.get("Description", "").startswith(DESCRIPTION)
    if not by_a_node or model.INSTANCE_TAG not in tags_of(described) or _is_excluded(described):
        return "not a node's"
    if (created := created_at(described)) is None:
        return "age unknown"
    return "too new" if now - created <= _LEAK_AGE else None


def _opted_out(described: dict[str, Any]) -> bool:
    return tags_of(described).get(model.NO_MANAGE_TAG, "").strip().lower() == "true"


def _is_excluded(described: dict[str, Any]) -> bool:
    return _opted_out(described) or described.get("InterfaceType", "interface") != "interface"


def blocks_from(addresses: Any, prefixes: Any) -> frozenset[Block]:
    names = [a["PrivateIpAddress"] for a in addresses] + [p["Ipv4Prefix"] for p in prefixes]
    return frozenset(map(IPv4Network, names))
