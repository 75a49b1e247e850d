"""Domain names in policies: their syntax, and which of them match a name."""

import re
from collections.abc import Iterator, Sequence

MOST_IN_A_PEER = 1000

_PATTERN = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_LONGEST = 253


def patterns(texts: Sequence[str]) -> list[str]:
    """In lower case, and without a final dot. Raises ValueError."""
    if len(texts) > MOST_IN_A_PEER:
        raise ValueError(f"it has more than {MOST_IN_A_PEER} domain names")
    found = [text.lower().removesuffix(".") for text in texts]
    for pattern in found:
        if len(pattern) > _LONGEST or not _PATTERN.fullmatch(pattern):
            raise ValueError(f"{pattern[:80]!r} is not a domain name such as a.org or *.a.org")
    return found


def matching(labels: Sequence[bytes]) -> Iterator[str]:
    """Every pattern that matches the name with these labels. `*` stands for one or more labels."""
    # In DNS a label may hold a dot or a star. Such a label must equal no part of a pattern.
    texts = [
        label.lower().replace(b".", b"?").replace(b"*", b"?").decode("latin-1") for label in labels
    ]
    yield ".".join(texts)
    for start in range(1, len(texts)):
        yield ".".join(["*", *texts[start:]])
