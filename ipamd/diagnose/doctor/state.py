"""Checks the daemon's report, its database and its checkpoint."""

import os
from functools import partial

from ipamd.config import STATE_FOLDER
from ipamd.diagnose.daemon import room_of
from ipamd.diagnose.doctor.finding import EC2_GRACE, FIX, START, Finding, Results
from ipamd.diagnose.node_snapshot import Damaged, NodeSnapshot, Unknown
from ipamd.errors import Problem
from ipamd.store import files

_LOG = "read its log: `kubectl -n kube-system logs` of this node's aws-node pod, or the journal"
_RESTART = "restart ipamd, which rebuilds it from the kernel; pods keep their traffic"
_LONG_WAIT_SECONDS = 15


def check_daemon(node: NodeSnapshot) -> Results:
    report = node.daemon_reply
    if isinstance(report, Problem):
        if not STATE_FOLDER.is_dir() and isinstance(problem := node.instance_or_problem, Problem):
            yield Finding("the node", problem.cause, problem.remedy)
        else:
            cause = f"{report.cause}, so no new pod can start"
            yield Finding("the node", cause, f"{START}; if it keeps stopping, {_LOG}")
        return
    error, pool = report["last_ec2_error"], report["pool"]
    why, remedy = (f": {error['cause']}", error["remedy"]) if error else ("", _LOG)
    if host := report.get("host_problem"):
        yield Finding("the node", f"an ADD would fail: {host['cause']}", host["remedy"])
    # The `plugin` and `pools` checks report a problem with the files or with a pool.
    elif not (report["ready"] or report.get("files_problem") or report["pools"][0]["trouble"]):
        yield Finding("the node", f"ipamd has no address to give yet{why}", remedy, None, EC2_GRACE)
    for waiter in report["waiting"]:
        if waiter["seconds"] > _LONG_WAIT_SECONDS and not pool["cooling"]:
            yield Finding(waiter["pod"], f"it is still waiting for an address{why}", remedy)
    used, room = pool["used"], room_of(report)
    yield f"ipamd {report['version']} serves, with {used} of {used + room} in use"
    if not room:
        yield "the node is full, and refuses another pod"


def check_features(node: NodeSnapshot) -> Results:
    if node.report is None:
        raise Unknown("only a running ipamd knows what this node lacks", START)
    for feature in node.report.get("missing_features", ()):
        yield Finding("the node", feature["cause"], feature["remedy"], grace=0)
    yield "the node has all that the settings ask for"


def check_pools(node: NodeSnapshot) -> Results:
    if node.report is None:
        raise Unknown("only a running ipamd knows its pools", START)
    for pool in node.report["pools"]:
        subject = f"pool {pool['name']}" if pool["name"] else "the node's pool"
        if trouble := pool["trouble"]:
            yield Finding(subject, trouble["cause"], trouble["remedy"])
        else:
            families = " and ".join(f"IPv{family}" for family in pool["families"])
            yield f"{subject} gives {families}"
    if trunk := node.report.get("trunk"):
        if trouble := trunk["trouble"]:
            yield Finding("the node", trouble["cause"], trouble["remedy"])
        elif trunk["id"] and not trunk["up"]:
            remedy = "look for the ENA driver's messages in `dmesg`"
            yield Finding(trunk["id"], "the trunk has no link that is up", remedy, grace=EC2_GRACE)
        elif trunk["id"]:
            yield f"the trunk {trunk['id']} carries {trunk['branches']} branch pods"


def check_store(node: NodeSnapshot) -> Results:
    for found in (node.database, node.checkpoint):
        if isinstance(found, Damaged):
            cause = f"{found.path} is damaged ({found.reason})"
            if node.report:
                yield Finding("the node", cause, _RESTART)
            else:
                remedy = f"{FIX} to set it aside, or {START}, which rebuilds it from the kernel"
                yield Finding("the node", cause, remedy, partial(files.set_aside, *found))
    room = os.statvfs(STATE_FOLDER)
    if room.f_blocks and not room.f_bavail:
        cause = f"the file system of {STATE_FOLDER} is full, so every ADD fails"
        yield Finding("the node", cause, "delete what fills it; `du -x /run` finds that")
    if isinstance(node.database, Damaged):
        return
    if not node.stored.existed:
        if node.report:
            yield Finding("the node", f"the database in {STATE_FOLDER} is missing", _RESTART)
        yield "there is no database; ipamd builds one from the kernel when it starts"
        return
    stored = {allocation.address: allocation.sandbox for allocation in node.stored.allocations}
    for allocation in (pod.allocation for pod in node.sandboxes):
        if stored.get(allocation.address) != allocation.sandbox:
            cause = f"it has {allocation.address} on {allocation.veth}, which the database lacks"
            yield Finding(str(allocation), cause, _RESTART)
    yield "the database agrees with the kernel"
