"""A lab changes nothing on the machine, and leaves nothing, however it ends."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import ipamd
from ipamd.lab.client import INTERNET_ADDRESS, Lab
from ipamd.lab.environment import program

NOBODY = 65534

HOLD_A_LAB = """
from ipamd.lab.client import Lab, LabSpec
with Lab.up(LabSpec(nodes=1, start_daemons=False)) as lab:
    print(lab.folder, flush=True)
    input()
"""

USE_A_LAB = """
from ipamd.lab.client import Lab, LabSpec, INTERNET_ADDRESS
from ipamd.lab.entry import enter_and_run
import os
with Lab.up(LabSpec(nodes=1)) as lab:
    [pod] = lab.pod_add("node-1", "web")
    assert pod.error is None, pod.error
    assert lab.connect("node-1/web", "internet", INTERNET_ADDRESS) == lab.nodes["node-1"].address
    assert str(pod.address) in lab.run("node-1/web", ["ip", "address"]).stdout
    if os.fork() == 0:
        os._exit(enter_and_run(lab.locate("node-1"), ["uname", "-n"]))
    os.wait()
"""


def machine():
    """What a lab might disturb."""
    listings = (["-brief", "link"], ["route", "show", "table", "all"], ["rule"], ["netns"])
    return (
        [subprocess.check_output([program("ip"), *words]) for words in listings],
        Path("/proc/self/mounts").read_text(),
        Path("/proc/sys/net/ipv4/ip_forward").read_text(),
        [Path(path).exists() for path in ("/opt/cni", "/etc/cni", "/run/netns", "/var/lib/cni")],
        os.uname().nodename,
    )


def processes(lab):
    """The /proc folders of the processes in the lab's pid namespace and in its hosts'."""
    inside = Path(f"/proc/{lab.pid}/root/proc").glob("[0-9]*")
    namespaces = {os.readlink(each / "ns/pid") for each in inside}
    found = []
    for each in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(each / "ns/pid") in namespaces:
                found.append(each)
    return found


def test_a_detached_lab_lives_beside_another_and_down_leaves_nothing(
    bare_lab, node, cli, ipamctl, tmp_path
):
    before = machine()
    folder = tmp_path / ("deep" * 30) / ("er" * 30)
    started = cli(folder, "up", "--nodes", "1", "--no-daemons", "-o", "json")
    try:
        assert [each["name"] for each in json.loads(started.stdout)["nodes"]] == ["node-1"]
        again = cli(folder, "up")
        assert (again.returncode, "already running" in again.stderr) == (1, True)
        lab = Lab.open(folder)
        assert lab.connect("node-1", "internet", INTERNET_ADDRESS) is not None
        guest = ipamctl(folder, "exec", "node-1", "--", "sh", "-c", "echo; exec sleep 60")
        guest.stdout.readline()
        running = processes(lab)
        assert machine() == before
    finally:
        assert cli(folder, "down").returncode == 0

    guest.communicate(timeout=10)
    assert guest.returncode == 128 + signal.SIGKILL
    assert len(running) >= 5
    assert not any(each.exists() for each in running)
    assert list(tmp_path.iterdir()) == []
    assert machine() == before
    assert cli(folder, "down").returncode == 0
    assert bare_lab.connect(node.name, "internet", INTERNET_ADDRESS) == node.address


def test_down_cleans_up_after_a_killed_supervisor_and_spares_other_files(cli, tmp_path, eventually):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli(tmp_path, "up", "--nodes", "1", "--no-daemons").returncode == 0
    lab = Lab.open(tmp_path)
    running = processes(lab)
    os.kill(lab.pid, signal.SIGKILL)
    eventually(lambda: not any(each.exists() for each in running))
    assert "no lab is running" in cli(tmp_path, "status").stderr
    assert cli(tmp_path, "down").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_temporary_lab_dies_with_its_killed_owner(eventually):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_LAB], text=True, **pipes) as owner:
        folder = Path(owner.stdout.readline().strip())
        running = processes(Lab.open(folder))
        owner.kill()
    assert running
    eventually(lambda: not any(each.exists() for each in (folder, *running)))


def test_a_daemon_that_refuses_to_start_is_quoted_and_nothing_is_left(cli, tmp_path):
    done = cli(tmp_path / "lab", "up", "--nodes", "1", "--env", "WARM_IP_TARGET=many")
    assert done.returncode == 1
    assert "WARM_IP_TARGET" in done.stderr
    assert list(tmp_path.iterdir()) == []


def as_nobody(code, shown):
    """Root's checkout and Python may be in a home that no other user can enter."""
    python = Path(sys.executable).resolve()
    if not all(each.stat().st_mode & 1 for each in python.parents):
        python = f"/usr/bin/python{sysconfig.get_python_version()}"
    os.chmod(shown, 0o755)
    places = [f"{shown}/{number}" for number in range(len(code))]
    for place in places:
        os.mkdir(place)
    steps = [
        *(["mount", "--bind", *pair] for pair in zip(code, places, strict=True)),
        ["exec", "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", python],
    ]
    script = "; ".join(shlex.join(map(str, step)) for step in steps) + ' "$@"'
    return ["unshare", "--mount", "sh", "-ec", script, "sh"], places


def test_an_ordinary_user_gets_a_lab_through_a_user_namespace():
    python = [sys.executable]
    code = [str(Path(ipamd.__file__).parents[1]), *map(sysconfig.get_path, ["purelib", "scripts"])]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        tempfile.TemporaryDirectory(dir="/tmp") as shown,
    ):
        os.chmod(home, 0o1777)
        if os.geteuid() == 0:
            python, code = as_nobody(code, shown)
        done = subprocess.run(
            [*python, "-c", USE_A_LAB],
            env={
                "PATH": f"/usr/bin:/bin:{code[-1]}",
                "PYTHONPATH": ":".join(code[:-1]),
                "TMPDIR": home,
            },
            cwd=home,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (0, "node-1\n"), done.stderr
        assert os.listdir(home) == []
