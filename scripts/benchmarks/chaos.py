"""Adds and deletes pods on several nodes, while it kills daemons and injects faults.

The seed fixes the operations, the kills and the faults; the machine decides how they interleave.
"""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ipamd.lab.client import Lab, LabSpec, Node
from scripts.benchmarks import chaos_cluster, chaos_setup
from scripts.benchmarks.chaos_audit import Audit
from scripts.benchmarks.chaos_connections import LongConnections
from scripts.benchmarks.chaos_faults import KINDS, FaultInjector
from scripts.benchmarks.chaos_host import HOST_FAULTS
from scripts.benchmarks.chaos_refusals import Refusals
from scripts.benchmarks.chaos_setup import Expected
from scripts.benchmarks.figures import Figure, Options, progress
from scripts.benchmarks.nodes import report

_COMMON = {
    "IP_COOLDOWN_PERIOD": "1",
    "IPAMD_ADD_TIMEOUT": "10",
    "IPAMD_LEAK_SWEEP_PERIOD": "15",
    "CLUSTER_NAME": "chaos",
}
# Operations, kills and rounds.
_FULL = 10_000, 200, 5
_SHORT = 450, 9, 1
_WORKERS_PER_NODE = 2
# Together more than the smallest node has room for, so that a node is full now and then.
_MOST_PODS_PER_WORKER = 11
_PODS_DURING_PAUSE = 2
# A pool releases addresses only after a quiet period, so the load pauses between rounds.
_PAUSE_SECONDS = 25
# If a node refuses every ADD, the run must miss its target and not go on for ever.
_MOST_TRIES_PER_OPERATION = 3
_REPORT_SECONDS = 15


