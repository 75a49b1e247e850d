"""`ipamctl lab guest`. A boot takes the emulator ten seconds, so each test shows several things."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nodes import eventually
from tests.thorough import thorough

GUEST = [str(Path(sys.executable).with_name("ipamctl")), "lab", "guest", "--"]
pytestmark = [pytest.mark.xdist_group("guest"), pytest.mark.timeout(900)]


def test_a_program_runs_here_under_another_kernel_and_changes_no_file(tmp_path):
    folder = tmp_path / "a, folder"
    folder.mkdir()
    (folder / "file").write_text("the machine's\n")
    script = """
        exec 3>&1 >&2
        id -u; pwd; echo "$1$WORD"; cat file; ls /sys/class/net; echo changed >file
        ip link add name a type dummy && ip link add name b link a type ipvlan && echo ipvlan
        cat >&3; sleep 999 & exit 7
    """
    content = random.Random(1).randbytes(1_000_000)
    done = subprocess.run(
        [*GUEST, "sh", "-c", script, "sh", "it's $HOME"],
        cwd=folder,
        env=os.environ | {"WORD": " here"},
        input=content,
        capture_output=True,
    )
    said = done.stderr.decode().splitlines()[-6:]
    assert said == ["0", str(folder), "it's $HOME here", "the machine's", "lo", "ipvlan"]
    assert (done.returncode, done.stdout == content) == (7, True)
    assert (folder / "file").read_text() == "the machine's\n"


@thorough
def test_a_closed_stdin_is_empty_signals_pass_and_sigkill_leaves_nothing(tmp_path):
    script = "trap 'echo caught' TERM; cat; echo ready; while :; do sleep 0.2; done"
    with subprocess.Popen(
        ["sh", "-c", 'exec "$@" <&-', "sh", *GUEST, "sh", "-c", script],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
    ) as guest:
        try:
            assert guest.stdout.readline() == b"ready\n"
            guest.send_signal(signal.SIGTERM)
            assert guest.stdout.readline() == b"caught\n"
            [emulator] = subprocess.check_output(["pgrep", "-P", str(guest.pid)], text=True).split()
            command = Path("/proc", emulator, "cmdline")
            assert b"qemu" in command.read_bytes()
        finally:
            guest.kill()

    def ended():
        try:
            return not command.read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return True

    eventually(ended)
    assert list(tmp_path.iterdir()) == []


def test_a_cache_that_cannot_be_written_is_named_with_the_remedy():
    env = os.environ | {"XDG_CACHE_HOME": "/proc/nowhere"}
    done = subprocess.run([*GUEST, "true"], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "set XDG_CACHE_HOME" in done.stderr
