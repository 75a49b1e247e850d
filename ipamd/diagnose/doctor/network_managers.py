"""Names the host's network managers that interfere with pods, and how to stop each for good.

On the host, their processes and files show what they will do. The aws-node pod cannot see those,
so there the evidence is what the daemon has had to undo.
"""

import configparser
import contextlib
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ipamd.diagnose.doctor.finding import Finding, Results
from ipamd.diagnose.doctor.processes import processes_named
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.errors import some


class Manager(NamedTuple):
    name: str
    by_hand: str

    @property
    def remedy(self) -> str:
        return f"run packaging/host/prepare-host.sh here and in user data; or {self.by_hand}"


_NET_UTILS = Manager(
    "amazon-ec2-net-utils",
    "empty /etc/udev/rules.d/99-vpc-policy-routes.rules, stop policy-routes@* and "
    "refresh-policy-routes@*, and delete /run/systemd/network/*/ec2net_alias.conf",
)
_NETWORKD = Manager(
    "systemd-networkd",
    "set ManageForeignRoutes=no and ManageForeignRoutingPolicyRules=no in networkd.conf, and "
    "Unmanaged=yes for secondary ENIs and pods' veths",
)
_CLOUD_INIT = Manager(
    "cloud-init's network hotplug",
    "set updates.network.when to [boot-new-instance] in /etc/cloud/cloud.cfg.d, and "
    "Unmanaged=yes for secondary ENIs in systemd-networkd",
)
_NETWORK_MANAGER = Manager(
    "NetworkManager's nm-cloud-setup",
    "mask nm-cloud-setup.service and nm-cloud-setup.timer, and make secondary ENIs unmanaged",
)
_IFUPDOWN = Manager(
    "ifupdown's dhclient",
    "make /etc/udev/rules.d/75-cloud-ifupdown.rules skip eni*, and stop that dhclient",
)
_UNKNOWN = Manager("a network manager", "tell it to leave secondary ENIs and pods' addresses alone")
# What configures new ENIs, by the ID or ID_LIKE of os-release(5), and by the kernel's release.
_USUAL = (
    (r"\bamzn", _NET_UTILS),
    (r"\b(rhel|fedora|centos)\b|\.el\d", _NETWORK_MANAGER),
    (r"\b(ubuntu|debian)\b|-aws$|-cloud-", _CLOUD_INIT),
)
# amazon-ec2-net-utils numbers its rules and route tables from here.
_NET_UTILS_TABLES = range(10_000, 20_000)
_NETWORKD_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
_PREPARED = (
    Path("/etc/systemd/networkd.conf.d/90-routed-eni.conf"),
    Path("/etc/NetworkManager/conf.d/90-routed-eni.conf"),
)


def check(node: NodeSnapshot) -> Results:
    seen = [*_net_utils(), *_networkd(node), *_network_manager(node), *_dhclient(node)]
    for manager, cause in seen:
        yield Finding("the node", f"{manager.name} {cause}", manager.remedy, grace=0)
    if not seen:
        yield from _undone_by_the_daemon(node)


def suspect(node: NodeSnapshot) -> Manager:
    """The likeliest source of pods' addresses on an ENI's link."""
    if any(_net_utils()) or any(
        rule.priority == rule.table and rule.table in _NET_UTILS_TABLES
        for rule in node.kernel.rules
    ):
        return _NET_UTILS
    distribution = platform.release()
    if not node.settings.bin_folder.startswith("/host/"):  # in the pod, os-release is the image's
        with contextlib.suppress(OSError):
            release = platform.freedesktop_os_release()
            distribution = f"{release['ID']} {release.get('ID_LIKE', '')}"
    return next((manager for words, manager in _USUAL if re.search(words, distribution)), _UNKNOWN)


