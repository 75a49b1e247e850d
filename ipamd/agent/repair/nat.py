"""Keeps the rules for marks, SNAT and forwarding as declared."""

import asyncio
import logging
from collections.abc import Iterable

from ipamd import metrics
from ipamd.agent.wakeup import Wakeup, now
from ipamd.datapath import sysctl
from ipamd.datapath.family import FORWARDING
from ipamd.datapath.nat import backend, iptables_nft, nft_table
from ipamd.datapath.nat.rules import Change, Rules, RulesByFamily
from ipamd.datapath.netlink.nft_monitor import TableMonitor
from ipamd.errors import KernelError

log = logging.getLogger(__name__)

# iptables reports no changes, so it is read this often.
_POLL_SECONDS = 20.0
_RETRY_SECONDS = 1.5
# Between two comparisons that notices cause. kube-proxy may change its rules all the time.
_PAUSE_SECONDS = 0.2


class NatRepair:
    def __init__(self, name: str, monitor: TableMonitor, written: Wakeup) -> None:
        """`written` rings when newly declared rules have reached the kernel."""
        self._backend = backend.Backend(name)
        self._written = written
        self._wake = Wakeup()
        self._wanted: dict[int, Rules] = {}
        self._applied: dict[int, Rules] = {}
        # The families that may have rules and need none. Forwarding stays on after IPv6 pods have
        # gone, and so shows that an earlier daemon may have left rules for them.
        self._to_clear = {6} if sysctl.read(FORWARDING[6]) == "1" else set()
        self._edited = True  # our table may have been, by somebody else
        self._failure = ""
        metrics.REPAIRS.labels(name)
        metrics.ERRORS.labels(name)
        if name == "nftables":
            port = self._backend.netlink.port
            monitor.watch(nft_table.TABLES.values(), port, self._note_own_table)
            monitor.watch(iptables_nft.FILTER_TABLES, port, lambda _: self._wake.notify())

    @property
    def is_current(self) -> bool:
        return self._wanted == self._applied

    def declare(self, wanted: dict[int, Rules]) -> None:
        self._to_clear = {*self._to_clear, *self._wanted} - wanted.keys()
        self._wanted = wanted
        if not self.is_current:
            self._wake.notify()

    async def converge(self) -> None:
        """Raises KernelError if the back end's own rules cannot be written."""
        wanted, cleared = self._wanted, set(self._to_clear)
        is_repair = self.is_current and not cleared
        edited, self._edited = self._edited, False
        try:
            changes = await asyncio.to_thread(self._write, wanted, edited)
        except KernelError:
            self._edited |= edited
            raise
        self._applied = wanted
        try:
            elsewhere = await asyncio.to_thread(self._write_elsewhere, wanted, cleared)
            self._to_clear -= cleared
            self._failure = ""
        except KernelError as error:
            self._note_failure(error)
            elsewhere = []
        if is_repair:
            for change in changes + elsewhere:
                metrics.REPAIRS.labels(self._backend.name).inc(len(change.chains))
                log.warning("repaired %s", change)
        else:
            for change in elsewhere:
                log.info("updated %s", change)
            self._written.notify()

    async def run(self) -> None:
        last_read = None  # the rules' generation just before they were last compared
        paused_until = 0.0
        while True:
            await self._wake.wait(now() + (_POLL_SECONDS if self.is_current else _RETRY_SECONDS))
            if self.is_current:
                await asyncio.sleep(paused_until - now())
            generation = self._backend.generation()
            if generation is not None and generation == last_read and self.is_current:
                continue
            try:
                await self.converge()
            except KernelError as error:
                self._note_failure(error)
            last_read = None if self._failure else generation
            paused_until = now() + _PAUSE_SECONDS

    async def finish(self, seconds: float) -> None:
        """Gives `run` that long to write what has just been declared."""
        deadline = now() + seconds
        while not self.is_current and now() < deadline:
            await asyncio.sleep(0.01)

    def _write(self, wanted: RulesByFamily, edited: bool) -> list[Change]:
        return _applied(self._backend.compare(wanted, rewrite=edited))

    def _write_elsewhere(self, wanted: dict[int, Rules], cleared: set[int]) -> list[Change]:
        nothing = backend.nothing(cleared)
        changes = _applied(self._backend.compare(nothing))
        return changes + _applied(self._backend.compare_elsewhere(nothing | wanted))

    def _note_own_table(self, changed: bool) -> None:
        self._edited |= changed
        self._wake.notify()

    def _note_failure(self, error: KernelError) -> None:
        metrics.ERRORS.labels(self._backend.name).inc()
        if str(error) != self._failure:
            log.error("%s", error)
        self._failure = str(error)


def _applied(changes: Iterable[Change]) -> list[Change]:
    done = []
    for change in changes:
        change.apply()
        done.append(change)
    return done
