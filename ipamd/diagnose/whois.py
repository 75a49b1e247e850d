"""`ipamctl whois` on a node: who has an address, and who had it, from the node's history."""

import contextlib
import math
import time
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from ipamd.diagnose import daemon
from ipamd.diagnose.times import Span, as_text
from ipamd.errors import Problem
from ipamd.model import Address
from ipamd.store import history
from ipamd.store.history import Holder, Record

# The daemon writes a change within this time.
_WRITE_SECONDS = 0.5


def on_this_node(address: Address, span: Span | None) -> dict[str, Any]:
    folder = history.folder()
    with contextlib.suppress(OSError):  # then there is nothing to wait for
        changed = (daemon.FOLDER / "ipamd.db-wal").stat().st_mtime
        time.sleep(min(max(changed + _WRITE_SECONDS - time.time(), 0), _WRITE_SECONDS))
    try:
        found = search(folder, address, span)
    except OSError as error:
        cause = f"cannot read the address history in {folder} ({error.strerror})"
        raise Problem(cause, "run this as root") from None
    if found["history_since"] is None:
        raise Problem(
            f"there is no address history in {folder}",
            "start ipamd, and see in its log whether it can write there",
        )
    return found


def search(folder: Path, address: Address, span: Span | None) -> dict[str, Any]:
    """The holders at any moment of the span, or else all, with the latest first."""
    records: dict[tuple[Holder, float], Record] = {}
    text, complete_since, first_end = str(address), math.inf, None
    booted = history.boot_time()
    for record in history.read(folder):
        holder, first_end = record.holder, first_end or record.until
        if holder.container_id and record.until is None and record.since < booted:
            # No sandbox outlives a reboot, even if no daemon has run since to record that.
            record = record._replace(until=round(booted, 3), exact=False)
        if holder.kind == "node":
            complete_since = min(complete_since, record.since)
        if holder.address == text or (holder.kind == "held" and _contains(holder.address, address)):
            records[holder, record.since] = record
    if first_end and history.has_older_file(folder):
        complete_since = first_end  # what ended earlier may have been dropped
    holders = [record for record in records.values() if record.holder.kind != "held"]
    spare = [
        gap
        for record in records.values()
        if record.holder.kind == "held"
        for gap in _gaps(record, holders, complete_since)
    ]
    chosen = [
        record
        for record in (*holders, *spare)
        if not span or (record.since <= span.last and span.first <= (record.until or math.inf))
    ]
    chosen.sort(key=lambda record: record.since, reverse=True)
    return {
        "address": text,
        "at": span and {"from": as_text(span.first), "to": as_text(span.last)},
        "holders": list(map(_entry, chosen)),
        "history_since": as_text(complete_since) if complete_since < math.inf else None,
    }


def _contains(cidr: str, address: Address) -> bool:
    with contextlib.suppress(ValueError):
        return address in ip_network(cidr)
    return False


def _gaps(held: Record, pods: list[Record], complete_since: float) -> list[Record]:
    """The times in which the ENI held the address and no pod had it."""
    gaps, start, end = [], max(held.since, complete_since), held.until or math.inf
    for pod in sorted(pods, key=lambda record: record.since):
        if start < min(pod.since, end):
            gaps.append(held._replace(since=start, until=min(pod.since, end)))
        start = max(start, pod.until or math.inf)
    return [*gaps, held._replace(since=start)] if start < end else gaps


def _entry(record: Record) -> dict[str, Any]:
    holder = record.holder
    return {
        "kind": "spare" if holder.kind == "held" else holder.kind,
        "pod": holder.pod,
        "pod_uid": holder.pod_uid,
        "container_id": holder.container_id,
        "eni": holder.eni,
        "since": as_text(record.since),
        "until": record.until and as_text(record.until),
        "until_is_exact": record.exact,
    }
