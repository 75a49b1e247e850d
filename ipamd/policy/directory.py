"""Who is at each address, and which policies apply there.

On this node the sandboxes say who has an address. Elsewhere the pods' status does, and that can
lag: an address may be claimed by a pod that has gone and by the one that has it now.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ipamd.model import Pod, Sandbox
from ipamd.policy.api import Direction, Labels, Namespace, Packed, Policy, Workload, selects

_NOBODY = Pod("", "")


class Resident(NamedTuple):
    """A sandbox of this node."""

    pod: Pod | None
    uid: str  # empty if the runtime gave none
    addresses: tuple[Packed, ...]
    veths: tuple[str, ...]  # each name that its host veth may have


class Endpoint(NamedTuple):
    pod: Workload
    namespace: Namespace
    veths: tuple[str, ...] = ()  # none on another node


class Directory:
    def __init__(self, strict: bool = False) -> None:
        self.endpoints: dict[Packed, Endpoint] = {}
        self.by_namespace: dict[str, set[Packed]] = {}
        # Since the compiler last looked: what changed addresses had, and where policies changed.
        self.before: dict[Packed, Endpoint | None] = {}
        self.ruled_anew: set[str] = set()
        self._strict = strict
        self._namespaces: dict[str, Namespace] = {}
        self._policies: dict[str, dict[str, Policy]] = {}
        self._claims: dict[Packed, tuple[Workload, ...]] = {}
        self._local_pods: dict[Pod, Workload] = {}
        self._residents: dict[Sandbox, tuple[Resident, Workload]] = {}
        self._holders: dict[Packed, Sandbox] = {}

    def put_policy(self, old: Policy | None, new: Policy | None) -> None:
        if old:
            del self._policies[old.namespace][old.name]
            if not self._policies[old.namespace]:
                del self._policies[old.namespace]
            self.ruled_anew.add(old.namespace)
        if new:
            self._policies.setdefault(new.namespace, {})[new.name] = new
            self.ruled_anew.add(new.namespace)

    def put_namespace(self, name: str, labels: Labels | None) -> None:
        if labels is None:
            self._namespaces.pop(name, None)
        else:
            self._namespaces[name] = Namespace(name, labels)
        for address in list(self.by_namespace.get(name, ())):
            self._settle(address)

    def put_pod(self, old: Workload | None, new: Workload | None) -> None:
        if old and old.local:
            del self._local_pods[Pod(old.namespace, old.name)]
        elif old:
            for address in old.addresses:
                if others := tuple(p for p in self._claims.pop(address) if p.uid != old.uid):
                    self._claims[address] = others
        if new and new.local:
            self._local_pods[Pod(new.namespace, new.name)] = new
            for sandbox, (resident, known) in list(self._residents.items()):
                if _is_sandbox_of(resident, known, new):
                    self._house(sandbox, resident, new)
        elif new:
            for address in new.addresses:
                self._claims[address] = (*self._claims.get(address, ()), new)
        for pod in filter(None, (old, new)):
            for address in pod.addresses:
                self._settle(address)

    def put_sandbox(self, sandbox: Sandbox, resident: Resident | None) -> None:
        """A sandbox that outlives its pod's object keeps the labels that it last had."""
        old, known = self._residents.pop(sandbox, (None, None))
        for address in old.addresses if old else ():
            if self._holders.get(address) == sandbox:
                del self._holders[address]
        if resident:
            self._holders |= dict.fromkeys(resident.addresses, sandbox)
            self._house(sandbox, resident, known or self._pod_of(resident))
        for address in old.addresses if old else ():
            self._settle(address)

    def local_pod(self, pod: Pod, uid: str) -> Workload | None:
        """The pod that an ADD is for, and not a namesake."""
        found = self._local_pods.get(pod)
        if found and (uid in (found.uid, found.static_uid) if uid else not found.ending):
            return found
        return None

    def knows_namespace(self, name: str) -> bool:
        return name in self._namespaces

    def residents_in(self, namespaces: set[str]) -> Iterator[Packed]:
        for resident, pod in self._residents.values() if namespaces else ():
            if pod.namespace in namespaces:
                yield from resident.addresses

    def ruling(self, pod: Workload, direction: Direction) -> list[Policy] | None:
        """The policies that say what may pass; None if everything may.

        A pod whose labels are not known is isolated by any policy that might select it.
        """
        policies = self._policies.get(pod.namespace, {}).values()
        concerned = [policy for policy in policies if policy.allowances(direction) is not None]
        selecting = [policy for policy in concerned if selects(policy.pods, pod.labels)]
        if selecting or self._strict or (concerned and pod.labels is None):
            return sorted(selecting, key=lambda policy: policy.name)
        return None

    def _pod_of(self, resident: Resident) -> Workload:
        name = resident.pod or _NOBODY
        unknown = Workload(name.namespace, name.name, resident.uid, None, local=True)
        pods = [self._local_pods.get(name)] if resident.pod else self._local_pods.values()
        return next((p for p in pods if p and _is_sandbox_of(resident, unknown, p)), unknown)

    def _house(self, sandbox: Sandbox, resident: Resident, pod: Workload) -> None:
        self._residents[sandbox] = resident, pod
        for address in resident.addresses:
            self._settle(address)

    def _settle(self, address: Packed) -> None:
        old, new = self.endpoints.get(address), self._find(address)
        if old == new:
            return
        self.before.setdefault(address, old)
        if old:
            del self.endpoints[address]
            neighbours = self.by_namespace[old.namespace.name]
            neighbours.remove(address)
            if not neighbours:
                del self.by_namespace[old.namespace.name]
        if new:
            self.endpoints[address] = new
            self.by_namespace.setdefault(new.namespace.name, set()).add(address)

    def _find(self, address: Packed) -> Endpoint | None:
        if sandbox := self._holders.get(address):
            resident, pod = self._residents[sandbox]
            return Endpoint(pod, self.namespace(pod.namespace), resident.veths)
        if claims := self._claims.get(address):
            pod = max(claims, key=lambda p: (not p.announced, not p.ending, p.created, p.uid))
            return Endpoint(pod, self.namespace(pod.namespace))
        return None

    def namespace(self, name: str) -> Namespace:
        return self._namespaces.get(name) or Namespace(name, None)


def _is_sandbox_of(resident: Resident, known: Workload, pod: Workload) -> bool:
    """`known` is what the sandbox has been taken for until now."""
    has_address = not pod.announced and not set(pod.addresses).isdisjoint(resident.addresses)
    if resident.pod and resident.pod != Pod(pod.namespace, pod.name):
        return False
    if resident.uid:
        return resident.uid in (pod.uid, pod.static_uid)
    if known.labels is not None:
        return known.uid == pod.uid or (has_address and not pod.ending and bool(resident.pod))
    # It was adopted, or its runtime gives no UID. The name will do, since a status can lag.
    return has_address or resident.pod is not None
