"""The daemon's life: claim the node, start, serve, and stop on SIGTERM."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from ipamd import __version__, install
from ipamd.agent.agent import Agent
from ipamd.agent.wakeup import AFTER_REPLY
from ipamd.config import STATE_FOLDER, Settings
from ipamd.datapath.pods import veth
from ipamd.errors import Problem, StoreError
from ipamd.server import memory
from ipamd.server.rpc import Rpc
from ipamd.server.web import Web
from ipamd.store import files

log = logging.getLogger(__name__)

# An EC2 call for each ENI of the largest instance, and the background tasks beside them.
_THREADS = 24
# How long EC2 calls that are under way get to finish, which spares the next daemon some doubt.
_DRAIN_SECONDS = 2.0
_LOCK_SECONDS = 3.0


def run(settings: Settings, given: dict[str, str]) -> None:
    _claim_node()
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    loop.call_later(memory.STARTING_SECONDS, memory.collect_as_usual)
    serving = loop.create_task(_serve(settings, given))
    for stop in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop, serving.cancel)
    try:
        loop.run_until_complete(serving)
    except asyncio.CancelledError:
        log.info("stopped; pods keep their addresses and their traffic")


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
    """The last daemon may be just leaving, or `ipamctl doctor --fix` at work."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


async def _serve(settings: Settings, given: dict[str, str]) -> None:
    web = Web(settings)
    agent = await Agent.assemble(given, STATE_FOLDER)
    # So that ipamctl can judge the node by the settings in force, even while the daemon is down.
    with contextlib.suppress(OSError):  # a full folder is reported by what cannot do without it
        in_force = json.dumps(agent.features.in_force).encode()
        files.replace(STATE_FOLDER / "settings.json", in_force, 0o600)
    _, plugins = await asyncio.gather(
        agent.take_charge(), asyncio.to_thread(install.plugins, agent.settings)
    )
    rpc = Rpc(agent)
    tasks = [asyncio.create_task(task) for task in agent.tasks()]
    tasks.append(asyncio.create_task(_become_ready(agent, rpc, plugins)))
    try:
        await rpc.start()
        tasks.append(asyncio.create_task(rpc.guard()))
        web.start(agent, lambda: rpc.ready)
        # The others never end, unless by a bug.
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in done:
            task.result()
    finally:
        await _stop(agent, rpc)


async def _become_ready(agent: Agent, rpc: Rpc, plugins: list[str]) -> None:
    await agent.until_able()
    install.network_configuration(agent.settings, plugins)
    memory.after_start()
    await rpc.set_ready()
    instance, table = agent.node_state.instance, agent.node_state.table
    log.info(
        "routed-eni %s serves %s (%s), with %d pods",
        *(__version__, instance.id, instance.type, len(table.allocations)),
    )


async def _stop(agent: Agent, rpc: Rpc) -> None:
    """ADDs that are waiting lose their connection, and their plugins ask the next daemon."""
    await rpc.stop()
    await asyncio.sleep(AFTER_REPLY)  # the last call is yet to be logged
    await agent.reconciler.drain(_DRAIN_SECONDS)
    await agent.repair.nat.finish(_DRAIN_SECONDS)
    agent.checkpointer.write()
    veth.delete_pending(agent.wiring.host)
