"""Finds and deletes a cluster's security groups, and the rules that block their deletion."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import tags_of
from ipamd.errors import Ec2Error
from ipamd.model import CLUSTER_TAG

ACTIONS = (
    "DeleteSecurityGroup",
    "DescribeNetworkInterfaces",
    "DescribeSecurityGroupRules",
    "DescribeSecurityGroups",
    "RevokeSecurityGroupEgress",
    "RevokeSecurityGroupIngress",
)
_KUBERNETES = "kubernetes.io/cluster/"
# EKS, kops and the AWS Load Balancer Controller tag the groups that they create with these.
_OWNER_TAGS = ("aws:eks:cluster-name", "KubernetesCluster", "elbv2.k8s.aws/cluster")
# These tags say that a cluster uses a group, but not that it owns the group.
_USER_TAGS = (CLUSTER_TAG, "alpha.eksctl.io/cluster-name", "karpenter.sh/discovery")
_NOT_FOUND = (
    "InvalidGroup.NotFound",
    "InvalidPermission.NotFound",
    "InvalidSecurityGroupRuleId.NotFound",
)
# EC2 is eventually consistent: a deleted ENI or rule can block a group's deletion for a while.
_PAUSES = (1, 2, 4)


@dataclass(frozen=True)
class Rule:
    """A rule with one source or destination. EC2 splits a rule that has several."""

    id: str
    group_id: str  # the group that has the rule
    refers_to: str
    direction: str
    traffic: str


@dataclass(frozen=True)
class Group:
    id: str
    name: str
    vpc_id: str
    shared: str | None  # why it is not this cluster's alone
    cluster_runs: bool  # the VPC still has nodes, so a new node may need the group
    enis: frozenset[str]
    referrers: tuple[Rule, ...]  # other groups' rules; its own are deleted with it

    def spared(self, deleted: Collection[str]) -> str | None:
        """The reason to keep the group even after the ENIs in `deleted` are gone, or None."""
        if self.shared:
            return self.shared
        return "the cluster still runs" if self.cluster_runs else _in_use(self.enis, deleted)


def find(account: Account, cluster: str, vpc: str | None) -> list[Group]:
    """Every group that is tagged for the cluster, including those that must be kept."""
    tagged = []
    referring: dict[str, set[str]] = {}
    where = {"vpc-id": vpc} if vpc else {}
    for group in account.describe("SecurityGroups", where):
        tags = tags_of(group)
        if _KUBERNETES + cluster in tags or cluster in map(tags.get, _OWNER_TAGS):
            tagged.append((group, _shared(group["GroupName"], tags, cluster)))
        referring[group["GroupId"]] = _referred_to(group)
    ids = {group["GroupId"] for group, _ in tagged}
    rules = [
        rule
        for holder in sorted(referring)
        if referring[holder] & ids
        for rule in _rules_of(account, holder)
    ]
    users = {
        group["GroupId"]: _enis_with(account, group["GroupId"])
        for group, shared in tagged
        if not shared
    }
    running = _vpcs_with_nodes(account, cluster, where) if users else set()
    running |= {g["VpcId"] for g, _ in tagged if any(users.get(g["GroupId"], {}).values())}
    found = (
        Group(
            group["GroupId"],
            group["GroupName"],
            group["VpcId"],
            shared,
            group["VpcId"] in running,
            frozenset(users.get(group["GroupId"], ())),
            tuple(rule for rule in rules if rule.refers_to == group["GroupId"]),
        )
        for group, shared in tagged
    )
    return sorted(found, key=lambda group: group.id)


def in_use_now(account: Account, group: Group, gone: Collection[str]) -> str | None:
    """Check this before revoking rules: EC2 revokes them even if their group is in use."""
    return _in_use(frozenset(_enis_with(account, group.id)), gone)


def revoke(account: Account, rule: Rule) -> None:
    action = f"RevokeSecurityGroup{rule.direction.title()}"
    _call_if_exists(account, action, GroupId=rule.group_id, SecurityGroupRuleIds=[rule.id])


def delete(account: Account, group: Group) -> None:
    for pause in (*_PAUSES, None):
        try:
            return _call_if_exists(account, "DeleteSecurityGroup", GroupId=group.id)
        except Ec2Error as error:
            if error.code != "DependencyViolation":
                raise
        if pause:
            time.sleep(pause)
    raise Ec2Error(
        "EC2 says that something still depends on it (DependencyViolation)",
        "try again in a minute; if it lasts, look for an association with another VPC, "
        "or for an ENI or a rule of another account",
        code="DependencyViolation",
        transient=True,
        uncertain=False,
    )


def _call_if_exists(account: Account, action: str, **parameters: Any) -> None:
    try:
        account.call(action, **parameters)
    except Ec2Error as error:
        if error.code not in _NOT_FOUND:
            raise


def _shared(name: str, tags: Mapping[str, str], cluster: str) -> str | None:
    if name == "default":
        return "the VPC's default group"
    if (value := tags.get(_KUBERNETES + cluster, "owned")) != "owned":
        return "tagged shared" if value == "shared" else "not tagged owned"
    claims = {key.removeprefix(_KUBERNETES) for key in tags if key.startswith(_KUBERNETES)}
    claims |= {tags[key] for key in _OWNER_TAGS + _USER_TAGS if key in tags}
    others = sorted(claims - {cluster})
    return f"also tagged for cluster {others[0]}" if others else None


def _in_use(enis: frozenset[str], deleted: Collection[str]) -> str | None:
    if not (staying := sorted(enis.difference(deleted))):
        return None
    return f"in use by {staying[0]}" + (f" and {len(staying) - 1} more" if staying[1:] else "")


def _enis_with(account: Account, group_id: str) -> dict[str, str | None]:
    """Maps each ENI that uses the group to its instance. A load balancer's ENI has none."""
    enis = account.describe("NetworkInterfaces", {"group-id": group_id})
    return {eni["NetworkInterfaceId"]: eni.get("Attachment", {}).get("InstanceId") for eni in enis}


def _vpcs_with_nodes(account: Account, cluster: str, where: Mapping[str, str]) -> set[str]:
    filters = {"status": "in-use", f"tag:{CLUSTER_TAG}": cluster, **where}
    enis = account.describe("NetworkInterfaces", filters)
    return {eni["VpcId"] for eni in enis}


def _referred_to(group: dict[str, Any]) -> set[str]:
    permissions = (*group.get("IpPermissions", ()), *group.get("IpPermissionsEgress", ()))
    pairs = (pair for each in permissions for pair in each.get("UserIdGroupPairs", ()))
    return {pair.get("GroupId", "") for pair in pairs} - {group["GroupId"]}


def _rules_of(account: Account, holder: str) -> Iterator[Rule]:
    """A group's rules that refer to another group. EC2 has no filter for the referred group."""
    rules = account.describe("SecurityGroupRules", {"group-id": holder})
    for rule in rules:
        if (other := rule.get("ReferencedGroupInfo", {}).get("GroupId", holder)) != holder:
            direction = "egress" if rule["IsEgress"] else "ingress"
            yield Rule(rule["SecurityGroupRuleId"], holder, other, direction, _traffic(rule))


def _traffic(rule: dict[str, Any]) -> str:
    protocol: str = rule["IpProtocol"]
    if protocol not in ("tcp", "udp"):
        return "all" if protocol == "-1" else protocol
    first, last = rule["FromPort"], rule["ToPort"]
    return f"{protocol} {first}" + (f"-{last}" if last != first else "")
