"""Fits the settings to this node, since one DaemonSet serves different kinds of node.

A node that cannot offer an optional feature runs without it. If that would leave pods without an
address, or weaken security, the daemon refuses to start. Nothing here changes the host.
"""

import logging
from pathlib import Path
from typing import NamedTuple

from ipamd import config
from ipamd.datapath import sysctl
from ipamd.datapath.family import FORWARDING
from ipamd.datapath.nat import backend
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.netlink import kernel
from ipamd.datapath.pods import ipvlan
from ipamd.datapath.routing import reader
from ipamd.datapath.routing.declared import Node
from ipamd.errors import KernelError, SettingsError
from ipamd.model import PRIMARY_PLACE, Attachment, Eni, Instance, Limits, Ownership

log = logging.getLogger(__name__)


class MissingFeature(NamedTuple):
    setting: str
    cause: str
    remedy: str


class Features:
    def __init__(self, given: dict[str, str]) -> None:
        self.in_force = dict(given)
        self.settings = config.load(given)
        self.missing: list[MissingFeature] = []

    def fit_to_host(self, instance: Instance) -> None:
        """It runs programs, so the daemon calls it from a thread."""
        found = reader.read_eni(instance.mac)
        if instance.address is None:
            self._without_ipv4(f"the node's subnet {instance.subnet.id} has no IPv4")
        primary = found.link_with_mac(instance.mac)
        disabled = f"net/ipv6/conf/{primary.name if primary else 'all'}/disable_ipv6"
        if sysctl.read(FORWARDING[6]) is None:
            self._without_ipv6("this kernel has no IPv6", "boot it without ipv6.disable=1")
        elif sysctl.read(disabled) == "1":
            self._without_ipv6(
                f"{disabled.replace('/', '.')} is 1", "set it to 0 and restart ipamd"
            )
        elif instance.address6 is None:
            self._without_ipv6(
                "the node's primary ENI has no IPv6 address", "assign it one and restart ipamd"
            )
        self._fit_datapath()
        self._fit_bandwidth()
        self._choose_nat_backend(instance, found)

    def fit_to_instance_type(self, name: str, limits: Limits) -> None:
        if self.settings.ena_express and not limits.ena_express:
            lack, remedy = f"{name} has no ENA Express", "use an instance type that has it"
            self._fall_back("IPAMD_ENA_EXPRESS", "false", lack, "ordinary ENIs", remedy)
        if limits.prefixes:
            return
        lack, remedy = f"{name} cannot have prefixes", "use a Nitro or bare metal instance"
        if self.settings.prefix_delegation:
            instead = "single addresses"
            self._fall_back("ENABLE_PREFIX_DELEGATION", "false", lack, instead, remedy)
        self._without_ipv6_addresses(lack, remedy)

    def _without_ipv4(self, lack: str) -> None:
        remedy = "launch the node in a subnet that has IPv4"
        if not self.settings.ipv6:
            raise SettingsError(
                f"ENABLE_IPv6 is 'false', but {lack}",
                f"set ENABLE_IPv6 to true and ENABLE_IPv4 to false, or {remedy}",
            )
        if self.settings.ipv4:
            self.in_force.setdefault("ENABLE_IPv4", "true")
            self._fall_back("ENABLE_IPv4", "false", lack, "IPv6 addresses only", remedy)
        if self.settings.ipv4_egress and "ENABLE_V4_EGRESS" in self.in_force:
            self._fall_back("ENABLE_V4_EGRESS", "false", lack, "no IPv4 egress", remedy)
        elif self.settings.ipv4_egress:  # only by default, so nothing that was asked for is missing
            log.info("pods have no IPv4 egress, since %s", lack)
            self._use("ENABLE_V4_EGRESS", "false")

    def _without_ipv6(self, lack: str, remedy: str) -> None:
        self._without_ipv6_addresses(lack, remedy)
        if self.settings.egress_family == 6:
            self._fall_back("ENABLE_V6_EGRESS", "false", lack, "no IPv6 egress", remedy)

    def _without_ipv6_addresses(self, lack: str, remedy: str) -> None:
        if not self.settings.ipv4:
            raise SettingsError(
                f"ENABLE_IPv6 is 'true' and ENABLE_IPv4 is 'false', but {lack}",
                f"{remedy}, or set ENABLE_IPv4 to true",
            )
        if self.settings.ipv6:
            self._fall_back("ENABLE_IPv6", "false", lack, "IPv4 addresses only", remedy)

    def _fit_datapath(self) -> None:
        settings = self.settings
        if settings.datapath != "ipvlan" or not (lacking := ipvlan.lacking(settings.families)):
            return
        lack, remedy = f"this kernel has no {lacking}", "install the kernel's modules for that"
        if settings.namespace_pools:
            raise SettingsError(
                f"IPAMD_DATAPATH is 'ipvlan', but {lack}, and with veth the security groups of "
                "IPAMD_NAMESPACE_POOLS would not apply between the pods of this node",
                f"{remedy}, or set it to veth",
            )
        self._fall_back("IPAMD_DATAPATH", "veth", lack, "veth", remedy)

    def _fit_bandwidth(self) -> None:
        folders = self.settings.bin_folder, self.settings.bundled_plugins
        if self.settings.bandwidth and not any(Path(f, "bandwidth").is_file() for f in folders):
            lack = f"neither {folders[0]} nor {folders[1]} has the bandwidth plugin"
            remedy = "put it there and restart ipamd"
            self._fall_back("ENABLE_BANDWIDTH_PLUGIN", "false", lack, "no limits", remedy)

    def _choose_nat_backend(self, instance: Instance, found: kernel.Snapshot) -> None:
        primary = Eni(
            "the primary ENI",
            instance.mac,
            instance.subnet,
            instance.address,
            frozenset(),
            Ownership.ADOPTED,
            Attachment("", PRIMARY_PLACE),
        )
        rules = nat.declare(Node(self.settings, instance, [primary], []), found)
        asked = self.settings.nat_backend
        first, second = reversed(backend.NAMES) if asked == "nftables" else backend.NAMES
        if not (lack := backend.lacking(first, rules)):
            self._use("IPAMD_NAT_BACKEND", first)
        elif other_lack := backend.lacking(second, rules):
            raise KernelError(
                f"neither back end for NAT works on this node: {lack}; and {other_lack}",
                "run ipamd as root, on a kernel that has nf_tables or iptables' modules",
            )
        elif asked == "auto":
            log.info("using %s for NAT, since %s", second, lack)
            self._use("IPAMD_NAT_BACKEND", second)
        else:
            self._fall_back(
                "IPAMD_NAT_BACKEND", second, lack, second, f"install what {first} lacks"
            )

    def _fall_back(self, name: str, value: str, lack: str, instead: str, remedy: str) -> None:
        missing = MissingFeature(
            name,
            f"{name} is {self.in_force[name]!r}, but {lack}, so this node runs with {instead}",
            f"{remedy}, or set {name} to {value} for nodes like this one",
        )
        log.warning("%s; %s", missing.cause, missing.remedy)
        self.missing.append(missing)
        self._use(name, value)

    def _use(self, name: str, value: str) -> None:
        self.in_force[name] = value
        self.settings = config.load(self.in_force)
