"""Parses EC2's descriptions of ENIs and instance types, and decides which ENIs we manage."""

import re
from datetime import datetime, timedelta
from ipaddress import IPv4Network
from typing import Any

from ipamd import model
from ipamd.model import Attachment, Block, Instance, Limits, Ownership, Place

DESCRIPTION = "aws-K8S-"
# A younger detached ENI has not leaked: its node may be about to attach it.
_LEAK_AGE = timedelta(minutes=10)
_TIMEOUTS = ("TcpEstablishedTimeout", "UdpStreamTimeout", "UdpTimeout")


def text(described: dict[str, Any], field: str) -> str:
    """A field that EC2 always fills. botocore reads an empty element as an empty string."""
    if not (value := described[field]):
        raise KeyError(field)
    return str(value)


def limits_from(found: dict[str, Any]) -> Limits:
    network = found["NetworkInfo"]
    default_card = network.get("DefaultNetworkCardIndex", 0)
    cards = {
        card["NetworkCardIndex"]: card["MaximumNetworkInterfaces"]
        for card in network.get("NetworkCards", ())
    }
    is_nitro = found.get("Hypervisor") == "nitro" or bool(found.get("BareMetal"))
    limits = Limits(
        enis=cards.get(default_card, network["MaximumNetworkInterfaces"]),
        addresses_per_eni=network["Ipv4AddressesPerInterface"],
        prefixes=is_nitro,
        other_cards=tuple(cards[card] for card in range(1, len(cards))),
        # EC2 does not say which types can trunk. EKS says: most of Nitro, and none of family T.
        trunk=is_nitro and not re.match(r"t\d", found.get("InstanceType", "")),
        ena_express=bool(network.get("EnaSrdSupported")),
    )
    if limits.enis < 1 or limits.addresses_per_eni < 1:
        raise ValueError("it allows no ENI, or no address")
    return limits


def tags_of(described: dict[str, Any]) -> dict[str, str]:
    tags = described.get("TagSet") or described.get("Tags", ())  # only ENIs have a TagSet
    return {tag["Key"]: tag.get("Value", "") for tag in tags}


def groups_of(described: dict[str, Any]) -> frozenset[str]:
    return frozenset(text(group, "GroupId") for group in described.get("Groups", ()))


def timeouts_of(described: dict[str, Any]) -> dict[str, int]:
    """The ENI's idle timeouts for tracked connections, as CreateNetworkInterface takes them."""
    found = described.get("ConnectionTrackingConfiguration", {})
    return {name: found[name] for name in _TIMEOUTS if found.get(name)}


def blocks_of(described: dict[str, Any]) -> frozenset[Block]:
    addresses = [
        each
        for each in described.get("PrivateIpAddresses", ())
        if not each.get("Primary") and each["PrivateIpAddress"] != described["PrivateIpAddress"]
    ]
    return blocks_from(addresses, described.get("Ipv4Prefixes", ()))


def attachment_of(described: dict[str, Any]) -> Attachment | None:
    if (a := described.get("Attachment")) and text(a, "Status") in ("attaching", "attached"):
        card, auto_delete = a.get("NetworkCardIndex", 0), a.get("DeleteOnTermination", False)
        return Attachment(text(a, "AttachmentId"), Place(card, a["DeviceIndex"]), auto_delete)
    return None


def is_primary(described: dict[str, Any], instance: Instance) -> bool:
    """The primary ENI's device index is not always 0: on SageMaker HyperPod it is 1."""
    return text(described, "MacAddress").lower() == instance.mac.lower()


def is_branch(described: dict[str, Any]) -> bool:
    """EC2's type for a branch ENI is not confirmed, so the controller's description counts too."""
    return described.get("InterfaceType") == "branch" or (
        described.get("Description") == "aws-k8s-branch-eni"
    )


def pool_of(described: dict[str, Any]) -> str:
    if (attachment := attachment_of(described)) and attachment.place.card:
        return model.pool_of_card(attachment.place.card)
    tagged = tags_of(described).get(model.POOL_TAG, model.NODE_POOL)
    return model.NODE_POOL if attachment and model.card_of_pool(tagged) else tagged


def ownership_of(described: dict[str, Any], instance: Instance, all_cards: bool) -> Ownership:
    if is_primary(described, instance):
        return Ownership.ADOPTED  # SNAT and NodePorts need the primary ENI, whatever its tags
    attachment, tags = attachment_of(described), tags_of(described)
    kind = described.get("InterfaceType", "interface")
    if (
        _opted_out(described)
        or kind not in ("interface", "efa")
        or described.get("RequesterManaged")
        or described.get("VpcId", instance.vpc_id) != instance.vpc_id
        or (attachment and not model.may_manage(attachment.place, all_cards))
    ):
        return Ownership.UNMANAGED
    # An EFA can be attached only to a stopped instance, so we never remove one.
    if described.get("Description") == DESCRIPTION + instance.id and kind != "efa":
        return Ownership.CREATED
    if "PrivateIpAddress" not in described:
        return Ownership.UNMANAGED  # somebody else's IPv6-only ENI
    if tags.get(model.INSTANCE_TAG) == instance.id or model.NO_MANAGE_TAG in tags:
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
    ordinary = described.get("InterfaceType", "interface") == "interface"
    if not (by_a_node and ordinary and model.INSTANCE_TAG in tags_of(described)):
        return "not a node's"
    if (created := created_at(described)) is None:
        return "age unknown"
    return "too new" if now - created <= _LEAK_AGE else None


def _opted_out(described: dict[str, Any]) -> bool:
    return tags_of(described).get(model.NO_MANAGE_TAG, "").strip().lower() == "true"


def blocks_from(addresses: Any, prefixes: Any) -> frozenset[Block]:
    names = [a["PrivateIpAddress"] for a in addresses] + [p["Ipv4Prefix"] for p in prefixes]
    blocks = frozenset(map(IPv4Network, names))
    if any(block.num_addresses not in (1, model.PREFIX_SIZE) for block in blocks):
        raise ValueError("it lists a prefix that is not a /28")
    return blocks
