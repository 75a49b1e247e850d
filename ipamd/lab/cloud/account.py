"""The part of EC2 that moto serves: VPCs, subnets, groups, instances and instance types.

Only this module imports moto, and only when an account is opened.
"""

import gc
import itertools
import json
import os
from functools import cache
from ipaddress import IPv4Network, IPv6Network
from typing import Any

from botocore.parsers import create_parser
from botocore.serialize import create_serializer

from ipamd.aws import branch_limits
from ipamd.errors import Problem
from ipamd.lab.cloud.model import (
    REGION,
    ApiError,
    Document,
    InstanceType,
    Subnet,
    VpcBlocks,
    only_reads,
)

# moto's state is global to the process, so each cloud gets its own account.
_account_ids = itertools.count(123456789012)
_CACHED_READS = 512


@cache
def _load_moto() -> Any:
    # Nothing boots in the lab, and making moto's 1,365 stock images delays every account.
    os.environ.setdefault("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    # moto's tables are a million permanent objects. Garbage collection of them would slow the
    # import, and later stall a request for a tenth of a second.
    gc.disable()
    try:
        import moto.core.parse
        import moto.core.request
        import moto.core.utils
        import moto.ec2.models.instance_types
        import moto.ec2.responses

        moto.core.utils.get_service_model("ec2")
    except ModuleNotFoundError as missing:
        raise Problem(
            f"the lab needs {missing.name}, which is not installed",
            "install the lab extra: pip install 'routed-eni[lab]'",
        ) from missing
    finally:
        gc.freeze()
        gc.enable()
    return moto


def tags_of(resource: Document) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in resource.get("Tags", [])}


def subnet_of(found: Document) -> Subnet:
    ipv6 = _associated(found, "Ipv6CidrBlock")
    return Subnet(
        id=found["SubnetId"],
        vpc_id=found["VpcId"],
        zone=found["AvailabilityZone"],
        cidr=IPv4Network(found["CidrBlock"], strict=False) if found.get("CidrBlock") else None,
        ipv6_cidr=IPv6Network(ipv6[0]) if ipv6 else None,
    )


