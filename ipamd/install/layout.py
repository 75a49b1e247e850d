"""The names of the plugin's files and folders, on the host and in the image."""

from pathlib import Path

PLUGIN = "aws-cni"
CONFLIST = "10-aws.conflist"
# While others' entries are in the configuration, this file has a copy to restore them from.
BACKUP = f".{CONFLIST}.backup"
DAMAGED = f"{CONFLIST}.damaged"
# Multus 3 cannot read a result of 1.0.0. With 1.1.0, containerd 1.6 starts no pod, and
# containerd 2 calls STATUS, so a full node would turn NotReady.
CNI_VERSION = "0.4.0"

# The container runtime calls loopback, and our network configuration lists the other two.
COMPANIONS = ("loopback", "portmap", "bandwidth")
# The rest of containernetworking/plugins. Users of Multus expect aws-node to install them.
OTHER_PLUGINS = (
    *("bridge", "dhcp", "dummy", "firewall", "host-device", "host-local", "ipvlan", "macvlan"),
    *("ptp", "sbr", "static", "tap", "tuning", "vlan", "vrf"),
)

# A folder in the host's CNI bin folder, with one subfolder for each runtime.
FOLDER = "aws-cni.d"
# Names inside a runtime. PROGRAMS holds the plugins that are copied to the CNI bin folder.
PYTHON = "python"
LOADER = "ld.so"
PROGRAMS = "bin"

# A folder in the image, next to the bundled plugins. It holds one runtime.
PREBUILT = "aws-cni.prebuilt"
# A program refers to its loader by an absolute path, so the prebuilt runtime works only here.
PREBUILT_FOR = Path("/opt/cni/bin")


def on_host(folder: Path) -> Path:
    """Converts a path in the container to the host's path, by removing a leading /host."""
    return Path("/", *folder.parts[2:]) if folder.parts[:2] == ("/", "host") else folder
