"""What the chart keeps of the aws-node that it replaces, and when it refuses to replace it.

`helm template` sees no cluster, so a copy of the chart reads that DaemonSet from a file.
"""

import json
import shutil
import subprocess

import pytest
import yaml

from ipamd.lab.kubernetes import programs
from ipamd.lab.kubernetes.cluster import CHART
from tests.packaging.test_chart import container, rights

LOOKUP = 'lookup "apps/v1" "DaemonSet" .Release.Namespace "aws-node"'
TOKEN = {"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
FOLDER = "/var/run/secrets/amazonaws.com/"


class Refused(Exception):
    pass


@pytest.fixture
def over(tmp_path):
    """Renders the chart where that DaemonSet exists."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    for path in (chart / "templates").iterdir():
        path.write_text(path.read_text().replace(LOOKUP, '.Files.Get "found.json" | fromJson'))

    def render(found, **values):
        (chart / "found.json").write_text(json.dumps(found))
        command = [programs.find("helm"), "template", "routed-eni", chart, "--values=-"]
        done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
        if done.returncode:
            raise Refused(done.stderr)
        return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}

    return render


def old(env=(), others=(), volumes=(), **fields):
    entries = [{"name": name, "value": value} for name, value in dict(env).items()]
    containers = [{"name": "aws-node", "env": entries, **fields}, *others]
    return {"spec": {"template": {"spec": {"containers": containers, "volumes": volumes}}}}


def with_token(**fields):
    return old(
        {"AWS_WEB_IDENTITY_TOKEN_FILE": f"{FOLDER}token"},
        volumes=[{"name": "other", "emptyDir": {}}, {"name": "token", **TOKEN}],
        volumeMounts=[
            {"name": "other", "mountPath": "/var/run/secrets"},
            {"name": "token", "mountPath": FOLDER, "readOnly": True},
        ],
        **fields,
    )


def secret_mounts(rendered):
    """The volumes that are mounted under /var/run/secrets, without their names."""
    pod = rendered["DaemonSet"]["spec"]["template"]["spec"]
    volumes = {each.pop("name"): each for each in pod["volumes"]}
    mounts = container(rendered)["volumeMounts"]
    return [(m["mountPath"], volumes[m["name"]]) for m in mounts if "secrets" in m["mountPath"]]


def test_settings_keep_their_order_so_that_references_expand(over):
    env = {"MY_POD_NAME": "p", "Z": "1", "GONE": "2", "VPC_CNI_VERSION": "v1", "M": "3"}
    found = old(env | {"A": "$(Z)$(M)$(MY_POD_NAME)"})
    entries = container(over(found, env={"Z": "9", "GONE": "", "B": "4"}))["env"]
    assert [each["name"] for each in entries] == ["MY_NODE_NAME", "MY_POD_NAME", *"ZMAB"]
    assert entries[2]["value"] == "9"


def test_env_from_is_kept_with_the_rights_that_its_settings_may_need(over):
    sources = [{"configMapRef": {"name": "cni"}}]
    rendered = over(old(envFrom=sources))
    assert container(rendered)["envFrom"] == sources
    more = rights(rendered) - rights(over(old()))
    cninodes = {f"{verb} cninodes" for verb in ("list", "watch", "patch")}
    assert more == {"patch pods", "list eniconfigs", "watch eniconfigs", *cninodes}


def test_the_web_identity_token_stays_mounted(over):
    assert secret_mounts(over(with_token())) == [(FOLDER, TOKEN)]


@pytest.mark.parametrize(
    "values", [{"inheritEnv": False}, {"env": {"AWS_WEB_IDENTITY_TOKEN_FILE": ""}}]
)
def test_the_token_goes_with_its_setting(over, values):
    assert secret_mounts(over(with_token(), **values)) == []


def test_a_token_that_the_values_mount_takes_its_place(over):
    rendered = over(
        with_token(),
        extraVolumes=[{"name": "token", "emptyDir": {}}],
        extraVolumeMounts=[{"name": "token", "mountPath": FOLDER}],
    )
    assert secret_mounts(rendered) == [(FOLDER, {"emptyDir": {}})]


def test_a_later_upgrade_keeps_all_that_was_inherited(over):
    first = over(with_token(envFrom=[{"secretRef": {"name": "cni"}}]))
    assert over(first["DaemonSet"]) == first


def test_the_rights_to_cninodes_come_only_with_an_inherited_or_given_enable_pod_eni(over):
    def has_rights(found, **values):
        return "cninodes" in str(over(found, **values)["ClusterRole"])

    assert has_rights(old({"ENABLE_POD_ENI": "True"}))
    assert has_rights(old(), env={"ENABLE_POD_ENI": True})
    assert not has_rights(old({"ENABLE_MULTI_NIC": "true"}))
    assert not has_rights(old({"ENABLE_POD_ENI": "true"}), env={"ENABLE_POD_ENI": False})


def test_network_policy_ends_only_when_the_values_say_so(over):
    def agent(enforces):
        arguments = ["--enable-ipv6=false", f"--enable-network-policy={enforces}"]
        return old(others=[{"name": "aws-eks-nodeagent", "args": arguments}])

    with pytest.raises(Refused, match="dropNetworkPolicy=true"):
        over(agent("true"), inheritEnv=False)
    assert over(agent("true"), dropNetworkPolicy=True)
    assert over(agent("true"), networkPolicy=True)
    assert over(agent("false"))


@pytest.mark.parametrize("inherits", [True, False])
def test_replacing_the_policy_agent_chooses_its_dialect_and_its_log_for_good(over, inherits):
    def chosen(found, **values):
        rendered = over(found, networkPolicy=True, inheritEnv=inherits, **values)
        env = {each["name"]: each.get("value") for each in container(rendered)["env"]}
        return env.get("IPAMD_POLICY_DIALECT"), env.get("IPAMD_POLICY_LOG")

    def agent(*flags):
        return old(others=[{"name": "aws-eks-nodeagent", "args": list(flags)}])

    logging = "--enable-network-policy=true", "--enable-policy-event-logs=true"
    assert chosen(agent("--enable-network-policy=false")) == (None, None)
    assert chosen(agent(*logging, "--log-level=info")) == ("eks", "denied")
    ours = over(agent(*logging), networkPolicy=True, inheritEnv=inherits)["DaemonSet"]
    assert chosen(ours) == ("eks", "all")
    assert chosen(ours, env={"IPAMD_POLICY_DIALECT": "kubernetes"}) == ("kubernetes", "all")
