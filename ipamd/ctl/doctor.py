"""The text of `ipamctl doctor`."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from ipamd.ctl.output import coloured, counted, with_state, wrapped
from ipamd.errors import some

_COLOURS = {
    "ok": "green",
    "fixed": "cyan",
    "skipped": "yellow",
    "unknown": "yellow",
    "failed": "red",
}
_PODS_SHOWN = 5


def lines(result: dict[str, Any]) -> Iterator[str]:
    findings = result["findings"]
    for check in result["checks"]:
        state, failures = check["state"], sum(f["check"] == check["name"] for f in findings)
        notes = _count(failures) if failures else "; ".join(check["notes"])
        yield from with_state(state, _COLOURS[state], notes, f"{state:<9}{check['name']:<10}")
    if result["fixed"]:
        yield ""
        for finding in result["fixed"]:
            yield from wrapped(f"{finding['subject']}: {finding['cause']}", "Fixed: ", "  ")
    for (subject, remedy, pods), same in groupby(findings, itemgetter("subject", "remedy", "pods")):
        yield ""
        yield from (coloured(line, "red") for line in wrapped(subject))
        for finding in same:
            yield from wrapped(finding["cause"], "  Cause   ")
        if pods:
            yield from wrapped(some(pods, _PODS_SHOWN), "  Pods    ")
        yield from wrapped(remedy, "  Remedy  ")
    yield ""
    fixable = sum(finding["fixable"] for finding in findings)
    yield _count(len(findings)).capitalize() + (f", {fixable} for --fix." if fixable else ".")
    if unknown := [check["name"] for check in result["checks"] if check["state"] == "unknown"]:
        yield f"Not judged: {', '.join(unknown)}."


def _count(findings: int) -> str:
    return counted(findings, "finding") if findings else "no findings"
