"""`ipamctl verify-ec2`: which of our assumptions about EC2 hold in an account."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ipamd.ctl import options
from ipamd.ctl.output import Format, Output, note, show, table, with_state, wrapped
from ipamd.errors import Problem, some

if TYPE_CHECKING:
    from ipamd.aws.account import Account
    from ipamd.aws.contract.assumptions import Assumption
    from ipamd.aws.contract.suite import Result
    from ipamd.aws.contract.target import Target
    from ipamd.aws.contract.trial import Trial

app = typer.Typer()

_COLOURS = {"holds": "green", "differs": "red", "skipped": "yellow", "failed": "red"}
_INDENT = " " * 9


def _instance_id(text: str) -> str:
    if not re.fullmatch(r"i-([0-9a-f]{8}|[0-9a-f]{17})", name := text.strip().lower()):
        raise typer.BadParameter(f"{text!r} is not an instance's ID; write it like i-0a1b2c3d")
    return name


@app.command("verify-ec2", epilog="Example: ipamctl verify-ec2 --instance i-0a1b2c3d --yes")
def verify_ec2(
    instance: Annotated[
        str,
        typer.Option("--instance", metavar="ID", parser=_instance_id, help="A spare instance."),
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Create what is listed, and check.")] = False,
    only: Annotated[
        list[str] | None, typer.Option("--only", metavar="NAME", help="Only this assumption.")
    ] = None,
    no_subnet: Annotated[
        bool, typer.Option("--no-subnet", help="Create no subnet, and skip what needs one.")
    ] = False,
    clean: Annotated[
        bool, typer.Option("--clean", help="Only delete what a killed run has left.")
    ] = False,
    wait: Annotated[
        int, typer.Option("--wait", min=1, help="The seconds that a change may take to show.")
    ] = 90,
    region: options.Region = "",
    instance_role: options.InstanceRole = False,
    output: Output = Format.TEXT,
) -> None:
    """Check what routed-eni and its lab assume about EC2, and measure EC2's latencies.

    Without --yes it only lists what it would create. It tags all that it creates,
    and deletes it again, also after Ctrl-C. Exits 1 if the daemon needs an
    assumption that differs, if one could not be checked, or if something is left.
    """
    from ipamd.aws.account import Account
    from ipamd.aws.contract import leftovers, target
    from ipamd.aws.contract.trial import Trial

    assumptions = _chosen(only or [])
    account = Account(region, instance_role)
    found = target.find(account, instance, with_subnet=not no_subnet, running=not clean)
    if clean:
        raise typer.Exit(_clean(account, found, yes, output))
    if found.is_node:
        note(f"{instance} seems to be a node; it can add no ENI while the checks use its places")
    # This also shows, before anything is created, that the clean-up may list what it needs to.
    if earlier := leftovers.find(account, found.vpc_id, f"{instance}/"):
        note(f"another run has left {some(list(earlier))}; --clean deletes them")
    if not yes:
        _show_plan(found, assumptions, output)
        return
    with _signals_noted() as (stop, signals):
        failed = _check(Trial(account, found, wait, stop), assumptions, output, signals)
    raise typer.Exit(128 + signals[0] if signals else int(failed))


def _chosen(names: list[str]) -> list[Assumption]:
    from ipamd.aws.contract.assumptions import ALL

    wanted = set(re.findall(r"[^\s,]+", " ".join(names).lower().replace("_", "-")))
    known = [each.name for each in ALL]
    if unknown := sorted(wanted - set(known)):
        message = f"there is no assumption {unknown[0]!r}; use one of {', '.join(known)}"
        raise typer.BadParameter(message, param_hint="--only")
    return [each for each in ALL if each.name in wanted or not wanted]


def _show_plan(target: Target, assumptions: list[Assumption], output: Format) -> None:
    from ipamd.aws.contract.leftovers import TAG

    blocks = " and ".join(str(block) for block in (target.cidr, target.cidr6) if block)
    where = "that subnet" if blocks else target.subnet_id
    made = [f"a subnet in {target.vpc_id} and {target.zone}: {blocks}"] if blocks else []
    made += ["a CIDR reservation in that subnet"] if blocks else []
    made += [
        f"up to 3 security groups in {target.vpc_id}, with no inbound rule",
        f"ENIs in {where}, up to {max(target.free_places + 1, 6)} at a time, of which up to "
        f"{target.free_places} are attached to {target.id}",
    ]
    document = {
        "instance": target.id,
        "would_create": made,
        "tag": TAG,
        "assumptions": [{"name": each.name, "assumption": each.statement} for each in assumptions],
    }
    lines = [f"To check {len(assumptions)} assumptions, --yes would create:"]
    lines += [line for each in made for line in wrapped(each, "  - ")]
    lines += wrapped(f"Each gets the tag {TAG}, and is deleted at the end. Nothing else changes.")
    show(output, document, lines)


@contextlib.contextmanager
def _signals_noted() -> Iterator[tuple[threading.Event, list[int]]]:
    """A signal only asks the checks to stop, so that no signal can cut the clean-up short."""
    stop, received = threading.Event(), list[int]()

    def handle(number: int, _: object) -> None:
        received.append(number)
        # Not here: this thread may hold the event's lock.
        threading.Thread(target=stop.set).start()

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop, received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _check(trial: Trial, assumptions: list[Assumption], output: Format, signals: list[int]) -> bool:
    """Returns whether anything is wrong."""
    from ipamd.aws.contract import suite
    from ipamd.aws.contract.trial import Differs

    results: list[Result] = []
    stopped = None
    try:
        for result in suite.run(trial, assumptions):
            results.append(result)
            if output is Format.TEXT:
                print("\n".join(_lines(result)), flush=True)
    except (Problem, Differs) as problem:
        stopped = str(problem)
        stopped += ", or pass --no-subnet" * ("ec2:CreateSubnet" in stopped)
    finally:
        if signals:
            with contextlib.suppress(OSError):  # the terminal may be gone
                note("interrupted; deleting what was created")
        left = trial.clean_up()
    stopped = "interrupted" if signals else stopped
    latencies = suite.latencies(trial)
    document: dict[str, Any] = {
        "instance": trial.target.id,
        "instance_type": trial.target.type,
        "region": trial.account.region,
        "assumptions": [dataclasses.asdict(result) for result in results],
        "latencies": [dataclasses.asdict(latency) for latency in latencies],
        "stopped": stopped,
        "left": left,
    }
    rows = [
        (x.step, x.count, f"{x.median_seconds:.2f}", f"{x.longest_seconds:.2f}") for x in latencies
    ]
    counts = Counter[str](result.verdict for result in results)
    counts["not reached"] = len(assumptions) - len(results)
    summary = ", ".join(f"{verdict}: {count}" for verdict, count in counts.items() if count)
    summary += "." if left else ". All that was created is deleted."
    lines = ["", *table(("STEP", "TIMES", "MEDIAN S", "LONGEST S"), *rows)] if rows else []
    show(output, document, [*lines, "", *wrapped(summary[0].upper() + summary[1:])])
    if stopped and not signals:
        note(f"stopped: {stopped}")
    _note_left(left, trial.target.id)
    return bool(stopped or left or any(result.is_finding for result in results))


def _lines(result: Result) -> list[str]:
    verdict, text = result.verdict, f"{result.name}: {result.assumption}"
    lines = with_state(verdict, _COLOURS[verdict], text, verdict.ljust(len(_INDENT)))
    if verdict != "holds":
        remark = (
            "; the daemon works either way" if verdict == "differs" and not result.needed else ""
        )
        lines += wrapped(result.seen + remark, _INDENT + "-> ")
    return lines


def _clean(account: Account, target: Target, yes: bool, output: Format) -> int:
    from ipamd.aws.contract import leftovers

    scope = account, target.vpc_id, f"{target.id}/"
    found = list(leftovers.find(*scope))
    left = leftovers.delete(*scope) if yes else dict.fromkeys(found, "--yes deletes it")
    deleted = [each for each in found if each not in left]
    lines = [f"deleted {each}" for each in deleted] + [f"left {each}" for each in left]
    show(output, {"deleted": deleted, "left": left}, lines or ["Nothing is left of earlier runs."])
    _note_left(left if yes else {}, target.id)
    return int(bool(left))


def _note_left(left: dict[str, str], instance: str) -> None:
    for resource, reason in left.items():
        note(f"{resource} is left: {reason}")
    if left:
        note(f"to try again, run `ipamctl verify-ec2 --instance {instance} --clean --yes`")
