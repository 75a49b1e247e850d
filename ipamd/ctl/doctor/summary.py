"""The outcome of an examination, as a JSON document and as text."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ipamd.ctl.doctor.examination import Outcome
from ipamd.ctl.doctor.finding import Finding
from ipamd.ctl.output import coloured, wrapped
from ipamd.errors import some

_COLOURS = {"ok": "green", "fixed": "cyan", "skipped": "yellow", "failed": "red"}
_PODS_SHOWN = 5


def document(outcomes: dict[str, Outcome]) -> dict[str, Any]:
    return {
        "healthy": not any(outcome.findings for outcome in outcomes.values()),
        "checks": [
            {"name": name, "state": _state(outcome), "notes": outcome.notes}
            for name, outcome in outcomes.items()
        ],
        "findings": [_entry(name, f) for name, o in outcomes.items() for f in o.findings],
        "fixed": [_entry(name, f) for name, o in outcomes.items() for f in o.fixed],
    }


def lines(outcomes: dict[str, Outcome]) -> Iterator[str]:
    for name, outcome in outcomes.items():
        state = _state(outcome)
        notes = _count(len(outcome.findings)) if outcome.findings else "; ".join(outcome.notes)
        label = f"{state:<9}{name:<10}"
        first, *rest = wrapped(notes, label) or [label.rstrip()]
        yield coloured(state, _COLOURS[state]) + first.removeprefix(state)
        yield from rest
    if fixed := [finding for outcome in outcomes.values() for finding in outcome.fixed]:
        yield ""
        for finding in fixed:
            yield from wrapped(f"{finding.subject}: {finding.cause}", "Fixed: ", "  ")
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    for (subject, remedy, pods), same in groupby(findings, lambda f: (f.subject, f.remedy, f.pods)):
        yield ""
        yield from (coloured(line, "red") for line in wrapped(subject))
        for finding in same:
            yield from wrapped(finding.cause, "  Cause   ")
        if pods:
            yield from wrapped(some(pods, _PODS_SHOWN), "  Pods    ")
        yield from wrapped(remedy, "  Remedy  ")
    yield ""
    fixable = sum(finding.fix is not None for finding in findings)
    yield _count(len(findings)).capitalize() + (f", {fixable} for --fix." if fixable else ".")


def _state(outcome: Outcome) -> str:
    if outcome.findings:
        return "failed"
    return "skipped" if outcome.skipped else "fixed" if outcome.fixed else "ok"


def _count(findings: int) -> str:
    return f"{findings or 'no'} finding{'s' * (findings != 1)}"


def _entry(check: str, finding: Finding) -> dict[str, Any]:
    return {
        "check": check,
        "subject": finding.subject,
        "cause": finding.cause,
        "remedy": finding.remedy,
        "pods": list(finding.pods),
        "fixable": finding.fix is not None,
    }
