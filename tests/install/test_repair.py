"""A running daemon puts its installed files right, and waits out a folder that it cannot use."""

import json

import pytest

from cni import grpc
from ipamd.errors import Problem
from tests.ctl.on_node import doctor, named
from tests.nodes import eventually

CONFLIST = "/etc/cni/net.d/10-aws.conflist"
TUNING = {"type": "tuning", "sysctl": {"net.core.somaxconn": "777"}}
# The comparison that needs no event comes after 60 s.
BY_EVENT = 40
DAMAGE = (
    "truncate -s 4096 portmap; : >aws-cni; rm loopback macvlan; chmod -x bandwidth",
    "dd if=/dev/zero of=tuning bs=4096 seek=100 count=1 conv=notrunc status=none",
    "truncate -s 10 aws-cni.d/*/lib/encodings/utf_8.pyc",
    f"truncate -s 100 {CONFLIST}",
    f"mv /opt/cni/bin /opt/cni/gone; rm {CONFLIST}",
    "mv /etc/cni/net.d /etc/cni/gone",
)


def installed(node):
    listing = f"cksum {CONFLIST} /opt/cni/bin/[!a]* /opt/cni/bin/aws-cni"
    runtime = "cat /opt/cni/bin/aws-cni.d/*/lib/encodings/utf_8.pyc | cksum"
    return node.run("sh", "-c", f"{listing}; {runtime}; stat -c %a /opt/cni/bin/*").stdout


def readiness(node):
    """The status and text of /readyz, or None while nothing listens."""
    try:
        return node.get(61678, "/readyz")
    except ConnectionRefusedError:
        return None


def waits_for(node, cause):
    eventually(lambda: cause in str(readiness(node)), BY_EVENT)
    assert (readiness(node)[0], node.get(61678, "/livez")[0]) == (503, 200)
    assert not grpc.is_serving(str(node.path("/run/aws-node/ipamd.sock")))
    assert node.log().count(cause) == 1


def test_every_kind_of_damage_is_put_right_with_the_neighbours_entry(launch):
    node = launch()
    document = json.loads(node.path(CONFLIST).read_text())
    document["plugins"].append(TUNING)
    node.path(f"{CONFLIST}.tmp").write_text(json.dumps(document, indent=2) + "\n")
    node.sh(f"mv {CONFLIST}.tmp {CONFLIST}")
    eventually(node.path("/etc/cni/net.d/.10-aws.conflist.backup").exists)
    assert node.metric("ipamd_repairs_total") == 0
    before = installed(node)
    for damage in DAMAGE[:-1]:
        node.sh(f"cd /opt/cni/bin; {damage}")
        eventually(lambda: installed(node) == before, BY_EVENT, every=0.3)
    address = node.add("web", host_ports=[(8080, 80)])["web"]
    via = (node.address, 8080)
    assert node.lab.connect("internet", f"{node.name}/web", address, port=80, via=via)
    assert (
        node.lab.run(f"{node.name}/web", ["sysctl", "-n", "net.core.somaxconn"]).stdout == "777\n"
    )
    assert node.metric("ipamd_repairs_total", kind="file") >= 9
    node.sh(DAMAGE[-1])
    eventually(node.path(CONFLIST).exists, BY_EVENT)


def test_a_folder_that_is_noexec_full_or_read_only_is_waited_out(launch):
    node = launch(start=False, IPAMD_CHAINED_PLUGINS=json.dumps([TUNING]))
    node.sh("mount -t tmpfs -o size=1m,noexec small /opt/cni/bin")
    node.sh("mount -t tmpfs -o noexec as-on-bottlerocket /etc/cni/net.d")
    node.start(wait=False)
    waits_for(node, "/opt/cni/bin is mounted noexec")
    assert named(doctor(node)["findings"], "the node", "/opt/cni/bin is mounted noexec")
    node.sh("mount -o remount,exec /opt/cni/bin")
    waits_for(node, "a writable folder that has room")
    assert not node.path(CONFLIST).exists()
    eventually(lambda: node.run("find", "/opt/cni/bin", "-type", "f").stdout == "")

    node.sh("mount -o remount,size=200m /opt/cni/bin")
    eventually(lambda: readiness(node)[0] == 200)
    node.add("web")
    assert (
        node.lab.run(f"{node.name}/web", ["sysctl", "-n", "net.core.somaxconn"]).stdout == "777\n"
    )

    # Only the daemon's view of the folder is read-only, so that the damage cannot be too late.
    node.sh("mkdir /run/net.d; mount --bind /etc/cni/net.d /run/net.d")
    node.sh("mount -o remount,bind,ro /etc/cni/net.d; rm /run/net.d/10-aws.conflist")
    waits_for(node, "Read-only file system")
    assert "Read-only" in node.cni("STATUS", {"cniVersion": "1.1.0"}).text
    node.sh("mount -o remount,bind,rw /etc/cni/net.d")
    eventually(lambda: readiness(node)[0] == 200)
    node.add("later")


def test_a_path_that_cannot_be_a_folder_stops_it_at_start(launch):
    with pytest.raises(Problem, match="HOST_CNI_CONFDIR_PATH must be a writable folder"):
        launch(HOST_CNI_CONFDIR_PATH="/proc/version/net.d")


def test_it_stops_when_the_host_deletes_a_folder_that_is_mounted_for_it(launch):
    node = launch(start=False)
    node.sh("mkdir -p /run/host/net.d; mount --bind /run/host/net.d /etc/cni/net.d")
    node.start()
    eventually(lambda: node.run("rm", "-r", "/run/host/net.d").returncode == 0)
    eventually(lambda: not node.lab.daemon_running(node.name), BY_EVENT)
    assert "the host has deleted the folder that is mounted at /etc/cni/net.d" in node.log()


def test_doctor_names_outdated_copies_and_mends_a_power_cut_without_the_daemon(launch):
    node = launch()
    copy = json.loads(node.path(CONFLIST).read_text())
    multus = {"type": "multus", "delegates": [copy]}
    cilium = copy | {"plugins": [*copy["plugins"], {"type": "cilium-cni"}]}
    node.path("/etc/cni/net.d/00-multus.conf").write_text(json.dumps(multus))
    node.path("/etc/cni/net.d/05-cilium.conflist").write_text(json.dumps(cilium))
    node.sh("cp /bin/true /opt/cni/bin/multus; cp /bin/true /opt/cni/bin/cilium-cni")
    node.sh(f"mv {CONFLIST} {CONFLIST}.cilium_bak")
    node.restart(POD_MTU=1500)
    node.kill()
    node.sh(": >/opt/cni/bin/aws-cni; truncate -s 4096 /opt/cni/bin/portmap")
    found = doctor(node, "--fix")
    assert named(found["fixed"], "the node", "/opt/cni/bin/aws-cni")
    assert named(found["fixed"], "the node", "portmap, which does not work")
    left = [finding for finding in found["findings"] if finding["check"] == "plugin"]
    assert [f["remedy"] for f in left if "its mtu is 9001, not 1500" in f["cause"]] == [
        "restart this node's Multus pod",
        "restart this node's Cilium pod",
    ]
    assert (len(left), node.path(CONFLIST).exists()) == (2, False)
