"""Injects each fault of the lab and of a host, in a seeded order, while the load runs."""

import contextlib
import itertools
import random
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ipamd.aws.ec2 import ACTIONS
from ipamd.errors import Problem
from ipamd.lab.client import Lab, Node
from ipamd.lab.cloud.faults import FAULTS
from ipamd.model import CREATED_TAG, INSTANCE_TAG
from scripts.benchmarks import nodes
from scripts.benchmarks.chaos_audit import Audit
from scripts.benchmarks.chaos_host import HOST_FAULTS
from scripts.benchmarks.chaos_setup import Expected
from scripts.benchmarks.figures import progress, wait_for

# The nodes here use their instance's role, and a primary ENI does not move on a running instance.
KINDS = sorted(
    FAULTS.keys() - {"credentials-down", "credentials-error", "token-stale", "shift-primary"}
)
# A VPC may have five CIDR blocks, and this one starts with two.
_MOST_CIDRS = 3
# Longer than the 10 s for which a daemon trusts its own changes more than a Describe.
_MOST_SECONDS = {"stale-describe": 20, "hide-new-enis": 20}


class FaultInjector:
    def __init__(
        self, lab: Lab, expected: Mapping[Node, Expected], audit: Audit, rng: random.Random
    ) -> None:
        self.injected: Counter[str] = Counter()
        self.on_hosts: Counter[str] = Counter()
        self._lab, self._targets, self._audit, self._rng = lab, list(expected), audit, rng
        self._expected = expected

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Injects faults until the load is over and every kind has been injected."""
        over = threading.Event()
        with ThreadPoolExecutor(2) as threads:
            of_host = threads.submit(self._disturb_hosts, over, random.Random(self._rng.random()))
            injecting = threads.submit(self._inject_until, over)
            try:
                yield
            finally:
                over.set()
            progress("the load is over; waiting for the last fault to end")
            injecting.result()
            of_host.result()

    def finish(self) -> None:
        """Backdates the ENIs of terminated nodes: the leak sweep skips those under 10 minutes."""
        living = {node.instance_id for node in self._targets}
        for eni in nodes.enis(self._lab, "tag-key", INSTANCE_TAG):
            if not any(tag["Value"] in living for tag in eni["TagSet"]):
                old = [{"Key": CREATED_TAG, "Value": "2020-01-01T00:00:00Z"}]
                with contextlib.suppress(Problem):  # the sweep may have just taken it
                    self._lab.ec2("CreateTags", Resources=[eni["NetworkInterfaceId"]], Tags=old)

    def _disturb_hosts(self, over: threading.Event, rng: random.Random) -> None:
        for name in itertools.cycle(rng.sample(sorted(HOST_FAULTS), len(HOST_FAULTS))):
            if over.is_set() and name in self.on_hosts:
                return
            with HOST_FAULTS[name](self._lab, rng.choice(self._targets), self._audit, rng):
                over.wait(rng.uniform(0.5, 3))
            self.on_hosts[name] += 1
            over.wait(rng.uniform(0, 2))

    def _inject_until(self, over: threading.Event) -> None:
        while not (over.is_set() and len(self.injected) == len(KINDS)):
            for name in self._rng.sample(KINDS, len(KINDS)):
                if over.is_set() and name in self.injected:
                    continue
                if over.is_set():
                    progress(f"trying {name}, which has not been injected yet")
                if self._inject(name, self._rng.choice(self._targets)):
                    self.injected[name] += 1
                over.wait(self._rng.uniform(0.5, 3))
                self._lab.clear_faults()
                over.wait(self._rng.uniform(0, 1))

    def _inject(self, name: str, node: Node) -> bool:
        rng = self._rng
        if name in ("take-address", "take-eni"):
            return self._take(name, node, family=4) | self._take_ipv6(name)
        if name == "terminate":
            return self._terminate_new_node()
        if name == "add-cidr" and self.injected[name] == _MOST_CIDRS:
            return False
        choices: dict[str, Any] = {
            "action": rng.choice([None, None, *ACTIONS]),
            "seconds": rng.uniform(1, _MOST_SECONDS.get(name, 4)),
            "eni": rng.choice(nodes.attached(self._lab, node))["NetworkInterfaceId"],
            "enis": 10,
            "form": rng.choice(["empty", "text", "html", "cut", "missing", "blank", "mistyped"]),
            "subnet": rng.choice(self._expected[node].subnets),
            "leave": rng.randint(0, 5),
            "cidr": f"100.{64 + self.injected[name]}.0.0/16",
        }
        wanted = {parameter.name for parameter in FAULTS[name].parameters}
        try:
            self._lab.fault(name, **{key: choices[key] for key in wanted & choices.keys()})
        except Problem:
            if "eni" not in wanted:
                raise
            return False  # the daemon has just deleted it
        return True

    def _take_ipv6(self, name: str) -> bool:
        """Few nodes have a /80, so a short run would seldom hit one by chance."""
        owners = [node for node, expected in self._expected.items() if 6 in expected.families]
        return name == "take-address" and self._take(name, self._rng.choice(owners), family=6)

    def _take(self, name: str, node: Node, family: int) -> bool:
        audit, rng = self._audit, self._rng

        def candidates(eni: dict[str, Any]) -> list[nodes.Block]:
            return [b for b in nodes.pod_blocks(eni) if name == "take-eni" or b.version == family]

        with audit.lock:
            enis = [
                eni
                for eni in nodes.attached(self._lab, node)
                if candidates(eni)
                and not any(nodes.holder([eni], address) for address in audit.protected)
                and (name == "take-address" or eni["NetworkInterfaceId"] != node.primary_eni)
            ]
            if not enis:
                return False
            eni = rng.choice(enis)
            blocks = candidates(eni) if name == "take-eni" else [rng.choice(candidates(eni))]
            permanent = rng.random() < 0.5
            try:
                if name == "take-eni":
                    self._lab.fault(name, eni=eni["NetworkInterfaceId"], delete=permanent)
                else:
                    self._lab.fault(name, address=str(blocks[0]), keep=permanent)
            except Problem:
                return False  # the daemon has just released it
            audit.note_taken(node, blocks)
        return True

    def _terminate_new_node(self) -> bool:
        """Terminates it while it creates its first ENIs, when a leak is most likely."""
        node = self._lab.add_node(env={"WARM_ENI_TARGET": "3"}, start_daemon=False)
        self._lab.daemon_start(node.name, wait=False)
        wait_for(lambda: nodes.enis(self._lab, "description", f"aws-K8S-{node.instance_id}"), 30)
        self._lab.fault("terminate", node=node.name)
        self._lab.remove_node(node.name)
        return True
