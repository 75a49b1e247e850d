"""The faults that change EC2's state, as other users of the account could."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network

from ipamd.errors import Problem
from ipamd.lab.cloud.actions import perform
from ipamd.lab.cloud.interfaces import security_groups
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import PEER_CIDR, Call, Eni, Subnet

_BLOCKS_PER_ENI = 50


def fill_subnet(inventory: Inventory, subnet: Subnet, leave: int) -> tuple[str, ...]:
    space = inventory.space(subnet)
    return _occupy(inventory, subnet, space.choose_addresses(max(space.free - leave, 0)))


def fragment_subnet(inventory: Inventory, subnet: Subnet) -> tuple[str, ...]:
    prefixes = inventory.space(subnet).free_prefixes()
    addresses = [IPv4Network(prefix[inventory.random.randrange(16)]) for prefix in prefixes]
    return _occupy(inventory, subnet, addresses)


def _take_address(inventory: Inventory, address: str, keep: bool) -> None:
    block = _network(address)
    holders = (eni for eni in inventory.enis.values() if block in (*eni.blocks, *eni.ipv6_blocks))
    eni = next(holders, None)
    if not eni:
        raise Problem(
            f"no ENI holds {address} as a secondary address or a prefix",
            "name one that DescribeNetworkInterfaces lists; a prefix goes whole, as a /28 or /80",
        )
    if isinstance(block, IPv6Network):
        _take_ipv6(inventory, eni, block, keep)
        return
    space = inventory.space(eni.subnet)
    inventory.put(replace(eni, blocks=tuple(each for each in eni.blocks if each != block)))
    if not keep:
        return
    if block.prefixlen < 32 and space.free > block.num_addresses:
        _occupy(inventory, eni.subnet, [*space.choose_addresses(1, besides=[block]), block])
    else:
        # As a primary address, which not even AllowReassignment can move.
        _occupy(inventory, eni.subnet, list(block.subnets(new_prefix=32)))


def _take_ipv6(inventory: Inventory, eni: Eni, block: IPv6Network, keep: bool) -> None:
    # The other ENI comes first: it needs an IPv4 address, and the subnet may have none.
    if keep and eni.subnet.cidr is None:
        inventory.put(
            replace(inventory.new_eni(eni.subnet, None, eni.groups), ipv6_blocks=(block,))
        )
    elif keep:
        [taker] = _occupy(inventory, eni.subnet, inventory.space(eni.subnet).choose_addresses(1))
        inventory.put(replace(inventory.eni(taker), ipv6_blocks=(block,)))
    inventory.put(replace(eni, ipv6_blocks=tuple(b for b in eni.ipv6_blocks if b != block)))


def _take_eni(inventory: Inventory, eni: str, delete: bool) -> None:
    if attachment := inventory.eni(eni).attachment:
        perform(inventory, Call("DetachNetworkInterface", {"AttachmentId": attachment.id}))
    if delete:
        inventory.drop(eni)


def _add_cidr(inventory: Inventory, cidr: str) -> None:
    block = _network(cidr)
    vpc_id = inventory.node_subnet.vpc_id
    used = (*inventory.account.vpc_blocks(vpc_id).ipv4, PEER_CIDR)
    if block.version != 4 or not 16 <= block.prefixlen <= 28 or any(map(block.overlaps, used)):
        raise Problem(
            f"{cidr} cannot be added to the VPC",
            f"choose an IPv4 /16 to /28 outside {', '.join(map(str, used))}",
        )
    perform(inventory, Call("AssociateVpcCidrBlock", {"VpcId": vpc_id, "CidrBlock": str(block)}))


def _crowd(inventory: Inventory, enis: int, subnet: str | None = None) -> None:
    where = inventory.account.subnet(subnet or inventory.node_subnet.id)
    _occupy(inventory, where, inventory.space(where).choose_addresses(enis), per_eni=1)


def _shift_primary(inventory: Inventory, instance: str, unnamed: bool) -> None:
    primary, *others = inventory.attached_to(instance)
    if others:
        raise Problem(f"{instance} has more than one ENI", "do this before its daemon starts")
    assert primary.attachment
    attachment = replace(primary.attachment, device=1, names_instance=not unnamed)
    inventory.put(replace(primary, attachment=attachment))


def _terminate(inventory: Inventory, instance: str) -> None:
    perform(inventory, Call("TerminateInstances", {"InstanceIds": [instance]}))


EVENTS: dict[str, Callable[..., None]] = {
    "take-address": _take_address,
    "take-eni": _take_eni,
    "add-cidr": _add_cidr,
    "crowd": _crowd,
    "shift-primary": _shift_primary,
    "terminate": _terminate,
}


def _occupy(
    inventory: Inventory,
    subnet: Subnet,
    blocks: Sequence[IPv4Network],
    per_eni: int = _BLOCKS_PER_ENI,
) -> tuple[str, ...]:
    """Makes ENIs that hold the blocks, and returns their IDs."""
    groups = security_groups(inventory, subnet, [])
    ids = []
    for start in range(0, len(blocks), per_eni):
        primary, *others = blocks[start : start + per_eni]
        eni = inventory.new_eni(subnet, primary.network_address, groups)
        inventory.put(replace(eni, blocks=tuple(others), description="Someone else's"))
        ids.append(eni.id)
    return tuple(ids)


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text)
    except ValueError as error:
        raise Problem(
            f"{text!r} is not an IP address or block", "write it as 10.0.1.17 or 10.0.1.16/28"
        ) from error
