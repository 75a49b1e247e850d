"""What the node holds, as the JSON document behind `ipamctl`. Keys are only ever added."""

from datetime import UTC, datetime
from typing import Any

from ipamd import __version__
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.summary import AddressSummary, EniSummary, Summary
from ipamd.agent.agent import Agent
from ipamd.agent.wakeup import now
from ipamd.errors import Problem
from ipamd.model import NODE_POOL, Allocation, Branch, is_prefix
from ipamd.pool.eni_states import LEAVING, EniState
from ipamd.pool.steps import label


def report(agent: Agent, ready: bool) -> dict[str, Any]:
    state, subnets, at = agent.state, agent.subnets, now()
    instance, summary, last_error = state.instance, state.summary(), agent.reconciler.last_error
    pools = {each.eni.pool for each in summary.enis if each.eni.is_managed}
    return {
        "version": __version__,
        "ready": ready,
        "node": {
            "instance_id": instance.id,
            "instance_type": instance.type,
            "zone": instance.zone,
            "address": str(instance.address or instance.address6),
            "vpc_id": instance.vpc_id,
            "vpc_cidrs": list(map(str, instance.vpc_cidrs)),
            "subnet_id": instance.subnet.id,
            "subnet_cidr": instance.subnet.cidr and str(instance.subnet.cidr),
            "subnet_free": subnets.free,
            "subnet_free_seconds_ago": None
            if subnets.free is None
            else round(at - subnets.read_at),
        },
        "subnets": [
            {
                "id": subnet.id,
                "cidr": subnet.cidr and str(subnet.cidr),
                "free": free,
                "free_seconds_ago": None if free is None else round(at - subnets.read_at),
            }
            for subnet, free in subnets.in_use().items()
        ],
        "pool": _totals(state, summary),
        "pools": [
            _pool(state, name) for name in sorted({NODE_POOL, *pools, *agent.warm_pool.wanted})
        ],
        "enis": [_eni(each, at) for each in summary.enis],
        "pods": [_pod(agent, each) for each in sorted(state.allocations.values(), key=str)],
        "trunk": _trunk(agent),
        "waiting": [
            {
                "pod": str(waiter.claim.pod or waiter.claim.sandbox),
                "seconds": round(at - waiter.arrived, 1),
            }
            for waiter in agent.warm_pool.waiters
        ],
        "last_ec2_error": last_error
        and {
            "seconds_ago": round(at - last_error[0], 1),
            "code": last_error[1].code,
            "cause": last_error[1].cause,
            "remedy": last_error[1].remedy,
        },
        "lasting_ec2_error": (lasting := state.lasting_error())
        and {"code": lasting.code, "cause": lasting.cause, "remedy": lasting.remedy},
        "nat": {"backend": agent.settings.nat_backend, "draining": agent.routing.draining},
        "interference": agent.routing.interference.recent(),
        "missing_features": [feature._asdict() for feature in agent.info.features.missing],
    }


def _totals(state: NodeState, summary: Summary) -> dict[str, Any]:
    """Of the first network card, where each pod has its address. `enis` shows the others."""
    targets = state.targets
    enis = [each for each in summary.enis if not each.eni.place.card]
    used, warm = sum(each.used for each in enis), sum(each.warm for each in enis)
    cooling = sum(each.cooling for each in enis)
    return {
        "sizing": str(targets) if targets.changes_ec2 else "what is attached",
        "prefixes": targets.prefixes,
        "used": max(used, sum(each.used6 for each in enis)),
        "warm": warm,
        "cooling": cooling,
        "held": used + warm + cooling,
        "capacity": summary.capacity,
        "room": summary.room,
        "enis": len(enis),
        "max_enis": targets.eni_limit(summary.limits) or len(enis),
        "slots_per_eni": summary.limits.slots,
        "under_way": sorted(label(type(step)).lower() for step in state.running_steps),
    }


