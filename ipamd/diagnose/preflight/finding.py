"""What a check yields: a Finding for each thing to act on, and strings as notes on what it saw."""

from collections.abc import Iterator
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["blocker", "warning"]
    cause: str
    remedy: str


Results = Iterator[Finding | str]


def blocker(cause: str, remedy: str) -> Finding:
    return Finding("blocker", cause, remedy)


def warning(cause: str, remedy: str) -> Finding:
    return Finding("warning", cause, remedy)
