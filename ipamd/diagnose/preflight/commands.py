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


def of(found: Installation, target: Target) -> dict[str, list[str]]:
    """By purpose, in the order in which they are run."""

    def program(name: str, context_option: str = "--context") -> str:
        options = {"--kubeconfig": target.kubeconfig, context_option: target.context}
        if "ipamctl" not in name or target.namespace != "kube-system":
            options["-n"] = target.namespace
        return " ".join([name, *(f"{k} {shlex.quote(v)}" for k, v in options.items() if v)])

    kubectl, helm = program("kubectl"), program("helm", "--kube-context")
    daemonset = found.daemonset
    name = daemonset["metadata"]["name"] if daemonset else "aws-node"
    install = f"{helm} upgrade --install {_CHART}"
    follow = f"{kubectl} rollout status daemonset/{name}"
    prepare = [f"{program('ipamctl preflight')} --values >{_VALUES}"]
    rollback = f"{program('ipamctl rollback')} --yes"
    uninstall = f"{helm} uninstall routed-eni --ignore-not-found"
    if not daemonset or found.is_ours:
        back = rollback if daemonset else uninstall
        return {"prepare": prepare, "install": [install, follow], "back": [back]}
    if "eks" in managers.of_spec(found):
        known = found.settings.cluster_name
        addon = f"--cluster-name {shlex.quote(known) if known else '$CLUSTER'} --addon-name vpc-cni"
        prepare.append(f"aws eks delete-addon {addon} --preserve")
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
        "back": [rollback, uninstall],
    }