def _undone_by_the_daemon(node: NodeSnapshot) -> Results:
    prepared_at = max((path.stat().st_mtime for path in _PREPARED if path.exists()), default=0)
    undone = {
        sign: found["times"]
        for sign, found in (node.report or {}).get("interference", {}).items()
        if time.time() - found["seconds_ago"] > prepared_at
    }
    for sign, manager, what, least in (
        ("addresses", suspect(node), "put pods' addresses on an ENI's link", 1),
        ("routes", suspect(node), "routed the node's traffic through a secondary ENI", 2),
        # An operator's `ip rule flush` looks the same, so this is never a finding.
        ("rules", _NETWORKD, "deleted pods' routing rules", None),
    ):
        if times := undone.get(sign):
            how_often = "once" if times == 1 else f"{times} times"
            cause = f"something has {what} {how_often} in ten minutes, and ipamd has undone it"
            cause += f"; the usual cause here is {manager.name}"
            if least and times >= least:
                yield Finding("the node", cause, manager.remedy, grace=0)
            else:
                yield f"{cause}; if it goes on, {manager.remedy}"
    if not undone:
        yield "no network manager is seen to interfere"


def _net_utils() -> Iterator[tuple[Manager, str]]:
    if aliases := sorted(Path("/run/systemd/network").glob("*/ec2net_alias.conf")):
        yield _NET_UTILS, f"puts pods' addresses on the ENIs' links, by {some(aliases)}"


def _networkd(node: NodeSnapshot) -> Iterator[tuple[Manager, str]]:
    if not any(processes_named("systemd-networkd")):
        return
    if _networkd_removes_rules():
        yield _NETWORKD, "deletes pods' routing rules whenever it restarts or configures a link"
    for index, name in _our_links(node).items():
        state = _variables(Path(f"/run/systemd/netif/links/{index}"))
        if (file := state.get("NETWORK_FILE")) and state.get("ADMIN_STATE") != "unmanaged":
            by_netplan = "netplan" in file and Path("/run/cloud-init").is_dir()
            yield _CLOUD_INIT if by_netplan else _NETWORKD, f"has taken over {name}, by {file}"


def _networkd_removes_rules() -> bool:
    """A drop-in hides files of the same name in earlier folders. The last setting counts."""
    folders = [Path(folder) for folder in _NETWORKD_FOLDERS]
    main = [path for folder in folders if (path := folder / "networkd.conf").exists()][-1:]
    drop_ins = {p.name: p for folder in folders for p in folder.glob("networkd.conf.d/*.conf")}
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    for path in [*main, *(drop_ins[name] for name in sorted(drop_ins))]:
        with contextlib.suppress(configparser.Error, ValueError):
            settings.read(path)
    value = settings.get("Network", "ManageForeignRoutingPolicyRules", fallback="yes")
    return value.lower() not in ("0", "no", "n", "false", "f", "off")


def _network_manager(node: NodeSnapshot) -> Iterator[tuple[Manager, str]]:
    if any(processes_named("NetworkManager")):
        for index, name in _our_links(node).items():
            if _variables(Path(f"/run/NetworkManager/devices/{index}")).get("managed") == "true":
                yield _NETWORK_MANAGER._replace(name="NetworkManager"), f"has taken over {name}"


def _dhclient(node: NodeSnapshot) -> Iterator[tuple[Manager, str]]:
    veths = {pod.allocation.veth for pod in node.sandboxes}
    for _, words in processes_named("dhclient"):
        for name in veths.intersection(words):
            yield _IFUPDOWN, f"runs on the pod's veth {name}"


def _our_links(node: NodeSnapshot) -> dict[int, str]:
    """The links that only the daemon may configure. Of the pods' veths, only one is listed."""
    links = {pod.ifindex: "pods' veths" for pod in node.sandboxes[:1]}
    for eni in node.declared.enis:
        if not eni.is_primary and (link := node.kernel.link_with_mac(eni.mac)):
            links[link.ifindex] = f"{link.name}, the link of {eni.id}"
    return links


def _variables(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip('"') for name, _, value in (line.partition("=") for line in lines)}
