"""How many addresses a node is short of, or has too many of."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple, Self

from ipamd.config import Settings
from ipamd.errors import SettingsError
from ipamd.model import PREFIX_SIZE, Limits, Ownership

# When sizing by demand, this many addresses above the target are not worth an EC2 call.
SLACK = 2
_LEAST_RESERVE = 3
# With fewer warm addresses than this, the pool does not rely on cooldowns to end in time.
_LEAST_WARM = 2


class Sizing(Enum):
    DEMAND = "by demand"
    ADDRESSES = "WARM_IP_TARGET"
    ENIS = "WARM_ENI_TARGET"
    PREFIXES = "WARM_PREFIX_TARGET"


@dataclass(frozen=True)
class Targets:
    sizing: Sizing = Sizing.DEMAND
    warm: int = 0  # in the sizing's own unit
    minimum: int = 0
    prefixes: bool = False
    max_enis: int = 0
    changes_ec2: bool = True
    cooldown: float = 30
    egress: int | None = None  # the family in which pods get an extra, node-local address
    reserves: bool = True  # whether sizing by demand keeps any spare while no pod arrives
    manages_untagged: bool | None = None  # None if MANAGE_UNTAGGED_ENI is not set
    trunk: bool = False  # keep a place free for a trunk ENI, until one is attached
    all_cards: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        prefixes = settings.prefix_delegation
        if settings.warm_ip_target or settings.minimum_ip_target:
            sizing, warm = Sizing.ADDRESSES, settings.warm_ip_target or 0
        elif prefixes and settings.warm_prefix_target is not None:
            sizing, warm = Sizing.PREFIXES, settings.warm_prefix_target
        elif settings.warm_eni_target is None:
            sizing, warm = Sizing.DEMAND, 0
        elif prefixes:
            # An ENI's worth of prefixes would be hundreds of addresses, which nobody means.
            sizing, warm = Sizing.PREFIXES, 1
        else:
            sizing, warm = Sizing.ENIS, settings.warm_eni_target
        is_set = "manage_untagged" in settings.model_fields_set
        return cls(
            sizing,
            warm,
            settings.minimum_ip_target or 0,
            prefixes,
            settings.max_eni,
            settings.changes_ec2,
            settings.cooldown,
            settings.egress_family,
            manages_untagged=settings.manage_untagged if is_set else None,
            trunk=settings.pod_eni,
            all_cards=settings.multi_nic,
        )

    def takes_untagged(self, known: Ownership | None) -> bool:
        """Whether to manage an untagged ENI. `known` is what the node last recorded for it.

        Earlier releases left such ENIs alone, so an upgrade takes them only if the setting is set.
        """
        if self.manages_untagged is None:
            return known not in (Ownership.UNTAGGED, Ownership.UNMANAGED)
        return self.manages_untagged

    def for_named_pool(self) -> Self:
        """Such a pool keeps nothing while no pod arrives, so that its ENIs can be removed."""
        return replace(self, sizing=Sizing.DEMAND, warm=0, minimum=0, reserves=False)

    def for_other_card(self) -> Self:
        """Few pods use the cards after the first, so each keeps one spare address."""
        return replace(self, sizing=Sizing.ADDRESSES, warm=1, minimum=1)

    def without_ipv4(self) -> Self:
        return replace(self, sizing=Sizing.ADDRESSES, warm=0, minimum=0)

    def eni_limit(self, limits: Limits, card: int = 0) -> int:
        most = limits.enis_on(card)
        return min(self.max_enis, most) if self.max_enis > 0 else most

    def reserve(self, limits: Limits) -> int:
        """What sizing by demand keeps on a quiet node. Larger nodes see more pods come at once."""
        if not self.reserves:
            return 0
        return _LEAST_RESERVE if self.prefixes else max(_LEAST_RESERVE, limits.slots // 4)

    def __str__(self) -> str:
        text = self.sizing.value + ("" if self.sizing is Sizing.DEMAND else f"={self.warm}")
        return text + (f", MINIMUM_IP_TARGET={self.minimum}" if self.minimum else "")


def check_prefixes(settings: Settings, instance_type: str, limits: Limits) -> None:
    for name, wanted in (
        ("ENABLE_PREFIX_DELEGATION", settings.prefix_delegation),
        ("ENABLE_IPv6", settings.ipv6),
    ):
        if wanted and not limits.prefixes:
            raise SettingsError(
                f"{name} is 'true'",
                f"it must be false on {instance_type}: prefixes need Nitro or bare metal",
            )


class Demand(NamedTuple):
    wanted: int = 0  # pods that need an address and have none
    recent: int = 0  # pods that arrived lately
    throttled: bool = False  # EC2 has throttled the node lately
    active: bool = False  # pods are being added or replaced, so more are likely to come
    burst: bool = False  # pods come faster than EC2 answers


class Counts(NamedTuple):
    """Addresses on the node or being added. Cooling ones count as held, but not as spare."""

    held: int
    spare: int
    fragments: int = 0  # the spare ones whose prefix is partly taken
    cooling: int = 0  # without those that are kept for sticky pods


def shortfall(counts: Counts, demand: Demand, limits: Limits, targets: Targets) -> int:
    """The number of addresses needed. A negative number is the excess that may be released."""
    match targets.sizing:
        case Sizing.ADDRESSES:
            return max(targets.warm + demand.wanted - counts.spare, targets.minimum - counts.held)
        case Sizing.ENIS:
            return targets.warm * limits.slots + demand.wanted - counts.spare
        case Sizing.PREFIXES:
            beyond_fragments = max(demand.wanted - counts.fragments, 0)
            return targets.warm * PREFIX_SIZE + beyond_fragments - (counts.spare - counts.fragments)
        case Sizing.DEMAND:
            return _shortfall_by_demand(counts, demand, limits, targets)


def _shortfall_by_demand(counts: Counts, demand: Demand, limits: Limits, targets: Targets) -> int:
    """It is 0 over a wide range around the target, where a call would change too little."""
    target, left = by_demand(demand, limits, targets), counts.spare - demand.wanted
    if demand.throttled:  # leave the account's calls to nodes whose pods are waiting
        enough = left >= min(targets.reserve(limits), 1)
    elif demand.burst and not targets.prefixes:  # a new ENI is slow, so ask for it early
        enough = left >= target
    else:  # cooling addresses will refill the pool without a call
        enough = left >= target / 2 or (left >= _LEAST_WARM and left + counts.cooling >= target / 2)
    too_many = left > target + headroom(demand, limits, targets) + SLACK
    return 0 if enough and not too_many else target - left


def by_demand(demand: Demand, limits: Limits, targets: Targets) -> int:
    """The spare addresses that sizing by demand aims for."""
    most = 2 * PREFIX_SIZE if targets.prefixes else limits.slots
    reserve = targets.reserve(limits)
    return min(reserve + demand.recent, min(reserve, _LEAST_RESERVE) + most)


def headroom(demand: Demand, limits: Limits, targets: Targets) -> int:
    """What a pool may hold above its target while it is active. It makes no call only for these."""
    applies = targets.sizing is Sizing.DEMAND and demand.active and not targets.prefixes
    return targets.reserve(limits) if applies else 0
