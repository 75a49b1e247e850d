"""ipam.json, where amazon-vpc-cni-k8s keeps its allocations.

The daemon reads it to take a node over, and keeps it current so that the node can be rolled back.
Each network card after the first has a file of its own. Pods on branch ENIs are in no file.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ipamd.errors import printable
from ipamd.model import NETWORK_NAME, Allocation, Pod, Sandbox, pool_of_card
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


def path_of(folder: Path, card: int) -> Path:
    return folder / (f"ipam-nic-{card}.json" if card else FILE_NAME)


def cards_in(folder: Path) -> list[int]:
    """The first card, and the others that have a file."""
    found = (re.fullmatch(r"ipam-nic-([1-9]\d?)\.json", path.name) for path in folder.glob("*"))
    return sorted({0, *(int(match[1]) for match in found if match)})


def read(folder: Path) -> list[Allocation]:
    """The allocations, without veth names. A damaged file is renamed, and reads as empty."""
    entries = []
    for card in cards_in(folder):
        try:
            entries += _entries(folder, card)
        except ValueError as error:
            files.set_aside(path_of(folder, card), error)
    return _with_positions(entries)


def peek(folder: Path) -> list[Allocation]:
    """Like `read`, but leaves a damaged file in place and raises ValueError."""
    return _with_positions([each for card in cards_in(folder) for each in _entries(folder, card)])


def _with_positions(entries: list[Allocation]) -> list[Allocation]:
    """A pod's entries all name eth0. The order of their cards is that of its interfaces."""
    pools: dict[Sandbox, list[str]] = {}
    result = []
    for entry in entries:
        seen = pools.setdefault(entry.sandbox, [])
        seen += [entry.pool] if entry.pool not in seen else []
        position = seen.index(entry.pool)
        result.append(
            replace(entry, sandbox=entry.sandbox.at_position(position)) if position else entry
        )
    return result


def _entries(folder: Path, card: int) -> list[Allocation]:
    try:
        text = path_of(folder, card).read_text("utf-8-sig", "replace")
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
            pool=pool_of_card(card),
        )
        for entry in checkpoint.allocations or ()
        if (address := entry.ipv4 or entry.ipv6)
    ]


def encode(allocation: Allocation, interfaces: int = 1) -> str:
    """`interfaces` is the number of network cards on which the pod has an address."""
    sandbox = allocation.sandbox
    entry: dict[str, Any] = {
        "networkName": allocation.network,
        "containerID": sandbox.container_id,
        "ifName": "eth0" if sandbox.position else sandbox.ifname,
        **{f"ipv{address.version}": str(address) for address in allocation.vpc_addresses},
        "allocationTimestamp": allocation.allocated_ns,
    }
    if pod := allocation.pod:
        entry["metadata"] = {
            "k8sPodNamespace": pod.namespace,
            "k8sPodName": pod.name,
            "interfacesCount": interfaces,
        }
    return json.dumps(entry)


def write(folder: Path, entries: Iterable[str], card: int = 0) -> None:
    text = f'{{"version": "vpc-cni-ipam/1", "allocations": [{", ".join(entries)}]}}\n'
    files.replace(path_of(folder, card), text.encode(), 0o600)
