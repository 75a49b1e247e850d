"""The checks that need AWS credentials: the daemon's IAM role, and the tags that a policy reads."""

import re
from functools import cache, cached_property
from typing import NamedTuple

from ipamd.aws import role_simulation
from ipamd.aws.account import Account
from ipamd.aws.descriptions import tags_of
from ipamd.aws.role_simulation import Described, Simulator
from ipamd.diagnose.preflight.finding import Results, blocker, warning
from ipamd.diagnose.preflight.installation import Installation
from ipamd.errors import Problem, some
from ipamd.kube import daemonsets
from ipamd.kube.errors import ApiError
from ipamd.model import CLUSTER_TAG

_FILTER_VALUES = 200  # the most that EC2 takes in one call
_OTHER_CREDENTIALS = ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_ACCESS_KEY_ID")


class Machine(NamedTuple):
    node: str
    instance: Described
    enis: list[Described]  # the primary ENI, and those that either plugin made


class Cloud:
    """Reading a property raises Problem if there are no credentials, or EC2 refuses."""

    def __init__(self, found: Installation, region: str, instance_role: bool) -> None:
        self._found, self._region, self._instance_role = found, region, instance_role

    @cached_property
    def region(self) -> str:
        """The one that was given, or else that of the Nodes' label. Empty if there is neither."""
        try:
            labels = [node["metadata"].get("labels", {}) for node in self._found.nodes]
        except ApiError:  # the check of nodes reports it
            labels = []
        regions = filter(None, (each.get("topology.kubernetes.io/region") for each in labels))
        return self._region or next(regions, "")

    @cached_property
    def account(self) -> Account:
        return Account(self.region, self._instance_role)

    @property
    def machines(self) -> list[Machine]:
        if isinstance(self._machines, Problem):
            raise self._machines
        return self._machines

    @cached_property
    def _machines(self) -> list[Machine] | Problem:
        """A failure is kept too, so that only the first check waits for it."""
        try:
            return self._describe()
        except Problem as problem:
            return problem

    def _describe(self) -> list[Machine]:
        account = self.account
        names = {
            found[0]: node["metadata"]["name"]
            for node in self._found.nodes
            if (found := re.search(r"\bi-[0-9a-f]+$", node.get("spec", {}).get("providerID", "")))
        }
        machines, ids = [], list(names)
        for start in range(0, len(ids), _FILTER_VALUES):
            batch = ids[start : start + _FILTER_VALUES]
            enis = list(account.describe("NetworkInterfaces", {"attachment.instance-id": batch}))
            for reservation in account.describe("Instances", {"instance-id": batch}):
                for instance in reservation["Instances"]:
                    own = [
                        eni
                        for eni in enis
                        if eni["Attachment"]["InstanceId"] == instance["InstanceId"]
                        and (role_simulation.is_secondary(eni) or _is_primary(eni, instance))
                    ]
                    if own:
                        instance = instance | {"OwnerId": reservation["OwnerId"]}
                        machines.append(Machine(names[instance["InstanceId"]], instance, own))
        if not machines:
            raise Problem(
                f"EC2 in {account.region} has none of the instances in the Nodes' providerID",
                "use the cluster's account and --region",
            )
        return machines


def _is_primary(eni: Described, instance: Described) -> bool:
    if address := instance.get("PrivateIpAddress"):
        return bool(eni.get("PrivateIpAddress") == address)
    return not (eni["Attachment"]["DeviceIndex"] or eni["Attachment"].get("NetworkCardIndex"))


def tags(found: Installation, cloud: Cloud) -> Results:
    machines, name = cloud.machines, found.settings.cluster_name
    if not name:
        yield warning(
            "CLUSTER_NAME is not set, so ENIs do not get the cluster's tag, and EKS does not "
            "delete those that leak",
            "set it in the values' env",
        )
        return
    lacking = [
        each.get("NetworkInterfaceId") or each["InstanceId"]
        for machine in machines
        for each in (machine.instance, *machine.enis)
        if tags_of(each).get(CLUSTER_TAG) != name
    ]
    if lacking:
        yield warning(
            f"the tag {CLUSTER_TAG}={name} is missing on {some(lacking)}",
            "the policy of `ipamctl iam-policy` needs it. Add it, in the launch template too, "
            "before you change to that policy",
        )
    yield f"looked at {len(machines)} instances and their ENIs"


def iam(found: Installation, cloud: Cloud, role: str) -> Results:
    machines, region = cloud.machines, cloud.account.region
    simulator = Simulator(region)
    role_of, own_role = cache(simulator.role_of), role or _pods_role(found)
    # IAM's simulator is slow, so ask once for the nodes that have the same role and cluster tags.
    alike: dict[tuple[object, ...], list[Machine]] = {}
    for machine in machines:
        profile = machine.instance.get("IamInstanceProfile", {}).get("Arn")
        tagged = frozenset(
            (
                role_simulation.is_secondary(each),
                "InstanceId" in each,
                tags_of(each).get(CLUSTER_TAG),
            )
            for each in (machine.instance, *machine.enis)
        )
        alike.setdefault((own_role or (profile and role_of(profile)), tagged), []).append(machine)
    for (holder, _), group in alike.items():
        nodes, (_, instance, enis) = some([each.node for each in group]), group[0]
        if not isinstance(holder, str):
            yield blocker(
                f"neither the service account nor the instances of {nodes} have an IAM role",
                "give one of them a role with the policy of `ipamctl iam-policy`",
            )
            continue
        owner = f"arn:{holder.split(':')[1]}:ec2:{region}:{instance['OwnerId']}"
        refusals = {
            f"{', '.join(refused)} for {question.what}": None
            for question in role_simulation.questions(found.settings, region, owner, instance, enis)
            if (refused := simulator.refused(holder, question))
        }
        if refusals:
            yield blocker(
                f"on {nodes}, the role {holder} may not call {'; '.join(refusals)}",
                f"allow that. `ipamctl iam-policy --rollback` prints a policy for both plugins, "
                f"which needs CLUSTER_NAME, and the tag {CLUSTER_TAG} on instances and ENIs",
            )
    yield f"simulated {some(sorted({str(holder) for holder, _ in alike if holder}))}"


def _pods_role(found: Installation) -> str | None:
    """The role of the daemon's pods, or None if they use their node's."""
    annotations = (found.account or {}).get("metadata", {}).get("annotations", {})
    given = found.environment.values.get("AWS_ROLE_ARN") or annotations.get(
        "eks.amazonaws.com/role-arn"
    )
    if given and (role := given.strip()).startswith("arn:"):
        return str(role)
    # EKS adds the variables of Pod Identity to the pods, and not to the DaemonSet.
    path = f"/api/v1/namespaces/{found.namespace}/pods"
    pod = next(found.admin.items(path, labelSelector="k8s-app=aws-node"), None)
    names = {entry["name"] for entry in daemonsets.daemon(pod).get("env", ())} if pod else set()
    if (names | found.environment.values.keys()) & set(_OTHER_CREDENTIALS):
        raise Problem(
            "the daemon's credentials come from Pod Identity or from keys, which name no role",
            "name their role with --role",
        )
    return None
