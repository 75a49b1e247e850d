"""Asks IAM's simulator whether the daemon's role may make the EC2 calls that a node needs.

An administrator cannot make those calls as the node, as `permissions` does on the node itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from ipamd.aws import client, iam
from ipamd.aws.descriptions import DESCRIPTION, tags_of
from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.model import CLUSTER_TAG, INSTANCE_TAG, OWNER, OWNER_TAG

Described = dict[str, Any]

# The statements of our policy for what the daemon does only if it may.
_OPTIONAL = ("SetGroupsOfTheVpc", "AddTagsToTaggedEnis")
_ON_PRIMARY_ENI = (
    "ec2:AssignPrivateIpAddresses",
    "ec2:UnassignPrivateIpAddresses",
    "ec2:AssignIpv6Addresses",
)


class Question(NamedTuple):
    """IAM judges each resource of a call by itself, with that resource's condition keys."""

    actions: Sequence[str]
    what: str
    arn: str
    context: Mapping[str, str]


class Simulator:
    """Its methods raise Problem if IAM does not answer."""

    def __init__(self, region: str) -> None:
        settings = Config(connect_timeout=5, retries={"mode": "standard", "max_attempts": 4})
        try:
            self._iam = client.for_service("iam", region, settings)
        except BotoCoreError as error:
            raise Problem(f"IAM cannot be asked ({str(error)[:80]})", "install the wheel") from None

    def role_of(self, profile_arn: str) -> str | None:
        name = profile_arn.rpartition("/")[2]
        found = self._call("GetInstanceProfile", InstanceProfileName=name)
        return next((str(role["Arn"]) for role in found["InstanceProfile"]["Roles"]), None)

    def refused(self, role: str, question: Question) -> list[str]:
        entries = [
            {"ContextKeyName": key, "ContextKeyValues": [value], "ContextKeyType": "string"}
            for key, value in question.context.items()
        ]
        results = self._call(
            "SimulatePrincipalPolicy",
            PolicySourceArn=role,
            ActionNames=list(question.actions),
            ResourceArns=[question.arn],
            ContextEntries=entries,
        )["EvaluationResults"]
        return [each["EvalActionName"] for each in results if each["EvalDecision"] != "allowed"]

    def _call(self, action: str, **parameters: Any) -> Described:
        try:
            return dict(getattr(self._iam, xform_name(action))(**parameters))
        except (BotoCoreError, ClientError) as error:
            raise Problem(
                f"iam:{action} failed ({' '.join(str(error).split())[:200]})",
                "use credentials that may call iam:GetInstanceProfile and "
                "iam:SimulatePrincipalPolicy",
            ) from None


def questions(
    settings: Settings, region: str, owner: str, instance: Described, enis: Sequence[Described]
) -> Iterator[Question]:
    """`owner` starts the ARNs of the instance's account, as in arn:aws:ec2:REGION:ACCOUNT."""
    instance_id, vpc = instance["InstanceId"], instance["VpcId"]
    # Our own policy says which actions these settings need, and on which kinds of resource.
    statements = iam.policy("any", vpc, features=iam.Features.of(settings))["Statement"]
    actions = {s["Sid"]: s["Action"] for s in statements if s["Sid"] not in _OPTIONAL}
    own_tags = {**settings.eni_tags, INSTANCE_TAG: instance_id}
    if settings.cluster_name:
        own_tags |= {CLUSTER_TAG: settings.cluster_name, OWNER_TAG: OWNER}
    requested = {f"aws:RequestTag/{key}": value for key, value in own_tags.items()}
    in_vpc = {"ec2:Vpc": f"{owner}:vpc/{vpc}"}
    caller = {
        "aws:RequestedRegion": region,
        "ec2:Region": region,
        "ec2:SourceInstanceARN": f"{owner}:instance/{instance_id}",
    }

    def ask(
        names: Sequence[str], what: str, resource: str, keys: Mapping[str, str]
    ) -> Iterator[Question]:
        if names:
            arn = f"{owner}:{resource}" if resource else "*"
            yield Question(names, what, arn, {**caller, **keys})

    new, changes = "network-interface/*", actions.get("ChangeTaggedEnis", [])
    yield from ask(actions.get("Describe", []), "the account", "", {})
    yield from ask(actions.get("CreateTaggedEnis", []), "a new ENI", new, requested)
    creating = {**requested, "ec2:CreateAction": "CreateNetworkInterface"}
    yield from ask(actions.get("TagOnlyWhileCreating", []), "a new ENI", new, creating)
    subnet = f"subnet/{instance['SubnetId']}"
    yield from ask(actions.get("CreateInTheVpc", []), "the node's subnet", subnet, in_vpc)
    yield from ask(changes, "a new ENI", new, in_vpc | _tag_keys(own_tags))
    on_instance = {"ec2:InstanceID": instance_id, **_tag_keys(tags_of(instance))}
    attach = actions.get("AttachToTaggedInstances", [])
    yield from ask(attach, "the instance", f"instance/{instance_id}", on_instance)
    for eni in enis:
        resource = f"network-interface/{eni['NetworkInterfaceId']}"
        keys = in_vpc | _tag_keys(tags_of(eni))
        if is_secondary(eni):
            yield from ask(changes, "an ENI that it has already", resource, keys)
        elif not settings.custom_networking:
            assigning = [action for action in changes if action in _ON_PRIMARY_ENI]
            yield from ask(assigning, "the primary ENI", resource, keys)


def is_secondary(eni: Described) -> bool:
    """Whether either plugin made the ENI."""
    return bool(eni.get("Description", "").startswith(DESCRIPTION))


def _tag_keys(tags: Mapping[str, str]) -> dict[str, str]:
    return {f"{p}:ResourceTag/{key}": value for key, value in tags.items() for p in ("aws", "ec2")}
