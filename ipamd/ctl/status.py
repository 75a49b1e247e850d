"""The text of `ipamctl status` and `ipamctl pods`, from the daemon's report."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from ipamd.ctl.output import WIDTH, Format, age, coloured, counted, table, wrapped
from ipamd.diagnose import daemon
from ipamd.errors import Problem, some

_MARKS = {
    "used": ("#", "green"),
    "warm": ("o", "cyan"),
    "cooling": ("~", "yellow"),
    "leaving": ("x", "red"),
    "empty": (".", "bright_black"),
}
_PODS_SHOWN = 5
# These values change every second, so --watch does not count them as a change.
_TIMERS = ("seconds", "seconds_ago", "seconds_left", "subnet_free_seconds_ago", "free_seconds_ago")


def _pod_name(pod: dict[str, Any]) -> str:
    if pod["name"] is None:
        return f"(sandbox {pod['container_id'][:12]})"
    return f"{pod['namespace']}/{pod['name']}"


def pod_lines(found: list[dict[str, Any]]) -> Iterator[str]:
    """A second address and the datapath go below the pod's row, to keep the table narrow."""
    heading, *rows = table(
        ("ADDRESS", "ENI", "POD"),
        *((pod["address"], pod["eni"], _pod_name(pod)) for pod in found),
    )
    yield heading
    for pod, row in zip(found, rows, strict=True):
        yield row
        yield from (f"  and {other}" for other in pod["addresses"] if other != pod["address"])
        if pod.get("card"):
            yield f"  as {pod['ifname']}, on network card {pod['card']}"
        if branch := pod.get("branch"):
            groups = ", ".join(branch["groups"] or ["groups not known yet"])
            yield from wrapped(f"branch on VLAN {branch['vlan']}, {branch['mode']}: {groups}", "  ")
        if pod.get("datapath") == "ipvlan":
            yield "  by ipvlan"
        if pod.get("unwired"):
            yield "  without a veth; see `ipamctl doctor`"


def watch(read: Callable[[], daemon.Report], output: Format) -> None:
    """Redraws a terminal. To a pipe, prints each changed status as text or as one line of JSON."""
    shown = None
    redraw = output is Format.TEXT and sys.stdout.isatty()
    while True:
        try:
            report = read()
            text = json.dumps(report) if output is Format.JSON else "\n".join(lines(report))
        except Problem as problem:  # keep watching while the daemon restarts
            report = {"error": str(problem)}
            text = json.dumps(report) if output is Format.JSON else "\n".join(wrapped(str(problem)))
        state = text if redraw else _without_timers(report)
        if state != shown:
            if output is Format.TEXT:
                print("\033[H\033[J" if redraw else "\n" if shown else "", end="")
            print(text, flush=True)
            shown = state
        time.sleep(1)


def _without_timers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_timers(item) for key, item in value.items() if key not in _TIMERS}
    return list(map(_without_timers, value)) if isinstance(value, list) else value


def lines(report: daemon.Report) -> Iterator[str]:
    node, pool = report["node"], report["pool"]
    state = coloured("ready", "green") if report["ready"] else coloured("not ready", "red")
    yield f"{node['instance_id']}  {node['instance_type']}  {node['zone']}  {state}"
    yield ""
    for card, enis in groupby(report["enis"], lambda eni: eni.get("card")):
        yield from [f"Network card {card}"] if card else ()
        yield from (line for eni in enis for line in _slots(eni, pool))
    shown = {address["state"] for eni in report["enis"] for address in eni["addresses"]}
    legend = [state for state in _MARKS if state != "leaving" or state in shown]
    yield " " * 26 + "  ".join(f"{coloured(*_MARKS[state])} {state}" for state in legend)
    yield ""
    yield from wrapped(
        f"{pool['used']} used, {pool['warm']} warm, {pool['cooling']} cooling; "
        f"sized {'by ' * (pool['sizing'] != 'by demand')}{pool['sizing']}",
        "Pool     ",
    )
    room = daemon.room_of(report)
    yield from wrapped(
        f"room for {counted(room, 'more pod')}, of {pool['used'] + room}; "
        f"{pool['enis']} of {pool['max_enis']} ENIs attached",
        "Node     ",
    )
    for subnet in daemon.subnets_of(report):
        text = f"{subnet['id']} ({subnet['cidr'] or 'IPv6 only'})"
        if subnet["free"] is not None:
            text += f": {subnet['free']} free, {age(subnet['free_seconds_ago'])} ago"
        yield from wrapped(text, "Subnet   ")
    if trunk := report.get("trunk"):
        yield from wrapped(_trunk(trunk), "Trunk    ")
    waiting = [f"{w['pod']} ({w['seconds']:.0f} s)" for w in report["waiting"]]
    yield from wrapped(some(waiting, _PODS_SHOWN) or "no pod", "Waiting  ")
    stranded = [pod for pod in report["pods"] if not (pod["eni"] or pod.get("branch"))]
    for label, fault, pods in (
        ("Stranded ", "on no ENI of this node", stranded),
        ("Unwired  ", "kept without a veth", [p for p in report["pods"] if p.get("unwired")]),
    ):
        if named := [f"{_pod_name(pod)} ({pod['address']})" for pod in pods]:
            text = f"{some(named, _PODS_SHOWN)}: {fault}; see `ipamctl doctor`"
            yield from (coloured(line, "red") for line in wrapped(text, label))
    if problem := report.get("host_problem"):
        text = f"{problem['cause']}; {problem['remedy']}"
        yield from (coloured(line, "red") for line in wrapped(text, "Host     "))
    error = report["last_ec2_error"]
    text = error and f"{age(error['seconds_ago'])} ago, {error['cause']}; {error['remedy']}"
    yield from wrapped(text or "no error", "EC2      ")


def _trunk(trunk: dict[str, Any]) -> str:
    if trouble := trunk["trouble"]:
        return f"{trouble['cause']}; {trouble['remedy']}"
    if not trunk["id"]:
        return "none is attached"
    most = "" if trunk["most_branches"] is None else f" of {trunk['most_branches']}"
    state = f"{trunk['mode']} mode" if trunk["up"] else "no link"
    return f"{trunk['id']}; branches in use: {trunk['branches']}{most}; {state}"


def _slots(eni: dict[str, Any], pool: dict[str, Any]) -> Iterator[str]:
    label = f"{eni['device']:>2}  {eni['id']:<21} "
    states = sorted((address["state"] for address in eni["addresses"]), key=list(_MARKS).index)
    if eni["state"] in ("up", "no link"):
        filled = len(states) - 15 * len(eni["prefixes"])  # a prefix takes one slot
        states += ["empty"] * (pool["slots_per_eni"] - filled)
    width = WIDTH - len(label)
    rows = [states[start : start + width] for start in range(0, len(states), width)]
    drawn = [
        "".join(coloured(_MARKS[s][0] * len(list(run)), _MARKS[s][1]) for s, run in groupby(row))
        for row in rows
    ]
    if eni["state"] != "up" or not drawn:
        drawn.insert(0, "(trunk)" if eni.get("kind") == "trunk" else f"({eni['state']})")
    for number, line in enumerate(drawn):
        yield (" " * len(label) if number else label) + line
