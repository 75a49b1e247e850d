"""How many pods fit on an instance type, and how many addresses a cluster of them takes."""

from typing import Any, NamedTuple

from ipamd import config
from ipamd.aws import branch_limits
from ipamd.aws.instance_types import InstanceType
from ipamd.errors import Problem
from ipamd.model import POD_ENI, PREFIX_SIZE
from ipamd.pool.simulation import Layout, Outcome, simulate, subnet_length
from ipamd.pool.targets import Targets

HOST_NETWORK_PODS = 2  # aws-node and kube-proxy count as pods, and need no address


class Choice(NamedTuple):
    """One set of settings to simulate."""

    settings: dict[str, str]
    targets: Targets
    layout: Layout


def max_pods(
    kind: InstanceType,
    families: tuple[int, ...],
    prefixes: bool,
    custom_networking: bool,
    extra_pools: int,
    max_eni: int,
    uncapped: bool,
    branches: int | None = None,
) -> dict[str, Any]:
    """`branches` is None on a node without a trunk."""
    if prefixes or 6 in families:
        _require_prefixes(kind, for_ipv6=not prefixes)
    enis = (
        Targets(max_enis=max_eni).eni_limit(kind.limits)
        - custom_networking
        - (branches is not None)
    )
    if enis <= extra_pools:
        raise Problem(
            f"each pool needs an ENI, and {kind.name} has {enis} for pods, not {extra_pools + 1}",
            "choose a larger type, a higher --max-eni or fewer pools",
        )
    # Prefixes give far more addresses than a kubelet can run pods. These are EKS's caps.
    cap = 250 if kind.cpus > 30 else 110
    addresses, most = None, cap
    if 4 in families:
        # At worst, each extra pool takes a whole ENI for a single pod.
        addresses = (enis - extra_pools) * kind.limits.slots * (PREFIX_SIZE if prefixes else 1)
        most = addresses + HOST_NETWORK_PODS + (branches or 0)
        most = min(most, cap) if prefixes and not uncapped else most
    found = {"instance_type": kind.name, "max_pods": most, "enis": enis, "addresses": addresses}
    return found if branches is None else found | {"branches": branches}


def branches(kind: InstanceType, given: int | None) -> int | None:
    """How many pods on branch ENIs to count. None if the type cannot have a trunk."""
    if not kind.limits.trunk:
        return None
    if given is None and kind.name not in branch_limits.KNOWN:
        raise Problem(
            f"EC2 does not tell how many branch ENIs a {kind.name} can have",
            f"pass --branches, with the capacity {POD_ENI} that such a Node shows",
        )
    return branch_limits.KNOWN[kind.name] if given is None else given


def usual_settings(kind: InstanceType, families: tuple[int, ...]) -> list[dict[str, str]]:
    """The settings to compare when the user names none."""
    if 4 not in families:  # the warm targets apply only to IPv4
        return [{}]
    usual = [{}, {"WARM_ENI_TARGET": "1"}, {"WARM_IP_TARGET": "5"}]
    prefixes = {"ENABLE_PREFIX_DELEGATION": "true"}
    if kind.limits.prefixes:
        usual += [prefixes, prefixes | {"WARM_PREFIX_TARGET": "1"}]
    return usual


def choice(own: dict[str, str], shared: dict[str, str], extra_pools: tuple[int, ...]) -> Choice:
    """`own` settings override `shared` ones. `extra_pools` has the pods of each named pool."""
    loaded = config.load(shared | config.given(own))
    layout = Layout(loaded.families, not loaded.custom_networking, extra_pools)
    return Choice(config.given(own), Targets.of(loaded), layout)


def plan(kind: InstanceType, choice: Choice, nodes: int, pods: int) -> dict[str, Any]:
    """Simulates one node with that many pods, and multiplies by the number of nodes."""
    settings, targets, layout = choice
    ipv4, ipv6 = 4 in layout.families, 6 in layout.families
    if ipv6 or targets.prefixes:
        _require_prefixes(kind, for_ipv6=ipv6)
    outcome = simulate(kind.limits, targets, pods, layout)
    rest = outcome.rest
    idle = rest.held - outcome.pods if ipv4 else 0

    def in_subnets(part: Outcome) -> dict[str, int]:
        return {
            "addresses": nodes * part.rest.addresses,
            "peak_addresses": nodes * part.peak.addresses,
            "subnet_prefix_length": subnet_length(part.peak, nodes, targets.prefixes and ipv4),
        }

    return {
        "settings": settings,
        "families": layout.families,
        "custom_networking": not layout.primary,
        "node": {
            "enis": rest.enis,
            "held": rest.held,
            "idle": idle,
            "ipv6_prefixes": rest.prefixes6,
            "pods_without_address": pods - outcome.pods,
        },
        "cluster": {"enis": nodes * rest.enis, "idle": nodes * idle, **in_subnets(outcome)},
        "pools": [
            {
                "node": {"pods": pool.pods, "enis": pool.rest.enis, "held": pool.rest.held},
                "cluster": in_subnets(pool),
            }
            for pool in outcome.pools
        ],
    }


def _require_prefixes(kind: InstanceType, for_ipv6: bool) -> None:
    if not kind.limits.prefixes:
        what = "the prefix that IPv6 pods draw from" if for_ipv6 else "prefixes"
        remedy = "choose a Nitro or bare metal type" + ("" if for_ipv6 else ", or do without them")
        raise Problem(f"{kind.name} cannot take {what}", remedy)
