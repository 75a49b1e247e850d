"""What `ipamctl rollback` does to the cluster's objects.

No pod runs here. tests/kubernetes/test_replacement.py covers the nodes.
"""

import json
import shlex

import pytest

from ipamd.kube import CANARY_LABEL, daemonsets
from ipamd.lab.kubernetes.cluster import CHART
from tests.packaging import upstream

pytestmark = pytest.mark.xdist_group("apiserver")

REVISIONS = "/apis/apps/v1/namespaces/kube-system/controllerrevisions"


def test_it_undoes_the_patch_and_the_label_of_a_canary_that_was_never_installed(machine, request):
    upstream.install(machine, "kubectl", machine.folder)
    before = machine.daemonset()
    patch = daemonsets.making_room_for_canary(before)
    machine.api.call("PATCH", daemonsets.path("kube-system", "aws-node"), patch)
    node = {"metadata": {"name": "labelled", "labels": {CANARY_LABEL: "true"}}}
    machine.api.call("POST", "/api/v1/nodes", node)
    request.addfinalizer(lambda: machine.api.ask("DELETE", "/api/v1/nodes/labelled"))

    done = machine.ipamctl("rollback", "--yes")
    assert (done.returncode, "no node is cleaned" in done.stderr) == (0, True), done.stderr
    assert machine.daemonset()["spec"] == before["spec"]
    assert "labels" not in machine.api.call("GET", "/api/v1/nodes/labelled")["metadata"]


def test_it_needs_the_other_plugins_rights_and_its_last_command_names_the_cluster(machine, request):
    upstream.install(machine, "kubectl", machine.folder)
    before = machine.daemonset()
    # As the DaemonSet's controller records it.
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "aws-node"}
    metadata = {"name": "first", "ownerReferences": [owner | {"uid": before["metadata"]["uid"]}]}
    data = {"spec": {"template": before["spec"]["template"]}}
    machine.api.call("POST", REVISIONS, {"metadata": metadata, "revision": 1, "data": data})
    request.addfinalizer(lambda: machine.api.ask("DELETE", f"{REVISIONS}/first"))
    replacing = ("--take-ownership", "--force-replace", "--server-side=false")
    machine.helm("upgrade", "--install", "routed-eni", CHART, "--skip-crds", *replacing)

    machine.kubectl("delete", "clusterrolebinding", "aws-node")
    refused = machine.ipamctl("rollback", "--yes")
    assert (refused.returncode, "ClusterRoleBinding" in refused.stderr) == (1, True)
    assert daemonsets.is_ours(machine.daemonset()["spec"]["template"])

    binding = ("--clusterrole=aws-node", "--serviceaccount=kube-system:aws-node")
    machine.kubectl("create", "clusterrolebinding", "aws-node", *binding)
    config = machine.folder / "my $config"
    config.write_text((machine.folder / "config").read_text())
    done = machine.ipamctl("rollback", "--yes", "-ojson", f"--kubeconfig={config}", "--context=lab")
    assert done.returncode == 0, done.stderr
    program, *arguments = shlex.split(json.loads(done.stdout)["last_step"])
    assert (program, str(config) in arguments, "lab" in arguments) == ("helm", True, True)
    machine.helm(*arguments)
    assert machine.daemonset()["spec"]["template"] == before["spec"]["template"]
