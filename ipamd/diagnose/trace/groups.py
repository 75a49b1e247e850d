"""Adds what security groups do to each path of a trace that crosses the VPC."""

from ipaddress import ip_address

from ipamd.aws.client import Client
from ipamd.aws.security_groups import SecurityGroups
from ipamd.diagnose.trace import verdicts
from ipamd.diagnose.trace.verdicts import GROUPS, PASSES, Json, Obstacle
from ipamd.errors import Problem

_MOST_CROSSINGS = 16  # each takes up to three calls to EC2


def examine(trace: Json, client: Client) -> None:
    """If EC2 does not answer, the groups stay in `not_examined`, and `groups_error` says why."""
    groups = SecurityGroups(client, trace["vpc_id"])
    waiting = [path for path in trace["paths"] if GROUPS in path["not_examined"]]
    try:
        for path in waiting[:_MOST_CROSSINGS]:
            rulings = [
                ruling
                for source, destination, port in path["crossings"]
                for ruling in groups.rulings(
                    groups.end(ip_address(source)),
                    groups.end(ip_address(destination)),
                    path["protocol"],
                    port,
                )
            ]
            if not rulings:
                continue  # these credentials do not show the ENIs, or no group applies
            verdicts.add(path, (Obstacle(*each) for each in rulings))
            path["security_groups"] = [each.reason for each in rulings if each.verdict == PASSES]
            path["not_examined"].remove(GROUPS)
        trace["groups_error"] = None
    except Problem as problem:
        trace["groups_error"] = problem.cause
