"""Tests that are too slow for every run. They run only if ROUTED_ENI_THOROUGH is set."""

import os

import pytest

THOROUGH = bool(os.environ.get("ROUTED_ENI_THOROUGH"))
thorough = pytest.mark.thorough


def usually(cases, *chosen):
    """For `parametrize`. Only the cases at the chosen positions are in every run."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=[] if n in chosen else thorough) for n, row in enumerate(rows)]
