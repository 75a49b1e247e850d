"""Checks the DaemonSet's settings by the daemon's own rules, and the features that pods use."""

from ipamd import config
from ipamd.diagnose.preflight.finding import Results, blocker, warning
from ipamd.diagnose.preflight.installation import POLICY_AGENT, Installation
from ipamd.errors import some
from ipamd.kube import daemonsets, eniconfigs
from ipamd.policy import kinds

_KNOWN_CONTAINERS = (daemonsets.CONTAINER, POLICY_AGENT, "aws-vpc-cni-init")


def daemonset(found: Installation) -> Results:
    if not found.daemonset:
        yield f"{found.namespace} has no aws-node, so this is a new install"
        return
    spec, name = found.daemonset["spec"], found.daemonset["metadata"]["name"]
    yield f"{name} runs {found.container['image']}"
    labels = spec["selector"].get("matchLabels", {})
    selector = ", ".join(f"{key}={value}" for key, value in labels.items())
    yield f"the values keep its selector ({selector or 'by expressions'}), which cannot change"
    pod = found.template["spec"]
    names = [each["name"] for each in (*pod.get("initContainers", ()), *pod["containers"])]
    if others := [each for each in names if each not in _KNOWN_CONTAINERS]:
        yield warning(
            f"the install removes the containers {some(others)} from the aws-node pod",
            "if you need them, run them in a DaemonSet of their own",
        )
    if daemonsets.usual_strategy(found.daemonset)["type"] == "OnDelete":
        yield warning(
            "its update strategy is OnDelete, and the chart's replaces a tenth of the pods at once",
            "to move each node by deleting its aws-node pod, set updateStrategy.type to OnDelete",
        )


def settings(found: Installation) -> Results:
    environment = found.environment
    accepted, refusals = config.without_refused(environment.values)
    for name, error in refusals.items():
        origin = environment.origins.get(name)
        cause = f"{name} has a wrong value" if name in environment.secret else error.cause
        yield blocker(
            f"the daemon would not start: {cause}" + (f", from {origin}" if origin else ""),
            f"{error.remedy}. Change it " + (f"in {origin}" if origin else "in the values' env"),
        )
    for source in environment.missing:
        yield blocker(
            f"the pod's environment refers to {source}, which does not exist",
            "create it, or remove the reference from the values",
        )
    for source in environment.unreadable:
        yield warning(
            f"you may not read {source}, so the settings in it are not checked",
            "run this with a context that may",
        )
    for text in config.misspelt(environment.values):
        yield warning(text, "correct or remove it. Both plugins ignore it")
    yield f"the daemon accepts {len(accepted)} settings"
    if ignored := [name for name in config.WITHOUT_EFFECT if name in environment.values]:
        yield f"without effect: {', '.join(ignored)}"


def features(found: Installation) -> Results:
    pods = found.pods
    policies = found.names("vpcresources.k8s.aws/v1beta1", "securitygrouppolicies")
    if found.settings.pod_eni:
        yield f"{len(pods.with_branch_eni)} pods have a branch ENI, which routed-eni takes over"
    elif pods.with_branch_eni:
        yield blocker(
            f"ENABLE_POD_ENI is off, but pods have branch ENIs: {some(pods.with_branch_eni)}",
            "set it to true: without it, routed-eni starts no pod that asks for a branch",
        )
    elif policies:
        yield warning(
            f"ENABLE_POD_ENI is off, but SecurityGroupPolicies exist: {some(policies)}",
            "set it to true, or delete them: routed-eni refuses a pod that they select",
        )
    if pods.with_several_cards and not found.settings.multi_nic:
        yield blocker(
            f"ENABLE_MULTI_NIC is off, but pods ask for each card: {some(pods.with_several_cards)}",
            "set it to true, or remove their annotation k8s.amazonaws.com/nicConfig",
        )
    if found.settings.custom_networking:
        yield from _custom_networking(found)
    yield f"{pods.per_node.total()} pods have an address of their own"


def _custom_networking(found: Installation) -> Results:
    configs = [eniconfigs.read(each) for each in found.admin.items(eniconfigs.RESOURCE.path)]
    faults = {each.name: each.fault for each in configs}
    nodes: dict[str, list[str]] = {}
    for metadata in (node["metadata"] for node in found.nodes):
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        name = eniconfigs.name_for(found.settings, labels, annotations)
        nodes.setdefault(name, []).append(metadata["name"])
    for name, users in nodes.items():
        if fault := faults.get(name, "does not exist"):
            yield blocker(
                f"with custom networking, {some(users)} need the ENIConfig {name}, which {fault}",
                f"create or correct it, or change the label {found.settings.eni_config_label}",
            )
    yield f"custom networking uses {len(nodes)} ENIConfigs"


def policy(found: Installation) -> Results:
    count = len(found.names("networking.k8s.io/v1", "networkpolicies"))
    if not found.enforces_policy:
        does = "enforces" if found.settings.network_policy else "does not enforce"
        yield f"{count} NetworkPolicies; aws-node {does} them"
        return
    yield f"{count} NetworkPolicies; the values have routed-eni enforce them, in the eks dialect"
    # That agent ignores these kinds, so they may deny traffic that passes today.
    for kind in kinds.COMMUNITY:
        if names := found.names(f"{kind.group}/{kind.version}", kind.plural):
            yield warning(
                f"{POLICY_AGENT} ignores {kind.name} of {kind.group}, and routed-eni will enforce "
                f"{some(names)}",
                "check that they are meant to apply. A canary with IPAMD_POLICY_AUDIT=true shows "
                "what they deny",
            )
