"""Reads the annotation in which EKS's VPC resource controller describes a pod's branch ENI."""

import json
import re
from ipaddress import IPv4Address, IPv4Network, IPv6Address
from typing import Any

from ipamd import metrics
from ipamd.config import Settings
from ipamd.errors import NoAddress, printable
from ipamd.model import POD_ENI, VLANS, Address, Branch, Placement, Pod, is_egress

_LONGEST = 4096
_MAC = re.compile(r"[0-9a-f][02468ace](:[0-9a-f]{2}){5}")  # unicast


def placement(settings: Settings, pod: Pod, text: str) -> Placement:
    """Raises NoAddress."""
    require_feature(settings, pod)
    try:
        return read(settings, text)
    except ValueError as fault:
        raise refusal(pod, printable(fault)) from None


def require_feature(settings: Settings, pod: Pod) -> None:
    if not settings.pod_eni:
        raise NoAddress(
            f"{pod} asks for a branch ENI, and ENABLE_POD_ENI is false on this node",
            "set it to true, or let no SecurityGroupPolicy select the pod",
        )


def refusal(pod: Pod, fault: str) -> NoAddress:
    metrics.BRANCH_ERRORS.labels("annotation").inc()
    return NoAddress(
        f"the annotation {POD_ENI} of {pod} {fault}",
        "only EKS's controller may write it; recreate the pod without it",
    )


def read(settings: Settings, text: str) -> Placement:
    """Raises ValueError, whose text completes a sentence about the annotation."""
    entry = _first_entry(text)
    vlan = entry.get("vlanid")
    if type(vlan) is not int or vlan not in VLANS:
        raise _wrong(entry, "vlanId", f"a number from {VLANS[0]} to {VLANS[-1]}")
    mac = str(entry.get("ifaddress")).lower()
    if not _MAC.fullmatch(mac) or set(mac) == {"0", ":"}:
        raise _wrong(entry, "ifAddress", "a MAC")
    addresses: list[Address] = []
    gateway = None
    if settings.ipv4 and (entry.get("privateip") or not settings.ipv6):
        subnet = _parsed(entry, "subnetCidr", IPv4Network)
        address = _parsed(entry, "privateIp", IPv4Address)
        if subnet.num_addresses < 16 or address not in subnet or address <= subnet[1]:
            raise _wrong(entry, "privateIp", f"an address for an ENI in {subnet}")
        addresses, gateway = [address], subnet[1]
    if settings.ipv6 and (entry.get("ipv6addr") or not addresses):
        addresses.append(_parsed(entry, "ipv6Addr", IPv6Address))
    for each in addresses:
        special = each.is_loopback or each.is_link_local or each.is_multicast or each.is_unspecified
        if special or is_egress(each) or "%" in str(each):
            raise ValueError(f"has {each!s:.60}, which no ENI can have")
    eni_id = str(entry.get("eniid"))
    eni_id = eni_id if re.fullmatch(r"eni-[0-9a-f]{1,32}", eni_id) else ""
    branch = Branch(vlan, mac, gateway, settings.branch_mode == "strict", eni_id)
    return Placement(branch=branch, branch_addresses=tuple(addresses))


def _first_entry(text: str) -> dict[str, Any]:
    """With its keys in lower case: amazon-vpc-cni-k8s ignores their case."""
    if len(text) > _LONGEST:
        raise ValueError(f"has more than {_LONGEST} characters")
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("is not JSON") from None
    if not (isinstance(entries, list) and entries and isinstance(entries[0], dict)):
        raise ValueError("is not a list of one or more objects")
    return {key.lower(): value for key, value in entries[0].items()}


def _parsed(entry: dict[str, Any], key: str, kind: Any) -> Any:
    try:
        return kind(str(entry.get(key.lower())))
    except ValueError:
        raise _wrong(entry, key, f"an {kind.__name__[:4]} {kind.__name__[4:].lower()}") from None


def _wrong(entry: dict[str, Any], key: str, wanted: str) -> ValueError:
    if key.lower() not in entry:
        return ValueError(f"has no {key}")
    return ValueError(f"has {json.dumps(entry[key.lower()]):.60} as its {key}, not {wanted}")
