"""Whether a pod should keep waiting for an address. If not, the error says why and what to do."""

from ipamd.errors import NoAddress
from ipamd.model import (
    NODE_POOL,
    PREFIX_SIZE,
    V4_EGRESS,
    Ownership,
    Subnet,
    card_of_pool,
    is_default_pool,
)
from ipamd.pool import steps
from ipamd.pool.backoff import BackoffKey, Failure, backoff_key
from ipamd.pool.eni_states import LEAVING, EniState
from ipamd.pool.plan import plan
from ipamd.pool.pool import NEVER, Pool
from ipamd.pool.targets import Demand
from ipamd.pool.view import NodeView

# A /80 never runs out. This is more pods than any node runs.
_PLENTY = 1 << 16


def capacity(pool: Pool, name: str = NODE_POOL, by: float = NEVER) -> int:
    """The most pods that a pool could have, if other pools kept the ENIs that their pods are on."""
    spec, egress = pool.specs.get(name), pool.targets.egress
    if spec and 4 not in spec.families:
        return V4_EGRESS.num_addresses - 3 if egress else _PLENTY
    entries = pool.table.entries_of(name)
    held = sum(entry.held for entry in entries)
    if not pool.targets.changes_ec2:
        return held
    card = card_of_pool(name)
    attached = len(pool.places_in_use(card))
    leaving = sum(e.is_managed and pool.state_of(e.id) in LEAVING for e in pool.on_card(card))
    idle_elsewhere = _idle_in_other_pools(pool, name, by)
    more = pool.eni_limit(card) - attached + leaving + idle_elsewhere
    slots = pool.limits.slots
    empty = max(more, 0) * slots + sum(max(slots - len(s.eni.blocks), 0) for s in entries)
    if not pool.targets.prefixes:
        return held + empty
    # A prefix will replace each idle single address.
    idle = sum(len(entry.singles) for entry in entries)
    return held - idle + (empty + idle) * PREFIX_SIZE


def reason_to_fail(
    pool: Pool,
    instance_type: str,
    ahead: int,
    arrived: float,
    deadline: float,
    now: float,
    name: str = NODE_POOL,
) -> NoAddress | None:
    """None if waiting may help. `ahead` counts the pods before this one in its pool's queue."""
    if name not in pool.specs:
        unavailable = pool.unavailable.get(name)
        if unavailable is None and not is_default_pool(name):
            return NoAddress(
                f"ENIConfig {name} no longer exists", "create it again, or name another"
            )
        if unavailable and unavailable.at >= arrived:
            return NoAddress(unavailable.problem.cause, unavailable.problem.remedy)
        return None
    spec, used, most = pool.specs[name], _used(pool, name), capacity(pool, name, deadline)
    if ahead:
        return _full(pool, name, most, instance_type, ahead, now) if used + ahead >= most else None
    entries = pool.table.entries_of(name)
    lacks_prefix6 = 6 in spec.families and not any(entry.eni.prefixes6 for entry in entries)
    cooldowns = pool.table.cooldowns(name)
    if cooldowns and cooldowns[0] <= deadline and not lacks_prefix6:
        return None

    # Only a refusal that came after the pod arrived can fail it. An older one is retried first.
    refusals = {
        key: failure
        for key, failure in pool.backoff.refusals.items()
        if failure.at >= arrived and not failure.error.transient
    }
    ceilings = {
        key: shortage.most
        for key, shortage in pool.backoff.shortages.items()
        if shortage.applies_to(arrived) or key[1]
    }
    denied = any(not failure.error.transient for failure in pool.backoff.refusals.values())
    if used + len(cooldowns) < most and not (denied or ceilings or lacks_prefix6 or pool.cordoned):
        return None  # the usual case needs no plan
    view = NodeView(pool, now, refusals, ceilings).pool(name)
    planned = plan(view, Demand(wanted=1), pool.limits, pool.targets_of(name))
    growth = [step for step in planned.now if isinstance(step, steps.GROWTH)]
    refused = [refusals[backoff_key(step)] for step in growth if backoff_key(step) in refusals]
    could_free_a_place = planned.needs_place and _idle_in_other_pools(pool, name, deadline)
    if pool.needs_resync and (steps.Describe, None) in refusals:
        refused = [refusals[steps.Describe, None]]
    elif could_free_a_place and (refusal := pool.create_refused(name, now)):
        refused = [refusal]  # which is why no place is freed
    elif lacks_prefix6 and refused and not view.growing:
        pass  # IPv4 addresses alone would not do
    elif (
        view.growing
        or len(refused) < len(growth)
        or (any(entry.free for entry in entries) and not lacks_prefix6)  # its link is not up yet
        or any(isinstance(step, steps.RELEASE) for step in pool.running)  # which makes room
        or any(v.busy and v.room for v in view.attached)
        or (could_free_a_place and not pool.cordoned)
    ):
        return None
    elif (planned.needs_place and lacks_prefix6) or used + len(cooldowns) >= most:
        return _full(pool, name, most, instance_type, 0, now)
    # An ENI that EC2 refuses to fill has been left out of the plan.
    own = {None, *(entry.eni.id for entry in entries)}
    refused += [s for (kind, about), s in refusals.items() if kind in steps.GROWTH and about in own]
    if refused:
        error, origin = refused[0].error, f" for {spec.origin}" if spec.origin else ""
        return NoAddress(f"no address is free{origin}, and {error.cause}", error.remedy)
    if pool.cordoned and pool.free_places(card_of_pool(name)):
        return NoAddress(
            f"the node's ENIs are full, with {used} pods, and a cordoned node gets no more ENIs",
            "uncordon the node, or set AWS_MANAGE_ENIS_NON_SCHEDULABLE=true",
        )
    subnets = {subnet.id: subnet for subnet in (*spec.subnets, *(s.eni.subnet for s in entries))}
    short = {s: ceilings[s.id, False] for s in subnets.values() if (s.id, False) in ceilings}
    if short:
        return _subnets_full(pool, name, short, now)
    if lacks_prefix6 and not pool.targets.changes_ec2:
        return NoAddress(
            "no ENI of the node has an IPv6 prefix, and ipamd is set to change nothing in EC2",
            "assign a /80 to its primary ENI",
        )
    return None


