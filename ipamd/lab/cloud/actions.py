"""Dispatches each EC2 action to the lab's code, to moto, or to moto with the lab's ENIs added."""

import time
from collections.abc import Callable
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network

from ipamd.lab.cloud import (
    assignments,
    describe,
    groups,
    interfaces,
    peerings,
    reservations,
    tags,
    trunks,
)
from ipamd.lab.cloud.account import subnet_of
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ZONE, ApiError, Attachment, Call, Document, Instance

_OF_THE_PRIMARY_ENI = ("PrivateIpAddress", "Ipv6AddressCount", "Ipv6Addresses")
_NOT_IN_AN_INSTANCE = ("AvailabilityZone", "Ipv6Native", "RequesterManaged", "TagSet")


def check_required(inventory: Inventory, call: Call) -> None:
    shape = inventory.account.operation(call.action).input_shape
    for name in shape.required_members if shape else ():
        if name not in call.params:
            raise ApiError("MissingParameter", f"The request must contain the parameter {name}")


def perform(inventory: Inventory, call: Call) -> Document:
    """Carries out a call that is allowed. The caller is inside `inventory.changing()`."""
    if call.params.get("DryRun"):
        raise ApiError("DryRunOperation", "Request would have succeeded, but DryRun flag is set.")
    if call.action in _ACTIONS:
        return _ACTIONS[call.action](inventory, call)
    if "NetworkInterface" in call.action:
        raise ApiError("UnsupportedOperation", f"The lab does not model {call.action}.")
    return _call_moto(inventory, call)


def _call_moto(inventory: Inventory, call: Call) -> Document:
    return inventory.account.call(call.action, call.params)


def _run_instances(inventory: Inventory, call: Call) -> Document:
    params = call.params
    if params["MinCount"] != 1 or "NetworkInterfaces" in params:
        raise ApiError(
            "UnsupportedOperation", "The lab starts one instance, with one new ENI, in each call."
        )
    limits = inventory.account.instance_type(params.get("InstanceType", "m1.small"))
    eni = interfaces.build_eni(
        inventory,
        {
            "SubnetId": params.get("SubnetId", inventory.node_subnet.id),
            "Groups": params.get("SecurityGroupIds", []),
            **{name: params[name] for name in _OF_THE_PRIMARY_ENI if name in params},
        },
    )
    placed = {"SubnetId": eni.subnet.id, "PrivateIpAddress": str(eni.primary_address)}
    if eni.primary_address is None:
        # moto needs an IPv4 address for each instance. `_with_enis` hides it.
        home = inventory.node_subnet
        [address] = inventory.space(home).choose_addresses(1)
        placed = {"SubnetId": home.id, "PrivateIpAddress": str(address.network_address)}
    params = {name: value for name, value in params.items() if name not in _OF_THE_PRIMARY_ENI}
    reservation = inventory.account.run_instance({**params, **placed, "MaxCount": 1})
    instance_id = reservation["Instances"][0]["InstanceId"]
    attachment = Attachment(
        inventory.new_id("eni-attach"), instance_id, 0, delete_on_termination=True, is_primary=True
    )
    inventory.put(replace(eni, attachment=attachment))
    inventory.instances[instance_id] = Instance(instance_id, limits, eni.subnet, time.monotonic())
    return _with_enis(inventory, reservation)


def _terminate_instances(inventory: Inventory, call: Call) -> Document:
    result = _call_moto(inventory, call)
    for instance_id in call.params["InstanceIds"]:
        inventory.instances.pop(instance_id, None)
        for eni in inventory.attached_to(instance_id):
            if eni.attachment and eni.attachment.delete_on_termination:
                inventory.drop(eni.id)
            else:
                inventory.put(replace(eni, attachment=None))
    return result


def _describe_instances(inventory: Inventory, call: Call) -> Document:
    result = _call_moto(inventory, call)
    return result | {"Reservations": [_with_enis(inventory, r) for r in result["Reservations"]]}


def _with_enis(inventory: Inventory, reservation: Document) -> Document:
    instances = []
    for instance in reservation["Instances"]:
        enis = inventory.attached_to(instance["InstanceId"])
        documents = [describe.eni_document(inventory, eni) for eni in enis]
        for document in documents:
            for name in ("InstanceId", "InstanceOwnerId"):
                document["Attachment"].pop(name, None)
            for name in _NOT_IN_AN_INSTANCE:
                document.pop(name, None)
        profile = {"Arn": f"arn:aws:iam::{inventory.account.id}:instance-profile/node"}
        running = inventory.instances.get(instance["InstanceId"])
        if running and running.subnet.cidr is None:
            instance = {
                k: v for k, v in instance.items() if not k.startswith(("Private", "Public"))
            }
            instance["SubnetId"] = running.subnet.id
        instances.append(instance | {"NetworkInterfaces": documents, "IamInstanceProfile": profile})
    return reservation | {"Instances": instances}


