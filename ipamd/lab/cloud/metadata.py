"""The instance metadata service (IMDSv2 only). Like the real one, it lags behind EC2."""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeAlias

from ipamd.lab.cloud.active_faults import ActiveFaults
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import IMAGE, REGION, DropConnection, Eni, Instance, VpcBlocks
from ipamd.lab.cloud.servers import Reply, Request

_TOKEN_HEADER = "x-aws-ec2-metadata-token"
_TTL_HEADER = "x-aws-ec2-metadata-token-ttl-seconds"
_LONGEST_TTL = 21600
_ROLE = "lab-node"

# A value, a folder, or a folder that is worked out only if the path leads into it.
Node: TypeAlias = "str | Mapping[str, Node] | Callable[[], Mapping[str, Node]]"


class Metadata:
    def __init__(self, inventory: Inventory, faults: ActiveFaults, lag: float) -> None:
        self._inventory = inventory
        self._faults = faults
        self._lag = lag
        # When each (instance, token) expires.
        self._tokens: dict[tuple[str, str], float] = {}

    def answer(self, request: Request) -> Reply:
        """Raises DropConnection if the client must get no reply."""
        with self._inventory.lock:
            instance = self._inventory.instance_at(request.source)
            if not instance:
                return Reply(403, f"{request.source} is not an address of a running instance")
            if self._faults.trigger("metadata-down", instance.id):
                raise DropConnection
            steps = [step for step in request.path.split("/") if step]
            for fault in self._faults.all_named("metadata-garbled"):
                mine = fault.arguments.get("instance", instance.id) == instance.id
                if mine and steps[-1:] == [fault.arguments["key"]]:
                    return Reply(200, fault.arguments["text"])
            wants_token = steps == ["latest", "api", "token"]
            if request.method != ("PUT" if wants_token else "GET"):
                return Reply(405, "Method Not Allowed")
            if wants_token:
                return self._new_token(instance, request.headers)
            token = request.headers.get(_TOKEN_HEADER, "")
            if self._tokens.get((instance.id, token), 0) < time.monotonic():
                return Reply(401, "Unauthorized")
            text = _look_up(self._tree(instance), steps)
            return Reply(200, text) if text else Reply(404, "Not Found")

    def _new_token(self, instance: Instance, headers: Mapping[str, str]) -> Reply:
        if "x-forwarded-for" in headers:
            return Reply(403, "Forbidden")
        ttl = headers.get(_TTL_HEADER, "")
        if not (ttl.isdecimal() and len(ttl) < 10 and 1 <= int(ttl) <= _LONGEST_TTL):
            return Reply(400, "Bad Request")
        now = time.monotonic()
        self._tokens = {key: expiry for key, expiry in self._tokens.items() if expiry > now}
        token = secrets.token_urlsafe(42)
        self._tokens[instance.id, token] = now + int(ttl)
        # The SDK for Go does not accept a token without its lifetime.
        return Reply(200, token, headers={_TTL_HEADER: ttl})

    def _tree(self, instance: Instance) -> Node:
        stale = self._faults.trigger("metadata-stale", instance.id)
        if stale and stale.frozen and stale.since > instance.launched:
            state = stale.frozen
        else:
            # Even stale metadata always shows the instance's primary ENI.
            state = self._inventory.as_of(max(time.monotonic() - self._lag, instance.launched))
        enis = [eni for eni in state.enis.values() if eni.instance_id == instance.id]
        primary = next(eni for eni in enis if eni.attachment and eni.attachment.is_primary)
        omitted = {fault.arguments["eni"] for fault in self._faults.all_named("metadata-omit")}
        macs = {
            eni.mac: partial(self._interface, eni, state.vpc)
            # By MAC, so that a client cannot rely on the primary coming first.
            for eni in sorted(enis, key=lambda eni: eni.mac)
            if eni.id not in omitted
        }
        meta_data: Node = {
            "ami-id": IMAGE,
            "iam": {"security-credentials": _credentials},
            "instance-id": instance.id,
            "instance-type": instance.type.name,
            "ipv6": _lines(primary.ipv6_addresses[:1]),
            "local-ipv4": _lines(primary.addresses[:1]),
            "mac": primary.mac,
            "network": {"interfaces": {"macs": macs}},
            "placement": {"availability-zone": instance.subnet.zone, "region": REGION},
            "services": {"domain": "amazonaws.com", "partition": "aws"},
        }
        dynamic = {"instance-identity": partial(self._identity, instance, primary)}
        return {"latest": {"meta-data": meta_data, "dynamic": dynamic}}

    def _identity(self, instance: Instance, primary: Eni) -> Mapping[str, Node]:
        document = {
            "accountId": self._inventory.account.id,
            "availabilityZone": instance.subnet.zone,
            "imageId": IMAGE,
            "instanceId": instance.id,
            "instanceType": instance.type.name,
            "privateIp": _lines(primary.addresses[:1]) or None,
            "region": REGION,
            "version": "2017-09-30",
        }
        return {"document": json.dumps(document, indent=2)}

    def _interface(self, eni: Eni, vpc: VpcBlocks) -> Mapping[str, Node]:
        assert eni.attachment
        ipv6_cidr = self._inventory.account.subnet(eni.subnet.id).ipv6_cidr
        if eni.subnet.vpc_id != self._inventory.node_subnet.vpc_id:
            vpc = self._inventory.account.vpc_blocks(eni.subnet.vpc_id)
        # Whether an IPv6-only ENI lists these is not known, so the lab takes the harder case.
        vpc_ipv4 = vpc.ipv4 if eni.subnet.cidr else ()
        return {
            "device-number": str(eni.attachment.device),
            "interface-id": eni.id,
            "ipv4-prefix": _lines(eni.prefixes),
            "ipv6-prefix": _lines(eni.ipv6_prefixes),
            "ipv6s": _lines(eni.ipv6_addresses),
            "local-ipv4s": _lines(eni.addresses),
            "mac": eni.mac,
            "network-card": str(eni.attachment.card),
            "owner-id": self._inventory.account.id,
            "security-group-ids": _lines(eni.groups),
            "subnet-id": eni.subnet.id,
            "subnet-ipv4-cidr-block": str(eni.subnet.cidr or ""),
            "subnet-ipv6-cidr-blocks": str(ipv6_cidr or ""),
            "vpc-id": eni.subnet.vpc_id,
            "vpc-ipv4-cidr-block": _lines(vpc_ipv4[:1]),
            "vpc-ipv4-cidr-blocks": _lines(vpc_ipv4),
            "vpc-ipv6-cidr-blocks": _lines(vpc.ipv6),
        }


def _look_up(node: Node, steps: list[str]) -> str:
    """The value or the listing at a path; empty if there is none."""
    node = node() if callable(node) else node
    if isinstance(node, str):
        return "" if steps else node
    if steps:
        return _look_up(node.get(steps[0], ""), steps[1:])
    return _lines(
        name if isinstance(child, str) else f"{name}/" for name, child in node.items() if child
    )


def _credentials() -> Mapping[str, Node]:
    now = datetime.now(UTC)
    credentials = {
        "Code": "Success",
        "Type": "AWS-HMAC",
        "AccessKeyId": "ASIALABLABLABEXAMPLE",
        "SecretAccessKey": "lab",
        "Token": "lab",
        "LastUpdated": f"{now:%Y-%m-%dT%H:%M:%SZ}",
        "Expiration": f"{now + timedelta(hours=6):%Y-%m-%dT%H:%M:%SZ}",
    }
    return {_ROLE: json.dumps(credentials, indent=2)}


def _lines(items: Iterable[object]) -> str:
    return "\n".join(map(str, items))
