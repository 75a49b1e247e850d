"""Keeps the rules for marks, SNAT and forwarding as declared."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ipamd import metrics
from ipamd.agent.wakeup import Wakeup, now
from ipamd.datapath import sysctl
from ipamd.datapath.family import BOTH, FORWARDING
from ipamd.datapath.nat import backend, iptables_nft, nft_table
from ipamd.datapath.nat.rules import Change, Rules
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.errors import KernelError

log = logging.getLogger(__name__)

# iptables reports no changes, so it is read this often.
_POLL_SECONDS = 20.0
_RETRY_SECONDS = 1.5
# The pause between two comparisons. kube-proxy may change its rules all the time.
_PAUSE_SECONDS = 0.2


class NatRepair:
    def __init__(self, name: str, monitor: TableMonitor) -> None:
        self.written = Wakeup()  # notified when newly declared rules have reached the kernel
        self._backend = backend.Backend(name)
        self._wakeup = Wakeup()
        self._legacy_wakeup = Wakeup()
        self._wanted: dict[int, Rules] = {}
        self._applied: dict[int, Rules] | None = {}  # None while new rules are being written
        self._applied_to_legacy: dict[int, Rules] = {}
        # The families that may have rules and need none. Forwarding stays on after IPv6 pods have
        # gone, and so shows that an earlier daemon may have left rules for them.
        self._to_clear = {6} if sysctl.read(FORWARDING[6]) == "1" else set()
        self._edited = True  # other software may have changed our table
        self._failure = ""
        metrics.REPAIRS.labels(name)
        metrics.ERRORS.labels(name)
        if name == "nftables":
            port = self._backend.netlink.port
            monitor.watch(nft_table.TABLES.values(), port, self._note_own_table)
            monitor.watch(iptables_nft.FILTER_TABLES, port, lambda _: self._wakeup.notify())

    @property
    def is_current(self) -> bool:
        return self._wanted == self._applied

    def declare(self, wanted: dict[int, Rules]) -> None:
        self._to_clear = {*self._to_clear, *self._wanted} - wanted.keys()
        self._wanted = wanted
        if not self.is_current:
            self._wakeup.notify()

    async def start(self) -> None:
        """Raises KernelError if the back end's own rules cannot be written."""
        await self._converge()
        await self._converge_legacy()

    async def run(self) -> None:
        last_read = None  # the rules' generation just before they were last compared
        paused_until = 0.0
        while True:
            await self._wakeup.wait(now() + (_POLL_SECONDS if self.is_current else _RETRY_SECONDS))
            if self.is_current:
                await asyncio.sleep(paused_until - now())
            generation, began = self._backend.generation(), now()
            if generation is not None and generation == last_read and self.is_current:
                continue
            try:
                await self._converge()
            except (KernelError, OSError) as error:
                self._note_failure(error)
            last_read = None if self._failure else generation
            paused_until = now() + min(max(_PAUSE_SECONDS, 10 * (now() - began)), _RETRY_SECONDS)

    async def run_legacy(self) -> None:
        """A task of its own, so that a wait for the xtables lock delays no repair of our table."""
        while self._backend.name == "nftables":  # the other back end compares both modes itself
            await self._legacy_wakeup.wait(now() + _POLL_SECONDS)
            await self._converge_legacy()

    async def finish(self, seconds: float) -> None:
        """Gives `run` that long to write what has just been declared."""
        deadline = now() + seconds
        while not self.is_current and now() < deadline:
            await asyncio.sleep(0.01)

    async def _converge(self) -> None:
        wanted, cleared, is_new = self._wanted, set(self._to_clear), not self.is_current
        is_repair = not (is_new or cleared)
        edited, self._edited = self._edited, False
        postponed: list[Change] = []
        self._applied = None if is_new else wanted
        try:
            changes = await _apply(partial(self._backend.compare, wanted, edited), postponed)
        except BaseException:
            self._edited |= edited
            raise
        self._applied = wanted
        nothing = backend.nothing(cleared)

        def compare_others() -> Iterator[Change]:
            yield from postponed
            yield from self._backend.compare(nothing)
            yield from self._backend.compare_other_nftables(nothing | wanted)

        try:
            others = await _apply(compare_others)
            self._to_clear -= cleared
            self._failure = ""
            metrics.NAT_RECONCILES.labels("success").inc()
        except (KernelError, OSError) as error:
            self._note_failure(error)
            others = []
        self._report(changes + others if is_repair else others, is_repair)
        if not is_repair:
            self.written.notify()
            self._legacy_wakeup.notify()

    async def _converge_legacy(self) -> None:
        wanted = backend.nothing(BOTH) | (self._applied or self._wanted)
        try:
            changes = await _apply(partial(self._backend.compare_legacy, wanted))
        except KernelError as error:
            self._note_failure(error)
        else:
            self._report(changes, is_repair=wanted == self._applied_to_legacy)
            self._applied_to_legacy = wanted

    def _report(self, changes: list[Change], is_repair: bool) -> None:
        for change in changes:
            if is_repair:
                metrics.REPAIRS.labels(self._backend.name).inc(len(change.chains))
                log.warning("repaired %s", change)
            else:
                log.info("updated %s", change)

    def _note_own_table(self, changed: bool) -> None:
        self._edited |= changed
        self._wakeup.notify()

    def _note_failure(self, error: KernelError | OSError) -> None:
        metrics.ERRORS.labels(self._backend.name).inc()
        metrics.NAT_RECONCILES.labels("error").inc()
        if str(error) != self._failure:
            log.error("%s", error)
        self._failure = str(error)


async def _apply(
    compare: Callable[[], Iterable[Change]], postponed: list[Change] | None = None
) -> list[Change]:
    """Finds and applies the changes in a thread, since that may run programs.

    If `postponed` is given, it gets the changes that can wait.
    """

    def work() -> list[Change]:
        done = []
        for change in compare():
            if change.can_wait and postponed is not None:
                postponed.append(change)
            else:
                change.apply()
                done.append(change)
        return done

    return await asyncio.to_thread(work)
