"""Runs doctor's checks, drops findings that go away by themselves, and applies the fixes."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ipamd.config import STATE_FOLDER
from ipamd.diagnose import daemon
from ipamd.diagnose.doctor import (
    cloud,
    firewall,
    groups,
    kube_proxy,
    kubelet,
    links,
    network_managers,
    packet_limits,
    paths,
    plugin,
    pods,
    routing,
    state,
)
from ipamd.diagnose.doctor.finding import START, Finding, Results, Unjudged
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.errors import Problem

# Fixes are applied in this order.
CHECKS: dict[str, Callable[[NodeSnapshot], Results]] = {
    "daemon": state.check_daemon,
    "features": state.check_features,
    "pools": state.check_pools,
    "store": state.check_store,
    "plugin": plugin.check,
    "host": network_managers.check,
    "aliases": routing.check_aliases,
    "pods": pods.check,
    "routing": routing.check,
    "links": links.check,
    "iptables": firewall.check_nat,
    "policy": firewall.check_policy,
    "services": kube_proxy.check,
    "paths": paths.check,
    "limits": packet_limits.check,
    "ec2": cloud.check_ec2,
    "metadata": cloud.check_metadata,
    "iam": cloud.check_permissions,
    "groups": groups.check,
    "subnet": cloud.check_subnet,
    "max-pods": kubelet.check,
}
# The fixes of all the others change the kernel or iptables.
_FIX_ONLY_FILES = ("store", "plugin")
_NO_SETTINGS = (
    f"{START}, or restart it; --fix leaves the kernel and iptables alone, since without "
    f"{daemon.SETTINGS} the node's settings are unknown"
)
_PAUSE_SECONDS = 0.8
# `paths` is skipped while these find the host different from what is declared.
_NEEDED_BY_PATHS = ("aliases", "routing", "iptables")
_PATHS_REPEATS = 3
# One fix can reveal another fault.
_FIX_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: bool = False
    fixed: list[Finding] = field(default_factory=list)

    @property
    def state(self) -> str:
        if self.findings:
            return "failed"
        if self.skipped or self.fixed:
            return "skipped" if self.skipped else "fixed"
        return "unknown" if any(isinstance(note, Unjudged) for note in self.notes) else "ok"


def run(node: NodeSnapshot) -> dict[str, Outcome]:
    if takeover := plugin.takeover(node):
        return {"plugin": Outcome([takeover])}
    if not STATE_FOLDER.is_dir():
        return _run_until_confirmed(["daemon"], node)
    outcomes = _run_until_confirmed(CHECKS, node)
    # If `paths` was skipped for a difference that did not last, the host was only changing.
    if all(outcomes[name].state in ("ok", "unknown") for name in _NEEDED_BY_PATHS):
        for _ in range(_PATHS_REPEATS):
            if outcomes["paths"].skipped:
                time.sleep(_PAUSE_SECONDS)
                outcomes |= _run_until_confirmed(["paths"], node.refreshed())
    return outcomes


def _run_until_confirmed(names: Iterable[str], node: NodeSnapshot) -> dict[str, Outcome]:
    """Repeats a check until its findings have gone or have lasted for their grace period."""
    outcomes = {name: _run_check(name, node) for name in names}
    running = node.report is not None
    began = checked = time.monotonic()
    while unconfirmed := [
        name
        for name, outcome in outcomes.items()
        if any(f.grace > checked - began and (running or f.lags) for f in outcome.findings)
    ]:
        time.sleep(_PAUSE_SECONDS)
        node, checked = node.refreshed(), time.monotonic()
        for name in unconfirmed:
            fresh = _run_check(name, node)
            persistent = [f for f in fresh.findings if f in outcomes[name].findings]
            outcomes[name] = replace(fresh, findings=persistent)
    return outcomes


def run_and_fix(node: NodeSnapshot) -> dict[str, Outcome]:
    """Runs the checks, applies the fixes, and runs the checks again."""
    before = run(node)
    fixable = [name for name, outcome in before.items() if any(f.fix for f in outcome.findings)]
    if not fixable:
        return before
    failures: dict[Finding, str] = {}
    # A daemon exits if it cannot get its lock, so hold the lock only while fixing.
    with daemon.try_lock() as locked:
        if not locked and node.report is None:
            raise Problem(
                "ipamd holds its lock and does not answer, so it is starting or stuck",
                "try again in a moment, or stop it first",
            )
        for name in fixable:
            known = before[name].findings
            for _ in range(_FIX_ROUNDS):
                node = node.refreshed(same_cloud=True)
                # If a daemon runs, fix only findings that have outlasted their grace period.
                current = _run_check(name, node).findings
                due = [f for f in current if f.fix and (locked or f in known)]
                if not due:
                    break
                failures |= _apply(due)
    after = run(node.refreshed())
    for name, outcome in after.items():
        after[name] = replace(
            outcome,
            findings=[replace(f, remedy=failures.get(f, f.remedy)) for f in outcome.findings],
            fixed=[
                f
                for f in before[name].findings
                if f.fix and f not in outcome.findings and not outcome.skipped
            ],
        )
    return after


def document(outcomes: dict[str, Outcome]) -> dict[str, Any]:
    """The result, as `ipamctl doctor -o json` and the bundle give it."""
    return {
        "healthy": not any(outcome.findings for outcome in outcomes.values()),
        "checks": [
            {"name": name, "state": outcome.state, "notes": outcome.notes}
            for name, outcome in outcomes.items()
        ],
        "findings": [_entry(name, f) for name, o in outcomes.items() for f in o.findings],
        "fixed": [_entry(name, f) for name, o in outcomes.items() for f in o.fixed],
    }


def _entry(check: str, finding: Finding) -> dict[str, Any]:
    return {
        "check": check,
        "subject": finding.subject,
        "cause": finding.cause,
        "remedy": finding.remedy,
        "pods": list(finding.pods),
        "fixable": finding.fix is not None,
    }


def _apply(findings: list[Finding]) -> dict[Finding, str]:
    """Applies each fix once. Returns the reason for each finding whose fix failed."""
    failures: dict[Finding, str] = {}
    for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
        try:
            fix()
        except (Problem, OSError) as error:
            failures |= {f: f"--fix failed: {error}" for f in findings if f.fix is fix}
    return failures


def _run_check(name: str, node: NodeSnapshot) -> Outcome:
    results: list[Finding | str] = []
    skipped = False
    try:
        for item in CHECKS[name](node):
            results.append(item)
    except Unknown as unknown:
        results.append(unknown.cause)
        skipped = True
    except Problem as problem:
        results.append(Finding("the node", problem.cause, problem.remedy))
    except OSError as error:
        results.append(Finding("the node", f"it cannot be checked ({error})", "run this as root"))
    findings = list(dict.fromkeys(item for item in results if isinstance(item, Finding)))
    if name not in _FIX_ONLY_FILES and not daemon.SETTINGS.exists():
        findings = [replace(f, remedy=_NO_SETTINGS, fix=None) if f.fix else f for f in findings]
    return Outcome(findings, [item for item in results if isinstance(item, str)], skipped)
