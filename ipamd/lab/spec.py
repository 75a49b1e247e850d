"""What a lab is made of, as plain data that the supervisor and its clients share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, ip_interface
from typing import Any, Literal, get_args

from ipamd.errors import Problem

Address = IPv4Address | IPv6Address

INTERNET_ADDRESS = IPv4Address("203.0.113.10")
PEER_ADDRESS = IPv4Address("10.1.0.10")
INTERNET_ADDRESS6 = IPv6Address("2001:db8:ffff::10")
PEER_ADDRESS6 = IPv6Address("2001:db8:1::10")
GATEWAY6 = IPv6Address("fe80:ec2::1")
SERVICES_ADDRESS = IPv4Address("192.0.2.1")
"""Where EC2, STS and instance metadata listen."""
SERVICES_ADDRESS6 = IPv6Address("2001:db8:ec2::1")

CONTROL_PLANE = "control-plane"
CONTROL_PLANE_ADDRESS = IPv4Address("10.2.0.10")
CONTROL_PLANE_ADDRESS6 = IPv6Address("2001:db8:2::10")
API_PORT = 6443
API_SERVER = f"https://{CONTROL_PLANE_ADDRESS}:{API_PORT}"
API_SERVER6 = f"https://[{CONTROL_PLANE_ADDRESS6}]:{API_PORT}"
SERVICE_CIDR = IPv4Network("172.20.0.0/16")
ProxyMode = Literal["iptables", "nftables"]
Latency = Literal["realistic", "none"]
RoleSource = Literal["irsa", "pod-identity"]

MTU = 9001
MAX_NODES = 32
"""The most that a lab starts with: each runs a real daemon, and takes its memory."""
SUBNET_SIZES = range(16, 29)

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_POD_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")


class NoKubernetes(Problem):
    def __init__(self) -> None:
        super().__init__(
            "this lab has no Kubernetes", "start one with `ipamctl lab up --kubernetes`"
        )


@dataclass(frozen=True)
class LabSpec:
    """How a lab starts. With no nodes, it waits for `Lab.add_node`."""

    nodes: int = 2
    instance_type: str = "m5.large"
    subnet_size: int = 20
    ec2_latency: Latency = "none"
    env: Mapping[str, str] = field(default_factory=dict)
    start_daemons: bool = True
    seed: int = 0
    kubernetes: bool = False
    kube_proxy: ProxyMode = "iptables"
    role_from: RoleSource | None = None  # if None, the daemons use their instance's role
    token_seconds: float = 3600
    ipv6_only: bool = False  # the nodes' subnet has no IPv4

    def __post_init__(self) -> None:
        if not 0 <= self.nodes <= MAX_NODES:
            raise Problem(f"a lab cannot have {self.nodes} nodes", f"ask for at most {MAX_NODES}")
        if self.kubernetes and not self.nodes:
            raise Problem("no node can join a lab's Kubernetes later", "ask for at least one")
        if self.role_from not in (None, *get_args(RoleSource)) or self.token_seconds < 1:
            raise Problem(
                f"the lab has no role from {self.role_from} with tokens of {self.token_seconds} s",
                "ask for irsa or pod-identity, and for 1 s or more",
            )
        if self.kubernetes and self.role_from:
            raise Problem(
                "the lab's Kubernetes has no webhook for IRSA or Pod Identity",
                "use them in a lab without Kubernetes",
            )
        if self.subnet_size not in SUBNET_SIZES:
            raise Problem(
                f"EC2 has no /{self.subnet_size} subnets",
                f"choose a prefix length from {SUBNET_SIZES[0]} to {SUBNET_SIZES[-1]}",
            )


@dataclass(frozen=True)
class Node:
    """An instance of the lab, with the addresses of its primary ENI."""

    name: str
    instance_id: str
    address: Address  # IPv4, unless the node is IPv6-only
    primary_eni: str
    address6: IPv6Address


@dataclass(frozen=True)
class PodResult:
    """How one ADD or DEL went. `error` is a CNI error object; `seconds` is the plugins' time."""

    name: str
    container_id: str = ""
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    seconds: float = 0.0

    @property
    def addresses(self) -> list[Address]:
        return [ip_interface(entry["address"]).ip for entry in (self.result or {}).get("ips", ())]

    @property
    def address(self) -> Address | None:
        return next(iter(self.addresses), None)

    @property
    def complaint(self) -> str:
        """The error's message and details, as one line for people."""
        parts = ((self.error or {}).get(key) for key in ("msg", "details"))
        return "; ".join(str(part) for part in parts if part)


def check_namespace(name: str) -> None:
    if len(name) > 63 or not re.fullmatch(_LABEL, name):
        raise Problem(
            f"{name!r} is not a namespace's name",
            "use at most 63 lower-case letters, digits and '-', with a letter or digit at each end",
        )


def check_pod_name(name: str) -> None:
    """Check a name by Kubernetes' rule, which also makes it safe in a path and in CNI_ARGS."""
    if len(name) > 253 or not _POD_NAME.fullmatch(name):
        raise Problem(
            f"{name!r} is not a pod name",
            "use at most 253 lower-case letters, digits, '-' and '.', "
            "with a letter or digit at each end",
        )
