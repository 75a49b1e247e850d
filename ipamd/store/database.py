"""Allocations, cooldowns and what EC2 has confirmed, in SQLite.

A commit survives a crash of the daemon. It is not synced to disk, because a machine that loses
power loses its sandboxes too.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, WrapSerializer, with_config

from ipamd.errors import StoreError
from ipamd.model import (
    Address,
    Allocation,
    Branch,
    Confirmed,
    Instance,
    Limits,
    Pod,
    PoolSpec,
    Sandbox,
)
from ipamd.store.files import set_aside

FILE_NAME = "ipamd.db"
SCHEMA_VERSION = 3
_CONTENT = (".db", ".db-wal")
_FIRST_SCHEMA = """
BEGIN;
CREATE TABLE allocations (
    address TEXT PRIMARY KEY, container_id TEXT NOT NULL, ifname TEXT NOT NULL,
    veth TEXT NOT NULL, pod_namespace TEXT, pod_name TEXT, network TEXT NOT NULL,
    netns TEXT NOT NULL, netns_cookie INTEGER NOT NULL, mtu INTEGER NOT NULL,
    allocated_ns INTEGER NOT NULL, second TEXT, sticky_seconds REAL NOT NULL, pool TEXT NOT NULL,
    UNIQUE (container_id, ifname)
) WITHOUT ROWID;
CREATE TABLE cooling (
    address TEXT PRIMARY KEY, until REAL NOT NULL, kept_namespace TEXT, kept_name TEXT
) WITHOUT ROWID;
CREATE TABLE documents (name TEXT PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = 1;
COMMIT;
"""
# The SQL that upgrades each version to the next.
_MIGRATIONS = {
    1: """
BEGIN;
ALTER TABLE allocations ADD COLUMN datapath TEXT NOT NULL DEFAULT 'veth';
ALTER TABLE allocations ADD COLUMN pod_uid TEXT NOT NULL DEFAULT '';
PRAGMA user_version = 2;
COMMIT;
""",
    2: """
BEGIN;
ALTER TABLE allocations ADD COLUMN branch TEXT;
PRAGMA user_version = 3;
COMMIT;
""",
}
_PUT = f"INSERT OR REPLACE INTO allocations VALUES ({', '.join('?' * 17)})"
_COOL = "INSERT OR REPLACE INTO cooling VALUES (?, ?, ?, ?)"
# These SQLite errors are caused by the folder. Any other error means that the file is damaged.
_FOLDER_ERRORS = ("FULL", "IOERR", "CANTOPEN", "READONLY", "BUSY", "PERM")


# Fields whose key in the stored JSON differs from their name in the source.
_STORED_NAMES = {
    "ownership": "tenure",
    "excluded": "shunned",
    "remedy": "to_grow",
    "in_flight": "unsettled",
}


def _attachments(confirmed: Any) -> Iterator[dict[str, Any]]:
    """Skips what is malformed, which validation then reports."""
    enis = confirmed.get("enis") if isinstance(confirmed, dict) else None
    for eni in enis if isinstance(enis, list) else ():
        if isinstance(eni, dict) and isinstance(eni.get("attachment"), dict):
            yield eni["attachment"]


def _read_places(confirmed: Any) -> Any:
    """The stored JSON has an attachment's place as two keys, `card` and `device`."""
    for attachment in _attachments(confirmed):
        attachment["place"] = attachment.get("card", 0), attachment.get("device")
    return confirmed


def _write_places(confirmed: Confirmed, serialize: Callable[[Confirmed], Any]) -> Any:
    document = serialize(confirmed)
    for attachment in _attachments(document):
        attachment["card"], attachment["device"] = attachment.pop("place")
    return document


@with_config(alias_generator=lambda name: _STORED_NAMES.get(name, name), serialize_by_alias=True)
@dataclass(frozen=True)
class NodeRecord:
    instance: Instance
    limits: Limits
    confirmed: Annotated[Confirmed, BeforeValidator(_read_places), WrapSerializer(_write_places)]
    spec: PoolSpec | None = None  # the node's own pool
    overrides: dict[str, str] = field(default_factory=dict)  # settings from the Node object
    former_sysctls: dict[str, str] = field(default_factory=dict)  # before we changed them


@dataclass(frozen=True)
class Stored:
    allocations: list[Allocation] = field(default_factory=list)
    cooling: dict[Address, float] = field(default_factory=dict)
    kept: dict[Address, Pod] = field(default_factory=dict)
    node: NodeRecord | None = None
    # False if the database was missing or damaged.
    existed: bool = False


_NODE = TypeAdapter(NodeRecord)
_BRANCH = TypeAdapter(Branch)


def read(connection: sqlite3.Connection) -> Stored:
    """Raises sqlite3.Error or ValueError if the file is damaged or of an unknown version."""
    if not 1 <= (version := _version(connection)) <= SCHEMA_VERSION:
        raise ValueError(f"its schema is version {version}, and ours is {SCHEMA_VERSION}")
    [verdict] = connection.execute("PRAGMA quick_check").fetchone()
    if verdict != "ok":
        raise ValueError(verdict)
    node = connection.execute("SELECT json FROM documents WHERE name = 'node'").fetchone()
    cooling = connection.execute("SELECT * FROM cooling").fetchall()
    return Stored(
        list(map(_allocation, connection.execute("SELECT * FROM allocations"))),
        {ip_address(address): float(until) for address, until, *_ in cooling},
        {ip_address(address): Pod(*pod) for address, _, *pod in cooling if pod[1] is not None},
        _NODE.validate_json(node[0]) if node else None,
        existed=True,
    )


class Database:
    def __init__(self, folder: Path) -> None:
        """Reads the contents into `stored`. A damaged file is renamed, and a new one created."""
        self.path = folder / FILE_NAME
        with self._as_store_error():
            # When the last daemon last wrote to it. Opening it can change these times.
            written = (path for path in folder.glob(f"{FILE_NAME}*") if path.suffix in _CONTENT)
            self.written_ns = max((path.stat().st_mtime_ns for path in written), default=0)
            try:
                self.stored = self._open()
            except (sqlite3.Error, ValueError) as error:
                if any(fault in getattr(error, "sqlite_errorname", "") for fault in _FOLDER_ERRORS):
                    raise
                set_aside(self.path, error)
                self._connection.close()
                self.stored = self._open()

    def put(self, allocation: Allocation) -> None:
        self._migrate()
        with self._as_store_error():
            self._connection.execute(_PUT, _row(allocation))

    def drop(
        self, address: Address, cooling: Mapping[Address, float], kept: Mapping[Address, Pod]
    ) -> None:
        """Deletes the allocation with this first address, and stores the new cooldowns."""
        with self._transaction() as connection:
            connection.execute("DELETE FROM allocations WHERE address = ?", (str(address),))
            connection.executemany(_COOL, _cooling_rows(cooling, kept))

    def end_cooldown(self, addresses: Iterable[Address]) -> None:
        with self._transaction() as connection:
            rows = [(str(address),) for address in addresses]
            connection.executemany("DELETE FROM cooling WHERE address = ?", rows)

    def rewrite(
        self,
        allocations: Iterable[Allocation],
        cooling: Mapping[Address, float],
        kept: Mapping[Address, Pod],
    ) -> None:
        self._migrate()
        with self._transaction() as connection:
            connection.execute("DELETE FROM allocations")
            connection.execute("DELETE FROM cooling")
            connection.executemany(_PUT, map(_row, allocations))
            connection.executemany(_COOL, _cooling_rows(cooling, kept))

    def put_node(self, node: NodeRecord) -> None:
        with self._as_store_error():
            self._connection.execute(
                "INSERT OR REPLACE INTO documents VALUES ('node', ?)", (_NODE.dump_json(node),)
            )

    def try_writing(self) -> None:
        """Raises StoreError if a write would fail. It changes nothing."""
        with self._as_store_error():
            self._connection.execute(f"PRAGMA user_version = {self._version}")

    def close(self) -> None:
        self._connection.close()

    def _open(self) -> Stored:
        new = not self.path.exists() or not self.path.stat().st_size
        if new:
            # SQLite would replay an old write-ahead log into the new database.
            for ending in ("-wal", "-shm"):
                self.path.with_name(FILE_NAME + ending).unlink(missing_ok=True)
            self.path.touch(0o600)
        self._connection = connection = sqlite3.connect(self.path, isolation_level=None, timeout=1)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA wal_autocheckpoint = 100")  # a small log: /var/run is RAM
        if new:
            connection.executescript(_FIRST_SCHEMA)
        self._version = _version(connection)
        return Stored() if new else read(connection)

    def _migrate(self) -> None:
        """Runs at the first write that needs it, so that the daemon can start in a full folder."""
        while self._version < SCHEMA_VERSION:
            with self._as_store_error(), self._connection:
                self._connection.executescript(_MIGRATIONS[self._version])
            self._version += 1

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._as_store_error(), self._connection:
            self._connection.execute("BEGIN")
            yield self._connection

    @contextlib.contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"cannot write {self.path} ({error})",
                f"check that {self.path.parent} is writable and has room",
            ) from None


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _row(allocation: Allocation) -> tuple[object, ...]:
    pod = allocation.pod
    return (
        str(allocation.address),
        allocation.sandbox.container_id,
        allocation.sandbox.ifname,
        allocation.veth,
        pod and pod.namespace,
        pod and pod.name,
        allocation.network,
        allocation.netns,
        allocation.netns_cookie,
        allocation.mtu,
        allocation.allocated_ns,
        allocation.second and str(allocation.second),
        allocation.sticky_seconds,
        allocation.pool,
        allocation.datapath,
        allocation.pod_uid,
        allocation.branch and _BRANCH.dump_json(allocation.branch).decode(),
    )


def _allocation(row: Sequence[Any]) -> Allocation:
    address, container_id, ifname, veth, namespace, name, network, netns, *rest = row
    cookie, mtu, allocated_ns, second, sticky_seconds, pool, *newer = rest
    datapath, pod_uid, branch = newer + ["veth", "", None][len(newer) :]
    return Allocation(
        Sandbox(container_id, ifname),
        ip_address(address),
        veth,
        None if name is None else Pod(namespace, name),
        network,
        netns,
        cookie,
        mtu,
        allocated_ns,
        ip_address(second) if second else None,
        sticky_seconds,
        pool,
        datapath,
        pod_uid,
        None if branch is None else _BRANCH.validate_json(branch),
    )


def _cooling_rows(
    cooling: Mapping[Address, float], kept: Mapping[Address, Pod]
) -> Iterator[tuple[object, ...]]:
    for address, until in cooling.items():
        pod = kept.get(address)
        yield str(address), until, pod and pod.namespace, pod and pod.name
