"""The parts of CNI's JSON that only the daemon needs: results, and the keys that it reads."""

from typing import Any

from cni import spec
from cni.spec import Call, CniError
from ipamd.agent.sandboxes.wiring import WiredSandbox
from ipamd.config import Settings
from ipamd.datapath.family import pod_gateway
from ipamd.datapath.pods import naming
from ipamd.model import Address, Allocation, Eni, Sandbox

_ANYWHERE = {4: "0.0.0.0/0", 6: "::/0"}
_LISTS = ("interfaces", "ips", "routes")
# libcni sent the second name before it came into line with the specification.
_VALID_KEYS = ("cni.dev/valid-attachments", "cni.dev/attachments")


def result(
    call: Call, previous: dict[str, Any], wired: list[WiredSandbox], dummy: dict[str, str] | None
) -> dict[str, Any]:
    """In the caller's version, added to the result of any plugin before ours."""
    interfaces, ips, routes = (list(previous.get(key) or []) for key in _LISTS)
    for allocation, links in wired:
        position = allocation.sandbox.position
        mtu = {"mtu": allocation.mtu} if call.version >= "1.1.0" else {}
        for interface in links:
            for address in interface.addresses:
                gateway = str(pod_gateway(address.version, position))
                version = {"version": str(address.version)} if call.version < "1.0.0" else {}
                ip = {"address": _alone(address), "gateway": gateway, "interface": len(interfaces)}
                ips.append(version | ip)
                if not position:  # the others' routes are not in the main table
                    routes.append({"dst": _ANYWHERE[address.version], "gw": gateway})
            sandbox = {"sandbox": call.netns} if interface.in_pod else {}
            interfaces.append({"name": interface.name, "mac": interface.mac, **sandbox, **mtu})
    interfaces += [dummy] if dummy else []
    return {
        "cniVersion": call.version,
        "interfaces": interfaces,
        "ips": ips,
        "routes": routes,
        "dns": previous.get("dns") or call.config.get("dns") or {},
    }


def dummy(allocation: Allocation, eni: Eni | None) -> dict[str, str]:
    """It is no real link. After a rollback, the DEL of amazon-vpc-cni-k8s reads the VLAN there."""
    name = naming.usual_name("dummy", allocation.sandbox, allocation.pod)
    if allocation.branch:
        return {"name": name, "mac": str(allocation.branch.vlan)}
    return {"name": name, "mac": "0", "sandbox": str(eni.device if eni else 0)}


def previous(call: Call) -> dict[str, Any]:
    found = call.config.get("prevResult") or {}
    if not isinstance(found, dict) or not all(_objects(found.get(key) or []) for key in _LISTS):
        raise CniError(
            spec.UNDECODABLE,
            f"prevResult is {spec.shown(found)}",
            "it must be a CNI result, whose interfaces, ips and routes are lists of objects",
        )
    return found


def lists(previous: dict[str, Any], allocation: Allocation) -> bool:
    listed = [ip.get("address") for ip in previous.get("ips") or []]
    return all(_alone(address) in listed for address in allocation.vpc_addresses)


def annotations(call: Call) -> dict[str, str] | None:
    """The pod's annotations, or None if the runtime does not pass them on."""
    runtime = call.config.get("runtimeConfig")
    found = runtime.get(spec.POD_ANNOTATIONS) if isinstance(runtime, dict) else None
    return (
        {k: v for k, v in found.items() if isinstance(v, str)} if isinstance(found, dict) else None
    )


def _alone(address: Address) -> str:
    return f"{address}/{address.max_prefixlen}"


def mtu(call: Call, settings: Settings) -> int:
    """The MTU in the network configuration, which comes from POD_MTU. The ENIs' MTU caps it."""
    stated = call.config.get("mtu")
    if stated in (None, "", 0):
        return settings.pod_mtu
    text = str(stated).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 5 and 576 <= int(text) <= 9001):
        raise CniError(
            spec.INVALID_CONFIGURATION,
            f"mtu is {spec.shown(stated)}",
            "it must be a whole number from 576 to 9001",
        )
    return min(int(text), settings.eni_mtu)


def valid_attachments(call: Call) -> set[Sandbox]:
    """A missing key is an error. To read it as an empty list would disconnect every pod."""
    key = next((key for key in _VALID_KEYS if key in call.config), None)
    listed = (call.config[key] or []) if key else None
    if listed is None or not (
        _objects(listed)
        and all(isinstance(item.get(k), str) for item in listed for k in ("containerID", "ifname"))
    ):
        raise CniError(
            spec.INVALID_CONFIGURATION,
            f"{_VALID_KEYS[0]} is {spec.shown(listed) if key else 'missing'}",
            "GC needs it, as a list of objects that each have a containerID and an ifname",
        )
    return {Sandbox(item["containerID"], item["ifname"]) for item in listed}


def _objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
