"""Pods come and go on several nodes while daemons are killed and every fault of the lab strikes.

The seed fixes the operations, the kills and the faults; the machine decides how they interleave.
"""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ipamd.lab.client import Lab, LabSpec, Node
from ipamd.lab.cloud.faults import FAULTS
from scripts.benchmarks import chaos_cluster, chaos_site
from scripts.benchmarks.chaos_audit import Audit
from scripts.benchmarks.chaos_connections import LongConnections
from scripts.benchmarks.chaos_faults import Saboteur
from scripts.benchmarks.chaos_refusals import Refusals
from scripts.benchmarks.chaos_site import Terms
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
_PODS_THROUGH_A_LULL = 2
# A pool gives nothing back until it has been quiet for a while, so the load stops now and then.
_LULL_SECONDS = 25
# A node that refuses everything must end in a missed target, not in a run without end.
_MOST_TRIES_PER_OPERATION = 3
_REPORT_SECONDS = 15


def run(options: Options) -> list[Figure]:
    operations, kills, rounds = _SHORT if options.short else _FULL
    spec = LabSpec(nodes=0, env=_COMMON, ec2_latency="realistic", seed=options.seed)
    with Lab.up(spec) as lab, chaos_cluster.running(lab) as cluster:
        terms = chaos_site.build(lab, cluster)
        nodes = list(terms)
        audit = Audit(lab, terms)
        by_backend = {report(lab, node.name)["nat"]["backend"]: node for node in nodes[:2]}
        with LongConnections(lab, audit, by_backend) as connections:
            saboteur = Saboteur(lab, terms, audit, random.Random(options.seed))
            load = _Load(lab, terms, audit, options.seed)
            for number in range(rounds):
                load.run(operations // rounds, kills // rounds, saboteur)
                progress(f"{load.done.total()} operations and kills; {dict(saboteur.struck)}")
                progress(f"pods that stay: { {n.name: len(lab.pods(n.name)) for n in nodes} }")
                for line in load.refusals.lately():
                    progress(line)
                if number < rounds - 1:
                    time.sleep(_LULL_SECONDS)
            progress("ageing the ENIs of terminated nodes")
            saboteur.finish()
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
        crashes = sum(lab.daemon_log(node.name).count("Traceback") for node in nodes)
    for complaint in (*audit.complaints, *absent, *unassigned, *unreachable):
        progress(complaint)
    done = load.done
    refused = 100 * done["refused"] / max(done["ADD"] + done["refused"], 1)
    return [
        Figure("ADDs and DELs that succeeded", done["ADD"] + done["DEL"], at_least=operations),
        Figure("ADDs in named pools", audit.in_named_pools, at_least=operations // 50),
        Figure("SIGKILLs", done["kill"], at_least=kills),
        Figure("kinds of fault", len(saboteur.struck), at_least=len(FAULTS)),
        Figure("faults", saboteur.struck.total()),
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
        Figure("tracebacks in the daemons' logs", crashes, at_most=0),
    ]


def _await(what: str, pending: Callable[[], Sequence[str]], seconds: float) -> Sequence[str]:
    """Returns what is still pending at the end, and tells of it meanwhile."""
    progress(f"waiting up to {seconds} s for {what}")
    began = told = time.monotonic()
    while (left := pending()) and (now := time.monotonic()) < began + seconds:
        if now > told + _REPORT_SECONDS:
            told = now
            progress(f"  after {now - began:.0f} s: {'; '.join(left)}")
        time.sleep(2)
    return left


class _Load:
    def __init__(self, lab: Lab, terms: Mapping[Node, Terms], audit: Audit, seed: int) -> None:
        self.done: Counter[str] = Counter()
        self.refusals = Refusals()
        self._lab, self._terms, self._audit = lab, terms, audit
        self._random = random.Random(seed)
        # Each worker's node and pods. Those that outlast a round still count as its own.
        self._places: list[tuple[Node, list[str]]] = [
            (node, []) for node in terms for _ in range(_WORKERS_PER_NODE)
        ]
        self._names = itertools.count()
        self._lock = threading.Lock()
        self._restarting = threading.Lock()

    def run(self, operations: int, kills: int, saboteur: Saboteur) -> None:
        places = self._places
        share = -(-operations // len(places))
        fatal = set(self._random.sample(range(share * len(places)), kills))
        with saboteur.at_work(), ThreadPoolExecutor(len(places)) as threads:
            workers = [
                threads.submit(
                    self._work,
                    node,
                    pods,
                    [step in fatal for step in range(number * share, (number + 1) * share)],
                    random.Random(self._random.random()),
                )
                for number, (node, pods) in enumerate(places)
            ]
            for worker in workers:
                worker.result()

    def _work(
        self, node: Node, pods: list[str], fatal_steps: Sequence[bool], chance: random.Random
    ) -> None:
        """Goes on until as many operations have succeeded as there are steps."""
        namespaces = list(self._terms[node].pools)
        target, succeeded = len(pods), 0
        for step in range(len(fatal_steps) * _MOST_TRIES_PER_OPERATION):
            if succeeded == len(fatal_steps):
                break
            fatal = step < len(fatal_steps) and fatal_steps[step]
            while target == len(pods):
                target = chance.randint(0, _MOST_PODS_PER_WORKER)
            # The kill lands somewhere in this operation, or in the other worker's.
            killer = threading.Timer(chance.uniform(0, 0.05), self._kill, [node])
            if fatal:
                killer.start()
            if len(pods) > target:
                succeeded += self.delete(node, pods.pop(chance.randrange(len(pods))))
            elif self._add(node, name := f"pod-{next(self._names)}", chance.choice(namespaces)):
                pods.append(name)
                succeeded += 1
            else:
                target = len(pods)
            if fatal:
                killer.join()
        while len(pods) > _PODS_THROUGH_A_LULL:
            self.delete(node, pods.pop())

    def _add(self, node: Node, name: str, namespace: str) -> bool:
        [pod] = self._lab.pod_add(node.name, name, namespace=namespace)
        if pod.address:
            self._audit.added(node, name, namespace, pod.addresses)
        self._note(node, "ADD", pod.error)
        with self._restarting:
            if pod.error and not self._lab.daemon_running(node.name):
                self._note(node, "staying up", {"code": 0, "msg": "the daemon exited"})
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
                self._audit.complaints.append(f"{what} failed on {node.name}: {error}")
                what = "failed"
            self.done[what] += 1
