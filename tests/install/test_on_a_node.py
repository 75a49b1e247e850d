"""The installed plugin on a lab node: upgrades, and unusual ways to start it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nodes import PLUGIN, Sandbox, eventually

ROOT = Path(__file__).parents[2]
LAST_RELEASE = "1dd0728"
OLD_INSTALL = """
import os, sys
sys.path.insert(0, sys.argv[1])
from ipamd import config
from ipamd.server import install
install.plugins(config.load(os.environ))
"""


@pytest.fixture
def install_last_release(tmp_path):
    """Runs that release's own installer on a node."""
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE, "cni", "ipamd"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)

    def install(node):
        done = node.run(sys.executable, "-c", OLD_INSTALL, str(tmp_path))
        assert done.returncode == 0, done.stderr

    return install


def runtimes(node):
    return set(node.path("/opt/cni/bin/aws-cni.d").iterdir())


def serves_with_only(node, runtime, pod):
    for other in runtimes(node) - {runtime}:
        node.sh(f"rm -r /opt/cni/bin/aws-cni.d/{other.name}")
    assert "1.0.0" in node.sh("CNI_COMMAND=VERSION /opt/cni/bin/loopback </dev/null")
    address = node.add(pod, host_ports=[(8080, 80)])[pod]
    via = (node.address, 8080)
    return node.lab.connect("internet", f"{node.name}/{pod}", address, port=80, via=via)


def test_an_upgrade_from_the_last_release_moves_every_plugin_to_the_new_runtime(
    launch, install_last_release
):
    node = launch(start=False)
    install_last_release(node)
    [old] = runtimes(node)
    waiting = Sandbox(node).begin("ADD")  # the old plugin, which retries until a daemon answers
    eventually(lambda: "aws-cni" in node.sh("cat /proc/[0-9]*/comm 2>/dev/null || true"))
    node.start()
    assert waiting.answer().address
    [new] = runtimes(node) - {old}
    assert old.exists()
    assert serves_with_only(node, new, "web")


def test_the_last_release_can_install_its_plugins_over_ours_again(launch, install_last_release):
    node = launch()
    [new] = runtimes(node)
    node.stop()  # a running daemon would put its own files back
    install_last_release(node)
    node.sh(f"rm -r /opt/cni/bin/aws-cni.d/{new.name}")
    for plugin in ("aws-cni", "loopback", "portmap"):
        assert "1.0.0" in node.sh(f"CNI_COMMAND=VERSION /opt/cni/bin/{plugin} </dev/null")


def test_the_plugin_is_a_zipapp_that_an_ordinary_python_runs(launch):
    node = launch()
    sandbox = Sandbox(node)
    variables = " ".join(f"{name}='{value}'" for name, value in sandbox.env.items())
    config = json.dumps({"cniVersion": "1.0.0", "name": "aws-cni", "type": "aws-cni"})
    result = node.sh(f"echo '{config}' | CNI_COMMAND=ADD {variables} python -IS {PLUGIN}")
    assert node.reachable(sandbox.name, json.loads(result)["ips"][0]["address"].partition("/")[0])


def test_a_closed_stdin_counts_as_empty(launch):
    answer = launch().sh(f"CNI_COMMAND=STATUS {PLUGIN} <&- || true")
    assert json.loads(answer)["msg"] == "stdin is empty"


def test_a_pod_with_a_host_port_starts_under_the_rules_of_cri_o_and_multus_3(launch):
    node = launch()
    [pod] = node.lab.pod_add(node.name, "web", host_ports=[(8080, 80)])
    assert (pod.result["cniVersion"], pod.result["ips"][0]["version"]) == ("0.4.0", "4")

    # CRI-O now calls CHECK unless that is disabled. portmap's fails for an IPv4-only pod.
    network = json.loads(node.path("/etc/cni/net.d/10-aws.conflist").read_text())
    ports = {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}
    common = {"cniVersion": network["cniVersion"], "name": network["name"]}
    common |= {"prevResult": pod.result, "runtimeConfig": ports}
    env = {"CNI_COMMAND": "CHECK", "CNI_CONTAINERID": pod.container_id, "CNI_IFNAME": "eth0"}
    env |= {"CNI_NETNS": "/run/netns/web", "CNI_PATH": "/opt/cni/bin"}
    failing = [
        entry["type"]
        for entry in network["plugins"]
        if node.run(
            f"/opt/cni/bin/{entry['type']}", input=json.dumps(entry | common), env=env
        ).returncode
    ]
    assert "aws-cni" not in failing
    assert network["disableCheck"] or not failing
