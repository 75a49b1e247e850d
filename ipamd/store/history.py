"""The files of the address history: who had which address on this node, and when.

Each line is a JSON object. One is written when a holder gets an address, and one with `until` when
it gives the address up. There are two files. When the newer one is full, it replaces the older one.
"""

import errno
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

FILE_NAME = "address-history.jsonl"
FILE_BYTES = 8 << 20

# Unlike the state folder, this one lasts through a reboot. The chart mounts it below /host.
_FOLDER = Path("/var/log/aws-routed-eni")
_MOUNTED = Path(f"/host{_FOLDER}")
_END_KEY = b',"until":'

# "node" is an ENI's own address. "held" is an address or a prefix that an ENI holds for pods.
Kind = Literal["pod", "egress", "node", "held"]


class Holder(NamedTuple):
    address: str  # a CIDR if the kind is "held"
    kind: Kind
    eni: str | None
    pod: str | None = None
    pod_uid: str | None = None
    container_id: str | None = None


class Record(NamedTuple):
    """Times are in seconds since the epoch."""

    holder: Holder
    since: float
    until: float | None = None
    # False if no daemon saw the end. Then `until` is the latest time at which it can have been.
    exact: bool = True


def folder() -> Path:
    return _MOUNTED if _MOUNTED.is_dir() else _FOLDER


def append(
    place: Path, records: Iterable[Record], current: Iterable[Record], limit: int = FILE_BYTES
) -> None:
    """A new file begins with the `current` records, so that a long-lived pod is never forgotten."""
    place.mkdir(parents=True, exist_ok=True)
    newer, older = _paths(place)
    if not (newer.exists() and newer.stat().st_size):
        records = [*current, *records]
    if _write(newer, records) >= limit:
        draft = newer.with_suffix(".new")
        draft.unlink(missing_ok=True)
        _write(draft, current)
        newer.replace(older)
        draft.replace(newer)


def read(place: Path) -> Iterator[Record]:
    """Oldest first. A later record with the same holder and `since` replaces an earlier one."""
    return filter(None, map(_decode, _lines(place)))


def unfinished(place: Path) -> list[Record]:
    """The records that have no end yet. For a quick start, it decodes only those."""
    lines: dict[bytes, bytes] = {}
    for line in _lines(place):
        start, has_end, _ = line.partition(_END_KEY)
        if not line.endswith(b"}\n"):
            continue
        if has_end:
            lines.pop(start, None)
        else:
            lines[line[:-2]] = line
    return list(filter(None, map(_decode, lines.values())))


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def has_older_file(place: Path) -> bool:
    return _paths(place)[1].exists()


def _paths(place: Path) -> tuple[Path, Path]:
    return place / FILE_NAME, place / f"{FILE_NAME}.1"


def _lines(place: Path) -> Iterator[bytes]:
    for path in reversed(_paths(place)):
        try:
            with path.open("rb") as file:
                yield from file
        except FileNotFoundError:
            continue


def _write(path: Path, records: Iterable[Record]) -> int:
    """Returns the file's new size."""
    with open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        size = file.tell()
        # A power cut can leave half a line.
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        lines = b"".join([b"\n" if is_cut else b"", *map(_encode, records)])
        if file.write(lines) < len(lines):
            file.truncate(size)  # or each try would take the room that has been freed since
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.fdatasync(file.fileno())
        return file.tell()


def _encode(record: Record) -> bytes:
    fields = {key: value for key, value in record.holder._asdict().items() if value is not None}
    fields["since"] = record.since
    if record.until is not None:
        fields |= {"until": record.until, "exact": record.exact}
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _decode(line: bytes) -> Record | None:
    """None for a damaged line. Keys of a later release are ignored."""
    try:
        fields = json.loads(line)
        rest = (fields.get(key) for key in Holder._fields[2:])
        holder = Holder(fields["address"], fields["kind"], *rest)
        if not all(value is None or isinstance(value, str) for value in holder):
            return None
        until = float(fields["until"]) if "until" in fields else None
        return Record(holder, float(fields["since"]), until, bool(fields.get("exact", True)))
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
