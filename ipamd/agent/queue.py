"""ADDs that found no address, waiting for one: first come, first served in each pool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ipamd import metrics
from ipamd.agent.bell import Bell, now
from ipamd.agent.ledger import Ledger
from ipamd.errors import NoAddress
from ipamd.model import Pod, Sandbox
from ipamd.pool import outlook

# The scrub of conntrack that ends a cooldown must fit before the deadline too.
_THAW_SECONDS = 0.25


@dataclass(eq=False)
class Ticket:
    sandbox: Sandbox
    pod: Pod | None
    arrived: float
    pool: str
    bell: Bell = field(default_factory=Bell)
    deleted: bool = False


class Queue:
    def __init__(self, ledger: Ledger, patience: float) -> None:
        self.tickets: list[Ticket] = []
        self._lines: dict[str, list[Ticket]] = {}  # the same, by pool; no line is empty
        self._ledger = ledger
        self._patience = patience
        self._expected: dict[Pod, str] = {}
        self._listeners: list[Callable[[Pod | None, NoAddress, str], None]] = []
        ledger.on_change(self._call_first)

    @property
    def wanted(self) -> Mapping[str, int]:
        """By pool, the pods that wait for an address and those whose ADD is yet to come."""
        wanted = {name: len(line) for name, line in self._lines.items()}
        for name in self._expected.values():
            wanted[name] = wanted.get(name, 0) + 1
        return wanted

    def expect(self, pods: Mapping[Pod, str]) -> None:
        """Says which pods are scheduled here and have no address yet, and the pool of each."""
        book = self._ledger.book
        counted = {*book.kept.values(), *(ticket.pod for ticket in self.tickets)}
        self._expected = {
            pod: pool for pod, pool in pods.items() if pod not in book.pods and pod not in counted
        }
        self._ledger.changed()

    def arrive(self, pod: Pod | None, pool: str) -> None:
        self._ledger.pool.arrive(pool, now())
        if pod:
            self._expected.pop(pod, None)

    def on_refusal(self, listener: Callable[[Pod | None, NoAddress, str], None]) -> None:
        self._listeners.append(listener)

    @property
    def last_arrival(self) -> float | None:
        return self.tickets[-1].arrived if self.tickets else None

    def must_wait(self, pool: str) -> bool:
        return pool in self._lines or self._ledger.pool.pick(pool) is None

    async def wait(self, sandbox: Sandbox, pod: Pod | None, name: str) -> None:
        """Returns when the sandbox can take an address, which it must do before it next awaits."""
        pool, instance_type = self._ledger.pool, self._ledger.instance.type
        ticket = Ticket(sandbox, pod, now(), name)
        deadline = ticket.arrived + self._patience
        self.tickets.append(ticket)
        line = self._lines.setdefault(name, [])
        line.append(ticket)
        self._ledger.changed()
        try:
            while not ticket.deleted:
                ahead = line.index(ticket)
                if sandbox in pool.book.allocations or (not ahead and pool.pick(name) is not None):
                    return
                if now() >= deadline:
                    raise outlook.too_late(pool, self._patience, name)
                if refusal := outlook.hopeless(
                    pool,
                    instance_type,
                    ahead,
                    ticket.arrived,
                    deadline - _THAW_SECONDS,
                    now(),
                    name,
                ):
                    raise refusal
                await ticket.bell.wait(deadline)
            raise NoAddress(
                "the sandbox was deleted while it waited for an address",
                "ADD it again if it is needed",
            )
        except NoAddress as error:
            for listener in self._listeners:
                listener(pod, error, name)
            raise
        finally:
            self.tickets.remove(ticket)
            line.remove(ticket)
            if not line:
                del self._lines[name]
            self._ledger.changed()
            metrics.WAIT_SECONDS.observe(now() - ticket.arrived)

    def abandon(self, sandbox: Sandbox) -> None:
        for ticket in self.tickets:
            if ticket.sandbox == sandbox:
                ticket.deleted = True
                ticket.bell.ring()

    def _call_first(self) -> None:
        for line in self._lines.values():
            line[0].bell.ring()
