"""ipam.json, where amazon-vpc-cni-k8s keeps its allocations.

The daemon reads it to take a node over, and keeps it current so that the node can be rolled back.
"""

import json
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ipamd.errors import printable
from ipamd.model import NETWORK_NAME, Allocation, Pod, Sandbox
from ipamd.store import files

FILE_NAME = "ipam.json"


class _Metadata(BaseModel):
    namespace: str = Field("", alias="k8sPodNamespace")
    name: str = Field("", alias="k8sPodName")


class _Entry(BaseModel):
    network: str = Field(NETWORK_NAME, alias="networkName")
    container_id: str = Field(alias="containerID", pattern=r"^[!-~]+$", max_length=160)
    ifname: str = Field(alias="ifName", pattern=r"^[!-~]+$", max_length=15)
    ipv4: IPv4Address | Literal[""] | None = None
    ipv6: IPv6Address | Literal[""] | None = None
    allocated_ns: int = Field(0, alias="allocationTimestamp", ge=-(2**63), lt=2**63)
    metadata: _Metadata | None = None


class _Checkpoint(BaseModel):
    version: Literal["vpc-cni-ipam/1"]
    allocations: list[_Entry] | None = None


def read(folder: Path) -> list[Allocation]:
    """The allocations, without veth names. A damaged file is renamed, and reads as empty."""
    try:
        return peek(folder)
    except ValueError as error:
        files.set_aside(folder / FILE_NAME, error)
        return []


def peek(folder: Path) -> list[Allocation]:
    """Like `read`, but leaves a damaged file in place and raises ValueError."""
    try:
        text = (folder / FILE_NAME).read_text("utf-8-sig", "replace")
        checkpoint = _Checkpoint.model_validate_json(text)
    except FileNotFoundError:
        return []
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()) from None
    return [
        Allocation(
            Sandbox(entry.container_id, entry.ifname),
            address,
            veth="",
            pod=Pod(printable(about.namespace), printable(about.name))
            if (about := entry.metadata) and about.name
            else None,
            network=entry.network,
            allocated_ns=entry.allocated_ns,
            second=(entry.ipv4 and entry.ipv6) or None,
        )
        for entry in checkpoint.allocations or ()
        if (address := entry.ipv4 or entry.ipv6)
    ]


def encode(allocation: Allocation) -> str:
    entry: dict[str, Any] = {
        "networkName": allocation.network,
        "containerID": allocation.sandbox.container_id,
        "ifName": allocation.sandbox.ifname,
        **{f"ipv{address.version}": str(address) for address in allocation.vpc_addresses},
        "allocationTimestamp": allocation.allocated_ns,
    }
    if pod := allocation.pod:
        entry["metadata"] = {
            "k8sPodNamespace": pod.namespace,
            "k8sPodName": pod.name,
            "interfacesCount": 1,
        }
    return json.dumps(entry)


def write(folder: Path, entries: Iterable[str]) -> None:
    text = f'{{"version": "vpc-cni-ipam/1", "allocations": [{", ".join(entries)}]}}\n'
    files.replace(folder / FILE_NAME, text.encode(), 0o600)
