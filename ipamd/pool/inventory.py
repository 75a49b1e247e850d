"""What EC2 holds for this node, as far as it has confirmed.

EC2 is eventually consistent, so a Describe can be seconds out of date. The reply to a recent change
therefore wins over a Describe. If the two differ, the pool sends another Describe later.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from ipaddress import IPv6Network

from ipamd.model import PREFIX_SIZE, Attachment, Block, Change, Confirmed, Eni

SETTLE_SECONDS = 10.0  # how long a Describe may take to show a change
# For this long after a release, a Describe that still shows it makes the pool release it again.
_RELEASE_MEMORY_SECONDS = 600.0


class Inventory:
    def __init__(self, confirmed: Confirmed) -> None:
        # Every ENI attached to the instance, ours or not, and ours that are attached to nothing.
        self.enis = {eni.id: eni for eni in confirmed.enis}
        # Blocks that are being unassigned. Pods do not get them even if a Describe still shows
        # them, because the call may take effect at any moment.
        self.withdrawn = set(confirmed.withdrawn)
        self._changed = {(c.eni_id, c.block): c for c in confirmed.changes}
        self._releases = {(c.eni_id, c.block): c for c in confirmed.releases}
        self._regrouped_at: dict[str, float] = {}  # when an ENI's security groups last changed

    def confirmed(self, leaving: frozenset[str], in_flight: bool) -> Confirmed:
        return Confirmed(
            tuple(self.enis.values()),
            frozenset(self.withdrawn),
            leaving,
            tuple(self._changed.values()),
            in_flight,
            tuple(self._releases.values()),
        )

    def created(self, eni: Eni, now: float) -> None:
        self.enis[eni.id] = replace(eni, blocks=frozenset())
        self._note(eni.id, [None], now)
        self.assigned(eni.id, eni.blocks, now)

    def attached(self, eni_id: str, attachment: Attachment, now: float) -> None:
        self.enis[eni_id] = replace(self.enis[eni_id], attachment=attachment)
        self._note(eni_id, [None], now)

    def deleted(self, eni_id: str, now: float) -> None:
        self.withdrawn -= self.enis.pop(eni_id).blocks
        self._releases |= _changes(eni_id, [None], now)
        self._note(eni_id, [None], now)

    def assigned(self, eni_id: str, blocks: frozenset[Block], now: float) -> None:
        # If we thought that another ENI had one of these, somebody else unassigned it there.
        near = {int(block.network_address) // PREFIX_SIZE for block in blocks}
        for other in list(self.enis.values()):
            close = [old for old in other.blocks if int(old.network_address) // PREFIX_SIZE in near]
            if stale := {old for old in close for new in blocks if _overlap(old, new)}:
                self.unassigned(other.id, frozenset(stale), now)
        eni = self.enis[eni_id]
        self.enis[eni_id] = replace(eni, blocks=eni.blocks | blocks)
        for block in blocks:
            self._releases.pop((eni_id, block), None)
        self._note(eni_id, blocks, now)

    def assigned6(self, eni_id: str, prefix: IPv6Network, now: float) -> None:
        eni = self.enis[eni_id]
        self.enis[eni_id] = replace(eni, prefixes6=eni.prefixes6 | {prefix})
        self._note(eni_id, [None], now)

    def regrouped(self, eni_id: str, groups: frozenset[str], now: float) -> None:
        self.enis[eni_id] = replace(self.enis[eni_id], groups=groups)
        self._regrouped_at[eni_id] = now

    def released(self, eni_id: str, blocks: frozenset[Block], now: float) -> None:
        self._releases |= _changes(eni_id, blocks, now)
        self.unassigned(eni_id, blocks, now)

    def unassigned(self, eni_id: str, blocks: frozenset[Block], now: float) -> None:
        eni = self.enis[eni_id]
        self.enis[eni_id] = replace(eni, blocks=eni.blocks - blocks)
        self.withdrawn -= blocks
        self._note(eni_id, blocks, now)

    def observe(
        self, described: Iterable[Eni], asked: float, with_detached: bool, busy: Collection[str]
    ) -> bool:
        """Merges a Describe that was sent at `asked`. True if some of it had to be ignored."""
        settled = asked - SETTLE_SECONDS
        self._forget(settled)
        self._regrouped_at = {id: at for id, at in self._regrouped_at.items() if at > settled}
        seen = {eni.id: eni for eni in described}
        merged = {}
        for eni_id in {**self.enis, **seen}:
            known, found = self.enis.get(eni_id), seen.get(eni_id)
            if eni_id in busy or (known and known.is_primary and not found):
                eni = known
            elif known and not known.attachment and not found and not with_detached:
                eni = seen[eni_id] = known  # this Describe did not ask for it
            else:
                eni = self._merge(eni_id, known, found, asked)
            if eni:
                merged[eni_id] = eni
        self.enis = merged
        for eni_id, block in self._releases:
            if block and eni_id in merged and block in merged[eni_id].blocks:
                self.withdrawn.add(block)
        self.withdrawn &= {block for eni in merged.values() for block in eni.blocks}
        return merged != seen

    def deleted_but_described(self) -> list[str]:
        return [eni_id for eni_id in self.enis if (eni_id, None) in self._releases]

    def _merge(self, eni_id: str, known: Eni | None, found: Eni | None, now: float) -> Eni | None:
        just_changed = (eni_id, None) in self._changed
        if known is None or found is None:
            return known if just_changed else found
        if just_changed and known.attachment:
            prefixes6 = known.prefixes6 | found.prefixes6
            found = replace(found, attachment=known.attachment, prefixes6=prefixes6)
        if eni_id in self._regrouped_at:
            found = replace(found, groups=known.groups)
        elif found.groups != known.groups:
            self._regrouped_at[eni_id] = now  # an older Describe must not bring the old ones back
        recent = {block for owner, block in self._changed if owner == eni_id and block}
        blocks = (found.blocks - recent) | (known.blocks & recent)
        # A later Describe may be older than this one, and must not bring these back.
        self._changed |= _changes(eni_id, known.blocks - blocks, now)
        return replace(found, blocks=blocks)

    def _note(self, eni_id: str, blocks: Iterable[Block | None], now: float) -> None:
        self._forget(now - 12 * SETTLE_SECONDS)  # far longer than any Describe takes
        self._changed |= _changes(eni_id, blocks, now)

    def _forget(self, before: float) -> None:
        for times, limit in (
            (self._changed, before),
            (self._releases, before - _RELEASE_MEMORY_SECONDS),
        ):
            for key in [key for key, change in times.items() if change.at <= limit]:
                del times[key]


def _changes(
    eni_id: str, blocks: Iterable[Block | None], now: float
) -> dict[tuple[str, Block | None], Change]:
    return {(eni_id, block): Change(eni_id, block, now) for block in blocks}


def _overlap(one: Block, other: Block) -> bool:
    host_bits = 32 - min(one.prefixlen, other.prefixlen)
    return int(one.network_address) >> host_bits == int(other.network_address) >> host_bits
