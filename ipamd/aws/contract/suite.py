"""Runs the checks one after another, and gives each a verdict."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from ipamd.aws.contract.assumptions import Assumption
from ipamd.aws.contract.trial import Differs, Interrupted, Skipped, Trial, is_answer
from ipamd.aws.ec2_errors import PARSE_ERRORS
from ipamd.errors import Ec2Error

Verdict = Literal["holds", "differs", "skipped", "failed"]


@dataclass(frozen=True)
class Result:
    name: str
    assumption: str
    needed: bool
    verdict: Verdict
    seen: str

    @property
    def is_finding(self) -> bool:
        return self.verdict == "failed" or (self.verdict == "differs" and self.needed)


@dataclass(frozen=True)
class Latency:
    step: str
    count: int
    median_seconds: float
    longest_seconds: float


def run(trial: Trial, assumptions: Iterable[Assumption]) -> Iterator[Result]:
    """Ends early after an interrupt. The caller cleans up.

    Raises Ec2Error or Differs if it cannot make its subnet and group, or delete a check's ENIs.
    """
    try:
        _ = trial.subnet_id, trial.group_id
        for each in assumptions:
            yield Result(each.name, each.statement, each.needed, *_verdict(trial, each))
            trial.delete_enis()
    except Interrupted:
        return


def latencies(trial: Trial) -> list[Latency]:
    return [
        Latency(step, len(times), round(statistics.median(times), 3), round(max(times), 3))
        for step, times in sorted(trial.seconds.items())
    ]


def _verdict(trial: Trial, assumption: Assumption) -> tuple[Verdict, str]:
    try:
        return "holds", assumption.check(trial)
    except Skipped as reason:
        return "skipped", str(reason)
    except Differs as difference:
        return "differs", str(difference)
    except Ec2Error as error:
        return "differs" if is_answer(error) else "failed", error.cause
    except PARSE_ERRORS as error:
        return "differs", f"a reply had an unexpected form ({error!r})"
