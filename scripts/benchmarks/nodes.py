"""Starts a lab node, and reads it from the lab's EC2, the kernel and its daemon's report."""

import atexit
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from typing import Any

from ipamd.diagnose import daemon
from ipamd.errors import Problem
from ipamd.lab.client import Lab, Node
from ipamd.lab.mounts import CNI_BIN, DAEMON_SOCKET
from ipamd.lab.spec import Address

Block = IPv4Network | IPv6Network


def for_timing(lab: Lab, env: dict[str, str] | None = None, kind: str | None = None) -> Node:
    """Starts a node that has our plugin and `ptp` in one folder on a disk, as a real node has.

    A lab node's own folders are in a tmpfs, from which a large program starts more slowly.
    """
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    node = lab.add_node(kind, env, start_daemon=False)
    lab.run(node.name, ["mount", "--bind", folder, str(CNI_BIN)]).check_returncode()
    shutil.copytree("/usr/lib/cni", os.path.join(folder, "reference"))
    lab.daemon_start(node.name)
    return node


def enis(lab: Lab, name: str, value: str) -> list[dict[str, Any]]:
    found = lab.ec2("DescribeNetworkInterfaces", Filters=[{"Name": name, "Values": [value]}])
    return list(found["NetworkInterfaces"])


def attached(lab: Lab, node: Node) -> list[dict[str, Any]]:
    return enis(lab, "attachment.instance-id", node.instance_id)


def blocks(eni: dict[str, Any]) -> list[IPv4Network]:
    singles = [a["PrivateIpAddress"] for a in eni["PrivateIpAddresses"] if not a["Primary"]]
    return list(map(IPv4Network, singles + [p["Ipv4Prefix"] for p in eni.get("Ipv4Prefixes", ())]))


def prefixes6(eni: dict[str, Any]) -> list[IPv6Network]:
    return [IPv6Network(prefix["Ipv6Prefix"]) for prefix in eni.get("Ipv6Prefixes", ())]


def pod_blocks(eni: dict[str, Any]) -> list[Block]:
    """All that an ENI holds for pods, in both families."""
    return [*blocks(eni), *prefixes6(eni)]


def holder(among: list[dict[str, Any]], address: Address) -> dict[str, Any] | None:
    """The ENI that holds this address for pods."""
    return next((eni for eni in among if any(address in b for b in pod_blocks(eni))), None)


def held(lab: Lab, node: Node) -> set[IPv4Address]:
    return {address for eni in attached(lab, node) for block in blocks(eni) for address in block}


def calls(lab: Lab, node: Node) -> list[str]:
    return [call["action"] for call in lab.call_log() if call["instance"] == node.instance_id]


def report(lab: Lab, name: str) -> daemon.Report:
    return daemon.report(str(lab.path(name, DAEMON_SOCKET)), timeout=30)


def at_rest(lab: Lab, node: Node) -> bool:
    found = report(lab, node.name)
    return not found["pool"]["under_way"] and all(eni["state"] == "up" for eni in found["enis"])


def resident_mib(lab: Lab, node: Node) -> float:
    return mib_in(_of_daemon(lab, node, "status"), "VmRSS")


def anonymous_mib(lab: Lab, node: Node) -> float:
    return mib_in(_of_daemon(lab, node, "status"), "RssAnon")


def peak_mib(lab: Lab, node: Node) -> float:
    return mib_in(_of_daemon(lab, node, "status"), "VmHWM")


def mib_in(status: str, field: str) -> float:
    """`status` is the text of a process's `status` in /proc."""
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def cpu_seconds(lab: Lab, node: Node) -> float:
    """The daemon's, and those of the programs that it has run."""
    return sum(map(int, daemon_stat(lab, node)[11:15])) / os.sysconf("SC_CLK_TCK")


def cpu_by_thread(lab: Lab, node: Node) -> Counter[str]:
    """Nanoseconds, by each thread's name and ID. "programs" are those that the daemon has run.

    The kernel sums up the programs' time exactly too, but shows that sum only in ticks of 10 ms.
    """
    ticks = sum(map(int, daemon_stat(lab, node)[13:15]))
    used = Counter(programs=ticks * 10**9 // os.sysconf("SC_CLK_TCK"))
    for thread in lab.path(node.name, f"/proc/{lab.daemon_pid(node.name)}/task").iterdir():
        name = f"{(thread / 'comm').read_text().strip()} {thread.name}"
        used[name] = int((thread / "schedstat").read_text().split()[0])
    return used


def daemon_stat(lab: Lab, node: Node) -> list[str]:
    """The fields of its `stat` in /proc that follow its name."""
    return _of_daemon(lab, node, "stat").rpartition(")")[2].split()


def daemon_environment(lab: Lab, node: Node) -> dict[str, str]:
    entries = _of_daemon(lab, node, "environ").split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry)


def _of_daemon(lab: Lab, node: Node, name: str) -> str:
    return lab.path(node.name, f"/proc/{lab.daemon_pid(node.name)}/{name}").read_text()


def stopwatch(lab: Lab, node: Node, *arguments: object) -> Any:
    """Runs a function of `stopwatch.py` inside the node, and returns its result."""
    command = [sys.executable, "-m", "scripts.benchmarks.stopwatch", json.dumps(arguments)]
    done = lab.run(node.name, command, timeout=3600)
    if done.returncode:
        raise Problem(f"the run in {node.name} failed:\n{done.stderr}", "read the daemon's log")
    return json.loads(done.stdout)
