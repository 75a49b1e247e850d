"""Runs inside a lab node, and times whole executions of plugins as a runtime sees them."""

import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from ipamd.datapath.namespace import PodNamespace

_BIN = "/opt/cni/bin"
_REFERENCE = f"{_BIN}/reference"  # see `nodes.for_timing`
_WARM_UP = 5
_SIDE_BY_SIDE = 50
_IMPORTS = """
import boto3, grpc, grpc_health.v1.health, prometheus_client, pyroute2
from pydantic import BaseModel, Field, TypeAdapter
import os; os._exit(0)
"""


class Contender(NamedTuple):
    argv: list[str]
    config: bytes
    # ptp gets a host of its own, so that neither sees the other's links and routes.
    host: PodNamespace | None = None

    def at_home(self) -> AbstractContextManager[None]:
        return self.host.entered() if self.host else nullcontext()


class Started(NamedTuple):
    pid: int
    stdout: int


def _configured() -> list[Contender]:
    """Each plugin of the node's network configuration."""
    conflist = json.loads(Path("/etc/cni/net.d/10-aws.conflist").read_text())
    shared = {key: conflist[key] for key in ("cniVersion", "name")}
    return [
        Contender([f"{_BIN}/{entry['type']}"], json.dumps(entry | shared).encode())
        for entry in conflist["plugins"]
    ]


def ours() -> Contender:
    return _configured()[0]


def bare() -> Contender:
    """The plugin's own interpreter, with the plugin's flags, doing nothing."""
    first_word = Path(ours().argv[0]).read_bytes().split()[0]
    return Contender([first_word.removeprefix(b"#!").decode(), "-ISc", "pass"], b"")


def ptp() -> Contender:
    """Its store is in memory as ours is, and it does no masquerading."""
    [host] = _sandboxes(1)
    ipam = {"type": "host-local", "subnet": "10.99.0.0/16", "dataDir": "/run/host-local"}
    ipam_with_route = ipam | {"routes": [{"dst": "0.0.0.0/0"}]}
    config = {"cniVersion": "1.0.0", "name": "ptp", "type": "ptp", "mtu": 9001}
    text = json.dumps(config | {"ipam": ipam_with_route}).encode()
    return Contender([f"{_REFERENCE}/ptp"], text, PodNamespace(host["CNI_NETNS"]))


def _sandboxes(count: int) -> list[dict[str, str]]:
    return _named([f"b{secrets.token_hex(6)}" for _ in range(count)])


def _named(names: list[str]) -> list[dict[str, str]]:
    _netns("add", names)
    return [
        {
            "CNI_CONTAINERID": secrets.token_hex(32),
            "CNI_NETNS": f"/var/run/netns/{name}",
            "CNI_IFNAME": "eth0",
            "CNI_PATH": _REFERENCE,
            "CNI_ARGS": f"IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}",
        }
        for name in names
    ]


def _remove(sandboxes: list[dict[str, str]]) -> None:
    _netns("delete", [Path(sandbox["CNI_NETNS"]).name for sandbox in sandboxes])


def _netns(verb: str, names: list[str]) -> None:
    script = "".join(f"netns {verb} {name}\n" for name in names)
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)


def _start(contender: Contender, command: str, sandbox: dict[str, str]) -> Started:
    stdin, feed = os.pipe()
    os.write(feed, contender.config)
    os.close(feed)
    drain, stdout = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)]
    environment = sandbox | {"CNI_COMMAND": command}
    pid = os.posix_spawn(contender.argv[0], contender.argv, environment, file_actions=actions)
    os.close(stdin)
    os.close(stdout)
    return Started(pid, drain)


def _ended(started: Started) -> tuple[int, str]:
    _, status = os.waitpid(started.pid, 0)
    with open(started.stdout) as stdout:
        return status, stdout.read()


def _failure(started: Started) -> str | None:
    status, said = _ended(started)
    return f"exit {status}: {said}" if status else None


def _call(contender: Contender, command: str, sandbox: dict[str, str]) -> tuple[float, str]:
    """Milliseconds, and the plugin's result."""
    with contender.at_home():
        began = time.perf_counter()
        status, said = _ended(_start(contender, command, sandbox))
        elapsed = time.perf_counter() - began
    if status:
        sys.exit(f"{command} by {contender.argv[0]} failed: exit {status}: {said}")
    return elapsed * 1000, said


def _timed(contender: Contender, command: str, sandbox: dict[str, str]) -> float:
    return _call(contender, command, sandbox)[0]


def _timed_in_turn(plugins: list[Contender], command: str, sandbox: dict[str, str]) -> float:
    """As in a runtime, an ADD gets the result of the one before, and a DEL goes in reverse."""
    total, said = 0.0, ""
    for plugin in plugins if command == "ADD" else reversed(plugins):
        if said:
            config = json.loads(plugin.config) | {"prevResult": json.loads(said)}
            plugin = plugin._replace(config=json.dumps(config).encode())
        elapsed, said = _call(plugin, command, sandbox)
        total += elapsed
    return total


def _pod_links() -> set[str]:
    return {name for _, name in socket.if_nameindex() if name.startswith("eni")}


