"""Records the DELs that arrive while the daemon is down, so that it can finish them later.

Each is an empty file named `<container ID>:<interface name>`. An empty file cannot be half written,
and needs no free block. The format is fixed: a new one must use another folder.
"""

import os

FOLDER = "/var/run/aws-node/pending-dels"


def put(container_id: str, ifname: str, folder: str = FOLDER) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    os.close(os.open(f"{folder}/{container_id}:{ifname}", os.O_CREAT | os.O_WRONLY, 0o600))


def pending(folder: str = FOLDER) -> list[tuple[str, str]]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [name.partition(":")[::2] for name in names if ":" in name]


def holds(container_id: str, ifname: str, folder: str = FOLDER) -> bool:
    return os.access(f"{folder}/{container_id}:{ifname}", os.F_OK)


def remove(container_id: str, ifname: str, folder: str = FOLDER) -> None:
    os.unlink(f"{folder}/{container_id}:{ifname}")
