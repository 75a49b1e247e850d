"""What each of EC2's errors means: one table, by code and, where that is not enough, by message.

docs/lab-ec2.md gives the source of each message.
"""

import contextlib
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ipamd import metrics
from ipamd.errors import (
    DENIED,
    DEVICE_IN_USE,
    ENI_IN_USE,
    ENI_NOT_FOUND,
    MALFORMED,
    SHORTAGES,
    THROTTLED,
    Ec2Error,
)

# What botocore's parser, or our own code, raises for a field that is missing or of another type.
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError)

_INVALID = "InvalidParameterValue"
_TRY_AGAIN = "ipamd will try again"
_LOOK_UP = "look up this code in the EC2 API reference"
_NO_ROOM = "free addresses in the subnet, or give the node's pods another subnet"
_SLOW_DOWN = "ipamd backs off and tries again; if it lasts, ask AWS for a higher EC2 API rate"


class Duration(Enum):
    PASSING = auto()  # it ends by itself, however long that takes
    UNSURE = auto()  # passing at first, and lasting if it keeps coming
    LASTING = auto()  # it ends only when somebody acts


class Row(NamedTuple):
    code: str
    duration: Duration
    remedy: str = ""
    message: str = ""  # a part of the message, in lower case
    action: str = ""
    means: str = ""  # the code that the rest of the daemon sees, if it is not EC2's own


_PASSING, _UNSURE, _LASTING = Duration
# The first row that matches applies. An error that matches none is UNSURE.
TABLE = (
    Row(THROTTLED, _PASSING, _SLOW_DOWN),
    Row("Throttling", _PASSING, _SLOW_DOWN, means=THROTTLED),
    Row("InternalError", _PASSING),
    Row("InternalFailure", _PASSING),
    Row("ServerInternal", _PASSING),
    Row("ServiceUnavailable", _PASSING),
    Row("Unavailable", _PASSING),
    Row("RequestExpired", _PASSING, f"{_TRY_AGAIN}; if it lasts, check the node's clock"),
    # EC2 is eventually consistent, so it may not know yet of a change that it has confirmed.
    Row(ENI_NOT_FOUND, _PASSING),
    Row("InvalidAttachmentID.NotFound", _PASSING),
    Row("IncorrectInstanceState", _PASSING),
    Row("IncorrectState", _PASSING),
    Row(ENI_IN_USE, _PASSING),
    Row(_INVALID, _PASSING, message="currently in use", means=ENI_IN_USE),
    # The subnet lacks addresses or prefixes.
    Row(SHORTAGES[0], _LASTING, _NO_ROOM),
    Row(SHORTAGES[1], _LASTING, _NO_ROOM),
    Row(_INVALID, _LASTING, _NO_ROOM, message="sufficient free ipv4", means=SHORTAGES[0]),
    # EC2 holds something other than the daemon thinks. The next Describe usually puts that right.
    Row(
        "PrivateIpAddressLimitExceeded",
        _UNSURE,
        "compare the ENI's addresses in EC2 with the limit of the instance type",
    ),
    Row(
        _INVALID,
        _UNSURE,
        "compare `ipamctl enis` with the ENI's addresses in EC2",
        message="are not assigned to interface",
    ),
    Row(
        _INVALID,
        _UNSURE,
        "compare `ipamctl enis` with the instance's ENIs in EC2",
        message="already has an interface attached at device index",
        means=DEVICE_IN_USE,
    ),
    # The call named an address or a prefix that the ENI cannot have.
    Row(_INVALID, _LASTING, message="assigned, but move is not allowed"),
    Row(_INVALID, _LASTING, message="does not fall within the subnet"),
    Row(_INVALID, _LASTING, message="reserved range"),
    Row(_INVALID, _LASTING, action="AssignIpv6Addresses"),  # its messages are not known
    Row("InvalidIPAddress.InUse", _LASTING),
    # The operator must act.
    Row(DENIED, _LASTING),
    Row("AuthFailure", _LASTING, "check the node's credentials and its clock"),
    Row(
        "AttachmentLimitExceeded",
        _LASTING,
        "volumes may share the instance's limit on attachments: detach one, "
        "set MAX_ENI, or use another instance type",
    ),
    Row(
        "NetworkInterfaceLimitExceeded", _LASTING, "raise the region's quota of network interfaces"
    ),
    Row("InvalidGroup.NotFound", _LASTING, "name security groups that exist in the node's VPC"),
    Row("InvalidSecurityGroupID.NotFound", _LASTING, "name security groups that exist"),
    Row("InvalidSubnetID.NotFound", _LASTING, "name a subnet that exists in the node's VPC"),
    Row("InvalidInstanceType", _LASTING),
    Row("OperationNotPermitted", _LASTING),
    Row("TagLimitExceeded", _LASTING, "an ENI has at most 50 tags: shorten ADDITIONAL_ENI_TAGS"),
    Row("UnsupportedOperation", _LASTING),
)


def refusal(action: str, code: str, message: str, status: int, role: str = "") -> Ec2Error:
    """The error for a reply. `role` names the caller's IAM role, unless that is the node's."""
    if code.isdecimal():  # a proxy or a load balancer answered, and botocore found no code
        cause = f"ec2:{action} failed with HTTP status {code}, and no error code of EC2"
        remedy = f"{_TRY_AGAIN}; check the node's way to the EC2 endpoint"
        return Ec2Error(cause, remedy, code=code, transient=True, uncertain=True)
    message = " ".join(message.split())
    row = _row_for(action, code, message.lower())
    cause = f"ec2:{action} failed with {code} ({message[:300]})"
    remedy = row.remedy or (_TRY_AGAIN if row.duration is _PASSING else _LOOK_UP)
    if code == DENIED:
        role = role or "the node's IAM role"
        cause = f"{role} may not call ec2:{action} ({code})"
        remedy = f"allow ec2:{action} for that role; `ipamctl iam-policy` prints a policy that does"
    code = row.means or code
    return Ec2Error(
        cause,
        _TRY_AGAIN if row.duration is _UNSURE else remedy,
        code=code,
        transient=row.duration is not _LASTING,
        uncertain=status >= 500 and code != THROTTLED,
        remedy_if_lasting=remedy if row.duration is _UNSURE else "",
    )


def malformed(action: str, error: Exception) -> Ec2Error:
    """The error for a reply that cannot be read. The call may have taken effect."""
    detail = str(error).partition("\n")[0][:200]  # botocore appends the whole reply
    detail = f"it lacks {detail}" if isinstance(error, KeyError) else detail
    return Ec2Error(
        f"ec2:{action} got a reply of an unexpected form ({detail})",
        f"{_TRY_AGAIN}; if it lasts, check AWS_EC2_ENDPOINT and any proxy on the way to EC2",
        code=MALFORMED,
        transient=True,
        uncertain=True,
    )


@contextlib.contextmanager
def reading(action: str) -> Iterator[None]:
    """Wraps code that reads a reply. A missing or mistyped field counts as a failed call."""
    try:
        yield
    except PARSE_ERRORS as error:
        metrics.EC2_FAILURES.labels(action).inc()
        metrics.AWS_ERRORS.labels(action, MALFORMED).inc()
        raise malformed(action, error) from None


def _row_for(action: str, code: str, message: str) -> Row:
    for row in TABLE:
        if row.code == code and row.message in message and row.action in ("", action):
            return row
    return Row(code, _UNSURE)
