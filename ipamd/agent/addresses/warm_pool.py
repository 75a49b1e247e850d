"""ADDs that found no address, waiting for one: first come, first served in each pool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import Wakeup, now
from ipamd.errors import NoAddress
from ipamd.model import Pod, Sandbox
from ipamd.pool import shortage

# The scrub of conntrack that ends a cooldown must fit before the deadline too.
_THAW_SECONDS = 0.25


@dataclass(eq=False)
class Ticket:
    sandbox: Sandbox
    pod: Pod | None
    arrived: float
    pool: str
    wakeup: Wakeup = field(default_factory=Wakeup)
    deleted: bool = False


class Queue:
    def __init__(self, node_state: NodeState, patience: float) -> None:
        self.tickets: list[Ticket] = []
        self._lines: dict[str, list[Ticket]] = {}  # the same, by pool; no line is empty
        self._node_state = node_state
        self._patience = patience
        self._expected: dict[Pod, str] = {}
        self._listeners: list[Callable[[Pod | None, NoAddress, str], None]] = []
        node_state.on_change(self._call_first)

    @property
    def wanted(self) -> Mapping[str, int]:
        """By pool, the pods that wait for an address and those whose ADD is yet to come."""
        wanted = {name: len(line) for name, line in self._lines.items()}
        for name in self._expected.values():
            wanted[name] = wanted.get(name, 0) + 1
        return wanted

    def expect(self, pods: Mapping[Pod, str]) -> None:
        """Says which pods are scheduled here and have no address yet, and the pool of each."""
        table = self._node_state.table
        counted = {*table.kept.values(), *(ticket.pod for ticket in self.tickets)}
        self._expected = {
            pod: pool for pod, pool in pods.items() if pod not in table.pods and pod not in counted
        }
        self._node_state.changed()

    def arrive(self, pod: Pod | None, pool: str) -> None:
        self._node_state.pool.arrive(pool, now())
        if pod:
            self._expected.pop(pod, None)

    def on_refusal(self, listener: Callable[[Pod | None, NoAddress, str], None]) -> None:
        self._listeners.append(listener)

    @property
    def last_arrival(self) -> float | None:
        return self.tickets[-1].arrived if self.tickets else None

    def must_wait(self, pool: str) -> bool:
        return pool in self._lines or self._node_state.pool.pick(pool) is None

    async def wait(self, sandbox: Sandbox, pod: Pod | None, name: str) -> None:
        """Returns when the sandbox can take an address, which it must do before it next awaits."""
        pool, instance_type = self._node_state.pool, self._node_state.instance.type
        ticket = Ticket(sandbox, pod, now(), name)
        deadline = ticket.arrived + self._patience
        self.tickets.append(ticket)
        line = self._lines.setdefault(name, [])
        line.append(ticket)
        self._node_state.changed()
        try:
            while not ticket.deleted:
                ahead = line.index(ticket)
                if sandbox in pool.table.allocations or (not ahead and pool.pick(name) is not None):
                    return
                if now() >= deadline:
                    raise shortage.timeout_error(pool, self._patience, ticket.arrived, name)
                if refusal := shortage.reason_to_fail(
                    pool,
                    instance_type,
                    ahead,
                    ticket.arrived,
                    deadline - _THAW_SECONDS,
                    now(),
                    name,
                ):
                    raise refusal
                await ticket.wakeup.wait(deadline)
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
            self._node_state.changed()
            metrics.WAIT_SECONDS.observe(now() - ticket.arrived)

    def abandon(self, sandbox: Sandbox) -> None:
        for ticket in self.tickets:
            if ticket.sandbox == sandbox:
                ticket.deleted = True
                ticket.wakeup.notify()

    def _call_first(self) -> None:
        for line in self._lines.values():
            line[0].wakeup.notify()
