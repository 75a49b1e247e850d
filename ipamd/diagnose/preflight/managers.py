"""Finds who manages the DaemonSet, and would put amazon-vpc-cni-k8s back after the install."""

from ipamd.diagnose.preflight.finding import Results, warning
from ipamd.diagnose.preflight.installation import Installation


def of_spec(found: Installation) -> set[str]:
    """The field managers that have written any of the DaemonSet's spec."""
    entries = found.daemonset["metadata"].get("managedFields", ()) if found.daemonset else ()
    return {each["manager"] for each in entries if "f:spec" in each.get("fieldsV1", {})}


def check(found: Installation) -> Results:
    if not found.daemonset or found.is_ours:
        yield "nothing is to be replaced"
        return
    metadata, managers = found.daemonset["metadata"], of_spec(found)
    marks = metadata.get("labels", {}) | metadata.get("annotations", {})
    yield f"written by {', '.join(sorted(managers)) or 'an unknown tool'}"
    if "eks" in managers:
        yield warning(
            "EKS has written this DaemonSet. If vpc-cni is still a managed add-on, EKS will put "
            "its own pods back",
            "run the `aws eks delete-addon` command below. Without --preserve, it would delete "
            "the DaemonSet",
        )
    if "kops" in managers or "addon.kops.k8s.io/name" in marks:
        yield warning(
            "kops manages this DaemonSet, and puts its own back whenever its manifest changes",
            "first change the cluster's spec as docs/kops.md shows",
        )
    tools = {
        "Argo CD": any("argocd" in each for each in (*managers, *marks)),
        "Flux": any("toolkit.fluxcd.io/" in key for key in marks),
    }
    for tool in (name for name, manages in tools.items() if manages):
        yield warning(
            f"{tool} manages this DaemonSet, and will undo a change that is made by hand",
            "change the chart and the values in Git, and do not prune until the rollout has "
            "finished; for a canary, pause its sync first",
        )
    if release := marks.get("meta.helm.sh/release-name"):
        yield warning(
            f"the Helm release {release} owns this DaemonSet. Upgrading that release would put "
            "amazon-vpc-cni-k8s back, and uninstalling it may delete the DaemonSet",
            "leave that release alone while routed-eni runs",
        )
