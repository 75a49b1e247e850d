"""How ipamctl prints: as text in 80 columns, or as JSON."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

import typer

from ipamd.errors import printable

WIDTH = 80


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="Text, or one JSON document.")]


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=str))


def show(output: Format, document: object, lines: Iterable[str]) -> None:
    """Prints a command's result: the document as JSON, or the lines as text."""
    if output is Format.JSON:
        print_json(document)
    else:
        print("\n".join(lines))


def note(text: str) -> None:
    """Prints to stderr, because the command's result may be going into a pipe."""
    print("\n".join(wrapped(text, "ipamctl: ")), file=sys.stderr)


def table(*rows: tuple[object, ...]) -> list[str]:
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def print_table(*rows: tuple[object, ...]) -> None:
    """Plain columns, which read the same on a terminal and in a pipe."""
    print("\n".join(table(*rows)))


def wrapped(
    text: str, first: str = "", rest: str | None = None, most: int | None = None
) -> list[str]:
    """`first` and `rest` start the lines. IDs and addresses stay whole, so they can be copied.

    Text beyond `most` lines is left out.
    """
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
        max_lines=most,
    )


def with_state(state: str, colour: str, text: str, label: str) -> list[str]:
    """Like `wrapped`. `label` begins the first line, and the `state` at its start is coloured."""
    first, *rest = wrapped(text, label) or [label.rstrip()]
    return [coloured(state, colour) + first.removeprefix(state), *rest]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def coloured(text: str, colour: str) -> str:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not sys.stdout.isatty():
        return text
    return typer.style(text, fg=colour)
