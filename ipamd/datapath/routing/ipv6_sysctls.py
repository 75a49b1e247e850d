"""Restores the host's previous IPv6 sysctl values when no pod needs ours any more."""

from collections.abc import Iterable

from ipamd.datapath import sysctl
from ipamd.datapath.family import FORWARDING
from ipamd.datapath.netlink.kernel import Snapshot
from ipamd.datapath.routing import declared
from ipamd.datapath.routing.declared import Node
from ipamd.datapath.routing.drift import Drift
from ipamd.datapath.routing.items import Sysctl

_LOOPBACK = 1  # the index of `lo` in every namespace


def before_change(node: Node, drifts: Iterable[Drift]) -> dict[str, str]:
    """The current values of the sysctls that repair will change, except those of pods' veths."""
    subjects = {"the node", *(eni.id for eni in node.enis)}
    names = (d.fix.name for d in drifts if isinstance(d.fix, Sysctl) and d.subject in subjects)
    return {
        name: value
        for name in names
        if name.startswith("net/ipv6/") and (value := sysctl.read(name)) is not None
    }


def restore(former: dict[str, str], node: Node, found: Snapshot) -> dict[str, str]:
    """Returns the saved values of the sysctls that are still needed. Raises KernelError."""
    if not former or 6 in node.in_use.native:
        return former
    needed = {item.name for item in declared.everything(node, found) if isinstance(item, Sysctl)}
    if not _routes_for_others(node, found):
        # Forwarding first: while it is on, a link with a lower accept_ra loses its default route.
        for name in sorted(former.keys() - needed, key=lambda name: name != FORWARDING[6]):
            sysctl.write(name, former[name])
    return {name: value for name, value in former.items() if name in needed}


def _routes_for_others(node: Node, found: Snapshot) -> bool:
    """Whether other links have IPv6 routes. Their software may now rely on forwarding."""
    routes = declared.routes_by_other_links(node, found)
    return any(route.family == 6 and route.ifindex != _LOOPBACK for route in routes)
