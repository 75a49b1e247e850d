"""`ipamctl cluster status`: a row for each node and each subnet, the troubled ones first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from ipaddress import ip_network
from typing import Any

from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster, Pace, Question
from ipamd.diagnose.daemon import Report, room_of, subnets_of
from ipamd.errors import Problem

Row = dict[str, Any]

# The worst comes first.
STATES = ("no answer", "not ready", "stranded", "waiting", "EC2 error", "full", "ready")
_RECENT_ERROR_SECONDS = 600
# A pod that finds no warm address waits a moment for EC2. That is no trouble.
_LONG_WAIT_SECONDS = 5
_NEARLY_FULL = 0.1
_NOT_KNOWN = ("version", "ready", "pods", "room", "waiting", "last_ec2_error")


def of_cluster(cluster: Cluster, selector: str, pace: Pace) -> dict[str, Any]:
    nodes = cluster.nodes(selector)
    answers = cluster.ask_all([Question(node, ["status"]) for node in nodes], pace, digest)
    return document(nodes, answers)


def digest(report: Report) -> Row:
    """What is kept of a node's report. A thousand whole reports would take much memory."""
    state, why = next(_troubles(report), ("ready", None))
    return {
        "state": state,
        "why": why,
        "version": report["version"],
        "ready": report["ready"],
        "pods": len(report["pods"]),
        "room": room_of(report),
        "waiting": len(report["waiting"]),
        "last_ec2_error": report["last_ec2_error"],
        "subnets": subnets_of(report),
    }


def document(nodes: Sequence[Node], answers: Sequence[Row | Problem]) -> dict[str, Any]:
    rows = [_row(node, answer) for node, answer in zip(nodes, answers, strict=True)]
    rows.sort(key=lambda row: (STATES.index(row["state"]), row["name"]))
    subnets = _subnets([each for row in rows for each in row["subnets"]])
    states = Counter(row["state"] for row in rows)
    return {
        "summary": {
            "nodes": len(rows),
            "states": {state: states[state] for state in STATES if states[state]},
            "versions": dict(Counter(r["version"] for r in rows if r["version"]).most_common()),
            "outdated": sum(row["outdated"] for row in rows),
            **{key: sum(row[key] or 0 for row in rows) for key in ("pods", "room", "waiting")},
            "subnets": len(subnets),
            "subnets_nearly_full": sum(each["nearly_full"] for each in subnets),
        },
        "nodes": [row | {"subnets": [each["id"] for each in row["subnets"]]} for row in rows],
        "subnets": subnets,
    }


def _row(node: Node, answer: Row | Problem) -> Row:
    if isinstance(answer, Problem):
        silent = {"state": "no answer", "why": str(answer), "subnets": []}
        answer = silent | dict.fromkeys(_NOT_KNOWN)
    return {"name": node.name, "outdated": node.is_outdated, **answer}


def _troubles(report: Report) -> Iterator[tuple[str, str | None]]:
    """In the order of STATES, each with its reason."""
    error = report["last_ec2_error"]
    recent = error if error and error["seconds_ago"] < _RECENT_ERROR_SECONDS else None
    error = report.get("lasting_ec2_error") or recent
    if not report["ready"]:
        pools = (pool["trouble"] for pool in report["pools"] if not pool["name"])
        problems = (report.get("host_problem"), report.get("files_problem"), *pools, error)
        yield "not ready", _text(next(filter(None, problems), None))
    if stranded := sum(not (pod["eni"] or pod.get("branch")) for pod in report["pods"]):
        yield "stranded", f"no ENI of the node has the address of {stranded} of its pods"
    if any(each["seconds"] >= _LONG_WAIT_SECONDS for each in report["waiting"]):
        yield "waiting", _text(error)
    if error:
        yield "EC2 error", _text(error)
    if not room_of(report):
        yield "full", None


def _text(problem: dict[str, str] | None) -> str | None:
    return f"{problem['cause']}; {problem['remedy']}" if problem else None


def _subnets(readings: list[Row]) -> list[Row]:
    """An idle node does not call EC2, so the newest reading of any node counts."""
    users = Counter(each["id"] for each in readings)
    newest: dict[str, Row] = {}
    for each in sorted(readings, key=lambda s: (s["free"] is None, s["free_seconds_ago"] or 0)):
        newest.setdefault(each["id"], each)
    rows = []
    for each in newest.values():
        size = ip_network(each["cidr"]).num_addresses - 5 if each["cidr"] else 0
        share = each["free"] / size if size and each["free"] is not None else 1
        more = {"size": size, "nodes": users[each["id"]], "nearly_full": share < _NEARLY_FULL}
        rows.append((share, each | more))
    return [row for _, row in sorted(rows, key=lambda pair: (pair[0], pair[1]["id"]))]
