"""A values file for amazon-vpc-cni-k8s's chart: each key has an effect or a note, and no harm."""

import base64
import json

import pytest
import yaml

from ipamd import __version__, config
from tests.packaging import upstream
from tests.packaging.test_chart import container, helm_template, render, rights

CONFLIST = {
    "cniVersion": "0.4.0",
    "name": "aws-cni",
    "plugins": [
        {"type": "aws-cni", "vethPrefix": "__VETHPREFIX__", "mtu": "1500"},
        {"type": "egress-cni", "nodeIP": "__NODEIP__"},
        {"type": "portmap", "capabilities": {"portMappings": True}},
        {"type": "bandwidth", "capabilities": {"bandwidth": True}},
        {"type": "tuning", "sysctl": {"net.core.somaxconn": "1024"}},
    ],
}
# For each key that has an effect, a value other than its default.
OTHERS = {
    "nameOverride": "cni",
    "fullnameOverride": "cni",
    "originalMatchLabels": True,
    "image.pullPolicy": "Always",
    "imagePullSecrets": [{"name": "pull"}],
    "env": {"MAX_ENI": 2},
    "extraEnv": [{"name": "MAX_ENI", "value": "2"}],
    "enableNetworkPolicy": "true",
    "enableWindowsIpam": True,
    "enableWindowsPrefixDelegation": "true",
    "warmWindowsPrefixTarget": 2,
    "warmWindowsIPTarget": 0,
    "minimumWindowsIPTarget": "5",
    "branchENICooldown": 30,
    "cniConfig.enabled": False,
    "cniConfig.fileContents": '{"plugins": [{"type": "aws-cni"}]}',
    "eniConfig.create": False,
    "eniConfig.subnets": {"b": {"id": "subnet-2"}},
    "livenessProbe.initialDelaySeconds": 0,
    "readinessProbe.initialDelaySeconds": 3,
    "livenessProbeTimeoutSeconds": 3,
    "readinessProbeTimeoutSeconds": 3,
    "podSecurityContext": {"fsGroup": 5},
    "securityContext.capabilities": {"add": ["SYS_NICE"]},
    "serviceAccount.create": False,
    "serviceAccount.name": "cni",
    "serviceAccount.annotations": {"a": "b"},
    "podMonitor.create": False,
    "podMonitor.labels": {"a": "b"},
    "podMonitor.annotations": {"a": "b"},
    "podMonitor.interval": "1m",
    "podMonitor.scrapeTimeout": "5s",
    "podMonitor.relabelings": [{"action": "labeldrop", "regex": "a"}],
    "resources.requests": {"cpu": "1"},
    "priorityClassName": "high",
    "updateStrategy.type": "OnDelete",
    "updateStrategy.rollingUpdate": {"maxUnavailable": 1},
    "tolerations": [{"key": "a"}],
    "affinity.nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []},
    "nodeSelector": {"a": "b"},
    "podLabels": {"a": "b"},
    "podAnnotations": {"prometheus.io/port": 61678},
    "extraVolumes": [{"name": "a", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "a", "mountPath": "/a"}],
}


def theirs():
    return json.loads(json.dumps(yaml.safe_load(upstream.VALUES.read_text())))


def with_values(**values):
    return render(values=json.dumps(values))


def notes(rendered):
    return rendered["DaemonSet"]["metadata"].get("annotations", {}).pop("routed-eni/notes", "")


def settings(rendered):
    return config.load({e["name"]: e.get("value", "") for e in container(rendered)["env"]})


def test_every_key_changes_what_is_rendered_or_is_named_in_a_note():
    def values():
        return theirs() | {
            "cniConfig": {"enabled": True, "fileContents": json.dumps(CONFLIST)},
            "eniConfig": {"create": True, "region": "r", "subnets": {"a": {"id": "subnet-1"}}},
            "podMonitor": theirs()["podMonitor"] | {"create": True},
        }

    base = with_values(**values())
    said = notes(base)
    for key, value in values().items():
        is_section = isinstance(value, dict) and key not in OTHERS
        for path in [f"{key}.{inner}" for inner in value] if is_section else [key]:
            if path not in OTHERS:
                assert path in said or value[path.partition(".")[2]] is None
                continue
            changed = values()
            (changed[key] if is_section else changed)[path.rpartition(".")[2]] = OTHERS[path]
            rendered = with_values(**changed)
            notes(rendered)
            assert rendered != base, path


def test_their_defaults_cost_us_no_capability_probe_or_image():
    rendered = render(f"--values={upstream.VALUES}")
    ours, plain = container(rendered), container(render())
    assert ours["image"] == f"localhost/routed-eni:{__version__}"
    assert ours["securityContext"] == plain["securityContext"]
    assert upstream.PROBE not in json.dumps(rendered["DaemonSet"]["spec"])
    assert rights(rendered) == rights(render())
    assert rendered["ServiceAccount"]["metadata"]["name"] == "aws-node"
    assert rendered["DaemonSet"]["spec"]["selector"]["matchLabels"] == {
        "app.kubernetes.io/name": "aws-node",
        "app.kubernetes.io/instance": "routed-eni",
    }
    assert rendered["ConfigMap"]["data"] == {
        "enable-network-policy-controller": "false",
        "enable-windows-ipam": "false",
        "enable-windows-prefix-delegation": "false",
        "warm-prefix-target": "0",
        "warm-ip-target": "1",
        "minimum-ip-target": "3",
        "branch-eni-cooldown": "60",
    }
    assert not config.misspelt({each["name"]: "" for each in ours["env"]})


