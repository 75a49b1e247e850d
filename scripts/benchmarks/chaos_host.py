"""The faults of the host in the chaos run: what other software and pods do to a node."""

import contextlib
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from ipamd.lab.client import Lab, Node
from scripts.benchmarks.chaos_audit import Audit
from scripts.benchmarks.figures import wait_for

_SLOW_CLIENTS = 40
# Longer than the cooldown, so that an address that is wrongly freed goes to another pod.
_UNWIRED_SECONDS = 4

Fault = Callable[[Lab, Node, Audit, random.Random], AbstractContextManager[None]]


@contextlib.contextmanager
def _running(lab: Lab, node: Node, begin: str, end: str = ":") -> Iterator[None]:
    """Runs one script in the node now, and the other when the fault ends."""
    script = f"exec 2>/dev/null; {begin}; echo; read line; {end}"
    with lab.popen(
        node.name, ["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        process.stdout.readline()
        yield


@contextlib.contextmanager
def _with_pod(lab: Lab, node: Node, audit: Audit, name: str) -> Iterator[str | None]:
    """Yields the name of the pod's host veth, or None if the node has no room for the pod."""
    namespace = audit.any_namespace(node)
    [pod] = lab.pod_add(node.name, name, namespace=namespace, annotations=audit.annotations(node))
    if not pod.address:
        yield None
        return
    audit.added(node, name, namespace, pod.addresses)
    route = lab.run(node.name, ["ip", "route", "get", str(pod.address)]).stdout
    yield route.partition(" dev ")[2].partition(" ")[0]
    audit.deleting(node, name)
    lab.pod_del(node.name, name)


@contextlib.contextmanager
def _pod_replaces_eth0(lab: Lab, node: Node, audit: Audit, rng: random.Random) -> Iterator[None]:
    with _with_pod(lab, node, audit, "replaces") as veth:
        steps = "set eth0 down", "set eth0 name old", "add eth0 type veth peer name b", "del old"
        with _running(lab, node, "; ".join(f"ip -n replaces link {step}" for step in steps)):
            time.sleep(_UNWIRED_SECONDS * bool(veth))
            yield


@contextlib.contextmanager
def _veth_is_changed(lab: Lab, node: Node, audit: Audit, rng: random.Random) -> Iterator[None]:
    changes = "down", "arp off", "mtu 1300", "name renamed", "alias ''", "address 02:00:00:00:00:09"
    with _with_pod(lab, node, audit, "changed") as veth:
        lab.run(node.name, ["sh", "-c", f"ip link set {veth or 'none'} {rng.choice(changes)}"])
        yield


@contextlib.contextmanager
def _slow_http_clients(lab: Lab, node: Node, audit: Audit, rng: random.Random) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(_SLOW_CLIENTS):
            client = stack.enter_context(lab.socket(node.name))
            with contextlib.suppress(OSError):  # the daemon may be restarting
                client.connect(("127.0.0.1", 61678))
                client.send(b"GET /met")
        yield


def _foreign_routes(
    lab: Lab, node: Node, audit: Audit, rng: random.Random
) -> AbstractContextManager[None]:
    lines = (f"route add blackhole 198.18.{n >> 8}.{n & 255} proto 77\n" for n in range(20_000))
    lab.path(node.name, "/run/routes").write_text("".join(lines))
    return _running(lab, node, "ip -batch /run/routes", "ip route flush proto 77")


def _iptables_lock(
    lab: Lab, node: Node, audit: Audit, rng: random.Random
) -> AbstractContextManager[None]:
    return _running(lab, node, "iptables-legacy -S >/dev/null; exec 9>/run/xtables.lock; flock 9")


def _no_open_files(
    lab: Lab, node: Node, audit: Audit, rng: random.Random
) -> AbstractContextManager[None]:
    """CPython cannot load a program without files, so this waits until the daemon listens."""
    pid = None

    def is_loaded() -> bool:
        nonlocal pid
        pid = lab.daemon_pid(node.name)
        with lab.socket(node.name) as probe:
            return not probe.connect_ex(("127.0.0.1", 61679))

    wait_for(is_loaded, 60, every=0.02)
    limit = f"prlimit --pid {pid} --nofile="
    return _running(lab, node, f"{limit}3:", f"{limit}1024:")


def _accented_pod_name(
    lab: Lab, node: Node, audit: Audit, rng: random.Random
) -> AbstractContextManager[None]:
    call = (
        """echo '{"cniVersion": "1.0.0", "name": "aws-cni"}' | CNI_COMMAND=%s CNI_CONTAINERID=c """
        "CNI_NETNS=/var/run/netns/c CNI_IFNAME=eth0 CNI_ARGS='K8S_POD_NAMESPACE=default;"
        "K8S_POD_NAME=café' /opt/cni/bin/aws-cni >/dev/null"
    )
    return _running(lab, node, "ip netns add c; " + call % "ADD", call % "DEL" + "; ip netns del c")


def _installed_file_is_cut(
    lab: Lab, node: Node, audit: Audit, rng: random.Random
) -> AbstractContextManager[None]:
    return _running(lab, node, "truncate -s 100 /opt/cni/bin/loopback")


HOST_FAULTS: dict[str, Fault] = {
    "pod-replaces-eth0": _pod_replaces_eth0,
    "veth-is-changed": _veth_is_changed,
    "slow-http-clients": _slow_http_clients,
    "foreign-routes": _foreign_routes,
    "iptables-lock": _iptables_lock,
    "no-open-files": _no_open_files,
    "accented-pod-name": _accented_pod_name,
    "installed-file-is-cut": _installed_file_is_cut,
}
