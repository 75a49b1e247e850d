"""`ipamctl preflight`, against a real API server and the lab's EC2 and IAM."""

import base64
import json
import re

import pytest
import yaml

from ipamd.aws import iam
from ipamd.lab.environment import AWS_ADMINISTRATOR
from ipamd.model import CLUSTER_TAG
from tests.kube.administrator import CONFIGS, DEFINITION, DEFINITIONS
from tests.kube.member import kubeconfig
from tests.nodes import eventually
from tests.packaging import upstream
from tests.packaging.test_chart import container, render

pytestmark = pytest.mark.xdist_group("apiserver")

# Other tests leave their Nodes in the API server.
OWN = {"tested-by": "preflight"}
SYSTEM = "/api/v1/namespaces/kube-system"
NO_AWS = {"AWS_EC2_METADATA_DISABLED": "true"}
GOOD = {
    "architecture": "amd64",
    "containerRuntimeVersion": "containerd://1.7.27",
    "kernelVersion": "6.1.141-155.222.amzn2023.x86_64",
    "kubeletVersion": "v1.33.0-eks-802817d",
}


@pytest.fixture
def add(machine):
    """Creates an object in a collection, until the test ends."""
    made = []

    def add(path, name, metadata=(), **fields):
        machine.api.call("POST", path, {"metadata": {"name": name, **dict(metadata)}, **fields})
        made.append(f"{path}/{name}?gracePeriodSeconds=0")

    yield add
    for path in reversed(made):
        machine.api.ask("DELETE", path)


def add_node(add, name, instance="", labels=(), **facts):
    spec, status = {"providerID": f"aws:///us-east-1a/{instance}"}, {"nodeInfo": GOOD | facts}
    add("/api/v1/nodes", name, {"labels": OWN | dict(labels)}, spec=spec, status=status)


def add_pod(add, name, node, **annotations):
    spec = {"nodeName": node, "containers": [{"name": "c", "image": "i"}]}
    add("/api/v1/namespaces/default/pods", name, {"annotations": annotations}, spec=spec)


def install(machine, way="kubectl", **options):
    upstream.install(machine, way, machine.folder / "chart", node_selector=OWN, **options)


def found(result, level):
    return [f"{f['cause']}; {f['remedy']}" for f in result["findings"] if f["level"] == level]


def assert_one_for_each(findings, *patterns):
    assert [sum(bool(re.search(p, each)) for each in findings) for p in patterns] == [1] * len(
        patterns
    ), findings
    assert len(findings) == len(patterns), findings


def test_a_usual_eks_cluster_qualifies_and_is_told_what_its_warm_target_costs(machine, add):
    install(machine, "eks", env={"CLUSTER_NAME": "my prod", "VPC_ID": "vpc-1"})
    labels = {"node.kubernetes.io/instance-type": "m5.4xlarge"}
    for name in ("a", "b"):
        add_node(add, name, f"i-0{name}", labels | {"topology.kubernetes.io/region": "eu-west-1"})
    add_node(add, "fargate", labels={"eks.amazonaws.com/compute-type": "fargate"}, architecture="x")
    for n in range(10):
        add_pod(add, f"web-{n}", "a")
    reader = {"daemonsets": ["get"], "nodes": ["list"], "pods": ["list"]}
    reader |= {"networkpolicies": ["list"], "securitygrouppolicies": ["list"]}
    rules = [{"apiGroups": ["*"], "resources": [kind], "verbs": v} for kind, v in reader.items()]
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    add(f"{rbac}/clusterroles", "reader", rules=rules)
    add(SYSTEM + "/serviceaccounts", "reader")
    subject = {"kind": "ServiceAccount", "name": "reader", "namespace": "kube-system"}
    role = {"kind": "ClusterRole", "name": "reader"}
    add(f"{rbac}/clusterrolebindings", "reader", roleRef=role, subjects=[subject])
    token = machine.api.call("POST", f"{SYSTEM}/serviceaccounts/reader/token", {"spec": {}})[
        "status"
    ]["token"]
    # As with kubectl, the second file gives the user, and the first the cluster with its CA.
    second = json.loads(kubeconfig({"token": token}))
    second["users"][0]["name"] = "reader"
    second["contexts"] = [{"name": "read only", "context": {"cluster": "c", "user": "reader"}}]
    (machine.folder / "more").mkdir()
    (machine.folder / "more/config").write_text(json.dumps(second))
    files = f"{machine.folder}/config:/absent:{machine.folder}/more/config"

    done = machine.ipamctl("preflight", "--context=read only", KUBECONFIG=files, **NO_AWS)
    text = " ".join(done.stdout.split())
    assert done.returncode == 0, done.stdout + done.stderr
    # With 29 addresses on an ENI: two ENIs less 10 pods, and one ENI. By demand, 7 on each node.
    assert "2 nodes keep 77 idle addresses with it, and would keep 14 without it" in text
    assert "skipped iam" in text
    assert "aws eks delete-addon --cluster-name 'my prod' --addon-name vpc-cni --preserve" in text
    assert "--preserve --region eu-west-1" in text
    assert done.stdout.splitlines()[-1] == (
        "  ipamctl rollback --context 'read only' --yes && "
        "helm --kube-context 'read only' -n kube-system uninstall routed-eni --ignore-not-found"
    )

    wrong = machine.ipamctl("preflight", "--context=prod", KUBECONFIG=files)
    assert (wrong.returncode, "name one of 'lab', 'read only'" in wrong.stderr) == (1, True)


