"""Decides the content of the network configuration: our plugins, and those that others added."""

from collections.abc import Collection
from typing import Any

from cni.spec import POD_ANNOTATIONS
from ipamd.config import Settings
from ipamd.install.layout import CNI_VERSION, PLUGIN
from ipamd.model import NETWORK_NAME

Json = dict[str, Any]

# A key of our plugin's entry. It lists the entries after it that came from our settings, so that
# the next daemon can tell them from the entries that other software added.
_FROM_SETTINGS = "fromSettings"
# The egress plugins are those of amazon-vpc-cni-k8s. They need its daemon, and ours does their job.
_ALWAYS_OURS = (PLUGIN, "portmap", "egress-cni", "egress-v4-cni")
# Pods that got a limit under earlier settings have "bwp" links, which only the bandwidth plugin's
# DEL removes. Without the capability, it does not limit new pods.
_BANDWIDTH_FOR_DEL = {"type": "bandwidth"}
# amazon-vpc-cni-k8s does DISABLE_POD_V6 with an entry for the tuning plugin.
_NO_IPV6 = {f"net.ipv6.conf.{link}.disable_ipv6": "1" for link in ("all", "default", "lo")}


def document(
    settings: Settings, existing: Json, installed: Collection[str], has_limited_pods: bool
) -> Json:
    """`existing` is the present configuration, or {}. `installed` names the host's companions."""
    entries: list[Json] = existing.get("plugins", [])
    own = _own_entries(settings, installed)
    # A plugin is not called twice with the same entry, and a limit is not set twice.
    shapes = any(entry["type"] == "bandwidth" for entry in own)
    others = {
        place: entry
        for place, entry in added_by_others(settings, existing).items()
        if entry not in own and not (shapes and entry["type"] == "bandwidth")
    }
    shapes |= any(entry["type"] == "bandwidth" for entry in others.values())
    if has_limited_pods and "bandwidth" in installed and not shapes:
        own.insert(0, _BANDWIDTH_FOR_DEL)

    types = [entry["type"] for entry in entries]
    start = types.index(PLUGIN) if PLUGIN in types else 0
    portmap = types.index("portmap", start) if "portmap" in types[start:] else start
    first = {
        "name": NETWORK_NAME,
        "type": PLUGIN,
        "vethPrefix": settings.veth_prefix,
        "mtu": str(settings.pod_mtu),
        "capabilities": {POD_ANNOTATIONS: True},
        _FROM_SETTINGS: [entry for entry in own if entry["type"] != "portmap"],
    }
    chain = [
        *(entry for place, entry in others.items() if place < start),
        first,
        *(entry for place, entry in others.items() if start <= place < portmap),
        *own,
        *(entry for place, entry in others.items() if portmap <= place),
    ]
    # With cniVersions, a runtime would choose a higher version than ours.
    kept = {key: value for key, value in existing.items() if key != "cniVersions"}
    # CRI-O calls CHECK after each ADD, and fails the pod if any plugin's CHECK fails.
    ours = {"cniVersion": CNI_VERSION, "name": NETWORK_NAME, "disableCheck": True}
    return kept | ours | {"plugins": chain}


def added_by_others(settings: Settings, existing: Json) -> dict[int, Json]:
    """The entries that neither we nor amazon-vpc-cni-k8s wrote, by their place in the chain."""
    entries = dict(enumerate(existing.get("plugins", [])))
    first: Json = next((entry for entry in entries.values() if entry["type"] == PLUGIN), {})
    if isinstance(record := first.get(_FROM_SETTINGS), list):
        for written in (entry for entry in record if isinstance(entry, dict)):
            # If no entry is as we wrote it, somebody has edited the one of that type.
            alike = [p for p, entry in entries.items() if entry["type"] == written.get("type")]
            if same := [place for place in alike if entries[place] == written] or alike:
                del entries[same[0]]
    elif existing.get("cniVersion") == "1.0.0" and entries.get(1, {}).get("type") == "bandwidth":
        del entries[1]  # release 0.1.0 kept no record, and had only this one
    return {
        place: entry
        for place, entry in entries.items()
        if entry["type"] not in _ALWAYS_OURS
        and not (settings.disable_pod_v6 and entry.get("sysctl") == _NO_IPV6)
    }


def _own_entries(settings: Settings, installed: Collection[str]) -> list[Json]:
    """An entry of IPAMD_CHAINED_PLUGINS for one of the companions takes the place of ours."""
    entries: list[Json] = []
    if settings.bandwidth:
        entries.append({"type": "bandwidth", "capabilities": {"bandwidth": True}})
    if "portmap" in installed:
        entries.append({"type": "portmap", "capabilities": {"portMappings": True}, "snat": True})
    chosen = {entry["type"] for entry in settings.chained_plugins}
    return [entry for entry in entries if entry["type"] not in chosen] + [*settings.chained_plugins]
