"""How many branch ENIs an instance type can have. EC2 does not tell; EKS's controller has a table.

These are a few rows of that table. On a running node, the Node's capacity has the real number.
"""

KNOWN = {
    "c5.large": 9,
    "m5.large": 9,
    "m5.xlarge": 18,
    "m5.2xlarge": 38,
    "m5.4xlarge": 54,
    "m5.24xlarge": 107,
    "m6g.medium": 4,
    "p4d.24xlarge": 62,
}
_BY_CPUS = {1: 4, 2: 9, 4: 18, 8: 38, 16: 54, 96: 107}


def estimate(name: str, cpus: int) -> int:
    """For a type that can have a trunk. Without a row, it goes by the number of CPUs."""
    return KNOWN.get(name) or _BY_CPUS[max(each for each in _BY_CPUS if each <= cpus)]