def _trunk(agent: Agent) -> dict[str, Any] | None:
    """None unless ENABLE_POD_ENI is on, or a pod has a branch."""
    trunk = agent.state.trunk()
    branches = sum(bool(each.branch) for each in agent.state.allocations.values())
    if not (agent.settings.pod_eni or branches):
        return None
    return {
        "id": trunk and trunk.id,
        "up": agent.wiring.trunk_is_up(),
        "mode": agent.settings.branch_mode,
        "branches": branches,
        "most_branches": agent.cluster and agent.cluster.most_branches,
        "trouble": as_json(agent.cluster.trunk_problem() if agent.cluster else None),
    }


def _branch(agent: Agent, branch: Branch) -> dict[str, Any]:
    eni_id, groups = agent.branches.described.get(branch.mac, (branch.eni_id, None))
    return {
        "eni": eni_id or None,
        "vlan": branch.vlan,
        "mac": branch.mac,
        "mode": "strict" if branch.strict else "standard",
        "groups": None if groups is None else sorted(groups),
    }


def _pool(state: NodeState, name: str) -> dict[str, Any]:
    spec, trouble = state.spec(name), state.unavailable.get(name)
    return {
        "name": name,
        "origin": spec.origin if spec else "",
        "subnets": [subnet.id for subnet in spec.subnets] if spec else [],
        "groups": sorted(spec.groups) if spec else [],
        "families": list(spec.families) if spec else [],
        "trouble": trouble and as_json(trouble.problem),
    }


def _eni(summary: EniSummary, at: float) -> dict[str, Any]:
    eni = summary.eni
    if summary.state in LEAVING:
        state = "leaving"
    elif not summary.serves_pods:
        state = "not ours"
    else:
        state = "up" if summary.state is EniState.READY else "no link"
    return {
        "id": eni.id,
        "device": eni.device,
        "card": eni.place.card,
        "kind": eni.kind,
        "primary": eni.is_primary,
        "state": state,
        "mac": eni.mac,
        "address": eni.address and str(eni.address),
        "subnet_id": eni.subnet.id,
        "pool": summary.pool,
        "ipv6_prefixes": list(map(str, sorted(eni.prefixes6))),
        "used": max(summary.used, summary.used6),
        "warm": summary.warm,
        "cooling": summary.cooling,
        "prefixes": [str(block) for block in sorted(eni.blocks) if is_prefix(block)],
        "addresses": [_address(each, at) for block in summary.blocks.values() for each in block],
    }


def _address(summary: AddressSummary, at: float) -> dict[str, Any]:
    entry: dict[str, Any] = {"address": str(summary.address), "state": "warm"}
    if summary.allocation:
        entry |= {"state": "used", "pod": str(summary.allocation)}
    elif summary.leaving:
        entry["state"] = "leaving"
    elif summary.cooling_until is not None:
        entry |= {"state": "cooling", "seconds_left": round(max(summary.cooling_until - at, 0), 1)}
        entry |= {"kept_for": str(summary.kept_for)} if summary.kept_for else {}
    return entry


def _pod(agent: Agent, allocation: Allocation) -> dict[str, Any]:
    pod, eni = allocation.pod, agent.state.eni_of(allocation.address)
    branch = allocation.branch and _branch(agent, allocation.branch)
    since = datetime.fromtimestamp(allocation.allocated_ns // 10**9, UTC)
    return {
        "namespace": pod.namespace if pod else None,
        "name": pod.name if pod else None,
        "address": str(allocation.address),
        "addresses": list(map(str, allocation.vpc_addresses)),
        "pool": allocation.pool,
        "eni": branch["eni"] if branch else eni and eni.id,
        "device": eni.device if eni else None,
        "card": eni.place.card if eni else None,
        "branch": branch,
        "groups": branch["groups"] if branch else eni and sorted(eni.groups),
        "veth": allocation.veth,
        "datapath": allocation.datapath,
        "container_id": allocation.sandbox.container_id,
        "ifname": allocation.sandbox.ifname,
        "since": since.isoformat() if allocation.allocated_ns > 0 else None,
        "unwired": as_json(agent.lost_veths.problem_of(allocation)),
    }


def as_json(problem: Problem | None) -> dict[str, str] | None:
    return {"cause": problem.cause, "remedy": problem.remedy} if problem else None
