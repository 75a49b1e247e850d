"""The exact commands to try routed-eni on a cluster, to install it, and to go back."""

import json
import shlex
from typing import NamedTuple

from ipamd.diagnose.preflight import managers
from ipamd.diagnose.preflight.installation import Installation
from ipamd.kube import CANARY_LABEL, daemonsets

_VALUES = "routed-eni-values.yaml"
_JOB = "app.kubernetes.io/name=routed-eni-takeover"
_CHART = f'routed-eni packaging/chart -f {_VALUES} --set image.repository="$REPOSITORY"'


class Target(NamedTuple):
    """The options that chose the cluster. An empty one is kubectl's default."""

    kubeconfig: str
    context: str
    namespace: str

    def command(self, program: str, *arguments: str) -> str:
        """A shell command of kubectl, helm or ipamctl that acts on this cluster, and no other."""
        context = "--kube-context" if program == "helm" else "--context"
        options = {"--kubeconfig": self.kubeconfig, context: self.context}
        if program != "ipamctl" or self.namespace != "kube-system":
            options["-n"] = self.namespace
        given = [word for pair in options.items() if pair[1] for word in pair]
        return shlex.join([program, *arguments, *given])


def of(found: Installation, target: Target, region: str) -> dict[str, list[str]]:
    """By purpose, in the order in which they are run."""
    kubectl, helm = target.command("kubectl"), target.command("helm")
    daemonset = found.daemonset
    name = daemonset["metadata"]["name"] if daemonset else "aws-node"
    install = f"{helm} upgrade --install {_CHART}"
    follow = f"{kubectl} rollout status daemonset/{name}"
    prepare = [f"{target.command('ipamctl', 'preflight')} --values >{_VALUES}"]
    rollback = f"{target.command('ipamctl', 'rollback')} --yes"
    uninstall = f"{helm} uninstall routed-eni --ignore-not-found"
    if not daemonset or found.is_ours:
        back = rollback if daemonset else uninstall
        return {"prepare": prepare, "install": [install, follow], "back": [back]}
    if "eks" in managers.of_spec(found):
        known = found.settings.cluster_name
        cluster = shlex.quote(known) if known else '"$CLUSTER"'
        addon = f"aws eks delete-addon --cluster-name {cluster} --addon-name vpc-cni --preserve"
        # The AWS CLI's default region may have another cluster of the same name.
        prepare.append(f"{addon} --region {shlex.quote(region)}" if region else addon)
    patch = json.dumps(daemonsets.making_room_for_canary(daemonset), separators=(",", ":"))
    replacing = "--set takeOver=false --take-ownership --force-replace --server-side=false"
    return {
        "prepare": prepare,
        "canary": [
            f"{kubectl} patch daemonset {name} --patch {shlex.quote(patch)}",
            f"{install} --set canary=true",
            f'{kubectl} label node "$NODE" {CANARY_LABEL}=true',
        ],
        "install": [f"{install} {replacing}", follow],
        "apply": [
            f"{helm} template {_CHART} | {kubectl} apply --server-side --force-conflicts -f -",
            f"{kubectl} wait job -l {_JOB} --for=condition=Complete --timeout=10m",
            follow,
        ],
        "after_apply": [f"{kubectl} delete job,serviceaccount,role,rolebinding -l {_JOB}"],
        # If the rollback stops, uninstalling a canary would leave its nodes without a daemon.
        "back": [f"{rollback} && {uninstall}"],
    }
