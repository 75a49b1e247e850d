"""The introspection routes of amazon-vpc-cni-k8s, in its formats."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ipamd.agent.addresses.summary import AddressSummary, EniSummary, Summary
from ipamd.agent.agent import Agent
from ipamd.agent.wakeup import now
from ipamd.config import Settings
from ipamd.model import is_prefix

_NO_TIME = "0001-01-01T00:00:00Z"


def routes(agent: Agent) -> dict[str, Callable[[], Any]]:
    table: dict[str, Callable[[], Any]] = {
        "/v1/enis": lambda: _enis(agent.state.summary(), agent.state.targets.cooldown),
        "/v1/eni-configs": lambda: agent.cluster.eni_config if agent.cluster else "default",
        "/v1/ipamd-env-settings": lambda: _pool_settings(agent.settings),
        "/v1/networkutils-env-settings": lambda: _network_settings(agent.settings),
    }
    return {"/": lambda: {"AvailableCommands": list(table)}, **table}


def _enis(summary: Summary, cooldown: float) -> dict[str, Any]:
    """By network card."""
    cards = {}
    for card in sorted({0, *(each.eni.place.card for each in summary.serving)}):
        enis = [each for each in summary.serving if each.eni.place.card == card]
        cards[str(card)] = {
            "TotalIPs": sum(block.num_addresses for each in enis for block in each.blocks),
            "AssignedIPs": sum(each.used + each.used6 for each in enis),
            "ENIs": {each.eni.id: _eni(each, cooldown) for each in enis},
        }
    on_others = sum(each.used + each.used6 for each in summary.serving if each.eni.place.card)
    cards["0"]["AssignedIPs"] = summary.assigned - on_others  # with those that no ENI holds
    return cards


def _eni(summary: EniSummary, cooldown: float) -> dict[str, Any]:
    eni = summary.eni
    return {
        "ID": eni.id,
        "IsPrimary": eni.is_primary,
        "DeviceNumber": 0 if eni.is_primary else eni.device,  # as amazon-vpc-cni-k8s reports it
        "SubnetID": eni.subnet.id,
        "AvailableIPv4Cidrs": {
            str(block): {
                "IsPrefix": is_prefix(block),
                "IPAddresses": {
                    str(each.address): _address(each, cooldown)
                    for each in addresses
                    if each.allocation or each.cooling_until is not None
                },
            }
            for block, addresses in summary.blocks.items()
        },
    }


def _address(summary: AddressSummary, cooldown: float) -> dict[str, Any]:
    address, allocation, until = summary.address, summary.allocation, summary.cooling_until
    pod = allocation.pod if allocation else None
    freed = None if until is None else time.time() - now() + until - cooldown
    return {
        "Address": str(address),
        # EKS's node monitoring agent checks the rules and routes of addresses that have a key.
        "IPAMKey": {
            "networkName": allocation.network if allocation else "",
            "containerID": allocation.sandbox.container_id if allocation else "",
            "ifName": allocation.sandbox.ifname if allocation else "",
        },
        "IPAMMetadata": {"k8sPodNamespace": pod.namespace, "k8sPodName": pod.name} if pod else {},
        "AssignedTime": _time(allocation.allocated_ns / 1e9 if allocation else None),
        "UnassignedTime": _time(freed),
    }


def _time(seconds: float | None) -> str:
    if not seconds:
        return _NO_TIME
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _pool_settings(settings: Settings) -> dict[str, Any]:
    return {
        "WARM_IP_TARGET": settings.warm_ip_target or 0,
        "WARM_ENI_TARGET": settings.warm_eni_target or 0,
        "MINIMUM_IP_TARGET": settings.minimum_ip_target or 0,
        "WARM_PREFIX_TARGET": settings.warm_prefix_target or 0,
        "ENABLE_PREFIX_DELEGATION": settings.prefix_delegation,
        "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG": settings.custom_networking,
    }


def _network_settings(settings: Settings) -> dict[str, Any]:
    names = (
        "connmark",
        "exclude_snat_cidrs",
        "external_snat",
        "external_service_cidrs",
        "eni_mtu",
        "veth_prefix",
        "node_port_support",
        "randomize_snat",
    )
    return settings.model_dump(mode="json", by_alias=True, include=set(names))
