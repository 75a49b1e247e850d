"""An event loop whose clock jumps to the next timer, so that an hour takes only its CPU time."""

# Its handles are lighter than asyncio's, and can only be cancelled.
# mypy: disable-error-code="override"

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Call:
    __slots__ = ("arguments", "callback")

    def __init__(self, callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.callback: Callable[..., object] | None = callback
        self.arguments = arguments

    def cancel(self) -> None:
        self.callback, self.arguments = None, ()


class VirtualLoop(asyncio.BaseEventLoop):
    """It has no I/O and no threads. Any exception that a task leaves ends the run."""

    def __init__(self, start: float) -> None:
        super().__init__()
        self.now = start
        # How long the function that stands in for a thread has been blocked so far.
        self.blocked = 0.0
        self._due: deque[_Call] = deque()
        self._timers: list[tuple[float, int, _Call]] = []
        self._order = itertools.count()
        self._spawned: dict[asyncio.Task[Any], None] = {}

    def time(self) -> float:
        return self.now

    def get_debug(self) -> bool:
        return False

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:
        self._due.append(call := _Call(callback, args))
        return call

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        heapq.heappush(self._timers, (when, next(self._order), call := _Call(callback, args)))
        return call

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_at(self.now + delay, callback, *args)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:
        """Runs it at once, and holds back its outcome for as long as it would have blocked."""
        future, self.blocked = self.create_future(), 0.0
        try:
            outcome = future.set_result, func(*args)
        except Exception as error:  # noqa: BLE001 (whoever awaits the future gets it)
            outcome = future.set_exception, error
        self.call_at(self.now + self.blocked, _deliver, future, *outcome)
        return future

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = self.create_task(work)
        self._spawned[task] = None
        task.add_done_callback(self._reap)
        return task

    def run(self, main: Coroutine[Any, Any, _Result]) -> _Result:
        task = self.spawn(main)
        asyncio._set_running_loop(self)
        try:
            self._drain()
            while not task.done():
                when, _, call = heapq.heappop(self._timers)
                if call.callback:
                    self.now = max(self.now, when)
                    call.callback(*call.arguments)
                    self._drain()
            return task.result()
        finally:
            for unfinished in list(self._spawned):
                unfinished.cancel()
            self._drain()
            asyncio._set_running_loop(None)
            self.close()

    def _drain(self) -> None:
        due = self._due
        while due:
            call = due.popleft()
            if call.callback:
                call.callback(*call.arguments)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        del self._spawned[task]
        if not task.cancelled():
            task.result()


def _deliver(future: asyncio.Future[Any], resolve: Callable[[Any], None], outcome: object) -> None:
    if not future.cancelled():
        resolve(outcome)
