"""Compares the kubelet's max-pods with the number of pods that the node has addresses for."""

import asyncio
import contextlib
import json
import re
import time
from pathlib import Path
from typing import NamedTuple

from ipamd.config import Settings, has_kubernetes
from ipamd.diagnose.capacity import HOST_NETWORK_PODS
from ipamd.diagnose.doctor.finding import Finding, Results
from ipamd.diagnose.doctor.processes import processes_named
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.errors import Ec2Error, Problem
from ipamd.kube.client import Resource
from ipamd.kube.connection import connect
from ipamd.model import NODE_POOL, Confirmed, Limits, PoolSpec
from ipamd.pool import shortage
from ipamd.pool.address_table import AddressTable
from ipamd.pool.pool import Pool
from ipamd.pool.targets import Targets

_DEFAULT = 110
_API_SECONDS = 5
_IN_YAML = re.compile(r"""^["']?maxPods["']?\s*:\s*["']?(\d+)""", re.MULTILINE)


class MaxPods(NamedTuple):
    value: int
    source: str


def check(node: NodeSnapshot) -> Results:
    found = _of_process() or _of_node(node.settings)
    if found is None:
        raise Unknown("no kubelet can be seen from here", "run this on the host")
    addresses = capacity(node)
    trunk = (node.report or {}).get("trunk") or {}
    most = addresses + HOST_NETWORK_PODS + (trunk.get("most_branches") or 0)
    if found.value > most:
        prefixes = limits(node).prefixes and not node.settings.prefix_delegation
        yield Finding(
            "the node",
            f"the kubelet's max-pods is {found.value} ({found.source}), and the node has "
            f"addresses for {addresses} pods, so the scheduler can send pods that cannot start",
            f"set max-pods to {most}" + ", or ENABLE_PREFIX_DELEGATION=true" * prefixes,
            grace=0,
        )
    yield f"{found.value} ({found.source}); the node allows {most}"


def limits(node: NodeSnapshot) -> Limits:
    if node.stored.node:
        return node.stored.node.limits
    if node.settings.metadata_only:
        raise Unknown("the instance type's limits are unknown without EC2", "start ipamd")
    try:
        return node.cloud.ec2.limits()
    except Ec2Error as error:
        raise Unknown(error.cause, error.remedy) from None


def capacity(node: NodeSnapshot) -> int:
    if node.report:
        return int(node.report["pool"]["capacity"])
    table = AddressTable([pod.allocation for pod in node.sandboxes], {})
    targets, confirmed = Targets.of(node.settings), Confirmed(tuple(node.attached_enis))
    settings, record = node.settings, node.stored.node
    spec = (record and record.spec) or PoolSpec(
        (node.instance.subnet,), families=settings.families, primary=not settings.custom_networking
    )
    return shortage.capacity(
        Pool({NODE_POOL: spec}, limits(node), targets, table, confirmed, time.monotonic())
    )


def _of_process() -> MaxPods | None:
    for process, words in processes_named("kubelet"):
        with contextlib.suppress(OSError, ValueError):  # the process may exit while we read
            return _of_command(process, words)
    return None


def _of_command(process: Path, words: list[str]) -> MaxPods:
    """The first that sets it wins: the flag, the drop-ins from last to first, the config file."""
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        flags[name.replace("_", "-")] = value if equals else following
    if "--max-pods" in flags:
        return MaxPods(int(flags["--max-pods"]), "--max-pods")

    def in_process(name: str) -> Path:
        return process / ("root" if name.startswith("/") else "cwd") / name.lstrip("/")

    names = [flags["--config"]] if flags.get("--config") else []
    if folder := flags.get("--config-dir"):
        drop_ins = sorted(in_process(folder).rglob("*.conf"))
        names += [str(folder / path.relative_to(in_process(folder))) for path in drop_ins]
    for name in reversed(names):
        if value_there := _in_file(in_process(name).read_text("utf-8-sig", "replace")):
            return MaxPods(value_there, name)
    return MaxPods(_DEFAULT, "its default")


def _in_file(text: str) -> int | None:
    if text.lstrip().startswith("{"):
        return int(json.loads(text).get("maxPods") or 0)
    return int(match[1]) if (match := _IN_YAML.search(text)) else None


def _of_node(settings: Settings) -> MaxPods | None:
    """The aws-node pod cannot see the host's processes, but it can read its Node."""
    remedy = "run this on the host"
    try:
        if not has_kubernetes(settings):
            return None
        return MaxPods(asyncio.run(_capacity_of_node(settings)), "the Node")
    except Problem as problem:
        raise Unknown(f"the Node cannot be read: {problem.cause}", remedy) from None
    except (TimeoutError, LookupError, ValueError):
        raise Unknown("the API server does not give the Node's capacity", remedy) from None


async def _capacity_of_node(settings: Settings) -> int:
    # Use list, not get: the daemon's role needs to allow only list and watch on Nodes.
    query = {"fieldSelector": f"metadata.name={settings.node_name}"}
    async with asyncio.timeout(_API_SECONDS):
        nodes = await connect(settings).call("list", Resource("nodes"), query=query)
    return int(nodes["items"][0]["status"]["capacity"]["pods"])
