"""An ADD among many pods: in a warm burst, on a full node, and after a restart."""

from ipamd.lab.client import Lab, Node
from scripts.benchmarks import nodes
from scripts.benchmarks.figures import Figure, Options, median, wait_for

_LARGEST = "m5.16xlarge"  # 735 addresses for pods
# An address that cooled for the usual 30 s would be missed in the next round.
_NO_COOLDOWN = {"IP_COOLDOWN_PERIOD": "0"}


def at_once(lab: Lab, options: Options) -> list[Figure]:
    """Many warm ADDs at once."""
    count, rounds = (10, 1) if options.short else (110, 7)
    node = _stocked(lab, count)
    samples = nodes.stopwatch(lab, node, "bursts", rounds, count, options.seed)
    ours, ptp = median(samples["ours ADD"]), median(samples["ptp ADD"])
    return [
        Figure(f"{count} ADDs at once, aws-cni", ours, "s"),
        Figure(f"{count} ADDs at once, ptp + host-local", ptp, "s"),
        Figure(f"{count} ADDs at once against ptp + host-local", ours / ptp, "x", 1.2),
    ]


def crowded(lab: Lab, options: Options) -> list[Figure]:
    """A full node beside a quiet one."""
    few, many, turns = (2, 20, 1) if options.short else (10, 730, 10)
    homes = {pods: _stocked(lab, pods + 3) for pods in (few, many)}
    for pods, node in homes.items():
        _settle(lab, node, pods)
    samples: dict[int, list[float]] = {few: [], many: []}
    for _ in range(turns):
        for pods, node in homes.items():
            samples[pods] += nodes.stopwatch(lab, node, "one_more", 15)
    middle = {pods: median(values) for pods, values in samples.items()}
    return [
        *(Figure(f"ADD at {pods} pods", value, "ms") for pods, value in middle.items()),
        Figure(f"ADD at {many} pods against {few}", middle[many] / middle[few], "x", 1.15),
    ]


def restart(lab: Lab, options: Options) -> list[Figure]:
    """Restarts of the daemon."""
    pods, rounds = (5, 1) if options.short else (250, 9)
    node = _stocked(lab, pods + 3)
    _settle(lab, node, pods)
    environment = nodes.daemon_environment(lab, node)
    lab.daemon_stop(node.name)
    samples = nodes.stopwatch(lab, node, "restarts", rounds, environment)
    first_add, imports = median(samples["restart"]), median(samples["imports"])
    return [
        Figure(f"from a restart to the first ADD, at {pods} pods", first_add, "s"),
        Figure("importing the daemon's libraries", imports, "s"),
        Figure("the restart against the imports", first_add / imports, "x", 1.5),
    ]


def _stocked(lab: Lab, addresses: int) -> Node:
    node = nodes.for_timing(lab, _NO_COOLDOWN | {"MINIMUM_IP_TARGET": str(addresses)}, _LARGEST)
    wait_for(lambda: len(nodes.held(lab, node)) >= addresses and nodes.at_rest(lab, node), 120, 1)
    return node


def _settle(lab: Lab, node: Node, pods: int) -> None:
    nodes.stopwatch(lab, node, "settle", [f"resident-{number}" for number in range(pods)])
    wait_for(lambda: nodes.at_rest(lab, node), 60)