def test_each_blocker_is_named_with_its_remedy_and_no_secret_is_shown(machine, add, admin):
    add(
        f"{SYSTEM}/configmaps",
        "cni",
        data={"POD_ENI": "Maybe", "MULTI_NIC": "0", "PREFIX_DELIGATION": "1"},
    )
    add(f"{SYSTEM}/secrets", "tags", data={"json": base64.b64encode(b"hunter2").decode()})
    env = {
        "ENABLE_POD_ENI": None,
        "ADDITIONAL_ENI_TAGS": {"secretKeyRef": {"name": "tags", "key": "json"}},
        "CLUSTER_NAME": {"configMapKeyRef": {"name": "gone", "key": "name"}},
        "MAX_ENI": {"configMapKeyRef": {"name": "absent", "key": "n", "optional": True}},
        "AWS_VPC_ENI_MTU": "1500",
        "POD_MTU": "$(AWS_VPC_ENI_MTU)",
        "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG": "true",
    }
    sources = [{"prefix": "ENABLE_", "configMapRef": {"name": "cni"}}]
    install(machine, "kops", env=env, envFrom=sources, enforces_policy=True)
    admin.config("a", "subnet-1")
    add_node(add, "fine", labels={"k8s.amazonaws.com/eniConfig": "a"})
    add_node(
        add,
        "old",
        containerRuntimeVersion="docker://20.10",
        kernelVersion="4.14.1",
        kubeletVersion="v1.25.1",
    )
    add_pod(add, "db", "old", **{"vpc.amazonaws.com/pod-eni": "[]"})
    group, plural = "policy.networking.k8s.io", "adminnetworkpolicies"
    names = {"kind": "AdminNetworkPolicy", "plural": plural}
    approval = {"annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}}
    spec = DEFINITION["spec"] | {"group": group, "names": names}
    add(DEFINITIONS, f"{plural}.{group}", approval, spec=spec)
    eventually(lambda: machine.api.ask("GET", f"/apis/{group}/v1alpha1/{plural}")[0] == 200)
    add(
        f"/apis/{group}/v1alpha1/{plural}",
        "deny",
        apiVersion=f"{group}/v1alpha1",
        kind=names["kind"],
    )

    result = machine.preflight(**NO_AWS)
    assert_one_for_each(
        found(result, "blocker"),
        "ENABLE_POD_ENI is 'Maybe', from ConfigMap cni; .*true",
        "ADDITIONAL_ENI_TAGS has a wrong value, from Secret tags; .*JSON",
        "ConfigMap gone, which does not exist; create it",
        "old need the ENIConfig default, which does not exist",
        "kubelets are older than 1.26: old",
        "Docker .* old .*containerd",
        "branch ENIs: default/db",
    )
    warnings = " ".join(found(result, "warning"))
    for words in ("mean ENABLE_PREFIX_DELEGATION", "kops manages", "OnDelete", "old (4.14.1)"):
        assert words in warnings
    assert (
        "AdminNetworkPolicy of policy.networking.k8s.io, and routed-eni will enforce deny"
        in warnings
    )
    assert "hunter2" not in json.dumps(result) + machine.values()


def test_the_values_keep_the_pod_as_it_is(machine, add, admin):
    tracked = {"argocd.argoproj.io/tracking-id": "cni:apps/DaemonSet:kube-system/aws-node"}
    admin.config("by-hand", "subnet-1")
    kind = {"apiVersion": "crd.k8s.amazonaws.com/v1alpha1", "kind": "ENIConfig"}
    add(CONFIGS, "zone", {"annotations": tracked}, **kind, spec={"subnet": "subnet-2"})
    conflist = {"plugins": [{"type": "aws-cni"}, {"type": "sbr"}]}
    encoded = base64.b64encode(json.dumps(conflist).encode()).decode()
    add(f"{SYSTEM}/configmaps", "aws-node", binaryData={"10-aws.conflist": encoded})
    env = {"Z": "1", "A": "$(Z)$(MY_POD_NAME)", "MAX_ENI": "", "N": "1e3", "ON": "y"}
    env |= {"CLUSTER_NAME": {"configMapKeyRef": {"name": "cni", "key": "name"}}}
    env |= {"AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG": "true"}
    sources = [{"configMapRef": {"name": "cni", "optional": True}}]
    theirs = upstream.daemonset("helm", env, envFrom=sources, enforces_policy=True)
    pod = theirs["spec"]["template"]["spec"]
    pod["containers"][1]["args"].append("--enable-policy-event-logs=true")
    pod["volumes"][0]["hostPath"]["path"] = "/data/cni"
    pod["volumes"] += [
        {"name": "c", "configMap": {"name": "aws-node"}},
        {"name": "t", "emptyDir": {}},
    ]
    pod["containers"][0]["volumeMounts"] += [
        {"name": "c", "mountPath": "/app/10-aws.conflist", "subPath": "10-aws.conflist"},
        {"name": "t", "mountPath": "/token"},
    ]
    pod["tolerations"] = [{"key": "only", "operator": "Exists"}]
    machine.create(theirs | {"metadata": theirs["metadata"] | {"annotations": tracked}})

    rendered = render(values=(values := machine.values()))
    assert (rendered["ENIConfig"]["spec"], "by-hand" in values) == ({"subnet": "subnet-2"}, False)
    spec, ours = rendered["DaemonSet"]["spec"], container(rendered)
    assert spec["selector"] == theirs["spec"]["selector"]
    assert spec["template"]["spec"]["tolerations"] == pod["tolerations"]
    assert ours["envFrom"] == sources
    settings = {each["name"]: each.get("valueFrom", each.get("value", "")) for each in ours["env"]}
    assert {name: settings[name] for name in env} == env
    assert list(settings).index("Z") < list(settings).index("A")
    assert settings["IPAMD_NETWORK_POLICY"] == "true"
    assert (settings["IPAMD_POLICY_DIALECT"], settings["IPAMD_POLICY_LOG"]) == ("eks", "all")
    assert settings["HOST_CNI_BIN_PATH"] == "/host/data/cni"
    assert json.loads(settings["IPAMD_CHAINED_PLUGINS"]) == [{"type": "sbr"}]
    assert {"name": "t", "mountPath": "/token"} in ours["volumeMounts"]


def test_with_credentials_it_finds_the_node_whose_tags_the_policy_refuses(machine, add, launch):
    install(machine, env={"CLUSTER_NAME": "prod"})
    tagged, untagged = launch(start=False), launch(start=False)
    tags = [{"Key": CLUSTER_TAG, "Value": "prod"}]
    resources = [tagged.instance_id, tagged.primary_eni, untagged.instance_id]
    machine.lab.ec2("CreateTags", Resources=resources, Tags=tags)
    add_node(add, "tagged", tagged.instance_id)
    add_node(add, "untagged", untagged.instance_id)
    machine.lab.set_policy(iam.policy("prod", tagged.enis()[0]["VpcId"]))

    result = machine.preflight(**AWS_ADMINISTRATOR)
    assert_one_for_each(
        found(result, "blocker"),
        "^on untagged, .* ec2:AssignPrivateIpAddresses.* for the primary ENI",
    )
    assert_one_for_each(found(result, "warning"), f"missing on {untagged.primary_eni};")

    machine.lab.ec2("CreateTags", Resources=[untagged.primary_eni], Tags=tags)
    assert machine.preflight(**AWS_ADMINISTRATOR)["findings"] == []


def test_a_cluster_without_aws_node_is_a_new_install(machine):
    assert yaml.safe_load(machine.values()) == {}
    assert list(machine.preflight(**NO_AWS)["commands"]) == ["prepare", "install", "back"]
    done = machine.ipamctl("preflight", "--kubeconfig=/absent")
    assert (done.returncode, "no kubeconfig at /absent" in done.stderr) == (1, True)
