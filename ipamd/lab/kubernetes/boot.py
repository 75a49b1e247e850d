"""Runs inside a node: gives it cgroups of its own, then starts containerd and the kubelet.

It is a separate program because only a whole process can join a cgroup.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from ipamd.lab import cgroups, kernel

_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# The kubelet requires these values, but they are machine-wide. So files are mounted over them.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def main() -> None:
    memberships, runtime, loads, kubelet = json.loads(sys.argv[1])
    _enter_cgroups(memberships)
    _cover_sysctls()
    kernel.mount("", "/", flags=kernel.MS_REC | kernel.MS_SHARED)
    _wait_until_listening(subprocess.Popen(runtime))
    for command in loads:
        if subprocess.call(command):
            sys.exit("containerd did not load an image")
    os.execv(kubelet[0], kubelet)


def _wait_until_listening(containerd: subprocess.Popen[bytes]) -> None:
    """ctr waits for a missing socket, but fails if the socket exists and does not listen yet."""
    while containerd.poll() is None:
        with socket.socket(socket.AF_UNIX) as client:
            if not client.connect_ex(_CONTAINERD_SOCKET):
                return
        time.sleep(0.05)
    sys.exit(f"containerd exited with status {containerd.returncode}")


def _enter_cgroups(memberships: dict[str, int]) -> None:
    for descriptor in memberships.values():
        os.write(descriptor, b"0")
        os.close(descriptor)
    kernel.unshare(kernel.CLONE_NEWCGROUP | kernel.CLONE_NEWIPC)
    if "" in memberships:
        kernel.mount("cgroup2", cgroups.ROOT, "cgroup2")
        (cgroups.ROOT / "system").mkdir()
        (cgroups.ROOT / "system/cgroup.procs").write_text("0")
        cgroups.delegate(cgroups.ROOT)
        return
    kernel.mount("tmpfs", cgroups.ROOT, "tmpfs", options="mode=755")
    for controllers in memberships:
        folder = cgroups.ROOT / controllers.removeprefix("name=")
        folder.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        kernel.mount("cgroup", folder, "cgroup", options=options)
        for name in controllers.split(",") if "," in controllers else ():
            (cgroups.ROOT / name).symlink_to(folder.name)


def _cover_sysctls() -> None:
    for name, value in _SYSCTLS.items():
        copy = Path("/run/sysctls", name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(f"{value}\n")
        kernel.mount(copy, Path("/proc/sys", name), flags=kernel.MS_BIND)


if __name__ == "__main__":
    main()