def _describe_subnets(inventory: Inventory, call: Call) -> Document:
    def counted(subnet: Document) -> Document:
        if not subnet.get("CidrBlock"):
            return subnet | {"AvailableIpAddressCount": 0, "Ipv6Native": True}
        free = inventory.space(subnet_of(subnet)).free
        return subnet | {"AvailableIpAddressCount": free}

    result = _call_moto(inventory, call)
    return result | {"Subnets": [counted(subnet) for subnet in result["Subnets"]]}


def _create_subnet(inventory: Inventory, call: Call) -> Document:
    if "CidrBlock" in call.params:
        _check_ipv4_block(inventory, call.params["VpcId"], call.params["CidrBlock"])
    if "Ipv6CidrBlock" in call.params:
        _check_ipv6_block(inventory, call.params["VpcId"], call.params["Ipv6CidrBlock"])
    # By default moto picks a random zone, where no node could use the subnet.
    zone = {} if "AvailabilityZoneId" in call.params else {"AvailabilityZone": ZONE}
    return inventory.account.call(call.action, zone | call.params)


def _check_ipv4_block(inventory: Inventory, vpc_id: str, text: str) -> None:
    try:
        block = IPv4Network(text, strict=False)
    except ValueError as error:
        raise ApiError.invalid(f"Invalid CidrBlock: {error}") from error
    # moto would accept any size, and a block that has been disassociated.
    if not 16 <= block.prefixlen <= 28 or not any(
        map(block.subnet_of, inventory.account.vpc_blocks(vpc_id).ipv4)
    ):
        raise ApiError("InvalidSubnet.Range", f"The CIDR '{text}' is invalid.")


def _check_ipv6_block(inventory: Inventory, vpc_id: str, text: str) -> None:
    try:
        block = IPv6Network(text, strict=False)
    except ValueError as error:
        raise ApiError.invalid(f"Invalid Ipv6CidrBlock: {error}") from error
    if block.prefixlen not in range(44, 65, 4) or not any(
        map(block.subnet_of, inventory.account.vpc_blocks(vpc_id).ipv6)
    ):
        raise ApiError("InvalidSubnet.Range", f"The IPv6 CIDR '{text}' is invalid.")
    in_vpc = {"Filters": [{"Name": "vpc-id", "Values": [vpc_id]}]}
    for other in inventory.account.call("DescribeSubnets", in_vpc)["Subnets"]:
        for each in other.get("Ipv6CidrBlockAssociationSet", []):
            if block.overlaps(IPv6Network(each["Ipv6CidrBlock"], strict=False)):
                raise ApiError(
                    "InvalidSubnet.Conflict", f"The CIDR '{text}' conflicts with another subnet"
                )


def _delete_subnet(inventory: Inventory, call: Call) -> Document:
    deleted = call.params["SubnetId"]
    if any(deleted == eni.subnet.id for eni in inventory.enis.values()):
        raise ApiError("DependencyViolation", f"resource {deleted} has a dependent object")
    return _call_moto(inventory, call)


def _change_vpc_blocks(inventory: Inventory, call: Call) -> Document:
    result = _call_moto(inventory, call)
    inventory.note_vpc_blocks()
    return result


_ACTIONS: dict[str, Callable[[Inventory, Call], Document]] = {
    "AssignIpv6Addresses": assignments.assign_ipv6,
    "AssignPrivateIpAddresses": assignments.assign_ipv4,
    "AssociateTrunkInterface": trunks.associate,
    "AssociateVpcCidrBlock": _change_vpc_blocks,
    "AttachNetworkInterface": interfaces.attach,
    "AuthorizeSecurityGroupEgress": groups.authorize,
    "AuthorizeSecurityGroupIngress": groups.authorize,
    "CreateNetworkInterface": interfaces.create,
    "CreateSecurityGroup": groups.change,
    "CreateSubnet": _create_subnet,
    "CreateSubnetCidrReservation": reservations.create,
    "CreateTags": tags.create_tags,
    "DeleteNetworkInterface": interfaces.delete,
    "DeleteSecurityGroup": groups.delete,
    "DeleteSubnet": _delete_subnet,
    "DeleteSubnetCidrReservation": reservations.delete,
    "DeleteTags": tags.delete_tags,
    "DescribeInstances": _describe_instances,
    "DescribeNetworkInterfaces": describe.describe,
    "DescribeSubnets": _describe_subnets,
    "DescribeVpcPeeringConnections": peerings.describe,
    "DetachNetworkInterface": interfaces.detach,
    "DisassociateTrunkInterface": trunks.disassociate,
    "DisassociateVpcCidrBlock": _change_vpc_blocks,
    "ModifyNetworkInterfaceAttribute": interfaces.modify,
    "ModifySecurityGroupRules": groups.change,
    "RevokeSecurityGroupEgress": groups.change,
    "RevokeSecurityGroupIngress": groups.change,
    "RunInstances": _run_instances,
    "TerminateInstances": _terminate_instances,
    "UnassignIpv6Addresses": assignments.unassign_ipv6,
    "UnassignPrivateIpAddresses": assignments.unassign_ipv4,
}
