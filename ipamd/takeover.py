"""The chart's takeOver Job: removes from our DaemonSet what an apply has left of the old one.

An apply keeps the containers, probes and settings that another tool wrote, and a manifest cannot
ask for their removal. So the chart puts the whole pod template in an annotation for this Job.
"""

import argparse
import json
import os
import sys
import time

from ipamd import config
from ipamd.errors import Problem
from ipamd.kube import access, daemonsets
from ipamd.kube.admin import Admin, Json
from ipamd.kube.errors import ApiError

_TEMPLATE = "routed-eni/pod-template"
_JOB = "routed-eni/takeover"
_WAIT_SECONDS = 300


def run(admin: Admin, path: str, job: str) -> None:
    """The Job may start before the DaemonSet of the same manifest has been applied."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        found = admin.get(path)
        annotations = found["metadata"].get("annotations", {}) if found else {}
        if found and annotations.get(_JOB) == job and daemonsets.is_ours(found["spec"]["template"]):
            template = {"$patch": "replace", **json.loads(annotations[_TEMPLATE])}
            try:
                found = admin.patch(path, _forgetting(found) | {"spec": {"template": template}})
                admin.patch(path, _forgetting(found))  # the first patch made us a manager too
                return
            except ApiError as error:
                if error.status != 409:  # the DaemonSet's status changes during the rollout
                    raise
        time.sleep(0.2)
    raise Problem(
        f"the DaemonSet does not have the pod template that belongs to {job}",
        "apply the whole output of `helm template` again, or delete this Job if it is outdated",
    )


def _forgetting(daemonset: Json) -> Json:
    """A patch that leaves only the tool that applied our chart as the owner of the DaemonSet.

    A server-side apply cannot remove a field that has another owner, such as a setting of old.
    """
    metadata = daemonset["metadata"]
    kept = [
        entry
        for entry in metadata.get("managedFields", ())
        if entry.get("subresource")
        or f"f:{_JOB}" in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:annotations", {})
    ]
    return {"metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": kept}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ipamd.takeover", description=__doc__)
    for name in ("namespace", "daemonset", "job"):
        parser.add_argument(name)
    given = parser.parse_args()
    try:
        admin = Admin(access.service_account(config.load(os.environ)))
        run(admin, daemonsets.path(given.namespace, given.daemonset), given.job)
    except Problem as problem:
        sys.exit(f"takeover: {problem}")
    print(f"{given.daemonset} now has only the pod template of routed-eni")


if __name__ == "__main__":
    main()
