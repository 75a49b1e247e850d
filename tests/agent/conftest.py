"""Runs tests that are coroutines, and gives them a node in a network namespace of their own."""

import asyncio
import inspect
import logging
import threading

import pytest

from ipamd.datapath.namespace import scratch
from tests.agent.node import Loop, Node


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(_within(30, test(**arguments)))
    return True


async def _within(seconds, test):
    """In real time, since a test may stop the loop's clock."""
    cancel = asyncio.current_task().cancel
    timer = threading.Timer(seconds, asyncio.get_running_loop().call_soon_threadsafe, [cancel])
    timer.start()
    try:
        await test
    except asyncio.CancelledError as error:
        raise AssertionError(f"the test took more than {seconds} s") from error
    finally:
        timer.cancel()


@pytest.fixture
def node(tmp_path, caplog):
    """Threads and programs that the test starts are in the same namespace."""
    caplog.set_level(logging.INFO, "ipamd")
    with scratch() as host, host.entered():
        made = Node(tmp_path)
        yield made
        made.close()
    assert not [record for record in caplog.get_records("call") if record.exc_info]
