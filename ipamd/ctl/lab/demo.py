"""`ipamctl lab demo`: runs the demo, and prints its progress and its result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from ipamd.ctl.lab.options import Env, variables
from ipamd.ctl.output import Format, Output, print_json, print_table

if TYPE_CHECKING:
    from ipamd.lab.demo import Check, Layout


def run_demo(env: Env = None, output: Output = Format.TEXT) -> None:
    """Start a separate lab, run pods on two nodes, check their traffic, and remove the lab."""
    from ipamd.lab import demo
    from ipamd.lab.client import Lab

    def say(line: str) -> None:
        if output is Format.TEXT:
            print(line, flush=True)

    spec = demo.spec(variables(env))
    started = time.monotonic()
    say(f"Starting a VPC on this machine, with {spec.nodes} {spec.instance_type} nodes...")
    with Lab.up(spec) as lab:
        say("Starting pods...")
        layout = demo.start_pods(lab)
        checks = list(demo.check_traffic(lab, layout))
    failed = sum(not check.passed for check in checks)
    if output is Format.JSON:
        print_json(
            {
                "nodes": [asdict(n) | {"enis": list(map(asdict, layout[n]))} for n in layout],
                "checks": [asdict(check) | {"passed": check.passed} for check in checks],
            }
        )
    else:
        _print_layout(layout)
        _print_checks(checks)
    verdict = f"{failed} of {len(checks)} checks failed" if failed else "All checks passed"
    say(f"\n{verdict}. The lab is gone again, after {time.monotonic() - started:.0f} s.")
    if failed:
        raise typer.Exit(1)


def _print_layout(layout: Layout) -> None:
    for node, enis in layout.items():
        print(f"\n{node.name}  {node.address}")
        for eni in enis:
            branch, stem = ("`-", " ") if eni is enis[-1] else ("|-", "|")
            kind = "secondary" if eni.device else "primary"
            print(f"  {branch} {kind} ENI  {eni.id}")
            pods = "".join(f"{pod.name} {pod.address}".ljust(21) for pod in eni.pods)
            print(f"  {stem}    {pods.rstrip() or 'spare addresses only'}")


def _print_checks(checks: Sequence[Check]) -> None:
    print()
    print_table(
        ("TCP CONNECTION", "FROM", "TO", "SOURCE SEEN", ""),
        *((c.path, c.source, c.destination, c.seen or "none", _verdict(c)) for c in checks),
    )


def _verdict(check: Check) -> str:
    if not check.passed:
        return "FAILED"
    return "ok, as the node" if check.destination == "internet" else "ok"