@contextmanager
def _until_links_are_gone() -> Iterator[None]:
    """Our DEL leaves the link to the background, which must not run into another's turn."""
    before = _pod_links()
    yield
    while _pod_links() - before:
        time.sleep(0.002)
    time.sleep(0.05)


def interleaved(rounds: int, seed: int) -> dict[str, list[float]]:
    """Milliseconds, by "contender command". Each round takes the contenders in a new order."""
    contenders = {"ours": [ours()], "whole": _configured(), "ptp": [ptp()], "bare": [bare()]}
    samples: dict[str, list[float]] = {}
    order = random.Random(seed)
    for number in range(-_WARM_UP, rounds):
        for name in order.sample(sorted(contenders), len(contenders)):
            [sandbox] = _sandboxes(1)
            with _until_links_are_gone():
                for command in ("ADD", "DEL"):
                    time.sleep(0.01)
                    elapsed = _timed_in_turn(contenders[name], command, sandbox)
                    if number >= 0:
                        samples.setdefault(f"{name} {command}", []).append(elapsed)
                _remove([sandbox])
    return samples


def at_once(name: str, count: int) -> tuple[float, list[str]]:
    """Seconds from the first ADD's start to the last one's end, and the failures."""
    contender = {"ours": ours, "ptp": ptp}[name]()
    return _together(contender, "ADD", _sandboxes(count))


def each_at_once(count: int) -> tuple[list[tuple[float, float]], list[str]]:
    """When each ADD began and ended, in seconds, and the failures."""
    plugin, sandboxes = ours(), _sandboxes(count)

    def add(sandbox: dict[str, str]) -> tuple[tuple[float, float], str | None]:
        began = time.perf_counter()
        failure = _failure(_start(plugin, "ADD", sandbox))
        return (began, time.perf_counter()), failure

    with ThreadPoolExecutor(count) as threads:
        ended = list(threads.map(add, sandboxes))
    return [span for span, _ in ended], [failure for _, failure in ended if failure]


def _together(
    contender: Contender, command: str, sandboxes: list[dict[str, str]]
) -> tuple[float, list[str]]:
    with contender.at_home():
        began = time.perf_counter()
        started = [_start(contender, command, sandbox) for sandbox in sandboxes]
        failures = list(filter(None, map(_failure, started)))
        return time.perf_counter() - began, failures


def bursts(rounds: int, count: int, seed: int) -> dict[str, list[float]]:
    """Seconds for that many ADDs at once, by contender."""
    contenders = {"ours": ours(), "ptp": ptp()}
    samples: dict[str, list[float]] = {}
    order = random.Random(seed)
    for _ in range(rounds):
        for name in order.sample(sorted(contenders), len(contenders)):
            sandboxes = _sandboxes(count)
            with _until_links_are_gone():
                for command in ("ADD", "DEL"):
                    seconds, failures = _together(contenders[name], command, sandboxes)
                    if failures:
                        sys.exit(f"{command} by {name} failed: {failures[0]}")
                    samples.setdefault(f"{name} {command}", []).append(seconds)
                _remove(sandboxes)
            time.sleep(3)  # the kernel takes the namespaces apart in the background
    return samples


def settle(names: list[str]) -> None:
    """Starts pods that stay."""
    sandboxes = _named(names)
    for start in range(0, len(sandboxes), _SIDE_BY_SIDE):
        if failures := _together(ours(), "ADD", sandboxes[start : start + _SIDE_BY_SIDE])[1]:
            sys.exit(f"ADD failed: {failures[0]}")


def churn(names: list[str]) -> None:
    """Starts each pod, and deletes it again."""
    plugin, sandboxes = ours(), _named(names)
    for sandbox in sandboxes:
        for command in ("ADD", "DEL"):
            _timed(plugin, command, sandbox)
    _remove(sandboxes)


def one_more(rounds: int) -> list[float]:
    """Milliseconds for each ADD of one pod beside those that the node has."""
    plugin, sandboxes, samples = ours(), _sandboxes(rounds), []
    for sandbox in sandboxes:
        with _until_links_are_gone():
            samples.append(_timed(plugin, "ADD", sandbox))
            _timed(plugin, "DEL", sandbox)
    _remove(sandboxes)
    time.sleep(1)
    return samples


def restarts(rounds: int, environment: dict[str, str]) -> dict[str, list[float]]:
    """Seconds from a daemon's start to the end of an ADD, and seconds to import its libraries."""
    plugin, sandboxes = ours(), _sandboxes(rounds)
    samples: dict[str, list[float]] = {"restart": [], "imports": []}
    for sandbox in sandboxes:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
        samples["imports"].append(time.perf_counter() - began)
        began = time.perf_counter()
        command = [sys.executable, "-m", "ipamd"]
        with subprocess.Popen(command, env=environment, stdout=sys.stderr) as daemon:
            try:
                _timed(plugin, "ADD", sandbox)
                samples["restart"].append(time.perf_counter() - began)
                _timed(plugin, "DEL", sandbox)
                time.sleep(1)
            finally:
                daemon.terminate()
    return samples


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[function](*arguments)))
