"""Gives a lab node the files and programs of a distribution, inside the node's own mounts."""

import contextlib
import subprocess
from pathlib import Path

from tests.ctl.on_node import doctor
from tests.nodes import eventually

PREPARE = Path(__file__).parents[2] / "packaging/host/prepare-host.sh"
# Afterwards nothing that the node writes in /etc or among the units reaches the machine.
_OWN_FOLDERS = """
mkdir -p /run/etc/systemd/network /run/etc/systemd/system
for name in passwd group nsswitch.conf hosts ld.so.cache protocols; do
    [ ! -e /etc/$name ] || cp -L /etc/$name /run/etc
done
for name in alternatives iproute2; do [ ! -e /etc/$name ] || cp -a /etc/$name /run/etc; done
echo 0123456789abcdef0123456789abcdef >/run/etc/machine-id
mkdir /run/etc/cni; mount --bind /etc/cni /run/etc/cni; mount --rbind /run/etc /etc
for units in /lib/systemd/system /usr/lib/systemd/system; do
    [ ! -d $units ] || mount -t tmpfs units $units
done
"""
# With a read-only /sys, networkd does not wait for udev. It finds no D-Bus in the node's /run.
_NETWORKD = """
mount -o remount,bind,ro /sys
mkdir -p /run/systemd/netif; chown systemd-network: /run/systemd/netif
exec /lib/systemd/systemd-networkd
"""


def as_distribution(node, name, *units):
    node.sh(_OWN_FOLDERS)
    node.path("/etc/os-release").write_text(f"ID={name}\n")
    for unit in units:
        node.sh(f"touch /lib/systemd/system/{unit}")


@contextlib.contextmanager
def networkd(node):
    """Runs the real systemd-networkd. Yields once it has looked at every link."""
    node.sh("rm -rf /run/systemd/netif")
    command = ["unshare", "--mount", "sh", "-ec", _NETWORKD]
    with node.lab.popen(node.name, command, stdin=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: networkd_state(node, "ens5") == "configured")
            eventually(lambda: networkd_state(node, "ens6") in ("configured", "unmanaged"))
            yield
        finally:
            process.terminate()


def networkd_state(node, link):
    file = f"/run/systemd/netif/links/$(cat /sys/class/net/{link}/ifindex)"
    return node.run("sh", "-c", f"sed -n s/^ADMIN_STATE=//p {file}").stdout.strip()


def findings(node, check):
    return [finding for finding in doctor(node)["findings"] if finding["check"] == check]
