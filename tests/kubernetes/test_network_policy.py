"""NetworkPolicy on real Kubernetes, turned on by the chart's value, with pods of both families."""

import itertools
import re
import time

import pytest
import yaml

from ipamd.datapath.policy.presence import POLICY_TABLE
from tests.kubernetes.matrix import FAMILIES, HOST_PORT, PODS, SERVICES, Matrix, manifest
from tests.kubernetes.scenarios import ALL, IN_Y, LETTERS, ONLY_EGRESS, SCENARIOS, A, B
from tests.kubernetes.test_dual_stack import AT_ONCE
from tests.kubernetes.workloads import ON_THE_CLUSTER, in_daemons_pod, is_ready
from tests.nodes import eventually

pytestmark = ON_THE_CLUSTER

_SERIALS = itertools.count()


@pytest.fixture(scope="module")
def matrix(running_cluster):
    cluster, made = running_cluster, Matrix(running_cluster)
    try:
        cluster.install(*AT_ONCE, "--set=networkPolicy=true", env={"ENABLE_IPv6": "true"})
        cluster.wait_for_daemons()
        made.start()
        made.connect()
        holds(made, "*: ... ... ...")
        yield made
        assert not any("Traceback" in cluster.daemon_log(node) for node in cluster.lab.nodes)
    finally:
        made.remove()
        cluster.install(*AT_ONCE)
        cluster.wait_for_daemons()
    assert tables(cluster) == ""


def tables(cluster):
    listing = ["nft", "list", "table", "inet", POLICY_TABLE]
    return "".join(cluster.lab.run(node, listing).stdout for node in cluster.lab.nodes)


def enforce(matrix, *policies):
    """Returns once the kernels have these policies, and no others."""
    documents = []
    for text in policies:
        text = re.sub(r"<(\w\w)([46])>", lambda m: matrix.addresses[m[1]][int(m[2])], text)
        namespace, _, spec = text.partition(":")
        documents.append(
            {
                "apiVersion": "networking.k8s.io/v1",
                "kind": "NetworkPolicy",
                "metadata": {
                    "namespace": namespace,
                    "name": f"p{next(_SERIALS)}",
                    "labels": {"matrix": "policy"},
                },
                "spec": yaml.safe_load(f"{{{spec}}}"),
            }
        )
    matrix.cluster.kubectl("delete", "netpol", "-A", "-lmatrix", "--wait=false")
    matrix.create(*documents)
    names = {"{namespace}/{name}".format(**each["metadata"]) for each in documents}
    eventually(lambda: set(re.findall(r'comment "(.*)"', tables(matrix.cluster))) == names)
    return sorted(names)


def holds(matrix, table):
    rows = dict(row.split(":") for row in table.split("|"))
    cells = {name: row.replace(" ", "") for names, row in rows.items() for name in names.split()}
    expected = {
        (client, server, service, family)
        for client in PODS
        for server, cell in zip(PODS, cells.get(client, cells["*"]), strict=True)
        for service, family in itertools.product(SERVICES, FAMILIES)
        if client != server and (cell in (".", str(family)) or service in LETTERS.get(cell, ()))
    }
    deadline = time.monotonic() + 30
    while (found := matrix.probe()) != expected and time.monotonic() < deadline:
        pass
    assert (sorted(found - expected), sorted(expected - found)) == ([], [])


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_matrix_is_as_the_documentation_says(matrix, name):
    enforce(matrix, *SCENARIOS[name].policies)
    holds(matrix, SCENARIOS[name].table)


