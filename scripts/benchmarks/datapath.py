"""TCP throughput and latency of each datapath, beside the host's own and Debian's ptp."""

import itertools
import json
import os
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ipamd.errors import Problem
from ipamd.lab import environment
from ipamd.lab.client import Lab, LabSpec, Node
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, median, progress

_REFERENCE = "/usr/lib/cni"
_WRITE_BYTES = 128 * 1024
# Many short rounds, so that other load on the machine affects all paths equally.
_SECONDS = 0.05
_HOST, _PTP, _MASQUERADING = "two nodes, host", "one node, ptp", "one node, ptp with NAT"


class Path(NamedTuple):
    client: str
    server: str
    address: str


def run(options: Options) -> list[Figure]:
    rounds = 3 if options.short else 200
    with Lab.up(LabSpec(nodes=2, ec2_latency="none", seed=options.seed)) as lab:
        here, there = lab.nodes.values()
        paths = {
            _HOST: Path(here.name, there.name, str(there.address)),
            _PTP: _by_ptp(lab, here, masquerade=False),
            _MASQUERADING: _by_ptp(lab, there, masquerade=True),
        }
        paths |= _by_pods(lab, "veth", here, there)
        here, there = (lab.add_node(env={"IPAMD_DATAPATH": "ipvlan"}) for _ in range(2))
        if nodes.report(lab, here.name)["missing_features"]:  # the daemon uses veth instead
            progress("left out ipvlan, which this kernel lacks")
        else:
            paths |= _by_pods(lab, "ipvlan", here, there)
        speeds: dict[str, list[float]] = {name: [] for name in sorted(paths)}
        delays: dict[str, list[float]] = {name: [] for name in speeds}
        order = random.Random(options.seed)
        for _ in range(rounds):
            for samples, measure in ((speeds, _gigabits), (delays, _round_trip)):
                for name in order.sample(sorted(paths), len(paths)):
                    samples[name].append(measure(lab, paths[name]))
    figures = [*_figures("throughput", speeds, "Gbit/s"), *_figures("round trip", delays, "us")]
    left_out = sum(f"{where}, ipvlan" not in paths for where in ("one node", "two nodes"))
    figures.append(Figure("ipvlan paths left out, for want of it in the kernel", left_out))
    if environment.GUEST in os.environ:
        progress("this kernel is emulated, so these figures say nothing of speed")
        return [Figure(f"emulated: {f.name}", f.value, f.unit) for f in figures]
    return figures


def _figures(what: str, samples: dict[str, list[float]], unit: str) -> Iterator[Figure]:
    for name, values in samples.items():
        yield Figure(f"{what}, {name}", median(values), unit)
    for name, values in samples.items():
        if name in (_HOST, _PTP, _MASQUERADING):
            continue
        for base in (_PTP, _MASQUERADING) if name.startswith("one node") else (_HOST,):
            ratio = median(ours / its for ours, its in zip(values, samples[base], strict=True))
            least = 0.92 if (what, name, base) == ("throughput", "one node, veth", _PTP) else None
            against = base.partition(", ")[2]
            yield Figure(f"{what}, {name} against {against}", ratio, "x", at_least=least)


def _by_pods(lab: Lab, datapath: str, here: Node, there: Node) -> dict[str, Path]:
    pods = [*lab.pod_add(here.name, "client", "server"), *lab.pod_add(there.name, "server")]
    if failed := next((pod for pod in pods if pod.address is None), None):
        raise Problem(f"{failed.name} did not start", failed.complaint)
    return {
        f"{where}, {datapath}": Path(f"{here.name}/client", f"{node.name}/server", str(pod.address))
        for where, node, pod in (("one node", here, pods[1]), ("two nodes", there, pods[2]))
    }


def _by_ptp(lab: Lab, node: Node, masquerade: bool) -> Path:
    """Two pods wired by ptp, with our MTU. Their own host has conntrack only if it masquerades."""
    ipam = {"type": "host-local", "subnet": "10.99.0.0/16", "dataDir": "/run/host-local"}
    config = {"cniVersion": "1.0.0", "name": "ptp", "type": "ptp", "mtu": 9001, "ipam": ipam}
    names = ("ptp-host", "ptp-client", "ptp-server")
    lab.run(node.name, ["ip", "-batch", "-"], input="".join(f"netns add {n}\n" for n in names))
    host, client, server = (f"{node.name}/{name}" for name in names)
    for name in names[1:]:
        env = {
            "CNI_COMMAND": "ADD",
            "CNI_CONTAINERID": name,
            "CNI_NETNS": f"/run/netns/{name}",
            "CNI_IFNAME": "eth0",
            "CNI_PATH": _REFERENCE,
        }
        done = lab.run(
            host, [f"{_REFERENCE}/ptp"], input=json.dumps(config | {"ipMasq": masquerade}), env=env
        )
        if done.returncode:
            raise Problem(f"ptp failed: {done.stdout}{done.stderr}", "run scripts/setup")
    return Path(client, server, json.loads(done.stdout)["ips"][0]["address"].partition("/")[0])


@contextmanager
def _connected(
    lab: Lab, path: Path, serve: Callable[[socket.socket], None]
) -> Iterator[socket.socket]:
    """A new connection. Its two ends are served by two processes, each held to a core."""
    cores = sorted(os.sched_getaffinity(0))
    with lab.socket(path.server) as listener, lab.socket(path.client) as client:
        listener.listen()
        client.connect((path.address, listener.getsockname()[1]))
        with listener.accept()[0] as server:
            if not (child := os.fork()):
                try:
                    client.close()
                    os.sched_setaffinity(0, cores[-1:])
                    server.sendall(b"!")
                    serve(server)
                finally:
                    os._exit(0)
        os.sched_setaffinity(0, cores[:1])
        try:
            client.recv(1)
            yield client
        finally:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            os.sched_setaffinity(0, cores)
            os.waitpid(child, 0)


def _gigabits(lab: Lab, path: Path) -> float:
    block = bytearray(_WRITE_BYTES)

    def discard(server: socket.socket) -> None:
        while server.recv_into(block):
            pass
        server.sendall(b"!")

    with _connected(lab, path, discard) as client:
        began, sent = time.perf_counter(), 0
        while time.perf_counter() < began + _SECONDS:
            client.sendall(block)
            sent += len(block)
        client.shutdown(socket.SHUT_WR)
        if not client.recv(1):
            raise Problem(f"{path.server} did not get all that was sent", "run it again")
        return sent * 8 / (time.perf_counter() - began) / 1e9


def _round_trip(lab: Lab, path: Path) -> float:
    """Microseconds, for one byte."""

    def echo(server: socket.socket) -> None:
        while byte := server.recv(1):
            server.sendall(byte)

    with _connected(lab, path, echo) as client:
        times = [time.perf_counter()]
        while times[-1] < times[0] + _SECONDS / 2:
            client.sendall(b"x")
            client.recv(1)
            times.append(time.perf_counter())
    return median(later - earlier for earlier, later in itertools.pairwise(times)) * 1e6