def timeout_error(pool: Pool, seconds: float, arrived: float, name: str = NODE_POOL) -> NoAddress:
    """For a pod that arrived at `arrived`, and has waited for `seconds` without an address."""
    cause = f"no address came within {seconds:g} s"
    if unavailable := pool.unavailable.get(name):
        return NoAddress(f"{cause}: {unavailable.problem.cause}", unavailable.problem.remedy)
    if name not in pool.specs:
        return NoAddress(
            f"{cause}: the pool's subnets are not known yet",
            "see in ipamd's log whether it reaches the Kubernetes API and EC2",
        )
    # A refusal is the reason only if its backoff delayed a step while the pod was waiting.
    if refusals := [
        failure
        for key, failure in pool.backoff.refusals.items()
        if failure.due(arrived) > arrived and _can_delay(pool, name, key, failure)
    ]:
        error = max(refusals, key=lambda failure: failure.at).error
        return NoAddress(f"{cause}: {error.cause}", error.remedy)
    for eni in pool.managed():
        if pool.pool_of(eni) == name and pool.states.ignoring_removal(eni.id) is not EniState.READY:
            return NoAddress(
                f"{cause}: {eni.id} is attached, but no link with its MAC {eni.mac} is up",
                "look for the ENA driver's messages in `dmesg`",
            )
    return NoAddress(
        f"{cause}: EC2 is slow to answer",
        "the kubelet will try again; WARM_IP_TARGET keeps more addresses at hand",
    )


def _can_delay(pool: Pool, name: str, key: BackoffKey, failure: Failure) -> bool:
    """Whether a pod of this pool may have to wait for such a step. A release can make room."""
    kind, about = key
    if kind is steps.Create:
        spec = pool.specs[name]
        if about not in [(name, subnet.id, spec.groups) for subnet in spec.subnets]:
            return False
        # If nothing else could help the pod, a lasting refusal would have failed it at once.
        return failure.error.transient
    if kind in (steps.Assign, steps.AssignPrefix6):
        return any(entry.eni.id == about for entry in pool.table.entries_of(name))
    return kind is not steps.SetDeleteOnTermination


def _used(pool: Pool, name: str) -> int:
    entries = pool.table.entries_of(name)
    return max(sum(entry.used for entry in entries), sum(entry.used6 for entry in entries))


