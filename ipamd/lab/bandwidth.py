"""Converts a pod's bandwidth annotations to plugin arguments, as containerd does."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

from ipamd.errors import Problem

_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([kMGTP]|[KMGTP]i)?")
_SCALES: dict[str | None, int] = {
    None: 1,
    **{unit: 1000**power for power, unit in enumerate("kMGTP", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)},
}
# containerd sets no limit on bursts, and says so with the largest 32-bit number.
_BURST = 2**32 - 1


def bandwidth(annotations: Mapping[str, str]) -> dict[str, int]:
    """The argument of the `bandwidth` capability, in bits; empty if the pod sets no limit."""
    limits: dict[str, int] = {}
    for way in ("ingress", "egress"):
        if (key := f"kubernetes.io/{way}-bandwidth") in annotations:
            limits |= {f"{way}Rate": _rate(key, annotations[key]), f"{way}Burst": _BURST}
    return limits


def _rate(key: str, text: str) -> int:
    match = _QUANTITY.fullmatch(text)
    rate = math.ceil(Fraction(match[1]) * _SCALES[match[2]]) if match else 0
    if not 10**3 <= rate <= 10**15:
        raise Problem(f"{key} is {text!r}", "give bits a second from 1k to 1P, such as 10M")
    return rate
