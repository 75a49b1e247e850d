"""Plays the EC2 side of EKS's VPC resource controller: it makes trunk ENIs and branch ENIs."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ipamd.errors import Problem
from ipamd.model import INSTANCE_TAG, OWNER_TAG

Json = dict[str, Any]
Ec2 = Callable[[str, Json], Json]

_VLANS = range(1, 121)
_VLAN_TAG, _TRUNK_TAG = "vpcresources.k8s.aws/vlan-id", "vpcresources.k8s.aws/trunk-eni-id"


class Controller:
    """Any thread may call any method. Each raises Problem."""

    def __init__(self, ec2: Ec2) -> None:
        self._ec2 = ec2
        self._lock = threading.RLock()

    def trunk(self, instance_id: str, subnet_id: str = "", groups: Sequence[str] = ()) -> Json:
        """Attaches one if there is none. By default it has the primary ENI's subnet and groups."""
        with self._lock:
            enis = self._enis("attachment.instance-id", instance_id)
            enis = [eni for eni in enis if not eni["Attachment"]["NetworkCardIndex"]]
            if found := next((eni for eni in enis if eni["InterfaceType"] == "trunk"), None):
                return found
            primary = min(enis, key=lambda eni: eni["Attachment"]["DeviceIndex"])
            trunk = self._create(
                subnet_id or primary["SubnetId"],
                groups or [group["GroupId"] for group in primary["Groups"]],
                {INSTANCE_TAG: instance_id},
                {"Description": "aws-k8s-trunk-eni", "InterfaceType": "trunk"},
            )
            card = self.instance_type(instance_id)["NetworkInfo"]["NetworkCards"][0]
            most = card["MaximumNetworkInterfaces"]
            free = set(range(1, most)) - {eni["Attachment"]["DeviceIndex"] for eni in enis}
            own = {"NetworkInterfaceId": trunk["NetworkInterfaceId"]}
            place = {
                "InstanceId": instance_id,
                "NetworkCardIndex": 0,
                "DeviceIndex": max(free or [most]),
            }
            try:
                attached = self._ec2("AttachNetworkInterface", own | place)
            except Problem:
                self._ec2("DeleteNetworkInterface", own)
                raise
            bound = {"AttachmentId": attached["AttachmentId"], "DeleteOnTermination": True}
            self._ec2("ModifyNetworkInterfaceAttribute", own | {"Attachment": bound})
            return trunk

    def branch(self, instance_id: str, groups: Sequence[str]) -> str:
        """Makes a branch, and returns its pod's annotation. It has each family of its subnet."""
        with self._lock:
            trunk = self.trunk(instance_id)
            trunk_id = trunk["NetworkInterfaceId"]
            others = self._enis(f"tag:{_TRUNK_TAG}", trunk_id)
            taken = {t["Value"] for eni in others for t in eni["TagSet"] if t["Key"] == _VLAN_TAG}
            vlan = next(each for each in _VLANS if str(each) not in taken)
            tags = {INSTANCE_TAG: instance_id, _VLAN_TAG: str(vlan), _TRUNK_TAG: trunk_id}
            [subnet] = self._ec2("DescribeSubnets", {"SubnetIds": [trunk["SubnetId"]]})["Subnets"]
            blocks6 = [e["Ipv6CidrBlock"] for e in subnet.get("Ipv6CidrBlockAssociationSet", ())]
            more = {"Description": "aws-k8s-branch-eni", "Ipv6AddressCount": len(blocks6[:1])}
            eni = self._create(trunk["SubnetId"], groups, tags, more)
            eni_id = eni["NetworkInterfaceId"]
            joining = {"TrunkInterfaceId": trunk_id, "BranchInterfaceId": eni_id, "VlanId": vlan}
            try:
                association = self._ec2("AssociateTrunkInterface", joining)["InterfaceAssociation"]
            except Problem:
                self._ec2("DeleteNetworkInterface", {"NetworkInterfaceId": eni_id})
                raise
        entry = {
            "eniId": eni_id,
            "ifAddress": eni["MacAddress"],
            "privateIp": eni.get("PrivateIpAddress", ""),
            "ipv6Addr": next((each["Ipv6Address"] for each in eni["Ipv6Addresses"]), ""),
            "vlanId": vlan,
            "subnetCidr": subnet.get("CidrBlock", ""),
            "subnetV6Cidr": next(iter(blocks6), ""),
            "associationID": association["AssociationId"],
        }
        return json.dumps([entry])

    def delete_branch(self, annotation: str) -> None:
        [entry] = json.loads(annotation)
        with self._lock:
            self._ec2("DisassociateTrunkInterface", {"AssociationId": entry["associationID"]})
            self._ec2("DeleteNetworkInterface", {"NetworkInterfaceId": entry["eniId"]})

    def instance_type(self, instance_id: str) -> Json:
        [found] = self._ec2("DescribeInstances", {"InstanceIds": [instance_id]})["Reservations"]
        query = {"InstanceTypes": [found["Instances"][0]["InstanceType"]]}
        return dict(self._ec2("DescribeInstanceTypes", query)["InstanceTypes"][0])

    def _enis(self, name: str, value: str) -> list[Json]:
        query = {"Filters": [{"Name": name, "Values": [value]}]}
        return list(self._ec2("DescribeNetworkInterfaces", query)["NetworkInterfaces"])

    def _create(
        self, subnet_id: str, groups: Sequence[str], tags: dict[str, str], more: Json
    ) -> Json:
        tags = tags | {OWNER_TAG: "eks-vpc-resource-controller"}
        listed = [{"Key": key, "Value": value} for key, value in tags.items()]
        tagging = [{"ResourceType": "network-interface", "Tags": listed}]
        params = {"SubnetId": subnet_id, "Groups": list(groups), "TagSpecifications": tagging}
        return dict(self._ec2("CreateNetworkInterface", params | more)["NetworkInterface"])
