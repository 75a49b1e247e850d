"""The tier of Kubernetes NetworkPolicy: its rules accept, and all else is denied."""

from ipamd.policy.api import Direction, Namespace, Policy, Tier, Workload, selects


class NetworkPolicies:
    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, Policy]] = {}

    def put(self, old: Policy | None, new: Policy | None) -> None:
        if old:
            del self._by_namespace[old.namespace][old.name]
            if not self._by_namespace[old.namespace]:
                del self._by_namespace[old.namespace]
        if new:
            self._by_namespace.setdefault(new.namespace, {})[new.name] = new

    def tier(self, pod: Workload, namespace: Namespace, direction: Direction) -> Tier | None:
        """A pod whose labels are not known is isolated by any policy that might select it."""
        policies = self._by_namespace.get(namespace.name, {}).values()
        candidates = [policy for policy in policies if policy.rules(direction) is not None]
        selecting = [policy for policy in candidates if selects(policy.pods, pod.labels)]
        if selecting or (candidates and pod.labels is None):
            return Tier(sorted(selecting, key=lambda policy: policy.name), "deny")
        return None
