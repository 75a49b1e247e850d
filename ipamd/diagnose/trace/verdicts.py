"""Makes one verdict of a trace's paths. It works on the JSON form, so a cluster can join traces."""

from collections.abc import Iterable
from typing import Any, NamedTuple

Json = dict[str, Any]

PASSES, DROPPED, UNKNOWN = "passes", "dropped", "unknown"
GROUPS = "security groups"
FAR_END = "the destination's own host"


class Obstacle(NamedTuple):
    verdict: str
    reason: str


def drop(reason: str) -> Obstacle:
    return Obstacle(DROPPED, reason)


def unknown(reason: str) -> Obstacle:
    return Obstacle(UNKNOWN, reason)


def add(path: Json, obstacles: Iterable[Obstacle]) -> None:
    """Sets the path's verdict from its first "dropped" obstacle, or else its first "unknown"."""
    known = [Obstacle(path["verdict"], path["reason"])] if path.get("reason") else []
    found = [*known, *(each for each in obstacles if each.verdict != PASSES)]
    worst = min(found, key=lambda each: each.verdict != DROPPED, default=None)
    path["verdict"], path["reason"] = worst or (PASSES, None)


def conclude(trace: Json) -> Json:
    """Sets the trace's verdict, its reason, and what it did not examine."""
    paths = trace["paths"]
    verdict, reason = _of_paths(trace)
    if live := trace["live"]:
        verdict, reason = _with_probe(live, verdict, reason, trace)
    left_out = {what: None for path in paths for what in path["not_examined"]}
    reached = live and live["result"] == "connected" and len(_endpoints(paths)) == 1
    return trace | {
        "verdict": verdict,
        "reason": reason,
        "not_examined": [] if reached else list(left_out),
    }


def _of_paths(trace: Json) -> tuple[str, str | None]:
    paths = trace["paths"]
    stopped = [path for path in paths if path["verdict"] != PASSES]
    doubtful = [path for path in stopped if path["verdict"] == UNKNOWN]
    if not stopped:
        return PASSES, None
    if doubtful:
        return UNKNOWN, doubtful[0]["reason"]
    first = stopped[0]
    if len(stopped) == len(paths):
        return DROPPED, first["reason"]
    if not trace["port"]:
        return UNKNOWN, f"it depends on the port, so give one; for some, {first['reason']}"
    endpoints, failing = _endpoints(paths), _endpoints(stopped)
    if failing != endpoints and not trace["undecided"]:
        share = f"{len(failing)} of {len(endpoints)} endpoints fail, such as {first['destination']}"
        return UNKNOWN, f"{share}: {first['reason']}"
    return UNKNOWN, f"only some connections may pass; for the others, {first['reason']}"


def _with_probe(
    live: Json, verdict: str, reason: str | None, trace: Json
) -> tuple[str, str | None]:
    """The live probe decides the verdict. The paths give the reason if the kernel gave none."""
    result, paths = live["result"], trace["paths"]
    if result == "connected":
        if verdict != PASSES and len(_endpoints(paths)) > 1:
            return UNKNOWN, f"the probe reached only one of the endpoints; {reason}"
        return PASSES, None
    explained = next((path["reason"] for path in paths if path["verdict"] == DROPPED), None)
    if rule := live["dropped_by"]:
        if live["by_policy"] and explained:
            return DROPPED, explained
        return DROPPED, f"{rule} dropped the {'reply' if live['dropped_reply'] else 'probe'}"
    if verdict == DROPPED:
        return DROPPED, reason
    if not (live["left_by"] or trace["by_ipvlan"]):
        lost = "the probe did not get through this node, and no rule of nftables dropped it"
        return DROPPED, explained or (f"{lost}; {reason}" if reason else lost)
    if result == "refused":
        # Either nothing listens there, or a firewall on the way rejects it.
        if verdict == PASSES and any(FAR_END in path["not_examined"] for path in paths):
            return (
                UNKNOWN,
                "it was refused beyond this node: nothing listens, or a firewall rejects it",
            )
        return verdict, reason
    if live["protocol"] == "UDP" and result == "no answer":  # a server need not answer
        return verdict, reason
    silence = f"the probe left by {live['left_by'] or 'ipvlan'}, and the connection was not made"
    return DROPPED, explained or (f"{silence}; {reason}" if reason else silence)


def _endpoints(paths: list[Json]) -> set[tuple[str, int | None]]:
    return {(path["destination"], path["port"]) for path in paths}