class Account:
    """One AWS account in moto, called with boto3's parameters. Not thread-safe."""

    def __init__(self) -> None:
        self._moto = _load_moto()
        self.id = str(next(_account_ids))
        self._model = self._moto.core.utils.get_service_model("ec2")
        self.actions = frozenset(self._model.operation_names)
        self._reads: dict[str, Document] = {}

    def operation(self, action: str) -> Any:
        """botocore's description of an action."""
        if action not in self.actions:
            raise ApiError("InvalidAction", f"The action {action} is not valid for this service.")
        return self._model.operation_model(action)

    def parse(self, action: str, query: dict[str, str]) -> Document:
        """The parameters in a request's form fields."""
        parser = self._moto.core.parse.EC2QueryParser(self.operation(action))
        try:
            return dict(parser.parse({"values": query}))
        except ValueError as error:
            raise ApiError.invalid(str(error)) from error

    def call(self, action: str, params: Document) -> Document:
        """moto's answer. Answers to reads are shared between callers: do not change them."""
        if not only_reads(action):
            self._reads.clear()
            return self._dispatch(action, params)
        key = json.dumps([action, params], default=str)
        if key not in self._reads:
            if len(self._reads) >= _CACHED_READS:
                self._reads.clear()
            self._reads[key] = self._dispatch(action, params)
        return self._reads[key]

    def _dispatch(self, action: str, params: Document) -> Document:
        operation = self.operation(action)
        form = create_serializer("ec2", False).serialize_to_request(params, operation)["body"]
        request = self._moto.core.request.Request.from_values(
            method="POST",
            base_url=f"http://ec2.{REGION}.amazonaws.com",
            headers={"x-moto-account-id": self.id},
            data={name: str(value) for name, value in form.items()},
        )
        try:
            status, _, body = self._moto.ec2.responses.EC2Response.dispatch(request)
        except NotImplementedError as error:
            raise ApiError("UnsupportedOperation", f"The lab cannot do this: {error}") from error
        # moto 5.2.7 writes the state of a subnet's IPv6 block as a Python dict.
        body = body.replace(">{'State': 'associated'}<", ">associated<")
        reply = {"status_code": status, "headers": {}, "body": body.encode()}
        result: Document = create_parser("ec2").parse(reply, operation.output_shape)
        del result["ResponseMetadata"]
        if status >= 300:
            raise ApiError(result["Error"]["Code"], result["Error"].get("Message") or "")
        return result

    def resource(self, resource_id: str) -> Document:
        """The description of a subnet, security group, VPC or instance; empty for other kinds."""
        found: list[Document]
        ids = [resource_id]
        match resource_id.partition("-")[0]:
            case "subnet":
                found = self.call("DescribeSubnets", {"SubnetIds": ids})["Subnets"]
            case "sg":
                found = self.call("DescribeSecurityGroups", {"GroupIds": ids})["SecurityGroups"]
            case "vpc":
                found = self.call("DescribeVpcs", {"VpcIds": ids})["Vpcs"]
            case "i":
                reservations = self.call("DescribeInstances", {"InstanceIds": ids})["Reservations"]
                found = reservations[0]["Instances"]
            case _:
                found = [{}]
        return found[0]

    def subnet(self, subnet_id: str) -> Subnet:
        return subnet_of(self.call("DescribeSubnets", {"SubnetIds": [subnet_id]})["Subnets"][0])

    def vpc_blocks(self, vpc_id: str) -> VpcBlocks:
        vpc = self.resource(vpc_id)
        return VpcBlocks(
            tuple(IPv4Network(cidr, strict=False) for cidr in _associated(vpc, "CidrBlock")),
            tuple(IPv6Network(cidr, strict=False) for cidr in _associated(vpc, "Ipv6CidrBlock")),
        )

    def groups(self, vpc_id: str) -> dict[str, str]:
        """The names of a VPC's security groups, by ID."""
        params = {"Filters": [{"Name": "vpc-id", "Values": [vpc_id]}]}
        groups = self.call("DescribeSecurityGroups", params)["SecurityGroups"]
        return {group["GroupId"]: group["GroupName"] for group in groups}

    @property
    def instance_types(self) -> dict[str, Document]:
        types: dict[str, Document] = self._moto.ec2.models.instance_types.INSTANCE_TYPES
        return types

    def instance_type(self, name: str) -> InstanceType:
        if name not in self.instance_types:
            raise ApiError.invalid(f"Invalid value '{name}' for InstanceType.")
        found = self.instance_types[name]
        network = found["NetworkInfo"]
        is_nitro = found.get("Hypervisor") == "nitro" or found["BareMetal"]
        can_trunk = is_nitro and not name.startswith(("t3", "t4"))
        return InstanceType(
            name=name,
            enis_by_card={
                card["NetworkCardIndex"]: card["MaximumNetworkInterfaces"]
                for card in network["NetworkCards"]
            },
            ipv4_slots=network["Ipv4AddressesPerInterface"],
            ipv6_slots=network.get("Ipv6AddressesPerInterface", 0),
            takes_prefixes=is_nitro,
            branches=branch_limits.estimate(name, found["VCpuInfo"]["DefaultVCpus"]) * can_trunk,
            ena_express=network.get("EnaSrdSupported", False),
        )

    def run_instance(self, params: Document) -> Document:
        """RunInstances, without moto keeping the address: the lab may give it out again."""
        reservation = self.call("RunInstances", params)
        backend = self._moto.ec2.models.ec2_backends[self.id][REGION]
        backend.get_subnet(params["SubnetId"]).del_subnet_ip(params["PrivateIpAddress"])
        return reservation

    def create_vpc(self, cidr: IPv4Network, ipv6_cidr: IPv6Network | None = None) -> str:
        """A VPC with an IPv6 block, which moto draws at random unless one is given."""
        params = {"CidrBlock": str(cidr), "AmazonProvidedIpv6CidrBlock": True}
        vpc_id: str = self.call("CreateVpc", params)["Vpc"]["VpcId"]
        if ipv6_cidr:
            vpc = self._moto.ec2.models.ec2_backends[self.id][REGION].get_vpc(vpc_id)
            vpc.get_cidr_block_association_set(ipv6=True)[0]["cidr_block"] = str(ipv6_cidr)
        return vpc_id

    def close(self) -> None:
        self._moto.ec2.models.ec2_backends.pop(self.id, None)


def _associated(resource: Document, kind: str) -> list[str]:
    return [
        association[kind]
        for association in resource.get(f"{kind}AssociationSet", [])
        if association.get(f"{kind}State", {}).get("State", "associated") == "associated"
    ]
