"""Running the checks, telling what lasts from what is in flight, and applying the fixes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ipamd.config import STATE_FOLDER
from ipamd.ctl import daemon
from ipamd.ctl.doctor import cloud, firewall, kubelet, paths, plugin, pods, policy, routing, state
from ipamd.ctl.doctor.finding import START, Finding, Seen
from ipamd.ctl.facts import Facts, Unknown
from ipamd.errors import Problem

# In the order in which their fixes are applied.
CHECKS: dict[str, Callable[[Facts], Seen]] = {
    "daemon": state.check_daemon,
    "features": state.check_features,
    "pools": state.check_pools,
    "store": state.check_store,
    "plugin": plugin.check,
    "aliases": routing.check_aliases,
    "pods": pods.check,
    "routing": routing.check,
    "iptables": firewall.check,
    "policy": policy.check,
    "paths": paths.check,
    "ec2": cloud.check_ec2,
    "metadata": cloud.check_metadata,
    "iam": cloud.check_permissions,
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
# Mending one thing can show the next.
_PASSES = 3


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: bool = False
    fixed: list[Finding] = field(default_factory=list)


def examine(facts: Facts) -> dict[str, Outcome]:
    """A finding counts once every look has shown it, for as long as it could have been passing."""
    if taken := plugin.takeover(facts):
        return {"plugin": Outcome([taken])}
    names = CHECKS if STATE_FOLDER.is_dir() else ["daemon"]
    outcomes = {name: _run(name, facts) for name in names}
    running = facts.report is not None
    began = looked = time.monotonic()
    while doubtful := [
        name
        for name, outcome in outcomes.items()
        if any(f.patience > looked - began and (running or f.lags) for f in outcome.findings)
    ]:
        time.sleep(_PAUSE_SECONDS)
        facts, looked = facts.again(), time.monotonic()
        for name in doubtful:
            fresh = _run(name, facts)
            lasting = [f for f in fresh.findings if f in outcomes[name].findings]
            outcomes[name] = replace(fresh, findings=lasting)
    return outcomes


def treat(facts: Facts) -> dict[str, Outcome]:
    """Examines, fixes, and examines again."""
    before = examine(facts)
    if not any(f.fix for outcome in before.values() for f in outcome.findings):
        return before
    failures: dict[Finding, str] = {}
    # A daemon that starts while we hold its lock exits, so we hold it no longer than this.
    with daemon.kept_out() as alone:
        if not alone and facts.report is None:
            raise Problem(
                "ipamd holds its lock and does not answer, so it is starting or stuck",
                "try again in a moment, or stop it first",
            )
        for name in before:
            for _ in range(_PASSES):
                facts = facts.again(same_cloud=True)
                known = before[name].findings
                if not any(f.fix for f in known):
                    break
                # Beside a daemon, only what it has had time to mend, and has not.
                due = [f for f in _run(name, facts).findings if f.fix and (alone or f in known)]
                if not due:
                    break
                failures |= _apply(due)
    after = examine(facts.again())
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


def _apply(findings: list[Finding]) -> dict[Finding, str]:
    """Returns why some failed."""
    failures: dict[Finding, str] = {}
    for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
        try:
            fix()
        except (Problem, OSError) as error:
            failures |= {f: f"--fix failed: {error}" for f in findings if f.fix is fix}
    return failures


def _run(name: str, facts: Facts) -> Outcome:
    seen: list[Finding | str] = []
    skipped = False
    try:
        for item in CHECKS[name](facts):
            seen.append(item)
    except Unknown as unknown:
        seen.append(unknown.cause)
        skipped = True
    except Problem as problem:
        seen.append(Finding("the node", problem.cause, problem.remedy))
    except OSError as error:
        seen.append(Finding("the node", f"it cannot be checked ({error})", "run this as root"))
    findings = list(dict.fromkeys(item for item in seen if isinstance(item, Finding)))
    if name not in _FIX_ONLY_FILES and not daemon.SETTINGS.exists():
        findings = [replace(f, remedy=_NO_SETTINGS, fix=None) if f.fix else f for f in findings]
    return Outcome(findings, [item for item in seen if isinstance(item, str)], skipped)
