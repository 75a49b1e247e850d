"""What the node holds, as the JSON document behind `ipamctl`. Keys are only ever added."""

from datetime import UTC, datetime
from ipaddress import IPv4Address
from typing import Any

from ipamd import __version__
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.wakeup import now
from ipamd.errors import Ec2Error
from ipamd.model import NODE_POOL, Allocation, Eni, is_prefix
from ipamd.pool import shortage
from ipamd.pool.eni_states import LEAVING, EniState
from ipamd.pool.pool import Pool
from ipamd.pool.steps import label


def report(
    node_state: NodeState,
    queue: Queue,
    room: SubnetDiscovery,
    last_error: tuple[float, Ec2Error] | None,
    ready: bool,
) -> dict[str, Any]:
    pool, instance, at = node_state.pool, node_state.instance, now()
    entries = pool.table.entries.values()
    used, cooling = sum(s.used for s in entries), sum(s.cooling for s in entries)
    used = max(used, sum(entry.used6 for entry in entries))
    warm = sum(entry.free for entry in entries)
    attached = [eni for eni in pool.inventory.enis.values() if eni.attachment]
    return {
        "version": __version__,
        "ready": ready,
        "node": {
            "instance_id": instance.id,
            "instance_type": instance.type,
            "zone": instance.zone,
            "address": str(instance.address),
            "vpc_id": instance.vpc_id,
            "vpc_cidrs": list(map(str, instance.vpc_cidrs)),
            "subnet_id": instance.subnet.id,
            "subnet_cidr": str(instance.subnet.cidr),
            "subnet_free": room.free,
            "subnet_free_seconds_ago": None if room.free is None else round(at - room.read_at),
        },
        "pool": {
            "sizing": str(pool.targets) if pool.targets.changes_ec2 else "what is attached",
            "prefixes": pool.targets.prefixes,
            "used": used,
            "warm": warm,
            "cooling": cooling,
            "held": sum(entry.used for entry in entries) + warm + cooling,
            "capacity": shortage.capacity(pool),
            "enis": len(attached),
            "max_enis": pool.targets.eni_limit(pool.limits) or len(attached),
            "slots_per_eni": pool.limits.slots,
            "under_way": sorted(label(type(step)).lower() for step in pool.running),
        },
        "pools": [
            _pool(pool, name)
            for name in sorted({NODE_POOL, *(eni.pool for eni in pool.managed()), *queue.wanted})
        ],
        "enis": [_eni(pool, eni, at) for eni in sorted(attached, key=lambda eni: eni.device)],
        "pods": [_pod(pool, a) for a in sorted(pool.table.allocations.values(), key=str)],
        "waiting": [
            {"pod": str(ticket.pod or ticket.sandbox), "seconds": round(at - ticket.arrived, 1)}
            for ticket in queue.tickets
        ],
        "last_ec2_error": last_error
        and {
            "seconds_ago": round(at - last_error[0], 1),
            "code": last_error[1].code,
            "cause": last_error[1].cause,
            "remedy": last_error[1].remedy,
        },
    }


def _pool(pool: Pool, name: str) -> dict[str, Any]:
    spec, trouble = pool.specs.get(name), pool.troubles.get(name)
    return {
        "name": name,
        "origin": spec.origin if spec else "",
        "subnets": [subnet.id for subnet in spec.subnets] if spec else [],
        "groups": sorted(spec.groups) if spec else [],
        "families": list(spec.families) if spec else [],
        "trouble": trouble and {"cause": trouble.problem.cause, "remedy": trouble.problem.remedy},
    }


def _eni(pool: Pool, eni: Eni, at: float) -> dict[str, Any]:
    entry = pool.table.entries.get(eni.id)
    if pool.state_of(eni.id) in LEAVING:
        state = "leaving"
    elif entry is None:
        state = "not ours"
    else:
        state = "up" if pool.state_of(eni.id) is EniState.READY else "no link"
    addresses = [address for block in sorted(eni.blocks) for address in block] if entry else []
    return {
        "id": eni.id,
        "device": eni.device,
        "primary": eni.is_primary,
        "state": state,
        "mac": eni.mac,
        "address": str(eni.address),
        "subnet_id": eni.subnet.id,
        "pool": entry.pool if entry else None,
        "ipv6_prefixes": list(map(str, sorted(eni.prefixes6))),
        "used": max(entry.used, entry.used6) if entry else 0,
        "warm": entry.free if entry else 0,
        "cooling": entry.cooling if entry else 0,
        "prefixes": [str(block) for block in sorted(eni.blocks) if is_prefix(block)],
        "addresses": [_address(pool, address, at) for address in addresses],
    }


def _address(pool: Pool, address: IPv4Address, at: float) -> dict[str, Any]:
    table = pool.table
    entry: dict[str, Any] = {"address": str(address), "state": "warm"}
    if sandbox := table.holders.get(address):
        entry |= {"state": "used", "pod": str(table.allocations[sandbox])}
    elif table.eni_of(address) is None:
        entry["state"] = "leaving"
    elif address in table.cooling:
        entry |= {"state": "cooling", "seconds_left": round(max(table.cooling[address] - at, 0), 1)}
        entry |= {"kept_for": str(table.kept[address])} if address in table.kept else {}
    return entry


def _pod(pool: Pool, allocation: Allocation) -> dict[str, Any]:
    pod, eni = allocation.pod, pool.table.eni_of(allocation.address)
    since = datetime.fromtimestamp(allocation.allocated_ns // 10**9, UTC)
    return {
        "namespace": pod.namespace if pod else None,
        "name": pod.name if pod else None,
        "address": str(allocation.address),
        "addresses": list(map(str, allocation.vpc_addresses)),
        "pool": allocation.pool,
        "eni": eni.id if eni else None,
        "device": eni.device if eni else None,
        "veth": allocation.veth,
        "datapath": allocation.datapath,
        "container_id": allocation.sandbox.container_id,
        "ifname": allocation.sandbox.ifname,
        "since": since.isoformat() if allocation.allocated_ns > 0 else None,
    }
