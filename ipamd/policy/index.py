"""An index of the cluster: the pod at each address, and the policy tiers of each pod.

Addresses on this node come from its sandboxes. Other addresses come from pod status, which can be
out of date: a pod that has gone and the new owner may both report the same address.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ipamd.model import Pod, Sandbox
from ipamd.policy.api import (
    AddressOwner,
    Direction,
    Labels,
    Namespace,
    OwnerKind,
    Packed,
    Policy,
    Tier,
    Workload,
)
from ipamd.policy.dialects import Dialect
from ipamd.policy.tiers import Policies

OwnerKey = tuple[OwnerKind, str]  # with the name

_NO_POD = Pod("", "")


class LocalSandbox(NamedTuple):
    """A sandbox of this node."""

    pod: Pod | None
    uid: str  # empty if the runtime gave none
    addresses: tuple[Packed, ...]
    veths: tuple[str, ...]  # each name that its host veth may have


class Endpoint(NamedTuple):
    pod: Workload
    namespace: Namespace
    veths: tuple[str, ...] = ()  # empty for a pod on another node


class ClusterIndex:
    def __init__(self, strict: bool = False, dialect: Dialect = Dialect()) -> None:  # noqa: B008
        self.endpoints: dict[Packed, Endpoint] = {}
        self.by_namespace: dict[str, dict[Packed, Endpoint]] = {}
        self.owners: dict[str, dict[OwnerKey, AddressOwner]] = {}  # by namespace
        # For the compiler's next run: the previous endpoint of each changed address, the previous
        # state of each changed owner, and the namespaces whose policies changed.
        self.before: dict[Packed, Endpoint | None] = {}
        self.owners_before: dict[tuple[str, OwnerKey], tuple[AddressOwner | None, Namespace]] = {}
        self.namespaces_to_compile: set[str] = set()
        self.policies = Policies(strict, dialect)
        self.namespaces: dict[str, Namespace] = {}
        # Pods of other nodes that report an address, but are not its endpoint.
        self._outranked: dict[Packed, list[Workload]] = {}
        self._local_pods: dict[Pod, Workload] = {}
        self._sandboxes: dict[Sandbox, tuple[LocalSandbox, Workload]] = {}
        self._sandbox_at: dict[Packed, Sandbox] = {}

    @property
    def has_changed(self) -> bool:
        return bool(self.before or self.owners_before or self.namespaces_to_compile)

    def put_policy(self, old: Policy | None, new: Policy | None) -> None:
        self.policies.put(old, new)
        for policy in filter(None, (old, new)):
            if policy.kind.namespaced:
                self.namespaces_to_compile.add(policy.namespace)
            else:
                self._compile_all()

    def put_dialect(self, dialect: Dialect) -> None:
        if dialect != self.policies.dialect:
            self.policies.translate_to(dialect)
            self._compile_all()

    def put_namespace(self, name: str, labels: Labels | None) -> None:
        for key in self.owners.get(name, ()):
            self._remember_owner(name, key)
        if labels is None:
            self.namespaces.pop(name, None)
        else:
            self.namespaces[name] = Namespace(name, labels)
        for address in list(self.by_namespace.get(name, ())):
            self._refresh(address)

    def put_owner(self, old: AddressOwner | None, new: AddressOwner | None) -> None:
        if old:
            self._remember_owner(old.namespace, (old.kind, old.name))
            del self.owners[old.namespace][old.kind, old.name]
            if not self.owners[old.namespace]:
                del self.owners[old.namespace]
        if new:
            self._remember_owner(new.namespace, (new.kind, new.name))
            self.owners.setdefault(new.namespace, {})[new.kind, new.name] = new

    def put_pod(self, old: Workload | None, new: Workload | None) -> None:
        if old and old.local:
            del self._local_pods[Pod(old.namespace, old.name)]
        if new and new.local:
            self._local_pods[Pod(new.namespace, new.name)] = new
            for sandbox, (local, known) in list(self._sandboxes.items()):
                if _is_sandbox_of(local, known, new):
                    self._bind(sandbox, local, new)
        for address in {at for pod in (old, new) if pod for at in pod.addresses}:
            self._refresh(address, old, new if new and not new.local else None)

    def put_sandbox(self, sandbox: Sandbox, local: LocalSandbox | None) -> None:
        """A sandbox that outlives its pod's object keeps the labels that it last had."""
        old, known = self._sandboxes.pop(sandbox, (None, None))
        for address in old.addresses if old else ():
            if self._sandbox_at.get(address) == sandbox:
                del self._sandbox_at[address]
        if local:
            self._sandbox_at |= dict.fromkeys(local.addresses, sandbox)
            self._bind(sandbox, local, known or self._pod_of(local))
        for address in old.addresses if old else ():
            self._refresh(address)

    def local_pod(self, pod: Pod, uid: str) -> Workload | None:
        """The pod that an ADD is for, and not an earlier pod with the same name."""
        found = self._local_pods.get(pod)
        if found and (uid in (found.uid, found.static_uid) if uid else not found.terminating):
            return found
        return None

    def running_pods(self) -> list[Workload]:
        """The pods that have a sandbox on this node."""
        return [pod for _, pod in self._sandboxes.values()]

    def scheduled_pods(self) -> list[Workload]:
        """The pods that the API server has for this node."""
        return list(self._local_pods.values())

    def pod_behind(self, veth: str) -> Pod | None:
        return next(
            (local.pod for local, _ in self._sandboxes.values() if veth in local.veths), None
        )

    def addresses_of_pod_at(self, address: Packed) -> list[Packed]:
        """The addresses of all interfaces of the local pod that has this address."""
        if (own := self._sandbox_at.get(address)) is None:
            return []
        return [
            at for at, each in self._sandbox_at.items() if each.container_id == own.container_id
        ]

    def local_addresses_in(self, namespaces: set[str]) -> Iterator[Packed]:
        for local, pod in self._sandboxes.values() if namespaces else ():
            if pod.namespace in namespaces:
                yield from local.addresses

    def tiers(self, endpoint: Endpoint, direction: Direction) -> list[Tier]:
        return self.policies.tiers(endpoint.pod, endpoint.namespace, direction)

    def _compile_all(self) -> None:
        self.namespaces_to_compile.update(pod.namespace for pod in self.running_pods())

    def _remember_owner(self, namespace: str, key: OwnerKey) -> None:
        owner = self.owners.get(namespace, {}).get(key)
        self.owners_before.setdefault((namespace, key), (owner, self.namespace(namespace)))

    def _pod_of(self, local: LocalSandbox) -> Workload:
        name = local.pod or _NO_POD
        unknown = Workload(name.namespace, name.name, local.uid, None, local=True)
        pods = [self._local_pods.get(name)] if local.pod else self._local_pods.values()
        return next((p for p in pods if p and _is_sandbox_of(local, unknown, p)), unknown)

    def _bind(self, sandbox: Sandbox, local: LocalSandbox, pod: Workload) -> None:
        self._sandboxes[sandbox] = local, pod
        for address in local.addresses:
            self._refresh(address)

    def _refresh(
        self, address: Packed, leaving: Workload | None = None, coming: Workload | None = None
    ) -> None:
        """`leaving` and `coming` are the old and the new form of a pod that has changed."""
        old, claims = self.endpoints.get(address), self._outranked.pop(address, [])
        claims += [old.pod] if old and not old.veths else []
        claims = [pod for pod in claims if not (leaving and pod.uid == leaving.uid)]
        claims += [coming] if coming and address in coming.addresses else []
        claims.sort(key=lambda p: (not p.from_annotation, not p.terminating, p.created, p.uid))
        new = None
        if sandbox := self._sandbox_at.get(address):
            local, pod = self._sandboxes[sandbox]
            new = Endpoint(pod, self.namespace(pod.namespace), local.veths)
        elif claims:
            new = Endpoint(pod := claims.pop(), self.namespace(pod.namespace))
        if claims:
            self._outranked[address] = claims
        if old != new:
            self._replace(address, old, new)

    def _replace(self, address: Packed, old: Endpoint | None, new: Endpoint | None) -> None:
        self.before.setdefault(address, old)
        if old:
            del self.by_namespace[old.namespace.name][address]
            if not self.by_namespace[old.namespace.name]:
                del self.by_namespace[old.namespace.name]
        if new:
            self.endpoints[address] = new
            self.by_namespace.setdefault(new.namespace.name, {})[address] = new
        else:
            del self.endpoints[address]

    def namespace(self, name: str) -> Namespace:
        return self.namespaces.get(name) or Namespace(name, None)


def _is_sandbox_of(local: LocalSandbox, known: Workload, pod: Workload) -> bool:
    """`known` is the pod that the sandbox has been matched with so far."""
    has_address = not pod.from_annotation and not set(pod.addresses).isdisjoint(local.addresses)
    if local.pod and local.pod != Pod(pod.namespace, pod.name):
        return False
    if local.uid:
        return local.uid in (pod.uid, pod.static_uid)
    if known.labels is not None:
        return known.uid == pod.uid or (has_address and not pod.terminating and bool(local.pod))
    # No UID: the sandbox was adopted, or its runtime gives none. A matching name is enough, because
    # the pod's status can be out of date.
    return has_address or local.pod is not None
