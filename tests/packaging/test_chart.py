"""What the chart renders, and what it refuses."""

import hashlib
import subprocess
from pathlib import Path

import pytest
import yaml

from ipamd import config, install
from ipamd.kube import OLDEST
from ipamd.lab.kubernetes import programs
from ipamd.lab.kubernetes.cluster import CHART
from ipamd.policy import kinds


def helm_template(*options, values=""):
    command = [programs.find("helm"), "template", "routed-eni", CHART, "--values=-", *options]
    return subprocess.run(command, input=values, capture_output=True, text=True)


def render(*options, values=""):
    done = helm_template(*options, values=values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def container(rendered):
    [only] = rendered["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    return only


def rights(rendered):
    rules = rendered["ClusterRole"]["rules"]
    return {
        f"{verb} {kind}" for each in rules for verb in each["verbs"] for kind in each["resources"]
    }


def test_settings_typed_as_yaml_reach_the_daemon_as_it_reads_them():
    values = """
    env:
      WARM_IP_TARGET: 0
      ENABLE_PREFIX_DELEGATION: true
      AWS_VPC_CNI_NODE_PORT_SUPPORT: false
      AWS_VPC_K8S_CNI_CONNMARK: 0x1000000
      ADDITIONAL_ENI_TAGS: '{"team": "web"}'
      MAX_ENI:
    """
    entries = container(render(values=values))["env"]
    env = {entry["name"]: entry["value"] for entry in entries if "value" in entry}
    assert env == {
        "WARM_IP_TARGET": "0",
        "ENABLE_PREFIX_DELEGATION": "true",
        "AWS_VPC_CNI_NODE_PORT_SUPPORT": "false",
        "AWS_VPC_K8S_CNI_CONNMARK": "16777216",
        "ADDITIONAL_ENI_TAGS": '{"team": "web"}',
    }
    config.load(env)


@pytest.mark.parametrize(
    ("setting", "more"),
    [
        ("ANNOTATE_POD_IP=false", set()),
        ("ANNOTATE_POD_IP=True", {"patch pods"}),
        ("ANNOTATE_POD_IP= on ", {"patch pods"}),
        ("IPAMD_TAINT_WHEN_FULL=1", {"get nodes", "patch nodes"}),
        ("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=true", {"list eniconfigs", "watch eniconfigs"}),
        (
            "IPAMD_NAMESPACE_POOLS=true",
            {"list eniconfigs", "watch eniconfigs", "list namespaces", "watch namespaces"},
        ),
    ],
)
def test_a_right_comes_only_with_the_setting_that_needs_it(setting, more):
    assert rights(render("--set", f"env.{setting}")) - rights(render()) == more


@pytest.mark.parametrize("value", ["networkPolicy", "env.IPAMD_NETWORK_POLICY"])
def test_one_value_turns_network_policy_on_and_grants_what_it_needs(value):
    rendered = render("--set", f"{value}=true")
    assert {"name": "IPAMD_NETWORK_POLICY", "value": "true"} in container(rendered)["env"]
    assert {"name": "ANNOTATE_POD_IP", "value": "true"} in container(rendered)["env"]
    plurals = ["namespaces", "services", "servicecidrs", "customresourcedefinitions"]
    plurals += [kind.plural for kind in (kinds.NETWORK_POLICY, *kinds.CUSTOM)]
    watching = {f"{verb} {kind}" for verb in ("list", "watch") for kind in plurals}
    [names] = filter(None, (rule.get("resourceNames") for rule in rendered["ClusterRole"]["rules"]))
    assert names == [f"{kind.plural}.{kind.group}" for kind in kinds.CUSTOM]
    assert "IPAMD_POLICY_DIALECT" not in str(container(rendered)["env"])
    assert rights(rendered) - rights(render()) == watching | {"patch pods"}
    unannotated = render("--set", f"{value}=true", "--set", "env.ANNOTATE_POD_IP=false")
    assert rights(unannotated) - rights(render()) == watching


def test_other_host_folders_are_mounted_where_the_daemon_looks_for_them():
    folders = {
        "plugins": "/var/lib/rancher/k3s/data/cni",
        "configuration": "/var/lib/rancher/k3s/agent/etc/cni/net.d",
        "namespaces": "/run/containerd/io.containerd.grpc.v1.cri/netns",
    }
    rendered = render(*(f"--set=hostPaths.{key}={path}/" for key, path in folders.items()))
    volumes = rendered["DaemonSet"]["spec"]["template"]["spec"]["volumes"]
    on_host = {each["name"]: each.get("hostPath", {}).get("path") for each in volumes}
    mounted = {m["mountPath"]: on_host[m["name"]] for m in container(rendered)["volumeMounts"]}
    settings = config.load({e["name"]: e.get("value", "") for e in container(rendered)["env"]})
    assert mounted[settings.bin_folder] == folders["plugins"]
    assert str(install.on_host(Path(settings.bin_folder))) == folders["plugins"]
    assert mounted[settings.conf_folder] == folders["configuration"]
    assert mounted[folders["namespaces"]] == folders["namespaces"]


def test_an_upgrade_that_reuses_the_values_of_the_first_release_renders_the_same():
    newer = "canary takeOver selector nameOverride fullnameOverride hostPaths extraEnvFrom"
    assert render(*(f"--set={key}=null" for key in [*newer.split(), "image.digest"])) == render()


def test_the_daemon_is_not_privileged():
    context = container(render())["securityContext"]
    assert not context.get("privileged")
    assert context["capabilities"]["drop"] == ["ALL"]


@pytest.mark.parametrize(
    ("values", "named"),
    [("imgae: {}", "imgae"), ("env: [A]", "env"), ("image: {pullPolicy: No}", "pullPolicy")],
)
def test_a_wrong_value_is_refused_by_name(values, named):
    done = helm_template(values=values)
    assert done.returncode == 1
    assert named in done.stderr


def test_an_old_kubernetes_is_refused_with_the_oldest_that_works():
    major, minor = OLDEST
    done = helm_template(f"--kube-version={major}.{minor - 1}.9")
    assert done.returncode == 1
    assert f"{major}.{minor}" in done.stderr
    assert render(f"--kube-version=v{major}.{minor}.0-eks-1a2b3c4")


def test_the_kops_channel_names_the_manifest_and_the_oldest_kubernetes():
    channel = CHART.parent / "kops/addon.yaml"
    [addon] = yaml.safe_load(channel.read_text())["spec"]["addons"]
    manifest = (channel.parent / addon["manifest"]).read_bytes()
    assert addon["manifestHash"] == hashlib.sha256(manifest).hexdigest()
    assert addon["kubernetesVersion"] == ">={}.{}.0".format(*OLDEST)
