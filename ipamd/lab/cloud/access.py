"""The IAM checks of an EC2 call: one for each resource, with that resource's condition keys.

A key is offered only where EC2 is known to offer it. An instance has no `ec2:Vpc`, nor has an ENI
that is still to be created, and the request's tags belong only to the resource being tagged.
"""

from collections.abc import Iterator, Mapping

from ipamd.lab.cloud.account import tags_of
from ipamd.lab.cloud.interfaces import security_groups
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import REGION, ApiError, Call, Document, Instance, only_reads
from ipamd.lab.cloud.policy import Context, Policy
from ipamd.lab.cloud.tags import tags_at_creation

_KINDS = {
    "eni": "network-interface",
    "i": "instance",
    "sg": "security-group",
    "subnet": "subnet",
    "vpc": "vpc",
}
_NAMING_ONE = ("NetworkInterfaceId", "InstanceId", "SubnetId", "GroupId", "VpcId")
_NAMING_MANY = ("Resources", "InstanceIds", "Groups")

# An action, the ARN of a resource, and that resource's condition keys.
Check = tuple[str, str, Context]


def refusal(action: str, arn: str = "*") -> ApiError:
    return ApiError(
        "UnauthorizedOperation",
        "You are not authorized to perform this operation. The node's role is not authorized"
        f" to perform: ec2:{action} on resource: {arn}",
    )


def authorize(policy: Policy, inventory: Inventory, call: Call, caller: Instance | None) -> None:
    common = {"aws:requestedregion": [REGION], "ec2:region": [REGION]}
    if caller:
        common["ec2:sourceinstancearn"] = [_arn(inventory, caller.id)]
        common["aws:ec2instancesourcevpc"] = [caller.subnet.vpc_id]
    for action, arn, context in _checks(inventory, call):
        if not policy.allows(f"ec2:{action}", arn, {**common, **context}):
            raise refusal(action, arn)


def _checks(inventory: Inventory, call: Call) -> Iterator[Check]:
    if call.action == "CreateNetworkInterface":
        yield from _creation_checks(inventory, call)
        return
    ids = [] if only_reads(call.action) else _resources(inventory, call)
    requested = _request_tags(call.params.get("Tags", []))
    for each in ids:
        yield call.action, _arn(inventory, each), {**_keys(inventory, each), **requested}
    if not ids:
        yield call.action, "*", {}


def _creation_checks(inventory: Inventory, call: Call) -> Iterator[Check]:
    subnet = inventory.account.subnet(call.params["SubnetId"])
    new = _arn(inventory, "*", kind="network-interface")
    requested = _request_tags(tags_at_creation(call.params))
    yield call.action, new, requested
    for each in (subnet.id, *security_groups(inventory, subnet, call.params.get("Groups", []))):
        yield call.action, _arn(inventory, each), _keys(inventory, each)
    if requested:
        yield "CreateTags", new, {**requested, "ec2:createaction": [call.action]}


def _resources(inventory: Inventory, call: Call) -> list[str]:
    params = call.params
    ids = [params[name] for name in _NAMING_ONE if name in params]
    ids += [each for name in _NAMING_MANY for each in params.get(name, [])]
    if call.action == "DetachNetworkInterface":
        eni = inventory.eni_by_attachment(params["AttachmentId"])
        ids += [eni.id, eni.instance_id]
    elif call.action == "ModifyNetworkInterfaceAttribute" and "Attachment" in params:
        ids.append(inventory.eni(params["NetworkInterfaceId"]).instance_id)
    return [each for each in ids if each]


def _keys(inventory: Inventory, resource_id: str) -> Context:
    tags: Mapping[str, str]
    keys = {}
    if resource_id.startswith("eni-"):
        eni = inventory.eni(resource_id)
        tags = eni.tags
        keys["ec2:vpc"] = [_arn(inventory, eni.subnet.vpc_id)]
        keys["ec2:subnet"] = [_arn(inventory, eni.subnet.id)]
        keys["ec2:networkinterfaceid"] = [eni.id]
    else:
        found = inventory.account.resource(resource_id)
        tags = tags_of(found)
        if resource_id.startswith(("subnet-", "sg-")):
            keys["ec2:vpc"] = [_arn(inventory, found["VpcId"])]
        elif resource_id.startswith("i-"):
            keys["ec2:instanceid"] = [resource_id]
    for key, value in tags.items():
        keys[f"aws:resourcetag/{key.lower()}"] = keys[f"ec2:resourcetag/{key.lower()}"] = [value]
    return keys


def _request_tags(tags: list[Document]) -> Context:
    keys = {f"aws:requesttag/{tag.get('Key', '').lower()}": [tag.get("Value", "")] for tag in tags}
    return keys | {"aws:tagkeys": [tag.get("Key", "") for tag in tags]} if tags else {}


def _arn(inventory: Inventory, resource_id: str, kind: str = "") -> str:
    prefix = resource_id.partition("-")[0]
    kind = kind or _KINDS.get(prefix, prefix)
    return f"arn:aws:ec2:{REGION}:{inventory.account.id}:{kind}/{resource_id}"
