"""The least-privilege IAM policy for the daemon, and the tags that it requires.

IAM evaluates each resource of an EC2 call separately, and each resource type has its own condition
keys. For example, `ec2:Vpc` exists neither for an instance nor for an ENI that is being created.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.model import CLUSTER_TAG, INSTANCE_TAG

Scope = Literal["cluster", "node"]

# The characters of CLUSTER_NAME. None of them is a wildcard or starts an IAM policy variable.
_CLUSTER = re.compile(r"[A-Za-z0-9_.:/=+@ -]{1,256}")
_VPC = re.compile(r"vpc-([0-9a-f]{8}|[0-9a-f]{17})")

_READS = ("DescribeInstanceTypes", "DescribeNetworkInterfaces", "DescribeSubnets")
_ON_ENI = ("AssignPrivateIpAddresses", "UnassignPrivateIpAddresses", "DeleteNetworkInterface")
_ON_ENI_FOR_IPV6 = ("AssignIpv6Addresses",)
_ON_ENI_AND_INSTANCE = (
    "AttachNetworkInterface",
    "DetachNetworkInterface",
    "ModifyNetworkInterfaceAttribute",
)
_CREATE = "CreateNetworkInterface"
_READS_OF_UPSTREAM = ("DescribeInstances", "DescribeSecurityGroups")


@dataclass(frozen=True)
class Features:
    """The features that decide which EC2 calls the daemon makes."""

    families: tuple[int, ...] = (4,)
    pools: bool = False  # some pods have other subnets or groups than the primary ENI
    peered_vpcs: bool = False
    changes_ec2: bool = True
    calls_ec2: bool = True
    rollback: bool = False  # amazon-vpc-cni-k8s must be able to run under the policy too

    @classmethod
    def of(cls, settings: Settings) -> Self:
        chosen = bool(settings.subnet_tags or settings.security_groups)
        return cls(
            settings.families,
            pools=chosen
            or settings.custom_networking
            or settings.namespace_pools
            or settings.multi_nic,
            peered_vpcs=settings.exclude_peered_vpcs,
            changes_ec2=settings.changes_ec2,
            calls_ec2=not settings.metadata_only,
        )

    @property
    def makes_enis(self) -> bool:
        """An IPv6-only node without pools needs no more ENIs: one prefix fits all its pods."""
        return self.changes_ec2 and (4 in self.families or self.pools)


_DEFAULT_FEATURES = Features()


def cluster_name(text: str) -> str:
    """Validates the name. It is not lower-cased, because tag values are case-sensitive."""
    if not _CLUSTER.fullmatch(name := text.strip()):
        raise Problem(
            f"{text!r} is not a cluster name",
            "give the daemon's CLUSTER_NAME: up to 256 letters, digits and _ . : / = + @ -",
        )
    return name


def vpc_id(text: str) -> str:
    if not _VPC.fullmatch(vpc := text.strip().lower()):
        raise Problem(
            f"{text!r} is not a VPC's ID", "give vpc- and 8 or 17 hex digits, as in vpc-0a1b2c3d"
        )
    return vpc


def policy(
    cluster: str, vpc: str, scope: Scope = "cluster", features: Features = _DEFAULT_FEATURES
) -> dict[str, Any]:
    cluster = cluster_name(cluster)
    in_vpc = {"ec2:Vpc": _arn("vpc", vpc_id(vpc))}
    tagged = {f"aws:ResourceTag/{CLUSTER_TAG}": cluster}

    def caller_is(key: str) -> dict[str, str]:
        """Requires the caller to be the instance named in `key`. IAM has only the caller's ARN."""
        return {"ec2:SourceInstanceARN": _arn("instance", f"${{{key}}}")} if scope == "node" else {}

    def needed(condition: bool, *actions: str) -> tuple[str, ...]:
        return actions if condition and features.calls_ec2 else ()

    reads = needed(True, *_READS) + needed(features.peered_vpcs, "DescribeVpcPeeringConnections")
    reads += needed(features.rollback, *_READS_OF_UPSTREAM)
    tag = needed(features.changes_ec2, "CreateTags")
    keeps_cluster = {f"aws:RequestTag/{CLUSTER_TAG}": cluster}
    create = needed(features.makes_enis, _CREATE)
    attach = needed(features.makes_enis, *_ON_ENI_AND_INSTANCE)
    change = needed(features.makes_enis, *_ON_ENI)
    change += needed(features.changes_ec2 and 6 in features.families, *_ON_ENI_FOR_IPV6)
    statements = [
        {"Sid": "Describe", "Effect": "Allow", "Action": _actions(reads), "Resource": "*"},
        _allow(
            "CreateTaggedEnis",
            create,
            ["network-interface"],
            StringEquals=keeps_cluster,
            ArnLike=caller_is(f"aws:RequestTag/{INSTANCE_TAG}"),
        ),
        _allow("CreateInTheVpc", create, ["subnet", "security-group"], ArnLike=in_vpc),
        _allow(
            "TagOnlyWhileCreating",
            needed(features.makes_enis, "CreateTags"),
            ["network-interface"],
            StringEquals={"ec2:CreateAction": _CREATE},
        ),
        _allow(
            "ChangeTaggedEnis",
            sorted(change + attach),
            ["network-interface"],
            StringEquals=tagged,
            ArnLike=in_vpc | caller_is(f"aws:ResourceTag/{INSTANCE_TAG}"),
        ),
        _allow(
            "AttachToTaggedInstances",
            attach,
            ["instance"],
            StringEquals=tagged,
            ArnLike=caller_is("ec2:InstanceID"),
        ),
        _allow(
            "SetGroupsOfTheVpc",
            needed(features.makes_enis, "ModifyNetworkInterfaceAttribute"),
            ["security-group"],
            ArnLike=in_vpc,
        ),
        # The request must repeat the tags that give access, so it cannot change them.
        _allow(
            "AddTagsToTaggedEnis",
            tag,
            ["network-interface"],
            StringEquals=tagged | keeps_cluster,
            ArnLike=in_vpc | caller_is(f"aws:ResourceTag/{INSTANCE_TAG}"),
            # Another operator than above, since a condition can name a key only once.
            ArnEquals=caller_is(f"aws:RequestTag/{INSTANCE_TAG}"),
        ),
    ]
    if features.rollback:
        # amazon-vpc-cni-k8s sends only the tags that an ENI lacks, and exits if that is refused.
        keeps_instance = {f"aws:RequestTag/{INSTANCE_TAG}": "true"} if scope == "node" else {}
        statements.append(
            _allow(
                "TagForRollback",
                tag,
                ["network-interface"],
                StringEqualsIfExists=tagged | keeps_cluster,
                ArnLike=in_vpc | caller_is(f"aws:ResourceTag/{INSTANCE_TAG}"),
                Null=keeps_instance,
            )
        )
    return {"Version": "2012-10-17", "Statement": [each for each in statements if each["Action"]]}


def required_tags(cluster: str, instance_id: str, scope: Scope = "cluster") -> dict[str, str]:
    """The tags that the operator must put on an instance and its primary ENI.

    On the instance, the policy checks only the cluster tag.
    """
    own = {INSTANCE_TAG: instance_id} if scope == "node" else {}
    return {CLUSTER_TAG: cluster_name(cluster)} | own


def _allow(
    name: str, actions: Sequence[str], kinds: Sequence[str], **conditions: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "Sid": name,
        "Effect": "Allow",
        "Action": _actions(actions),
        "Resource": [_arn(kind, "*") for kind in kinds],
        "Condition": {operator: dict(keys) for operator, keys in conditions.items() if keys},
    }


def _actions(names: Sequence[str]) -> list[str]:
    return [f"ec2:{name}" for name in names]


def _arn(kind: str, name: str) -> str:
    # Match any partition. Match any account too: a shared VPC's subnets belong to its owner.
    return f"arn:*:ec2:*:*:{kind}/{name}"