def test_the_matrix_follows_the_labels_of_pods_and_namespaces(matrix):
    kubectl = matrix.cluster.kubectl
    peer = "namespaceSelector: {matchLabels: {team: one}}, podSelector: {matchLabels: {pod: b}}"
    enforce(
        matrix, f"x: podSelector: {{matchLabels: {{tier: back}}}}, ingress: [from: [{{{peer}}}]]"
    )
    holds(matrix, "xb yb: ... ... ... | *: #.. ... ...")
    try:
        kubectl("label", "namespace", "z", "team=one")
        kubectl("label", "-ny", "pod", "b", "--overwrite", "pod=other")
        kubectl("label", "-nx", "pod", "c", "tier=back")
        holds(matrix, "xb zb: ... ... ... | *: #.# ... ...")
    finally:
        kubectl("label", "namespace", "z", "team-")
        kubectl("label", "-ny", "pod", "b", "--overwrite", "pod=b")
        kubectl("label", "-nx", "pod", "c", "tier-")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_service_is_judged_by_its_endpoint_and_a_pod_reaches_itself_through_one(matrix, family):
    name = f"v{family}"
    spec = {
        "selector": {"pod": "a"},
        "ipFamilies": [f"IP{name}"],
        "ports": [{"port": 99, "targetPort": 80}],
    }
    metadata = {"namespace": "x", "name": name, "labels": {"matrix": "service"}}
    matrix.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    service = matrix.cluster.kubectl("get", "-nx", "service", name, "-ojsonpath={.spec.clusterIP}")
    block = f"ipBlock: {{cidr: '{service}/{32 if family == 4 else 128}'}}"
    [_, _, _, denying] = enforce(
        matrix,
        f"x: {A}, policyTypes: [Ingress, Egress], ingress: [from: [{B}, {IN_Y}]]",
        f"x: {B}, {ONLY_EGRESS}, egress: [{{to: [{A}], ports: [port: 80]}}]",
        f"y: {A}, {ONLY_EGRESS}, egress: [ports: [port: 99]]",
        f"z: {ALL}, {ONLY_EGRESS}, egress: [to: [{block}]]",
    )
    eventually(lambda: matrix.callers(service, 99) == {"xa", "xb", "yb", "yc"}, 60)
    trace = ["ipamctl", "trace", "z/a", matrix.addresses["xa"][family], "80"]
    said = in_daemons_pod(matrix.cluster, matrix.nodes["za"], "sh", "-c", '"$@"; true', "-", *trace)
    assert f"egress from z/a is denied: it is isolated by {denying}," in " ".join(said.split())
    # The block lets z/a out, and x/a's own policy then denies it.
    flows = ["ipamctl", "flows", "z/a", "--node", matrix.nodes["xa"]]
    denial = f"x/a ({matrix.addresses['xa'][family]}) 80/TCP ingress, tier network-policy"

    def is_logged():
        matrix.callers(service, 99)  # earlier probes may have used up the log's rate
        return denial in " ".join(matrix.cluster.lab.run("control-plane", flows).stdout.split())

    eventually(is_logged, 60)


def test_a_host_port_is_no_way_round_a_policy(matrix):
    node = matrix.cluster.lab.nodes[matrix.nodes["xa"]]
    enforce(matrix, f"x: {A}, ingress: [from: [{IN_Y}]]")
    eventually(lambda: matrix.callers(str(node.address), HOST_PORT) == {"xa", "ya", "yb", "yc"})


def test_a_new_pods_first_act_is_judged_and_the_kubelet_still_reaches_it(matrix):
    enforce(
        matrix,
        f"x: {ALL}, policyTypes: [Ingress, Egress], egress: [to: [{A}]]",
        f"x: {A}, ingress: [from: [{B}]]",
    )
    # One second is too short for TCP to send its first packet again.
    allowed, denied = (
        f"nc -w 1 {matrix.addresses[pod][4]} 8000 -e true 2>/dev/null" for pod in ("xa", "ya")
    )
    script = f"{denied} && echo open & {allowed} && echo reached; wait; exec httpd -f -p 8000"
    labels = {"matrix": "new", "pod": "b"}
    pod = manifest("x", "new", matrix.nodes["xa"], labels, ["sh", "-c", script])
    pod["spec"]["containers"][0]["readinessProbe"] = {
        "tcpSocket": {"port": 8000},
        "periodSeconds": 1,
    }
    matrix.create(pod)
    cluster = matrix.cluster
    cluster.wait("it is ready", lambda: is_ready(cluster.items("pods", "-nx", "-lmatrix=new")[0]))
    assert cluster.kubectl("logs", "-nx", "new").split() == ["reached"]
    assert cluster.items("events", "-nx", "--field-selector=reason=FailedCreatePodSandBox") == []
