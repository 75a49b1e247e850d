"""What the image puts on a node, and the commands that reach into the cluster."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ipamd.lab.spec import PEER_ADDRESS
from tests.kubernetes.workloads import ON_THE_CLUSTER, in_daemons_pod
from tests.thorough import thorough

pytestmark = ON_THE_CLUSTER

# A root that holds the plugins and the daemon's socket, and nothing else.
_IN_A_BARE_ROOT = """
mount -t tmpfs tmpfs /mnt && mkdir -p /mnt/opt/cni/bin /mnt/var/run/aws-node &&
mount --bind /opt/cni/bin /mnt/opt/cni/bin && mount --bind /run/aws-node /mnt/var/run/aws-node &&
exec chroot /mnt "/opt/cni/bin/$0"
"""


def call(cluster, plugin, **variables):
    config = json.dumps({"cniVersion": "1.0.0", "name": "aws-cni", "type": plugin})
    command = ["unshare", "--mount", "sh", "-c", _IN_A_BARE_ROOT, plugin]
    done = cluster.lab.run("node-1", command, input=config, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout or "null")


@pytest.mark.parametrize("plugin", ["aws-cni", "loopback", "portmap", "tuning", "tap"])
def test_each_plugin_runs_on_a_host_with_no_python_and_no_libc(cluster, plugin):
    assert "1.0.0" in call(cluster, plugin, CNI_COMMAND="VERSION")["supportedVersions"]


def test_the_host_has_the_runtime_that_was_assembled_when_the_image_was_built(cluster):
    listing = "find . -type f | LC_ALL=C sort | xargs sha256sum"
    in_image = in_daemons_pod(
        cluster, "node-1", "sh", "-c", f"cd /usr/lib/cni/aws-cni.prebuilt && {listing}"
    )
    on_host = cluster.lab.run("node-1", ["sh", "-c", f"cd /opt/cni/bin/aws-cni.d && {listing}"])
    assert "libc.so.6" in in_image
    assert on_host.stdout.split() == in_image.split()


def test_the_plugin_wires_a_pod_from_such_a_host(cluster):
    sandbox = {
        "CNI_CONTAINERID": "bare",
        "CNI_IFNAME": "eth0",
        "CNI_NETNS": "/var/run/netns/bare",
        "CNI_PATH": "/opt/cni/bin",
    }
    cluster.lab.run("node-1", ["ip", "netns", "add", "bare"]).check_returncode()
    try:
        [address] = call(cluster, "aws-cni", CNI_COMMAND="ADD", **sandbox)["ips"]
        seen = cluster.lab.connect("node-1/bare", "peer", PEER_ADDRESS, timeout=30)
        assert seen == cluster.lab.nodes["node-1"].address, address
    finally:
        call(cluster, "aws-cni", CNI_COMMAND="DEL", **sandbox)
        cluster.lab.run("node-1", ["ip", "netns", "delete", "bare"])


def test_ipamctl_works_in_the_daemons_pod(cluster, space):
    def run(*command):
        return in_daemons_pod(cluster, "node-1", *command)

    space.deploy("web", node="node-1")
    [pod] = space.ready("web")
    assert "t3.small" in run("ipamctl", "status")
    assert "max-pods" in run("ipamctl", "doctor")
    assert pod.address in run("ipamctl", "trace", f"{space.name}/{pod.name}", str(PEER_ADDRESS))
    run("ipamctl", "bundle")
    assert "settings.json" in run("sh", "-c", "tar tf /tmp/*.tar.gz && rm /tmp/*.tar.gz")


def test_the_log_is_in_kubectl_logs_and_where_eks_looks_for_it(cluster):
    shown = cluster.kubectl("-nkube-system", "logs", "daemonset/aws-node")
    on_host = cluster.lab.path("node-1", "/var/log/aws-routed-eni/ipamd.log").read_text()
    assert "Starting L-IPAMD" in shown
    assert "Starting L-IPAMD" in on_host


def test_lab_kubectl_passes_stdin_and_the_exit_status(cluster, monkeypatch):
    def kubectl(*arguments, **options):
        command = [Path(sys.executable).with_name("ipamctl"), "lab", "kubectl", "--", *arguments]
        return subprocess.run(command, capture_output=True, text=True, **options)

    monkeypatch.setenv("ROUTED_ENI_LAB_DIR", str(cluster.lab.folder))
    note = "{apiVersion: v1, kind: ConfigMap, metadata: {name: note}}"
    made = kubectl("create", "--dry-run=server", "-oname", "-f", "-", input=f"---\n{note}")
    assert made.stdout == "configmap/note\n"
    assert kubectl("get", "configmap/note").returncode == 1


@thorough
def test_the_plugin_works_from_another_host_folder(cluster):
    at_once = "--set=updateStrategy.rollingUpdate.maxUnavailable=2"
    other = "/opt/cni/other"  # each node has its own /opt/cni, and they share the rest of /opt
    folders = f"--set=hostPaths.plugins={other}/bin,hostPaths.configuration={other}/net.d"
    cluster.install(at_once, folders)
    try:
        cluster.wait_for_daemons()
        script = f"echo {{}} | CNI_COMMAND=VERSION {other}/bin/aws-cni; ls {other}/net.d"
        done = cluster.lab.run("node-1", ["sh", "-c", script])
        assert "supportedVersions" in done.stdout, done.stderr
        assert "10-aws.conflist" in done.stdout
    finally:
        cluster.install(at_once)
        cluster.wait_for_daemons()
