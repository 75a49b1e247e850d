"""Parses a Kubernetes list one item at a time.

Parsing all of a node's pods at once takes megabytes, which Python does not return to the OS.
"""

import json
import re
from collections.abc import Callable

from ipamd.kube.client import Json

_BETWEEN = re.compile(r"[\s,:]*")
_value = json.JSONDecoder().raw_decode


def read(answer: bytearray, take: Callable[[Json], None]) -> Json:
    """Passes each item to `take`, and returns the list's other fields. Empties `answer`."""
    fields = {}
    try:
        text = answer.decode()
        answer.clear()
        at = _skip(text, text.index("{") + 1)
        while text[at] != "}":
            name, at = _value(text, at)
            at = _skip(text, at)
            if name == "items" and text[at] == "[":
                at += 1
                while text[at := _skip(text, at)] != "]":
                    item, at = _value(text, at)
                    take(item)
                at += 1
            else:
                fields[name], at = _value(text, at)
            at = _skip(text, at)
    except (ValueError, IndexError):
        raise TypeError("not a JSON list of objects") from None
    return fields


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at
