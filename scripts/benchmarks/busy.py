"""A node on which other software has ten times the usual number of everything, beside a clean one.

That state is first at rest, and then changes without a pause.
"""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ipamd.lab.client import Lab, LabSpec, Node
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, median, progress

# A line for `ip -batch`, and how many of it a large Kubernetes node has.
_USUAL = {
    "link {verb} x{n} {veth}": 150,  # each makes two links
    "address {verb} 172.20.{b}.{c}/32 dev other": 1000,
    "route {verb} 100.{a}.{b}.{c}/32 dev other table 200": 15_000,
    "route {verb} 101.{a}.{b}.{c}/32 dev other": 14_000,
    "route {verb} 102.{b}.{c}.0/24 dev other": 1000,
    "rule {verb} priority 900 from 192.0.{b}.{c} lookup 200": 500,
    "neighbour {verb} 172.21.{b}.{c} lladdr 02:00:00:00:01:01 dev other": 1000,
}
_USUAL_FIREWALL_RULES = 5000
_CHURN = """while :; do
    ip -force -batch /run/churn
    iptables -A OTHER -s 198.51.100.1 -j DROP; iptables -D OTHER 1
done"""
_PODS = 30


def run(options: Options) -> list[Figure]:
    scale, rounds = (0.1, 1) if options.short else (10, 6)
    with Lab.up(LabSpec(nodes=0, instance_type="m5.4xlarge", seed=options.seed)) as lab:
        env = {"IP_COOLDOWN_PERIOD": "0", "MINIMUM_IP_TARGET": str(_PODS + 20)}
        clean, busy = (nodes.for_timing(lab, env) for _ in range(2))
        for node in clean, busy:
            nodes.stopwatch(lab, node, "settle", [f"resident-{n}" for n in range(_PODS)])
        progress("filling the host while the daemon runs")
        _fill(lab, busy, scale)
        figures = _compare(lab, clean, busy, rounds, "at rest")
        with _churning(lab, busy):
            began, cpu = time.monotonic(), nodes.cpu_seconds(lab, busy)
            time.sleep(2 * rounds)
            share = 100 * (nodes.cpu_seconds(lab, busy) - cpu) / (time.monotonic() - began)
            figures += _compare(lab, clean, busy, rounds, "changing")
            figures.append(Figure("repair of a pod's route, changing", _repair(lab, busy), "s", 2))
            progress("starting the daemons again")
            for node in clean, busy:
                lab.daemon_stop(node.name)
                lab.daemon_start(node.name)
            figures += _compare(lab, clean, busy, rounds, "changing, after a restart")
    return [*figures, Figure("daemon's CPU while it changes", share, "%")]


def _compare(lab: Lab, clean: Node, busy: Node, rounds: int, state: str) -> list[Figure]:
    samples: dict[Node, list[float]] = {clean: [], busy: []}
    for _ in range(rounds):
        for node, times in samples.items():
            times += nodes.stopwatch(lab, node, "one_more", 10)
    ratio = median(samples[busy]) / median(samples[clean])
    extra = nodes.peak_mib(lab, busy) - nodes.peak_mib(lab, clean)
    return [
        Figure(f"ADD against a clean node, {state}", ratio, "x", 1.5),
        Figure(f"peak memory above a clean node, {state}", extra, "MiB", 10),
    ]


def _repair(lab: Lab, node: Node) -> float:
    address = nodes.report(lab, node.name)["pods"][0]["address"]
    script = (
        f"ip route delete {address}; began=$(date +%s.%N); for _ in $(seq 3000); do "
        f"ip route get {address} | grep -q ' dev eni' && break; sleep 0.02; done; "
        "echo $began $(date +%s.%N)"
    )
    began, ended = map(float, lab.run(node.name, ["sh", "-ec", script], timeout=600).stdout.split())
    return ended - began


def _line(template: str, verb: str, n: int) -> str:
    veth = f"up type veth peer name y{n}" if verb == "add" else ""
    return template.format(verb=verb, veth=veth, n=n, a=n >> 16, b=n >> 8 & 255, c=n & 255) + "\n"


def _fill(lab: Lab, node: Node, scale: float) -> None:
    lines = ["link add other up type veth peer name other2\n", "link set other2 up\n"]
    lines += (_line(t, "add", n) for t, usual in _USUAL.items() for n in range(int(usual * scale)))
    lab.run(node.name, ["ip", "-batch", "-"], input="".join(lines), timeout=900).check_returncode()
    count = int(_USUAL_FIREWALL_RULES * scale)
    for first in range(0, count, 1000):  # one transaction of them all would not fit in a socket
        numbers = range(first, min(first + 1000, count))
        rules = "".join(f"-A OTHER -s 103.0.{n >> 8}.{n & 255} -j DROP\n" for n in numbers)
        script = f"*filter\n{':OTHER - [0:0]' * (not first)}\n{rules}COMMIT\n"
        lab.run(node.name, ["iptables-restore", "--noflush"], input=script).check_returncode()


@contextmanager
def _churning(lab: Lab, node: Node) -> Iterator[None]:
    """Adds and deletes one more of each kind, as fast as one process can."""
    lines = [_line(template, verb, 65_000) for template in _USUAL for verb in ("delete", "add")]
    lab.path(node.name, "/run/churn").write_text("".join(lines) * 5)
    script = f"({_CHURN}) 2>/dev/null & read line; kill $!"
    with lab.popen(node.name, ["sh", "-c", script], stdin=subprocess.PIPE):
        yield
