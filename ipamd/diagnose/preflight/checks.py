"""Runs the checks, and makes the document that `ipamctl preflight` prints."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ipamd.aws.account import NoAccount
from ipamd.diagnose.preflight import (
    cloud,
    commands,
    configuration,
    managers,
    sizing,
    values,
    versions,
)
from ipamd.diagnose.preflight.commands import Target as Target
from ipamd.diagnose.preflight.finding import Finding, Results, blocker, warning
from ipamd.diagnose.preflight.installation import Installation
from ipamd.errors import Problem
from ipamd.kube import kubeconfig
from ipamd.kube.admin import Admin
from ipamd.kube.errors import ApiError


def chart_values(target: Target) -> dict[str, Any]:
    return values.of(_installation(target))


def run(target: Target, region: str, instance_role: bool, role: str) -> dict[str, Any]:
    found = _installation(target)
    aws = cloud.Cloud(found, region, instance_role)
    checks: dict[str, Callable[[], Results]] = {
        "version": partial(versions.kubernetes, found),
        "nodes": partial(versions.nodes, found),
        "aws-node": partial(configuration.daemonset, found),
        "manager": partial(managers.check, found),
        "settings": partial(configuration.settings, found),
        "features": partial(configuration.features, found),
        "policy": partial(configuration.policy, found),
        "sizing": partial(sizing.check, found, aws),
        "tags": partial(cloud.tags, found, aws),
        "iam": partial(cloud.iam, found, aws, role),
    }
    outcomes, findings = [], []
    for name, check in checks.items():
        state, results = _outcome(check)
        notes = [each for each in results if isinstance(each, str)]
        outcomes.append({"name": name, "state": state, "notes": notes})
        findings += [{"check": name, **f._asdict()} for f in results if isinstance(f, Finding)]
    return {
        "ready": not any(each["level"] == "blocker" for each in findings),
        "checks": outcomes,
        "findings": sorted(findings, key=lambda each: each["level"]),
        "commands": commands.of(found, target, aws.region),
    }


def _installation(target: Target) -> Installation:
    access = kubeconfig.of_administrator(target.kubeconfig, target.context)
    return Installation(Admin(access), target.namespace)


def _outcome(check: Callable[[], Results]) -> tuple[str, list[Finding | str]]:
    results: list[Finding | str] = []
    try:
        results.extend(check())
    except NoAccount as problem:
        return "skipped", [str(problem)]
    except ApiError as error:
        # Without this check, "ready" could be wrong.
        results.append(blocker(f"this check could not finish: {error.cause}", error.remedy))
    except Problem as problem:
        results.append(warning(f"this check could not finish: {problem.cause}", problem.remedy))
    levels = {each.level for each in results if isinstance(each, Finding)}
    return min(levels, default="ok"), results
