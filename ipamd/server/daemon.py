"""The daemon's life: claim the node, start, serve, and stop on SIGTERM."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import resource
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from ipamd import __version__, metrics
from ipamd.agent import startup
from ipamd.agent.addresses.history import History
from ipamd.agent.agent import Agent, assemble
from ipamd.agent.supervisor import Job, Supervisor, despite_shortages
from ipamd.agent.wakeup import AFTER_REPLY
from ipamd.config import STATE_FOLDER, Settings
from ipamd.errors import Problem, StoreError
from ipamd.install.repair import FileRepair
from ipamd.server import exposition, memory
from ipamd.server.packet_limits import PacketLimits
from ipamd.server.rpc import Rpc
from ipamd.server.web import Web
from ipamd.store import files, history

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# An EC2 call for each ENI of the largest instance, and the background tasks beside them.
_THREADS = 24
_OPEN_FILES = 16384
_LOCK_SECONDS = 3.0
_HISTORY_SECONDS = 1.0


def run(settings: Settings, given: dict[str, str]) -> None:
    _claim_node()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # a waiting ADD keeps three open
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, _OPEN_FILES), most_files))
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_started_threads())
    loop.call_later(memory.STARTING_SECONDS, memory.collect_as_usual)
    serving = loop.create_task(_serve(settings, given))
    for stop in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop, serving.cancel)
    try:
        loop.run_until_complete(serving)
    except asyncio.CancelledError:
        log.info("stopped; pods keep their addresses and their traffic")


def _started_threads() -> ThreadPoolExecutor:
    """Starts every thread now. Later, pods may have used up the host's process IDs."""
    threads, all_started = ThreadPoolExecutor(_THREADS), threading.Barrier(_THREADS)
    for _ in range(_THREADS):
        threads.submit(all_started.wait)
    return threads


def _claim_node() -> None:
    """The lock is on the folder itself, so deleting files there cannot let a second daemon in."""
    try:
        STATE_FOLDER.mkdir(0o755, parents=True, exist_ok=True)
        _lock(os.open(STATE_FOLDER, os.O_RDONLY))
    except BlockingIOError:
        raise Problem(
            f"another ipamd is already running on this node: it holds the lock on {STATE_FOLDER}",
            "stop that one first",
        ) from None
    except OSError as error:
        raise StoreError(
            f"cannot use {STATE_FOLDER} ({error.strerror})", "run ipamd as root"
        ) from None


def _lock(folder: int) -> None:
    """The last daemon may still be stopping, or `ipamctl doctor --fix` may be running."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


async def _serve(settings: Settings, given: dict[str, str]) -> None:
    web, began = Web(settings), time.monotonic()

    def patiently(step: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        return despite_shortages("start", step, web.show_delay)

    database = await patiently(partial(startup.open_database, STATE_FOLDER))
    agent = assemble(await patiently(partial(startup.discover, given, database)))
    await patiently(agent.adopt_pods)
    await patiently(agent.learn_enis)
    _save_settings(agent.info.features.in_force)
    installed = FileRepair(agent.settings)
    await asyncio.gather(patiently(agent.take_over_kernel), installed.start())
    metrics.NODE_START_SECONDS.labels("true").observe(time.monotonic() - began)
    rpc, supervisor = Rpc(agent), Supervisor()
    agent.start_tasks(supervisor)
    recorder = History(agent.state, history.folder())
    supervisor.start({"history": recorder.run})
    if not settings.no_metrics:
        metrics.REGISTRY.register(limits := PacketLimits())
        supervisor.start({"allowances": partial(limits.poll, agent.state)})
    try:
        await patiently(rpc.start)
        web.start(agent, lambda: rpc.why_not_ready)
        supervisor.start({"files": partial(installed.run, rpc.set_files_problem)})
        become_ready = partial(_become_ready, agent, rpc, installed)
        guards: dict[str, Job] = {"socket": rpc.guard, "folders": installed.guard}
        supervisor.start({"readiness": become_ready, **guards}, attempts=1)
        await supervisor.until_failure()
    finally:
        installed.stop()
        # Waiting ADDs lose their connection, and their plugins ask the next daemon.
        await rpc.stop()
        await asyncio.sleep(AFTER_REPLY)  # lets the last call be logged
        await agent.stop()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(recorder.write(), _HISTORY_SECONDS)
        if agent.cluster:  # last, or the policy table that a canary hands back would be repaired
            await agent.cluster.stop()


def _save_settings(in_force: dict[str, str]) -> None:
    """For `ipamctl`, which must know them even while the daemon is down."""
    with contextlib.suppress(OSError):  # if the folder is full, the database reports that
        files.replace(STATE_FOLDER / "settings.json", json.dumps(in_force).encode(), 0o600)


async def _become_ready(agent: Agent, rpc: Rpc, installed: FileRepair) -> None:
    await agent.until_ready()
    await installed.configure()
    memory.after_start()
    exposition.note_ready(agent)
    await rpc.set_ready()
    instance = agent.state.instance
    log.info(
        "routed-eni %s serves %s (%s), with %d pods",
        *(__version__, instance.id, instance.type, len(agent.state.allocations)),
    )