def _idle_in_other_pools(pool: Pool, name: str, by: float) -> int:
    """Counts other pools' ENIs that will be idle by then, so that their places can be taken."""
    table = pool.table
    cooling = [table.eni_of(address) for address, until in table.cooling.items() if until > by]
    return sum(
        entry.pool != name
        and entry.eni.place.card == card_of_pool(name)
        and entry.eni.is_removable
        and not (entry.used or entry.used6 or entry.eni in cooling)
        for entry in table.entries.values()
    )


def _cooling(pool: Pool, name: str, now: float) -> str:
    cooldowns = pool.table.cooldowns(name)
    if not cooldowns:
        return ""
    return f", {len(cooldowns)} cooling (the next is free in {max(cooldowns[0] - now, 0):.0f} s)"


def _full(
    pool: Pool, name: str, most: int, instance_type: str, ahead: int, now: float
) -> NoAddress:
    limits, targets, card = pool.limits, pool.targets, card_of_pool(name)
    origin = f"network {name}" if card else pool.specs[name].origin
    state = f"{_used(pool, name)} of {most} addresses{origin and f' for {origin}'} are in use"
    state += _cooling(pool, name, now) + (f", {ahead} more pods are waiting" if ahead else "")
    remedies = ["lower IP_COOLDOWN_PERIOD"] if pool.table.cooldowns(name) else []
    if not targets.changes_ec2:
        return NoAddress(
            f"the node is full: {state}, and ipamd is set to change nothing in EC2",
            ", ".join([*remedies, "assign more addresses to the node's ENIs"])
            + ", or unset DISABLE_NETWORK_RESOURCE_PROVISIONING and ENABLE_IMDS_ONLY_MODE",
        )
    enis = targets.eni_limit(limits, card)
    is_capped = enis < limits.enis_on(card)
    bound = f"{'MAX_ENI' if is_capped else instance_type} allows {enis}"
    bound += f" ENIs with {limits.slots} {'prefixes' if targets.prefixes else 'addresses'} each"
    if pool.eni_limit(card) < enis:
        bound += ", and ENABLE_POD_ENI keeps 1 of them for a trunk"
    others = pool.on_card(card)
    if count := sum(eni.ownership in (Ownership.UNTAGGED, Ownership.UNMANAGED) for eni in others):
        bound += f", and {count} of them {'is' if count == 1 else 'are'} not ours"
    on_card = [entry for entry in pool.table.entries.values() if entry.eni.place.card == card]
    if count := len(on_card) - len(pool.table.entries_of(name)):
        bound += f", and {count} of them cannot serve this pool"
    if targets.prefixes and any(prefixes for _, prefixes in pool.backoff.shortages):
        bound += ", and single addresses fill their slots because the subnet has no free /28"
        remedies.append("reserve a range of the subnet for prefixes")
    if is_capped:
        remedies.append("raise MAX_ENI")
    if limits.prefixes and not targets.prefixes:
        remedies.append("set ENABLE_PREFIX_DELEGATION=true")
    remedies.append("use a larger instance type")
    if card:
        last = "run fewer pods that ask for every network card"
    elif not all(map(is_default_pool, (name, *(eni.pool for eni in pool.managed())))):
        last = "run fewer pools on one node"
    else:
        last = f"set the kubelet's maxPods to {most + 2} so that the scheduler looks elsewhere"
    return NoAddress(f"the node is full: {state} ({bound})", f"{', '.join(remedies)}, or {last}")


def _subnets_full(pool: Pool, name: str, free: dict[Subnet, int], now: float) -> NoAddress:
    spec = pool.specs[name]
    states = [
        f"{subnet} has {'1 free address, and an ENI needs 2' if count else 'no free address'}, "
        f"of its {subnet.capacity}"
        for subnet, count in free.items()
    ]
    origin = f" of {spec.origin}" if spec.origin else ""
    return NoAddress(
        f"{', and '.join(states)}; this node's pods{origin} use {_used(pool, name)}"
        + _cooling(pool, name, now),
        f"{spec.remedy}, or free addresses there: lower WARM_ENI_TARGET, WARM_IP_TARGET or "
        "MINIMUM_IP_TARGET on its nodes, or run `ipamctl cleanup`",
    )
