"""Parses the API server's JSON, and a list one item at a time.

Parsing all of a node's pods at once takes megabytes, which Python does not return to the OS.
"""

import json
import re
from collections.abc import Callable
from typing import Any

_BETWEEN = re.compile(r"[\s,:]*")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|[][{}]')
_DEEPEST = 32
_decode = json.JSONDecoder().raw_decode


def document(answer: bytes | bytearray) -> Any:
    """Raises ValueError."""
    text = answer.decode(errors="replace").strip()
    value, end = _value(text, 0)
    if end != len(text):
        raise ValueError("text follows the JSON")
    return value


def read(answer: bytearray, take: Callable[[Any], None]) -> dict[str, Any]:
    """Passes each item to `take`, and returns the list's other fields. Empties `answer`."""
    fields, has_items = {}, False
    try:
        text = answer.decode(errors="replace")
        answer.clear()
        at = _skip(text, text.index("{") + 1)
        while text[at] != "}":
            name, at = _value(text, at)
            at = _skip(text, at)
            if name == "items" and text[at] == "[":
                at, has_items = at + 1, True
                while text[at := _skip(text, at)] != "]":
                    item, at = _value(text, at)
                    take(item)
                at += 1
            else:
                fields[name], at = _value(text, at)
            at = _skip(text, at)
    except (ValueError, IndexError):
        raise TypeError("not a JSON list of objects") from None
    # Taking another reply for an empty list would remove every NetworkPolicy.
    if not has_items and fields.get("items", "") is not None:
        raise TypeError("not a JSON list of objects")
    return fields


def _value(text: str, at: int) -> tuple[Any, int]:
    try:
        return _decode(text, at)
    except RecursionError:
        return _shallow_value(text, at)


def _shallow_value(text: str, at: int) -> tuple[Any, int]:
    """Reads what is nested deeper than any field of ours as null.

    The API server accepts much deeper nesting in a custom resource than Python can parse.
    """
    kept, depth = [], 0
    for token in _STRING_OR_BRACKET.finditer(text, at):
        if token[0] in "[{":
            depth += 1
            if depth == _DEEPEST:
                kept.append(f"{text[at : token.start()]}null")
        elif token[0] in "]}":
            if depth == _DEEPEST:
                at = token.end()
            depth -= 1
            if not depth:
                return json.loads("".join(kept) + text[at : token.end()]), token.end()
    raise ValueError("the JSON does not end")


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at
