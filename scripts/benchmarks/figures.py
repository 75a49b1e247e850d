"""What a benchmark is given, and what it returns."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Options(NamedTuple):
    seed: int
    short: bool


class Figure(NamedTuple):
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def shown(self) -> str:
        return f"{round(self.value, 2 if abs(self.value) >= 0.2 else 3):g} {self.unit}"

    @property
    def target(self) -> str:
        bounds = {"<=": self.at_most, ">=": self.at_least}
        return " ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)

    @property
    def met(self) -> bool | None:
        if not self.target:
            return None
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )


median = statistics.median


def percentile(samples: Sequence[float], rank: float) -> float:
    return sorted(samples)[math.ceil(rank / 100 * len(samples)) - 1]


def progress(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)


def wait_for(condition: Callable[[], object], seconds: float, every: float = 0.2) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every)
    return True
