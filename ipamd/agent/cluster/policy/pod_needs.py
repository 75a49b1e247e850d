"""Works out what the node's pods need from the cluster, and reports their policies' faults."""

import logging
from typing import NamedTuple
from weakref import WeakSet

from ipamd.kube.events import Recorder, Subject
from ipamd.policy import needs
from ipamd.policy.api import DIRECTIONS, Namespace, Policy, Workload
from ipamd.policy.index import ClusterIndex
from ipamd.policy.needs import Need

log = logging.getLogger(__name__)


class _Known(NamedTuple):
    pod: Workload
    namespace: Namespace
    needs: frozenset[Need]


class PodNeeds:
    def __init__(self, index: ClusterIndex, events: Recorder) -> None:
        self._index = index
        self._events = events
        self._known: dict[int, _Known] = {}  # by the id() of the pod, which an entry keeps alive
        self._revision = -1
        self._reported = WeakSet[Policy]()

    def of_all(self) -> set[Need]:
        """Pods that have no sandbox yet count too, so that their ADDs wait less."""
        pods = [*self._index.running_pods(), *self._index.scheduled_pods()]
        found = {need for pod in pods for need in self.of(pod)}
        self._known = {id(pod): self._known[id(pod)] for pod in pods}
        return found

    def of_running(self) -> set[Need]:
        return {need for pod in self._index.running_pods() for need in self.of(pod)}

    def of(self, pod: Workload) -> frozenset[Need]:
        policies, namespace = self._index.policies, self._index.namespace(pod.namespace)
        if self._revision != policies.revision:
            self._revision, self._known = policies.revision, {}
        known = self._known.get(id(pod))
        if known is None or known.namespace is not namespace:
            found = frozenset[Need]()
            for direction in DIRECTIONS:
                found |= needs.of_tiers(policies.tiers(pod, namespace, direction), direction)
            for policy in policies.faulty_for(pod, namespace):
                self._report(policy)
            known = self._known[id(pod)] = _Known(pod, namespace, found)
        return known.needs

    def _report(self, policy: Policy) -> None:
        """Each node that runs a pod of the policy reports it once for each revision."""
        if policy in self._reported:
            return
        self._reported.add(policy)
        kind, message = policy.kind, "; ".join(policy.faults)
        log.warning("%s cannot be enforced as it is written: %s", policy, message[:1000])
        version = f"{kind.group}/{kind.version}"
        subject = Subject(kind.name, policy.namespace, policy.name, policy.uid, version)
        self._events.warn(subject, "PolicyFailsClosed", message)
