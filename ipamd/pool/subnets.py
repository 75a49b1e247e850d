"""Chooses a pool's subnets and security groups, from its configuration and the VPC's subnets."""

from collections.abc import Sequence

from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.model import Eni, Instance, PoolChoice, PoolSpec, SubnetInfo, is_default_pool

DISCOVERY_TAG = "kubernetes.io/role/cni"
# A subnet with keys that start like this is only for the clusters that they name.
CLUSTER_KEY = "cni.networking.k8s.aws/cluster/"


def from_settings(settings: Settings) -> PoolChoice:
    """The node's own pool, when no ENIConfig describes it."""
    groups = ",".join(sorted(settings.security_groups))
    given = {"IPAMD_SUBNET_TAGS": _tags(settings.subnet_tags), "IPAMD_SECURITY_GROUPS": groups}
    origin = " and ".join(f"{name}={value}" for name, value in given.items() if value)
    return PoolChoice(origin, subnet_tags=settings.subnet_tags, groups=settings.security_groups)


def resolve(
    choice: PoolChoice, subnets: Sequence[SubnetInfo], instance: Instance, settings: Settings
) -> PoolSpec | Problem:
    """`subnets` are those of the VPC that EC2 lists."""
    if all(info.subnet.id != instance.subnet.id for info in subnets):
        # It may belong to another account. Metadata has told us all but its tags and its room.
        subnets = [*subnets, SubnetInfo(instance.subnet, instance.zone, 0, {}, ipv6=True)]
    near = [info for info in subnets if info.zone == instance.zone]
    excluded: frozenset[str] = frozenset()
    if choice.subnet_ids:
        if problem := _misplaced(choice, subnets, instance):
            return problem
        chosen = [info for info in near if info.subnet.id in choice.subnet_ids]
        remedy = f"give {choice.origin} a subnet that has room"
    elif choice.subnet_tags:
        chosen = [info for info in near if _has_tags(info, choice)]
        remedy = f"tag another subnet in {instance.zone} with {_tags(choice.subnet_tags)}"
    elif settings.subnet_discovery:
        roles = {info.subnet.id: info.tags.get(DISCOVERY_TAG) for info in near}
        excluded = frozenset(id for id, role in roles.items() if role and role.strip() == "0")
        excluded |= {f.subnet.id for f in near if _for_other_clusters(f, settings.cluster_name)}
        wanted = {instance.subnet.id, *(id for id, role in roles.items() if role is not None)}
        chosen = [info for info in near if info.subnet.id in wanted - excluded]
        remedy = f"tag another subnet in {instance.zone} with {DISCOVERY_TAG}=1"
        if any(_for_other_clusters(info, settings.cluster_name) for info in near):
            remedy += f", or add {CLUSTER_KEY}{settings.cluster_name} to one of another cluster"
    else:
        chosen = [info for info in near if info.subnet.id == instance.subnet.id]
        remedy = f"set ENABLE_SUBNET_DISCOVERY=true and tag a subnet with {DISCOVERY_TAG}=1"

    origin = choice.origin or "this node"
    if not chosen:
        return Problem(f"no subnet in {instance.zone} is left for the pods of {origin}", remedy)
    if settings.ipv4 and not (chosen := [info for info in chosen if info.subnet.cidr]):
        return Problem(
            f"no subnet of {origin} has an IPv4 block", "choose another, or set ENABLE_IPv4=false"
        )
    if settings.ipv6 and not (chosen := [info for info in chosen if info.ipv6]):
        return Problem(
            f"no subnet of {origin} has an IPv6 block", "give it one, or set ENABLE_IPv6=false"
        )
    if settings.ipv6:
        excluded |= {info.subnet.id for info in near if not info.ipv6}
    chosen.sort(key=lambda info: (-info.free, info.subnet != instance.subnet, info.subnet.id))
    chosen.sort(key=lambda info: info.subnet.cidr is not None)  # an IPv6-only one is never full
    return PoolSpec(
        subnets=tuple(info.subnet for info in chosen),
        groups=_groups(choice, instance),
        families=settings.families,
        origin=choice.origin,
        remedy=remedy,
        any_subnet=not (choice.subnet_ids or choice.subnet_tags),
        excluded=excluded,
        primary=not choice.subnet_ids,  # an ENIConfig's pods are never on it
    )


def still_matches(spec: PoolSpec, choice: PoolChoice, instance: Instance) -> bool:
    """Whether a spec that was stored before a restart matches this choice."""
    same_subnets = set(choice.subnet_ids) in (set(), {subnet.id for subnet in spec.subnets})
    return same_subnets and (spec.origin, spec.groups) == (choice.origin, _groups(choice, instance))


def _groups(choice: PoolChoice, instance: Instance) -> frozenset[str]:
    """An ENIConfig without security groups requires those of the primary ENI."""
    return choice.groups or frozenset(instance.security_groups if choice.subnet_ids else ())


def follows_primary_groups(settings: Settings) -> bool:
    """Whether the node's pool has no security groups of its own, and may change those of ENIs."""
    return settings.changes_ec2 and not (settings.custom_networking or settings.security_groups)


def with_outdated_groups(managed: Sequence[Eni]) -> list[Eni]:
    """The ENIs of the default pools whose security groups are not those of the primary ENI."""
    groups = next((eni.groups for eni in managed if eni.is_primary), None)
    return [eni for eni in managed if groups and is_default_pool(eni.pool) and eni.groups != groups]


def needs_subnet_list(choice: PoolChoice) -> bool:
    """If not, the pool can use the node's own subnet until EC2 has listed the others."""
    return bool(choice.subnet_ids or choice.subnet_tags)


def _misplaced(
    choice: PoolChoice, subnets: Sequence[SubnetInfo], instance: Instance
) -> Problem | None:
    zones = {info.subnet.id: info.zone for info in subnets}
    remedy = f"give it a subnet of {instance.vpc_id} in {instance.zone}"
    for subnet_id in choice.subnet_ids:
        named = f"{choice.origin} names {subnet_id}"
        if subnet_id not in zones:
            return Problem(f"{named}, which is not a subnet of the node's VPC", remedy)
        if zones[subnet_id] != instance.zone:
            return Problem(
                f"{named}, which is in {zones[subnet_id]}, not in the node's zone", remedy
            )
    return None


def _for_other_clusters(info: SubnetInfo, cluster: str) -> bool:
    named = {key.removeprefix(CLUSTER_KEY) for key in info.tags if key.startswith(CLUSTER_KEY)}
    return bool(cluster and named) and DISCOVERY_TAG in info.tags and cluster not in named


def _has_tags(info: SubnetInfo, choice: PoolChoice) -> bool:
    return all(
        key in info.tags and value in (None, info.tags[key]) for key, value in choice.subnet_tags
    )


def _tags(pairs: tuple[tuple[str, str | None], ...]) -> str:
    return ",".join(key if value is None else f"{key}={value}" for key, value in pairs)
