"""DescribeVpcPeeringConnections, with the filters and the lists of blocks that moto leaves out."""

from collections.abc import Callable

from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Call, Document
from ipamd.lab.cloud.wildcards import is_like

_FILTERS: dict[str, Callable[[Document], str]] = {
    "accepter-vpc-info.vpc-id": lambda peering: peering["AccepterVpcInfo"]["VpcId"],
    "requester-vpc-info.vpc-id": lambda peering: peering["RequesterVpcInfo"]["VpcId"],
    "status-code": lambda peering: peering["Status"]["Code"],
    "vpc-peering-connection-id": lambda peering: peering["VpcPeeringConnectionId"],
}


def describe(inventory: Inventory, call: Call) -> Document:
    params = dict(call.params)
    filters = params.pop("Filters", [])
    found = inventory.account.call(call.action, params)["VpcPeeringConnections"]
    for each in filters:
        if (name := each.get("Name")) not in _FILTERS:
            raise ApiError.invalid(f"The filter '{name}' is invalid")
        read, patterns = _FILTERS[name], each.get("Values", [])
        found = [one for one in found if any(is_like(read(one), value) for value in patterns)]
    return {"VpcPeeringConnections": [_with_blocks(inventory, peering) for peering in found]}


def _with_blocks(inventory: Inventory, peering: Document) -> Document:
    """EC2 tells a VPC's blocks only for an active peering."""
    if peering["Status"]["Code"] != "active":
        return peering
    peering = dict(peering)
    for side in ("AccepterVpcInfo", "RequesterVpcInfo"):
        blocks = inventory.account.vpc_blocks(peering[side]["VpcId"])
        peering[side] = peering[side] | {
            "CidrBlockSet": [{"CidrBlock": str(block)} for block in blocks.ipv4],
            "Ipv6CidrBlockSet": [{"Ipv6CidrBlock": str(block)} for block in blocks.ipv6],
        }
    return peering
