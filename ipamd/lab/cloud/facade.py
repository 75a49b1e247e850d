"""`Cloud` assembles EC2 and metadata, and is their interface to the rest of the lab."""

import difflib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from ipaddress import IPv4Address, IPv6Network
from typing import Any, Literal

from botocore.validate import ParamValidator

from ipamd.errors import Problem
from ipamd.lab.cloud import actions, external_changes, faults, groups, reply_faults
from ipamd.lab.cloud.account import Account
from ipamd.lab.cloud.active_faults import ActiveFault, ActiveFaults
from ipamd.lab.cloud.administrator import Administrator
from ipamd.lab.cloud.endpoint import Ec2Endpoint
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.metadata import Metadata
from ipamd.lab.cloud.model import (
    IMAGE,
    PEER_CIDR,
    PEER_CIDR6,
    VPC_CIDR,
    ZONE,
    ApiError,
    Call,
    Document,
    GroupRules,
    Port,
    Subnet,
)
from ipamd.lab.cloud.policy import Policy
from ipamd.lab.cloud.servers import Server
from ipamd.lab.cloud.timing import DELAYS

# Which /64 of the VPC's /56. Users take theirs from either end.
_IPV6_ONLY_BLOCK = 0x66


class Cloud:
    """One account with a VPC for nodes, and a peered VPC. Any thread may call any method.

    When a call changes a port, `on_change` gets all the ports before the reply is sent. `on_rules`
    gets the rules of all security groups in the same way. Both run under the cloud's lock, so they
    must not wait for a thread that uses the cloud.
    """

    def __init__(
        self,
        subnet_size: int,
        latency: Literal["realistic", "none"],
        on_change: Callable[[Sequence[Port]], None],
        seed: int = 0,
        on_rules: Callable[[GroupRules], None] = lambda _: None,
    ) -> None:
        if not 16 <= subnet_size <= 28:
            raise Problem(f"EC2 has no /{subnet_size} subnets", "choose a size from 16 to 28")
        if latency not in DELAYS:
            raise Problem(f"there is no latency called {latency!r}", f"use {' or '.join(DELAYS)}")
        self._account = Account()
        subnet, self._node_group = _create_vpcs(self._account, subnet_size)
        self._inventory = Inventory(self._account, subnet, on_change, on_rules, seed)
        on_rules(groups.rules_by_group(self._account))
        self._faults = ActiveFaults()
        self._ec2 = Ec2Endpoint(self._inventory, self._faults, DELAYS[latency])
        self.identity = self._ec2.identity
        self._metadata = Metadata(self._inventory, self._faults, DELAYS[latency].metadata)
        self._servers: list[Server] = []

    def launch(self, instance_type: str, ipv6_only: bool = False) -> Port:
        """Starts an instance in a subnet for nodes, and returns its primary ENI's port."""
        if instance_type not in self._account.instance_types:
            raise _unknown("instance type", instance_type, self._account.instance_types)
        subnet = self._inventory.node_subnet
        with self._inventory.lock:
            if not self._inventory.space(subnet).free:
                raise Problem(
                    f"{subnet.id} ({subnet.cidr}) has no free address for another instance",
                    "use a larger subnet, or fewer nodes",
                )
            params = {"ImageId": IMAGE, "InstanceType": instance_type, "MinCount": 1, "MaxCount": 1}
            network = {"SecurityGroupIds": [self._node_group], "Ipv6AddressCount": 1}
            if ipv6_only:
                network["SubnetId"] = self._ipv6_only_subnet
            started = self.admin("RunInstances", params | network)
            port = self._inventory.attached_to(started["Instances"][0]["InstanceId"])[0].port
        assert port
        return port

    @cached_property
    def _ipv6_only_subnet(self) -> str:
        vpc_id = self._inventory.node_subnet.vpc_id
        blocks = self._account.vpc_blocks(vpc_id).ipv6[0].subnets(new_prefix=64)
        block = list(blocks)[_IPV6_ONLY_BLOCK]
        params = {"VpcId": vpc_id, "Ipv6CidrBlock": str(block), "Ipv6Native": True}
        return str(self.admin("CreateSubnet", params)["Subnet"]["SubnetId"])

    def serve(self, host: str, ec2_port: int = 0, metadata_port: int = 0) -> tuple[str, str]:
        """Listens in the calling thread's network namespace. Returns EC2's URL and metadata's."""
        ec2 = Administrator(self._inventory, self._ec2)
        self._servers.append(Server(host, ec2_port, ec2.answer))
        self._servers.append(Server(host, metadata_port, self._metadata.answer))
        return self._servers[-2].url, self._servers[-1].url

    def serve_sts(self, host: str) -> str:
        self._servers.append(Server(host, 0, self.identity.answer_as_sts))
        return self._servers[-1].url

    def stand_in(self, source: str, instance_id: str) -> None:
        """Treats requests from this address, such as 127.0.0.1, as coming from that instance."""
        with self._as_administrator("stand-in"):
            instance = self._inventory.instance(instance_id)
            self._inventory.client_instances[IPv4Address(source)] = instance.id

    def close(self) -> None:
        """Stops serving. `on_change` is not called after this returns."""
        with self._inventory.lock:
            self._inventory.closed.set()
            self._account.close()
        while self._servers:
            self._servers.pop().stop()

    def admin(self, action: str, params: Document) -> Document:
        """Any EC2 action, in boto3's terms, with no latency, faults, IAM or counting."""
        if action not in self._account.actions:
            raise _unknown("EC2 action", action, self._account.actions)
        if shape := self._account.operation(action).input_shape:
            report = ParamValidator().validate(params, shape)
            if report.has_errors():
                mistakes = report.generate_report().replace("\n", "; ")
                raise Problem(f"{action}: {mistakes}", "give the parameters as boto3 takes them")
        with self._as_administrator(action):
            result = actions.perform(self._inventory, Call(action, _copied(params)))
        return _copied(result)

    def calls(self) -> dict[str, int]:
        """The nodes' calls by action, failed ones included."""
        with self._inventory.lock:
            return dict(self._ec2.calls)

    def log(self) -> list[Document]:
        """The nodes' latest calls: `start` (monotonic), `action`, `instance` and `error`."""
        with self._inventory.lock:
            return [dict(entry) for entry in self._ec2.log]

    def reset_calls(self) -> None:
        with self._inventory.lock:
            self._ec2.calls.clear()
            self._ec2.log.clear()

    def set_policy(self, document: Document | None) -> None:
        """Checks the nodes' calls against an IAM policy, or with None allows them all."""
        self._ec2.policy = None if document is None else Policy(document)

    def fault(self, name: str, /, **args: Any) -> Document:
        """Turns a fault on, replacing one of the same name and target. A one-off runs at once."""
        arguments = faults.checked_arguments(faults.named(name), args)
        with self._as_administrator(name):
            self._check_targets(arguments)
            if name == "malformed":
                reply_faults.check_malformed(arguments)
            if name in external_changes.EVENTS:
                external_changes.EVENTS[name](self._inventory, **arguments)
            else:
                self._end(self._faults.turn_off(name, target=arguments))
                self._faults.turn_on(self._begin(name, arguments))
        return {"name": name, **arguments}

    def clear_faults(self, name: str | None = None) -> None:
        if name is not None:
            faults.named(name)
        with self._inventory.changing():
            self._end(self._faults.turn_off(name))

    def faults(self) -> list[Document]:
        """The faults that are on. `count` is how many more requests one will affect."""
        with self._inventory.lock:
            return self._faults.listing()

    def _check_targets(self, arguments: dict[str, Any]) -> None:
        """A fault with a misspelt target would have no effect, and a test would wrongly pass."""
        if "action" in arguments and arguments["action"] not in self._account.actions:
            raise _unknown("EC2 action", arguments["action"], self._account.actions)
        if "instance" in arguments:
            self._inventory.instance(arguments["instance"])
        if "eni" in arguments:
            self._inventory.eni(arguments["eni"])

    def _begin(self, name: str, arguments: dict[str, Any]) -> ActiveFault:
        begun = partial(ActiveFault, name, arguments, time.monotonic())
        subnet = self._account.subnet(arguments.get("subnet", self._inventory.node_subnet.id))
        match name:
            case "metadata-stale":
                return begun(frozen=self._inventory.as_of(time.monotonic()))
            case "subnet-full":
                enis = external_changes.fill_subnet(self._inventory, subnet, arguments["leave"])
                return begun(filler_enis=enis)
            case "subnet-fragmented":
                return begun(filler_enis=external_changes.fragment_subnet(self._inventory, subnet))
            case _:
                return begun()

    def _end(self, ended: list[ActiveFault]) -> None:
        for fault in ended:
            for eni_id in self._inventory.enis.keys() & fault.filler_enis:
                self._inventory.drop(eni_id)

    @contextmanager
    def _as_administrator(self, what: str) -> Iterator[None]:
        try:
            with self._inventory.changing():
                yield
        except ApiError as error:
            raise Problem(
                f"{what} failed with {error.code}: {error.message.rstrip('.')}",
                "check its parameters against what the lab's EC2 holds",
            ) from error