def run(options: Options) -> list[Figure]:
    operations, kills, rounds = _SHORT if options.short else _FULL
    spec = LabSpec(nodes=0, env=_COMMON, ec2_latency="realistic", seed=options.seed)
    with Lab.up(spec) as lab, ExitStack() as stack:
        expected = chaos_setup.build(lab, chaos_cluster.Cluster(lab, stack))
        nodes = list(expected)
        audit = Audit(lab, expected)
        by_backend = {report(lab, node.name)["nat"]["backend"]: node for node in nodes[:2]}
        with LongConnections(lab, audit, by_backend) as connections:
            injector = FaultInjector(lab, expected, audit, random.Random(options.seed))
            load = _Load(lab, expected, audit, options.seed)
            for number in range(rounds):
                load.run(operations // rounds, kills // rounds, injector)
                progress(f"{load.done.total()} operations and kills; {dict(injector.injected)}")
                progress(f"pods that stay: { {n.name: len(lab.pods(n.name)) for n in nodes} }")
                for line in load.refusals.recent():
                    progress(line)
                if number < rounds - 1:
                    time.sleep(_PAUSE_SECONDS)
            progress("ageing the ENIs of terminated nodes")
            injector.finish()
            absent = _await("the daemons", audit.absent_daemons, 120)
            unassigned = _await("every pod's addresses to be assigned", audit.unassigned, 120)
            unreachable = _await("every pod to be reachable", audit.unreachable, 60)
            progress("closing the long connections")
        for node in nodes:
            progress(f"deleting the last pods of {node.name}")
            for pod in lab.pods(node.name):
                load.delete(node, pod.name)
        _await(
            "the pools to settle",
            lambda: [f"{count} {what}" for what, count in audit.leaks().items() if count],
            1000,
        )
        leaks = audit.leaks()
        set_aside = sum("is unusable" in lab.daemon_log(node.name) for node in nodes)
        crashes = sum(lab.daemon_log(node.name).count("Traceback") for node in nodes)
    for problem in (*audit.problems, *absent, *unassigned, *unreachable):
        progress(problem)
    done = load.done
    refused = 100 * done["refused"] / max(done["ADD"] + done["refused"], 1)
    return [
        Figure("ADDs and DELs that succeeded", done["ADD"] + done["DEL"], at_least=operations),
        Figure("ADDs in named pools", audit.in_named_pools, at_least=operations // 50),
        Figure("SIGKILLs", done["kill"], at_least=kills),
        Figure("kinds of fault", len(injector.injected), at_least=len(KINDS)),
        Figure("faults", injector.injected.total()),
        Figure("kinds of fault of a host", len(injector.on_hosts), at_least=len(HOST_FAULTS)),
        Figure("faults of a host", injector.on_hosts.total()),
        Figure("ADDs told to try again later", done["refused"]),
        Figure("their share of the ADDs", refused, "%", at_most=20),
        *load.refusals.figures(),
        Figure("daemons that did not come back", len(absent), at_most=0),
        Figure("other failed ADDs and DELs", done["failed"], at_most=0),
        Figure("addresses held twice", audit.held_twice, at_most=0),
        Figure("addresses held and not assigned", audit.unconfirmed + len(unassigned), at_most=0),
        Figure("pods in the wrong pool or families", audit.misplaced, at_most=0),
        Figure("addresses unreachable at the end", len(unreachable), at_most=0),
        *(Figure(f"leaked {what}", count, at_most=0) for what, count in leaks.items()),
        *(
            Figure(f"breaks in the long connection {name}", count, at_most=0)
            for name, count in connections.breaks.items()
        ),
        Figure("daemons that could not read their own files", set_aside, at_most=0),
        Figure("tracebacks in the daemons' logs", crashes, at_most=0),
    ]


def _await(what: str, pending: Callable[[], Sequence[str]], seconds: float) -> Sequence[str]:
    """Waits until nothing is pending, and reports progress. Returns what is left at the end."""
    progress(f"waiting up to {seconds} s for {what}")
    began = told = time.monotonic()
    while (left := pending()) and (now := time.monotonic()) < began + seconds:
        if now > told + _REPORT_SECONDS:
            told = now
            progress(f"  after {now - began:.0f} s: {'; '.join(left)}")
        time.sleep(2)
    return left


class _Load:
    def __init__(self, lab: Lab, nodes: Mapping[Node, Expected], audit: Audit, seed: int) -> None:
        self.done: Counter[str] = Counter()
        self.refusals = Refusals()
        self._lab, self._expected, self._audit = lab, nodes, audit
        self._random = random.Random(seed)
        # Each worker's node and pods. A worker keeps its remaining pods for the next round.
        self._workers: list[tuple[Node, list[str]]] = [
            (node, []) for node in nodes for _ in range(_WORKERS_PER_NODE)
        ]
        self._names = itertools.count()
        self._lock = threading.Lock()
        self._restarting = threading.Lock()

    def run(self, operations: int, kills: int, injector: FaultInjector) -> None:
        slots = self._workers
        share = -(-operations // len(slots))
        kill_at = set(self._random.sample(range(share * len(slots)), kills))
        with injector.running(), ThreadPoolExecutor(len(slots)) as threads:
            workers = [
                threads.submit(
                    self._work,
                    node,
                    pods,
                    [step in kill_at for step in range(number * share, (number + 1) * share)],
                    random.Random(self._random.random()),
                )
                for number, (node, pods) in enumerate(slots)
            ]
            for worker in workers:
                worker.result()

    def _work(
        self, node: Node, pods: list[str], kill_steps: Sequence[bool], rng: random.Random
    ) -> None:
        """Goes on until as many operations have succeeded as there are steps."""
        namespaces = list(self._expected[node].pools)
        target, succeeded = len(pods), 0
        for step in range(len(kill_steps) * _MOST_TRIES_PER_OPERATION):
            if succeeded == len(kill_steps):
                break
            kill = step < len(kill_steps) and kill_steps[step]
            while target == len(pods):
                target = rng.randint(0, _MOST_PODS_PER_WORKER)
            # The kill lands somewhere in this operation, or in the other worker's.
            killer = threading.Timer(rng.uniform(0, 0.05), self._kill, [node])
            if kill:
                killer.start()
            if len(pods) > target:
                succeeded += self.delete(node, pods.pop(rng.randrange(len(pods))))
            elif self._add(node, name := f"pod-{next(self._names)}", rng.choice(namespaces)):
                pods.append(name)
                succeeded += 1
            else:
                target = len(pods)
            if kill:
                killer.join()
        while len(pods) > _PODS_DURING_PAUSE:
            self.delete(node, pods.pop())

    def _add(self, node: Node, name: str, namespace: str) -> bool:
        [pod] = self._lab.pod_add(
            node.name, name, namespace=namespace, annotations=self._expected[node].annotations
        )
        if pod.address:
            self._audit.added(node, name, namespace, pod.addresses)
        self._note(node, "ADD", pod.error)
        with self._restarting:
            if pod.error and not self._lab.daemon_running(node.name):
                last = self._lab.daemon_log(node.name).splitlines()[-3:]
                self._note(node, "staying up", {"code": 0, "msg": f"the daemon exited: {last}"})
                self._lab.daemon_start(node.name, wait=False)
        return pod.address is not None

    def delete(self, node: Node, name: str) -> bool:
        self._audit.deleting(node, name)
        [pod] = self._lab.pod_del(node.name, name)
        self._note(node, "DEL", pod.error)
        return not pod.error

    def _kill(self, node: Node) -> None:
        with self._restarting:
            self._lab.daemon_kill(node.name)
            self._lab.daemon_start(node.name, wait=False)
        self._note(node, "kill", None)

    def _note(self, node: Node, what: str, error: dict[str, object] | None) -> None:
        with self._lock:
            if error and what == "ADD" and error["code"] == 11:
                self.refusals.note(node.name, str(error["msg"]))
                what = "refused"
            elif error:
                self._audit.problems.append(f"{what} failed on {node.name}: {error}")
                what = "failed"
            self.done[what] += 1
