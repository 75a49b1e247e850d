"""`helm template | kubectl apply` over each kind of install, as the API server merges it.

tests/kubernetes/test_replacement.py does the same while pods run.
"""

import json
import sys

import pytest
import yaml

from ipamd.lab.kubernetes.cluster import CHART
from tests.kube.apiserver import PORT
from tests.packaging import upstream

pytestmark = pytest.mark.xdist_group("apiserver")

SERVER_SIDE = ("--server-side", "--force-conflicts")


def apply(machine, values, *options):
    """Returns the objects, by kind."""
    text = machine.helm("template", "routed-eni", CHART, "--values=-", input=json.dumps(values))
    machine.kubectl("apply", *options, "-f-", input=text)
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def run_job(machine, job):
    """As the kubelet would, with the rights that the chart gives it."""
    pod = job["spec"]["template"]["spec"]
    token = machine.kubectl("-nkube-system", "create", "token", pod["serviceAccountName"])
    folder = machine.lab.path(machine.api.host, "/run/secrets/kubernetes.io/serviceaccount")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "token").write_text(token)
    (folder / "ca.crt").write_text(machine.api.authority.pem)
    _, *arguments = pod["containers"][0]["command"]
    machine.succeed(sys.executable, *arguments, CLUSTER_ENDPOINT=f"127.0.0.1:{PORT}")


def only_container(machine):
    pod = machine.daemonset()["spec"]["template"]["spec"]
    [container] = pod.get("initContainers", []) + pod["containers"]
    assert not container.keys() & {"command", "args"}
    assert container["livenessProbe"]["httpGet"]["path"] == "/livez"
    assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
    assert "bpf" not in json.dumps(pod)
    return container


@pytest.mark.parametrize(
    ("way", "how"), [("helm", ()), ("eks", SERVER_SIDE), ("kubectl", SERVER_SIDE)]
)
def test_later_applies_change_nothing_but_what_the_values_change(machine, way, how, tmp_path):
    upstream.install(machine, way, tmp_path / "chart")
    values = yaml.safe_load(machine.values())
    run_job(machine, apply(machine, values, *how)["Job"])
    assert {"name": "WARM_ENI_TARGET", "value": "1"} in only_container(machine)["env"]
    account = machine.api.call("GET", "/api/v1/namespaces/kube-system/serviceaccounts/aws-node")
    assert account["metadata"]["annotations"].items() >= upstream.ROLE.items()
    shared = machine.api.call("GET", "/api/v1/namespaces/kube-system/configmaps/amazon-vpc-cni")
    assert shared["data"].items() >= {
        ("enable-windows-ipam", "true"),
        ("branch-eni-cooldown", "90"),
    }

    settled = machine.daemonset()["spec"]
    apply(machine, values, *how)
    assert machine.daemonset()["spec"] == settled, "each sync would restart the pods"

    del values["env"]["WARM_ENI_TARGET"]
    assert "Job" not in apply(machine, values | {"takeOver": False}, *how)
    container = only_container(machine)
    assert "WARM_ENI_TARGET" not in json.dumps(container)
    assert "startupProbe" not in container
    assert yaml.safe_load(machine.values())["env"] == values["env"]


def test_the_manifest_goes_over_one_that_kubectl_applied(machine, tmp_path):
    upstream.install(machine, "kubectl", tmp_path)
    machine.kubectl("apply", "-f", CHART.with_name("routed-eni.yaml"), "-lk8s-app=aws-node")
    only_container(machine)


def test_helm_uninstall_leaves_the_rights_of_pods_that_still_run(machine, tmp_path):
    upstream.install(machine, "helm", tmp_path / "chart")
    replacing = ("--take-ownership", "--force-replace", "--server-side=false")
    for options in (replacing, ()):
        machine.helm("upgrade", "--install", "routed-eni", CHART, "--skip-crds", *options)
    machine.helm("uninstall", "routed-eni")
    only_container(machine)
    daemon = "--as=system:serviceaccount:kube-system:aws-node"
    assert machine.kubectl("auth", "can-i", "patch", "nodes", "--subresource=status", daemon)


def test_a_canary_cannot_replace_the_release_that_serves_the_cluster(machine, tmp_path):
    upstream.install(machine, "helm", tmp_path / "chart")
    canary = ("upgrade", "--install", "--skip-crds", "--set=canary=true")
    with pytest.raises(AssertionError, match="aws-vpc-cni holds the DaemonSet aws-node"):
        machine.helm(*canary, upstream.RELEASE, CHART)
    for _ in range(2):
        machine.helm(*canary, "routed-eni", CHART)
    assert machine.daemonset()


def test_the_chart_refuses_to_put_a_second_daemon_on_the_nodes(machine, tmp_path):
    upstream.install(machine, "kubectl", tmp_path)
    with pytest.raises(AssertionError, match="aws-node already serves these nodes"):
        machine.helm("install", "routed-eni", CHART, "--skip-crds", "--set=fullnameOverride=cni")