def _create_vpcs(account: Account, subnet_size: int) -> tuple[Subnet, str]:
    """Makes the two VPCs, and returns the nodes' subnet and security group."""
    vpc_id = account.create_vpc(VPC_CIDR)
    peer_id = account.create_vpc(PEER_CIDR, PEER_CIDR6)
    peering = account.call("CreateVpcPeeringConnection", {"VpcId": vpc_id, "PeerVpcId": peer_id})
    peering_id = peering["VpcPeeringConnection"]["VpcPeeringConnectionId"]
    account.call("AcceptVpcPeeringConnection", {"VpcPeeringConnectionId": peering_id})
    ipv6_start = account.vpc_blocks(vpc_id).ipv6[0].network_address
    subnet = {
        "VpcId": vpc_id,
        "AvailabilityZone": ZONE,
        "CidrBlock": f"{VPC_CIDR.network_address}/{subnet_size}",
        "Ipv6CidrBlock": str(IPv6Network((ipv6_start, 64))),
    }
    subnet_id = account.call("CreateSubnet", subnet)["Subnet"]["SubnetId"]
    # On AWS a default group admits its own members. moto's admits nobody.
    [default] = account.groups(vpc_id)
    _admit(account, default, {"UserIdGroupPairs": [{"GroupId": default}]})
    # Not the default group, so that tests notice an ENI created without the node's groups.
    group = {"VpcId": vpc_id, "GroupName": "nodes", "Description": "The lab's nodes"}
    group_id = account.call("CreateSecurityGroup", group)["GroupId"]
    anyone = {"IpRanges": [{"CidrIp": "0.0.0.0/0"}], "Ipv6Ranges": [{"CidrIpv6": "::/0"}]}
    _admit(account, group_id, anyone)
    return account.subnet(subnet_id), group_id


def _admit(account: Account, group_id: str, sources: Document) -> None:
    params = {"GroupId": group_id, "IpPermissions": [{"IpProtocol": "-1", **sources}]}
    account.call("AuthorizeSecurityGroupIngress", params)


def _copied(document: Document) -> Document:
    copy: Document = json.loads(json.dumps(document, default=lambda moment: moment.isoformat()))
    return copy


def _unknown(kind: str, name: str, known: Iterable[str]) -> Problem:
    near = difflib.get_close_matches(name, known, n=3, cutoff=0)
    return Problem(f"there is no {kind} called {name!r}", f"the nearest are {', '.join(near)}")
