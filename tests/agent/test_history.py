"""The address history, from real ADDs and DELs to what `whois` makes of it."""

import time
from ipaddress import ip_address

from ipamd.agent.addresses import history as recording
from ipamd.agent.addresses.history import History
from ipamd.diagnose import whois
from ipamd.diagnose.times import Span
from ipamd.model import is_egress
from ipamd.store import history
from tests.agent.node import eni


def holders(folder, address, at=None):
    found = whois.search(folder, ip_address(address), at and Span(at, at))["holders"]
    return [(each["pod"] or each["kind"], each["until"] is None) for each in found]


def moment():
    """Records have whole milliseconds."""
    time.sleep(0.003)
    now = time.time()
    time.sleep(0.003)
    return now


async def test_each_moment_has_its_holder_through_a_restart(node, tmp_path):
    await node.start(eni(0, 1))
    recorder, folder = History(node.agent.state, tmp_path / "log"), tmp_path / "log"
    await recorder.write()
    before = moment()
    first = await node.pod("first").add()
    during = moment()
    await first.call("DEL")
    between = moment()
    await recorder.write()

    await node.start(eni(0, 1))
    second = await node.pod("second").add()
    await History(node.agent.state, folder).write()
    assert second.address == first.address
    assert [holders(folder, first.address, at) for at in (before, during, between, moment())] == [
        [("spare", False)],
        [("default/first", False)],
        [("spare", False)],
        [("default/second", True)],
    ]
    assert holders(folder, eni(0, 0).address, before) == [("node", True)]
    assert holders(folder, "10.0.9.9") == []

    size = (folder / history.FILE_NAME).stat().st_size
    await node.start(eni(0, 1))
    await History(node.agent.state, folder).write()
    assert (folder / history.FILE_NAME).stat().st_size == size


async def test_a_pod_that_went_unseen_ends_at_the_latest_with_the_next_start(node, tmp_path):
    await node.start(ENABLE_V6_EGRESS="true")
    recorder = History(node.agent.state, tmp_path)
    pod = await node.pod().add()
    [allocation] = node.agent.state.allocations.values()
    await recorder.write()
    assert is_egress(allocation.second)
    [egress] = whois.search(tmp_path, allocation.second, None)["holders"]
    assert (egress["kind"], egress["pod"], egress["until"]) == ("egress", "default/web", None)

    await pod.call("DEL")  # as in a power cut, this is never written, and half a line is left
    with (tmp_path / history.FILE_NAME).open("ab") as file:
        file.write(b'{"address":"10.0\0\0')
    await History(node.agent.state, tmp_path).write()
    spare, gone, *_ = whois.search(tmp_path, pod.address, None)["holders"]
    assert (gone["pod"], gone["eni"], gone["until_is_exact"]) == ("default/web", "eni-0", False)
    assert (spare["kind"], spare["since"], spare["until"]) == ("spare", gone["until"], None)


async def test_the_history_is_bounded_and_never_forgets_a_running_pod(node, tmp_path):
    await node.start()
    folder, limit = tmp_path / "log", 3000
    recorder = History(node.agent.state, folder, limit)
    old = await node.pod("old").add()
    times = []
    for number in range(25):
        pod = await node.pod(f"job-{number}").add()
        times.append((pod.address, moment()))
        await pod.call("DEL")
        await recorder.write()
    assert sum(path.stat().st_size for path in folder.iterdir()) < 2 * limit + 500
    assert holders(folder, old.address, times[0][1]) == [("default/old", True)]
    assert holders(folder, *times[-1]) == [("default/job-24", False)]
    assert holders(folder, *times[0]) == []  # it is forgotten, and is not said to have been spare


async def test_a_folder_that_cannot_be_written_fails_no_pod_and_loses_nothing(node, tmp_path):
    await node.start()
    (folder := tmp_path / "log").touch()
    recorder = History(node.agent.state, folder)
    pod = await node.pod().add()
    await recorder.write()
    assert (await pod.call("DEL")).status == 0
    folder.unlink()
    await recorder.write()
    assert ("default/web", False) in holders(folder, pod.address)


async def test_after_records_were_dropped_no_address_is_said_to_be_its_former_pods(
    node, tmp_path, monkeypatch
):
    monkeypatch.setattr(recording, "_MOST_WAITING", 6)
    await node.start(eni(0, 2))
    recorder, file = History(node.agent.state, tmp_path), tmp_path / history.FILE_NAME
    old, other = await node.pod("old").add(), await node.pod("other").add()
    await recorder.write()
    file.rename(tmp_path / "away")
    file.mkdir()
    await old.call("DEL")
    assert (await node.pod("new").add()).address == old.address
    for number in range(5):
        await other.call("DEL")
        other = await node.pod(f"job-{number}").add()
        await recorder.write()
    file.rmdir()
    (tmp_path / "away").rename(file)
    await recorder.write()
    assert holders(tmp_path, old.address, moment()) == [("default/new", True)]


def test_a_pod_from_before_the_last_boot_has_ended_even_if_no_daemon_has_run(tmp_path):
    holder = history.Holder("10.0.0.9", "pod", "eni-0", "default/web", None, "c")
    history.append(tmp_path, [history.Record(holder, history.boot_time() - 60)], [])
    assert holders(tmp_path, "10.0.0.9") == [("default/web", False)]
