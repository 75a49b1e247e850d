"""A bug in a background task is logged and counted, and the task runs again."""

import pytest

from ipamd import metrics
from ipamd.agent.supervisor import Supervisor
from ipamd.agent.wakeup import now
from ipamd.errors import Problem
from tests.agent.node import advance_clock, stop_clock


async def test_a_failing_task_restarts_after_growing_pauses(caplog):
    stop_clock()
    starts = []

    async def job():
        starts.append(now())
        if len(starts) < 6:
            raise KeyError("a bug")

    Supervisor().start({"flaky": job})
    for _ in range(1000):
        await advance_clock(0.1)
    assert len(starts) == 6
    assert starts[5] - starts[4] > 4 * (starts[1] - starts[0])
    labels = {"fn": "flaky"}
    assert metrics.REGISTRY.get_sample_value("awscni_ipamd_error_count_total", labels) == 5
    assert [bool(record.exc_info) for record in caplog.records] == [True]
    assert "'flaky' failed with KeyError('a bug')" in caplog.records[0].getMessage()


async def test_the_failure_of_a_task_without_more_attempts_is_raised():
    async def ends():
        pass

    async def fails():
        raise Problem("the socket is gone", "start again")

    supervisor = Supervisor()
    supervisor.start({"ends": ends, "fails": fails}, attempts=1)
    with pytest.raises(Problem, match="the socket is gone"):
        await supervisor.until_failure()