def test_our_own_defaults_need_no_note_and_leave_the_controllers_configmap_alone():
    rendered = render()
    assert (notes(rendered), "ConfigMap" in rendered) == ("", False)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ({"tag": "v1.19.0-eksbuild.1", "override": "mirror/amazon-k8s-cni:v1"}, f":{__version__}"),
        ({"tag": "v1.2.3"}, ":v1.2.3"),
        ({"tag": "a", "digest": "sha256:" + "0" * 64}, "@sha256:" + "0" * 64),
    ],
)
def test_the_image_is_ours_by_tag_or_digest(image, name):
    assert container(with_values(image=image))["image"] == f"localhost/routed-eni{name}"


def test_no_security_context_takes_away_root_or_a_capability():
    given = {"privileged": True, "runAsUser": 7, "capabilities": {"drop": ["ALL", "cap_net_raw"]}}
    rendered = with_values(securityContext=given, podSecurityContext={"runAsNonRoot": True})
    context = container(rendered)["securityContext"]
    assert context["capabilities"] == {
        "add": ["NET_ADMIN", "NET_RAW", "SYS_ADMIN"],
        "drop": ["ALL"],
    }
    assert (context["runAsUser"], context["runAsNonRoot"]) == (0, False)
    assert "allowPrivilegeEscalation" not in context
    assert "securityContext" in notes(rendered)


@pytest.mark.parametrize(
    ("resources", "limit"),
    [
        ({"limits": {"memory": "100M"}, "requests": {"memory": "50Mi"}}, "256Mi"),
        ({"requests": {"memory": "0.5Gi"}}, "0.5Gi"),
        ({"limits": {"memory": "200Mi"}}, "200Mi"),
    ],
)
def test_a_memory_limit_holds_the_request_and_the_daemon(resources, limit):
    assert container(with_values(resources=resources))["resources"]["limits"]["memory"] == limit


def test_their_volumes_do_not_collide_with_ours():
    rendered = with_values(
        extraVolumes=[{"name": "scratch", "emptyDir": {}}, {"name": "t", "emptyDir": {}}],
        extraVolumeMounts=[
            {"name": "scratch", "mountPath": "/s"},
            {"name": "t", "mountPath": "/tmp/"},
        ],
    )
    names = [each["name"] for each in rendered["DaemonSet"]["spec"]["template"]["spec"]["volumes"]]
    mounts = {each["mountPath"]: each["name"] for each in container(rendered)["volumeMounts"]}
    assert len(names) == len(set(names))
    assert (mounts["/s"], mounts["/tmp"], "/tmp/" in mounts) == (
        "scratch",
        "routed-eni-scratch",
        False,
    )
    assert "extraVolumeMounts: t" in notes(rendered)


@pytest.mark.parametrize("encode", [bytes, base64.encodebytes, lambda text: b"\xef\xbb\xbf" + text])
def test_a_network_configuration_becomes_settings(encode):
    text = encode(json.dumps(CONFLIST, indent=2).replace("\n", "\r\n").encode()).decode()
    found = settings(with_values(cniConfig={"enabled": True, "fileContents": text}))
    assert (found.pod_mtu, found.veth_prefix, found.bandwidth) == (1500, "eni", True)
    assert list(found.chained_plugins) == CONFLIST["plugins"][-1:]


@pytest.mark.parametrize(
    ("values", "enforces"),
    [({}, True), ({"nodeAgent": {"enabled": False}}, False), ({"dropNetworkPolicy": True}, False)],
)
def test_policies_are_enforced_where_their_agent_would(values, enforces):
    found = settings(with_values(enableNetworkPolicy="true", **values))
    assert (found.network_policy, found.policy_dialect == "eks") == (enforces, enforces)


@pytest.mark.parametrize(("level", "logged"), [("debug", "all"), ("info", "denied")])
def test_their_agents_log_flag_chooses_the_flows_that_are_logged(level, logged):
    agent = {"enablePolicyEventLogs": "true", "logLevel": level}
    assert settings(with_values(enableNetworkPolicy="true", nodeAgent=agent)).policy_log == logged


def test_each_subnet_gets_an_eniconfig():
    subnets = {
        "us-east-1a": {"id": "subnet-1", "securityGroups": ["sg-1"]},
        "b": {"id": "subnet-2"},
    }
    done = helm_template(values=json.dumps({"eniConfig": {"create": True, "subnets": subnets}}))
    made = [
        each for each in yaml.safe_load_all(done.stdout) if each and each["kind"] == "ENIConfig"
    ]
    assert {each["metadata"]["name"]: each["spec"] for each in made} == {
        "us-east-1a": {"subnet": "subnet-1", "securityGroups": ["sg-1"]},
        "b": {"subnet": "subnet-2"},
    }


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("orignalMatchLabels: true", "orignalMatchLabels"),
        ("init: {imgae: {}}", "imgae"),
        ("nodeAgent: {image: {tga: v1}}", "tga"),
        ("livenessProbe: {intialDelaySeconds: 1}", "intialDelaySeconds"),
        ("eniConfig: {subnets: {a: {id: subnet-1, securityGroup: []}}}", "securityGroup"),
        ("eniConfig: {create: true}", "eniConfig.subnets"),
        ("enableNetworkPolicy: ture", "enableNetworkPolicy"),
        ("cniConfig: {enabled: true, fileContents: '{broken'}", "cniConfig.fileContents"),
    ],
)
def test_a_misspelt_key_or_a_wrong_value_is_still_refused_by_name(values, named):
    done = helm_template(values=values)
    assert (done.returncode, named in done.stderr) == (1, True)
