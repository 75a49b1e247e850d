"""What kops does for `amazonvpc`, and our spec and values do in its place."""

import contextlib
import json
import subprocess

import pytest
import yaml

from ipamd.aws import iam
from ipamd.lab.kubernetes import programs
from ipamd.lab.kubernetes.cluster import CHART
from tests.hosts.hosts import findings
from tests.kube.member import kubeconfig
from tests.nodes import eventually

KOPS = CHART.parent / "kops"
NAME = "blue.k8s.local"
# What kops gives kube-proxy with `cni: {}`, unless the spec says otherwise.
RANGE_WITHOUT_PODS = "100.96.0.0/11"


def test_kops_finds_by_its_tags_the_enis_that_are_made_under_our_policy(launch, lab):
    command = [programs.find("helm"), "template", CHART, "--values=-"]
    values = (KOPS / "values.yaml").read_text().replace(": NAME", f": {NAME}")
    values = values.replace('NAME"', f'{NAME}"')
    rendered = yaml.safe_load_all(subprocess.check_output(command, input=values, text=True))
    [daemons] = (each for each in rendered if each and each["kind"] == "DaemonSet")
    env = daemons["spec"]["template"]["spec"]["containers"][0]["env"]
    node = launch(start=False, **{each["name"]: each["value"] for each in env if "value" in each})
    labels = yaml.safe_load((KOPS / "cluster.yaml").read_text())["spec"]["cloudLabels"]
    tags = [{"Key": key, "Value": NAME} for key in labels]
    lab.ec2("CreateTags", Resources=[node.instance_id, node.primary_eni], Tags=tags)
    lab.set_policy(iam.policy(NAME, node.enis()[0]["VpcId"]))
    node.start()
    node.add(*"abcd")
    made = node.enis()[1]["NetworkInterfaceId"]
    for key, value in (("KubernetesCluster", NAME), (f"kubernetes.io/cluster/{NAME}", "owned")):
        query = [{"Name": f"tag:{key}", "Values": [value]}]
        found = lab.ec2("DescribeNetworkInterfaces", Filters=query)["NetworkInterfaces"]
        assert made in [eni["NetworkInterfaceId"] for eni in found]


@contextlib.contextmanager
def kube_proxy(member, cluster_cidr):
    node, api = member.node, member.api
    authority = {"certificate-authority": "/run/secrets/kubernetes.io/serviceaccount/ca.crt"}
    node.path("/run/proxy.conf").write_text(kubeconfig({"token": api.admin_token}, **authority))
    settings = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": "/run/proxy.conf"},
        "hostnameOverride": member.name,
        "clusterCIDR": cluster_cidr,
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0},  # the size of the table is machine-wide
    }
    node.path("/run/proxy.json").write_text(json.dumps(settings))
    command = [str(programs.find("kube-proxy")), "--config=/run/proxy.json"]
    with node.lab.popen(node.name, command) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.mark.xdist_group("apiserver")
def test_with_our_spec_a_services_backend_sees_the_pod_and_without_it_doctor_says_why_not(join):
    member = join()
    node, api = member.node, member.api
    pods = node.add("client", "server")
    addresses = [{"type": "InternalIP", "address": str(node.address)}]
    api.call("PATCH", f"{member.path}/status", {"status": {"addresses": addresses}})
    services = "/api/v1/namespaces/default/services"
    slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
    metadata = {"name": member.name, "labels": {"kubernetes.io/service-name": member.name}}
    service = api.call("POST", services, {"metadata": metadata, "spec": {"ports": [{"port": 80}]}})
    backends = {"addressType": "IPv4", "endpoints": [{"addresses": [str(pods["server"])]}]}
    api.call("POST", slices, {"metadata": metadata, "ports": [{"port": 80}], **backends})

    def seen():
        ends, via = (f"{node.name}/{pod}" for pod in pods), (service["spec"]["clusterIP"], 80)
        return node.lab.connect(*ends, pods["server"], port=80, via=via, timeout=0.5)

    try:
        with kube_proxy(member, RANGE_WITHOUT_PODS):
            eventually(lambda: seen() == node.address, 60)
        [finding] = findings(node, "services")
        assert RANGE_WITHOUT_PODS in finding["cause"]
        spec = yaml.safe_load((KOPS / "cluster.yaml").read_text())["spec"]
        with kube_proxy(member, spec["kubeProxy"]["clusterCIDR"]):
            eventually(lambda: seen() == pods["client"], 60)
        assert findings(node, "services") == []
    finally:
        for path in (services, slices):
            api.call("DELETE", f"{path}/{member.name}")
