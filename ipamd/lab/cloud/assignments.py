"""The actions that give addresses and prefixes to an ENI and take them back, all or nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import TypeVar

from ipamd.lab.cloud.addresses import IPV6_PREFIX_LENGTH, PREFIX_LENGTH, choose_ipv6, is_usable_ipv6
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Call, Document, InstanceType, Subnet

IPV4_OPTIONS = (
    "PrivateIpAddresses",
    "SecondaryPrivateIpAddressCount",
    "Ipv4Prefixes",
    "Ipv4PrefixCount",
)
IPV6_OPTIONS = ("Ipv6Addresses", "Ipv6AddressCount", "Ipv6Prefixes", "Ipv6PrefixCount")

Block = TypeVar("Block", IPv4Network, IPv6Network)


def assign_ipv4(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    option = _required_option(call.params, IPV4_OPTIONS)
    wanted = call.params[option]
    named = [] if isinstance(wanted, int) else named_ipv4(inventory, eni.subnet, option, wanted)
    added = [block for block in named if block not in eni.blocks]
    if eni.instance_id:
        count = wanted if isinstance(wanted, int) else len(added)
        limits = inventory.instance(eni.instance_id).type
        check_limits(limits, ipv4=1 + len(eni.blocks) + count, prefixes="Prefix" in option)
    if isinstance(wanted, int):
        space = inventory.space(eni.subnet)
        choose = space.choose_prefixes if "Prefix" in option else space.choose_addresses
        named = added = choose(wanted)
    else:
        _reassign(inventory, eni.subnet, added, call.params.get("AllowReassignment", False))
    inventory.put(replace(eni, blocks=(*eni.blocks, *added)))
    addresses, prefixes = _split(named)
    return {
        "NetworkInterfaceId": eni.id,
        "AssignedPrivateIpAddresses": [{"PrivateIpAddress": address} for address in addresses],
        "AssignedIpv4Prefixes": [{"Ipv4Prefix": prefix} for prefix in prefixes],
    }


def unassign_ipv4(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    named = _named(IPv4Network, call.params, "PrivateIpAddresses", "Ipv4Prefixes")
    inventory.put(replace(eni, blocks=_without(eni.blocks, named, eni.id)))
    return {}


def assign_ipv6(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    option = _required_option(call.params, IPV6_OPTIONS)
    wanted = call.params[option]
    if eni.instance_id:
        count = wanted if isinstance(wanted, int) else len(wanted)
        limits = inventory.instance(eni.instance_id).type
        check_limits(limits, ipv6=len(eni.ipv6_blocks) + count, prefixes="Prefix" in option)
    added = new_ipv6(inventory, eni.subnet.id, option, wanted)
    inventory.put(replace(eni, ipv6_blocks=(*eni.ipv6_blocks, *added)))
    addresses, prefixes = _split(added)
    return {
        "NetworkInterfaceId": eni.id,
        "AssignedIpv6Addresses": addresses,
        "AssignedIpv6Prefixes": prefixes,
    }


def unassign_ipv6(inventory: Inventory, call: Call) -> Document:
    eni = inventory.eni(call.params["NetworkInterfaceId"])
    named = _named(IPv6Network, call.params, "Ipv6Addresses", "Ipv6Prefixes")
    inventory.put(replace(eni, ipv6_blocks=_without(eni.ipv6_blocks, named, eni.id)))
    addresses, prefixes = _split(named)
    return {
        "NetworkInterfaceId": eni.id,
        "UnassignedIpv6Addresses": addresses,
        "UnassignedIpv6Prefixes": prefixes,
    }


def check_limits(limits: InstanceType, *, ipv4: int = 0, ipv6: int = 0, prefixes: bool) -> None:
    """Refuses an ENI with that many slots in use. A prefix takes one slot, as an address does."""
    if prefixes and not limits.takes_prefixes:
        raise ApiError(
            "UnsupportedOperation", f"Prefixes need a Nitro instance, which {limits.name} is not."
        )
    if ipv4 > limits.ipv4_slots or ipv6 > limits.ipv6_slots:
        raise ApiError(
            "PrivateIpAddressLimitExceeded", "Number of private addresses will exceed limit."
        )


def chosen_option(params: Document, options: Sequence[str]) -> str | None:
    """Which of these mutually exclusive parameters the call uses, if any."""
    used = [option for option in options if params.get(option, []) != []]
    if len(used) > 1:
        raise ApiError("InvalidParameterCombination", f"Specify only one of {', '.join(used)}.")
    for option in used:
        if isinstance(params[option], int) and params[option] < 1:
            raise ApiError.invalid(f"{option} must be a positive number.")
    return used[0] if used else None


def named_ipv4(
    inventory: Inventory, subnet: Subnet, option: str, texts: Iterable[str]
) -> list[IPv4Network]:
    """The blocks that a call names, which may or may not be free."""
    blocks = _parse(IPv4Network, option, texts)
    for block in blocks:
        if not inventory.space(subnet).is_usable(block):
            assert subnet.cidr
            raise _unusable(block, subnet.cidr)
    return blocks


def new_ipv6(
    inventory: Inventory, subnet_id: str, option: str, wanted: int | list[str]
) -> list[IPv6Network]:
    # Read the subnet again: it can get its IPv6 block after its ENIs were made.
    cidr = inventory.account.subnet(subnet_id).ipv6_cidr
    if not cidr:
        raise ApiError.invalid(f"The subnet {subnet_id} has no IPv6 CIDR block.")
    held = [block for eni in inventory.enis.values() for block in eni.ipv6_blocks]
    if isinstance(wanted, int):
        length = IPV6_PREFIX_LENGTH if "Prefix" in option else 128
        return choose_ipv6(cidr, held, length, wanted, inventory.random)
    blocks = _parse(IPv6Network, option, wanted)
    for block in blocks:
        if not is_usable_ipv6(block, cidr):
            raise _unusable(block, cidr)
        if any(map(block.overlaps, held)):
            raise ApiError.invalid(f"{block} is already assigned.")
    return blocks


def _required_option(params: Document, options: Sequence[str]) -> str:
    if option := chosen_option(params, options):
        return option
    raise ApiError("MissingParameter", f"The request must contain one of {', '.join(options)}.")


def _reassign(
    inventory: Inventory, subnet: Subnet, blocks: list[IPv4Network], may_move: bool
) -> None:
    """Takes the blocks from the ENIs that hold them. Only secondary addresses can move."""
    held = {block for block in blocks if not inventory.space(subnet).is_free(block)}
    if not held:
        return
    holders = [
        eni
        for eni in inventory.enis.values()
        if may_move and eni.subnet.id == subnet.id and not held.isdisjoint(eni.blocks)
    ]
    movable = {block for eni in holders for block in eni.blocks if block.prefixlen == 32}
    if stuck := held - movable:
        addresses, prefixes = _split(sorted(stuck))
        raise ApiError.invalid(
            f"[{', '.join(addresses + prefixes)}] assigned, but move is not allowed."
        )
    for eni in holders:
        inventory.put(replace(eni, blocks=tuple(b for b in eni.blocks if b not in held)))


def _without(held: tuple[Block, ...], named: list[Block], eni_id: str) -> tuple[Block, ...]:
    if not named:
        raise ApiError("MissingParameter", "The request must name addresses or prefixes.")
    if not set(named) <= set(held):
        raise ApiError.invalid(
            f"Some of the specified addresses are not assigned to interface {eni_id}"
        )
    return tuple(block for block in held if block not in named)


def _named(family: type[Block], params: Document, *options: str) -> list[Block]:
    return [block for each in options for block in _parse(family, each, params.get(each, []))]


def _parse(family: type[Block], option: str, texts: Iterable[str]) -> list[Block]:
    address, prefix_length = (
        (IPv4Address, PREFIX_LENGTH) if family is IPv4Network else (IPv6Address, IPV6_PREFIX_LENGTH)
    )
    blocks: list[Block] = []
    for text in texts:
        try:
            block = family(text if "Prefix" in option else address(text))
        except ValueError as error:
            raise ApiError.invalid(f"Invalid value for {option}: {error}") from error
        if "Prefix" in option and block.prefixlen != prefix_length:
            raise ApiError.invalid(f"{text} is not a /{prefix_length} prefix.")
        if block in blocks:
            raise ApiError.invalid(f"{text} is specified more than once.")
        blocks.append(block)
    return blocks


def _split(blocks: Sequence[Block]) -> tuple[list[str], list[str]]:
    """The single addresses, and the prefixes."""
    return (
        [str(block.network_address) for block in blocks if block.prefixlen == block.max_prefixlen],
        [str(block) for block in blocks if block.prefixlen < block.max_prefixlen],
    )


def _unusable(block: Block, cidr: Block) -> ApiError:
    if block.overlaps(cidr):
        return ApiError.invalid(f"Address {block.network_address} is in subnet's reserved range.")
    return ApiError.invalid("Address does not fall within the subnet's address range")
