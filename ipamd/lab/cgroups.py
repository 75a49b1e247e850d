"""The cgroups of a Kubernetes lab: the one thing that the kernel does not free when a lab ends.

Run as a program, this starts the lab's supervisor and removes the cgroups when that ends. If this
program is killed too, the next `down` or `up` removes them, from a list in the state folder.
"""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
_EMPTYING_SECONDS = 20


def make(path: Path) -> None:
    if path.parent.joinpath("cgroup.subtree_control").exists():
        delegate(path.parent)
    path.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):
        # In version 1 a cpuset starts empty, and then takes no process.
        if (path / name).exists() and (path / "tasks").exists():
            (path / name).write_text((path.parent / name).read_text())


def delegate(path: Path) -> None:
    """In version 2, let the children use every controller."""
    enabled = (path / "cgroup.subtree_control").read_text().split()
    for name in (path / "cgroup.controllers").read_text().split():
        if name not in enabled:
            (path / "cgroup.subtree_control").write_text(f"+{name}")


def recorded(record: Path) -> dict[str, Path]:
    """The lab's cgroup in each hierarchy. The key is its controllers, or "" in cgroups v2."""
    try:
        lines = record.read_text().splitlines()
    except FileNotFoundError:
        return {}
    return {line.partition(":")[0]: Path(line.partition(":")[2]) for line in lines}


def remove(groups: dict[str, Path]) -> None:
    deadline = time.monotonic() + _EMPTYING_SECONDS
    for group in groups.values():
        if not (group.is_relative_to(ROOT) and group.name.startswith("routed-eni-lab-")):
            continue
        while group.exists() and time.monotonic() < deadline:
            for folder, _, _ in os.walk(group, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
            if group.exists():
                time.sleep(0.05)


def _choose() -> dict[str, Path]:
    name = f"routed-eni-lab-{secrets.token_hex(4)}"
    if (ROOT / "cgroup.controllers").exists():  # version 2
        # A cgroup that holds processes, as ours does, cannot pass controllers down.
        return {"": ROOT / name}
    # Below our own cgroup, so that our limits apply to the lab too.
    groups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        hierarchy = ROOT / controllers.removeprefix("name=")
        if controllers and hierarchy.is_dir():
            parent = hierarchy / own.lstrip("/")
            groups[controllers] = (parent if parent.is_dir() else hierarchy) / name
    return groups


def main() -> int:
    record, command = Path(sys.argv[1]), sys.argv[2:]
    groups = _choose()
    record.write_text("".join(f"{name}:{path}\n" for name, path in groups.items()))
    try:
        for path in groups.values():
            make(path)
        return subprocess.call(command, close_fds=False)
    finally:
        remove(groups)


if __name__ == "__main__":
    sys.exit(main())
