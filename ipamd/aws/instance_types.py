"""An instance type's limits, by its name: from EC2, or from the copy of EC2's list in moto."""

import difflib
import gzip
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import limits_from
from ipamd.errors import Ec2Error, Problem
from ipamd.model import Limits

ACTIONS = ("DescribeInstanceTypes",)


@dataclass(frozen=True)
class InstanceType:
    name: str
    limits: Limits
    cpus: int


def from_ec2(account: Account, name: str) -> InstanceType:
    try:
        found = account.call("DescribeInstanceTypes", InstanceTypes=[name])["InstanceTypes"]
    except Ec2Error as error:
        if not error.code.startswith(("InvalidInstanceType", "InvalidParameterValue")):
            raise
        found = []
    if found:
        return _instance_type(found[0])
    # The full list has a dozen pages. Filter it: a typo rarely changes both family and size.
    family, _, size = re.sub(r"[^a-z0-9.-]", "", name).partition(".")
    alike = {"instance-type": [f"{family[:2]}*", f"*.{size}"]}
    listed = account.describe("InstanceTypes", alike, page_size=100)
    raise _unknown(name, account.region, (each["InstanceType"] for each in listed))


def moto_list() -> Path | None:
    """Finds moto's list of instance types without importing moto, which takes seconds."""
    spec = find_spec("moto")
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent / "ec2/resources/instance_types.json.gz"
    return path if path.is_file() else None


def from_moto(path: Path, name: str) -> InstanceType:
    types = json.loads(gzip.decompress(path.read_bytes()))
    if name not in types:
        raise _unknown(name, "moto's list", types)
    return _instance_type(types[name])


def _instance_type(described: dict[str, Any]) -> InstanceType:
    limits = limits_from(described)
    return InstanceType(described["InstanceType"], limits, described["VCpuInfo"]["DefaultVCpus"])


def _unknown(name: str, where: str, known: Iterable[str]) -> Problem:
    def letters(text: str) -> list[str]:
        return sorted(filter(str.isalnum, text))

    # Swapped letters and a wrong separator are the usual typos, so those matches come first.
    near = difflib.get_close_matches(name, list(known), n=10)
    near = sorted(near, key=lambda each: letters(each) != letters(name))[:3]
    return Problem(
        f"{where} has no instance type {name!r}",
        f"did you mean {' or '.join(near)}?" if near else "write it like m5.large",
    )
