"""The seed and the size of property tests. Without these variables, every run is the same.

ROUTED_ENI_SEED=7 ROUTED_ENI_SIZE=20 scripts/test tests/pool
"""

import os

SEED = int(os.environ.get("ROUTED_ENI_SEED", "0"))
SIZE = float(os.environ.get("ROUTED_ENI_SIZE", "1"))  # a factor on the number of examples


def scaled(count):
    return max(1, round(count * SIZE))


def some(count):
    """Seeds for `random.Random`. Each value of ROUTED_ENI_SEED gives different ones."""
    return range(SEED * 1_000_000, SEED * 1_000_000 + scaled(count))
