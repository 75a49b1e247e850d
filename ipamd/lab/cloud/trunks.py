"""Makes ENIs branches of a trunk ENI, and ends that."""

from dataclasses import replace

from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Association, Call, Document


def associate(inventory: Inventory, call: Call) -> Document:
    """EC2's documentation gives no error codes for this action, so these are guesses."""
    trunk = inventory.eni(call.params["TrunkInterfaceId"])
    branch = inventory.eni(call.params["BranchInterfaceId"])
    vlan = call.params.get("VlanId", 0)
    if trunk.interface_type != "trunk" or trunk.instance_id is None:
        raise ApiError.invalid(f"{trunk.id} is not an attached trunk interface.")
    if branch.status != "available":
        raise ApiError("InvalidNetworkInterface.InUse", f"Interface: [{branch.id}] in use.")
    associations = (eni.association for eni in inventory.enis.values() if eni.association)
    taken = {each.vlan for each in associations if each.trunk_id == trunk.id}
    if not 1 <= vlan <= 4094 or vlan in taken:
        raise ApiError.invalid(f"The VLAN ID {vlan} is out of range, or in use on {trunk.id}.")
    kind = inventory.instance(trunk.instance_id).type
    if len(taken) >= kind.branches:
        raise ApiError(
            "AttachmentLimitExceeded", f"A {kind.name} can have {kind.branches} branch interfaces."
        )
    association = Association(inventory.new_id("trunk-assoc"), trunk.id, vlan, trunk.instance_id)
    inventory.put(replace(branch, association=association, interface_type="branch"))
    return {
        "InterfaceAssociation": {
            "AssociationId": association.id,
            "BranchInterfaceId": branch.id,
            "TrunkInterfaceId": trunk.id,
            "InterfaceProtocol": "VLAN",
            "VlanId": vlan,
        }
    }


def disassociate(inventory: Inventory, call: Call) -> Document:
    wanted = call.params["AssociationId"]
    for eni in inventory.enis.values():
        if eni.association and eni.association.id == wanted:
            inventory.put(replace(eni, association=None, interface_type="interface"))
            return {"Return": True}
    raise ApiError("InvalidAssociationID.NotFound", f"The association '{wanted}' does not exist")
