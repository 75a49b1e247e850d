"""Finds and deletes what the checks have made. It goes only by their tag."""

import time
from collections.abc import Iterable
from typing import Any

from ipamd.aws.account import Account
from ipamd.aws.descriptions import attachment_of, tags_of
from ipamd.errors import ENI_IN_USE, Ec2Error

# The value is the instance's ID, a slash, and a random name for the run.
TAG = "routed-eni/verify-ec2"
# In the order in which EC2 lets them be deleted: the kind, its ID's field, and the action.
_KINDS = (
    ("NetworkInterfaces", "NetworkInterfaceId", "DeleteNetworkInterface"),
    ("SecurityGroups", "GroupId", "DeleteSecurityGroup"),
    ("Subnets", "SubnetId", "DeleteSubnet"),
)
_PATIENCE_SECONDS = 180.0
# How long a Describe may take to show what was just created.
_VISIBLE_SECONDS = 20.0

_Found = dict[str, tuple[str, str, dict[str, Any]]]


def find(account: Account, vpc_id: str, prefix: str) -> _Found:
    """The resources whose tag starts with `prefix`, by ID. It does not rely on EC2's filter."""
    return {
        described[field]: (field, action, described)
        for kind, field, action in _KINDS
        for described in account.describe(kind, {"tag-key": TAG, "vpc-id": vpc_id})
        if tags_of(described).get(TAG, "").startswith(prefix)
    }


def delete(
    account: Account,
    vpc_id: str,
    prefix: str,
    made: Iterable[str] = (),
) -> dict[str, str]:
    """Returns what is left, with the reason. `made` are IDs that a Describe may not show yet."""
    began, pause = time.monotonic(), 0.2
    unseen, deleted = set(made), set[str]()
    left = dict.fromkeys(unseen, "it was not looked for")
    while True:
        waited, may_pass = time.monotonic() - began, False
        try:
            found = find(account, vpc_id, prefix)
        except Ec2Error as error:
            left = dict.fromkeys(left or [f"whatever is tagged {TAG}"], error.cause)
            found, may_pass = {}, error.transient
        else:
            unseen -= found.keys()
            left = dict.fromkeys(unseen, "EC2 does not list it with its tag")
            may_pass = bool(unseen) and waited < _VISIBLE_SECONDS
        for resource_id in found:
            if resource_id in deleted:
                continue
            if refusal := _delete_one(account, resource_id, *found[resource_id]):
                left[resource_id] = refusal.cause
                may_pass |= refusal.transient
                if not refusal.transient and resource_id.startswith("eni-"):
                    waited = _PATIENCE_SECONDS  # its group and its subnet cannot go either
            else:
                deleted.add(resource_id)
        if not may_pass or waited >= _PATIENCE_SECONDS:
            return left
        time.sleep(pause)
        pause = min(2 * pause, 3)


def _delete_one(
    account: Account, resource_id: str, field: str, action: str, described: dict[str, Any]
) -> Ec2Error | None:
    try:
        if attachment := attachment_of(described):
            account.call("DetachNetworkInterface", AttachmentId=attachment.id)
            cause = "it is being detached"
            return Ec2Error(cause, "wait", code=ENI_IN_USE, transient=True, uncertain=False)
        account.call(action, **{field: resource_id})
    except Ec2Error as error:
        # An attachment that is not found says nothing about the ENI.
        if not error.code.endswith(".NotFound") or "Attachment" in error.code:
            return error
    return None
