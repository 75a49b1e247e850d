"""Subnet CIDR reservations: moto keeps them, and the lab chooses IPv4 addresses by them."""

from ipaddress import IPv4Network

from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Call, Document


def create(inventory: Inventory, call: Call) -> Document:
    """A reservation may cover addresses that are in use."""
    subnet, kind = inventory.account.subnet(call.params["SubnetId"]), call.params["ReservationType"]
    space = inventory.space(subnet)
    if ":" in call.params["Cidr"]:
        raise ApiError("UnsupportedOperation", "The lab models only IPv4 reservations.")
    try:
        block = IPv4Network(call.params["Cidr"])
    except ValueError as error:
        raise ApiError.invalid(f"Invalid Cidr: {error}") from error
    if kind not in ("prefix", "explicit"):
        raise ApiError.invalid("ReservationType must be prefix or explicit.")
    assert subnet.cidr
    if not block.subnet_of(subnet.cidr) or any(map(block.overlaps, space.reservations)):
        raise ApiError.invalid(f"{block} is outside the subnet, or overlaps another reservation.")
    result = inventory.account.call(call.action, call.params)
    space.reservations[block] = kind
    return result


def delete(inventory: Inventory, call: Call) -> Document:
    result = inventory.account.call(call.action, call.params)
    deleted = result["DeletedSubnetCidrReservation"]
    space = inventory.space(inventory.account.subnet(deleted["SubnetId"]))
    del space.reservations[IPv4Network(deleted["Cidr"])]
    return result
