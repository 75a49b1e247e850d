"""The faults that can be injected into the lab's cloud. The command line is built from these."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ipamd.errors import Problem

# In seconds. The cloud also keeps this much history, for stale replies.
LONGEST_DELAY = 600


@dataclass(frozen=True)
class Parameter:
    name: str
    type: type[str] | type[int] | type[float] | type[bool]
    help: str
    default: str | int | float | bool | None = None
    required: bool = False


@dataclass(frozen=True)
class Fault:
    name: str
    help: str
    parameters: tuple[Parameter, ...]


def _seconds(meaning: str, default: float) -> Parameter:
    return Parameter("seconds", float, meaning, default)


_ACTION = Parameter("action", str, "Only this EC2 action, such as AssignPrivateIpAddresses")
_INSTANCE = Parameter("instance", str, "Only this instance")
_COUNT = Parameter("count", int, "Only this many times")
_SUBNET = Parameter("subnet", str, "The subnet's ID, if not the nodes' subnet")
_ENI = Parameter("eni", str, "The ENI's ID", required=True)
_CALLS = (_ACTION, _INSTANCE, _COUNT)

_TABLE = (
    Fault("throttle", "EC2 answers RequestLimitExceeded", _CALLS),
    Fault(
        "error",
        "EC2 answers with an error",
        (
            *_CALLS,
            Parameter("code", str, "The error's code", "InternalError"),
            Parameter("message", str, "Its message"),
        ),
    ),
    Fault(
        "malformed",
        "The call takes effect, and its reply has an unexpected form",
        (
            *_CALLS,
            Parameter("form", str, "empty, text, html, cut, missing, blank or mistyped", "empty"),
            Parameter("field", str, "For the last three forms: only this XML element"),
        ),
    ),
    Fault("vague-shortage", "A subnet without room answers InvalidParameterValue", _CALLS),
    Fault("hide-subnet", "DescribeSubnets leaves a subnet out", (_SUBNET,)),
    Fault("count-reserved", "A subnet's free addresses include its reservations", (_INSTANCE,)),
    Fault("outage", "EC2 drops the connection, and the call has no effect", _CALLS),
    Fault("lose-reply", "The call takes effect, and then EC2 drops the connection", _CALLS),
    Fault(
        "slow",
        "The effect and the reply come late, even if the client has gone",
        (*_CALLS, _seconds("How much later", 5.0)),
    ),
    Fault("deny", "EC2 answers UnauthorizedOperation", _CALLS),
    Fault(
        "hide-new-enis",
        "An ENI that was just created is not found, and is missing from Describe",
        (_seconds("For how long after its creation", 2.0), _INSTANCE),
    ),
    Fault(
        "stale-describe",
        "DescribeNetworkInterfaces answers with an earlier state",
        (_seconds("How much earlier", 5.0), _INSTANCE, _COUNT),
    ),
    Fault("metadata-stale", "Metadata stays as it is now", (_INSTANCE,)),
    Fault("metadata-down", "The metadata service drops connections", (_INSTANCE, _COUNT)),
    Fault(
        "metadata-garbled",
        "Metadata answers with other text",
        (
            Parameter("key", str, "The last step of the path, or token", "instance-id"),
            Parameter("text", str, "The answer", "<html>It works!</html>"),
            _INSTANCE,
        ),
    ),
    Fault(
        "credentials-error",
        "STS or the Pod Identity agent answers with an error",
        (Parameter("code", str, "The error's code", "AccessDenied"), _INSTANCE, _COUNT),
    ),
    Fault(
        "credentials-down", "STS or the Pod Identity agent drops connections", (_INSTANCE, _COUNT)
    ),
    Fault("token-stale", "The service account's token is no longer rotated", (_INSTANCE,)),
    Fault("metadata-omit", "Metadata leaves an ENI out", (_ENI,)),
    Fault(
        "late-link",
        "The link of a newly attached ENI shows late",
        (_seconds("How much later", 5.0), _INSTANCE, _COUNT),
    ),
    Fault(
        "subnet-full",
        "Other people's ENIs take the subnet's free addresses",
        (Parameter("leave", int, "How many addresses stay free", 0), _SUBNET),
    ),
    Fault("subnet-fragmented", "Other people's ENIs take one address of each free /28", (_SUBNET,)),
    # The rest happen once, and cannot be cleared. `external_changes.EVENTS` carries them out.
    Fault(
        "take-address",
        "Someone unassigns a secondary address or a prefix",
        (
            Parameter("address", str, "The address, the /28 or the /80", required=True),
            Parameter("keep", bool, "Give it to another ENI, so it cannot be reclaimed", False),
        ),
    ),
    Fault(
        "take-eni",
        "Someone detaches an ENI by force",
        (_ENI, Parameter("delete", bool, "Delete it too", False)),
    ),
    Fault(
        "add-cidr",
        "Someone adds a CIDR block to the VPC",
        (Parameter("cidr", str, "The block, such as 100.64.0.0/16", required=True),),
    ),
    Fault(
        "crowd",
        "Other people create many ENIs, of one address each",
        (Parameter("enis", int, "How many", 1000), _SUBNET),
    ),
    Fault(
        "shift-primary",
        "The primary ENI gets device index 1, as on SageMaker HyperPod",
        (
            replace(_INSTANCE, help="The instance", required=True),
            Parameter("unnamed", bool, "Describe does not show the ENI's instance", False),
        ),
    ),
    Fault(
        "terminate",
        "Someone terminates an instance",
        (replace(_INSTANCE, help="The instance", required=True),),
    ),
)

FAULTS: Mapping[str, Fault] = {fault.name: fault for fault in _TABLE}


def named(name: str) -> Fault:
    if name not in FAULTS:
        raise Problem(f"there is no fault called {name!r}", f"use one of {', '.join(FAULTS)}")
    return FAULTS[name]


def checked_arguments(fault: Fault, given: Mapping[str, object]) -> dict[str, Any]:
    """The arguments with their defaults. None stands for an argument that was not given."""
    names = [parameter.name for parameter in fault.parameters]
    for name in given:
        if name not in names:
            raise Problem(f"{fault.name} has no argument {name!r}", f"it takes {', '.join(names)}")
    arguments = {}
    for parameter in fault.parameters:
        value = given.get(parameter.name)
        value = parameter.default if value is None else value
        if value is not None:
            arguments[parameter.name] = _checked(fault, parameter, value)
        elif parameter.required:
            raise Problem(f"{fault.name} needs {parameter.name}", f"give it ({parameter.help})")
    return arguments


def _checked(fault: Fault, parameter: Parameter, value: Any) -> Any:
    if parameter.type is float:
        fits = type(value) in (int, float) and 0 <= value <= LONGEST_DELAY
        allowed = f"a number from 0 to {LONGEST_DELAY}"
    elif parameter.type is int:
        least = 1 if parameter is _COUNT else 0
        fits = type(value) is int and value >= least
        allowed = f"a whole number, {least} or more"
    elif parameter.type is bool:
        fits, allowed = type(value) is bool, "true or false"
    else:
        fits, allowed = type(value) is str and value != "", "some text"
    if not fits:
        raise Problem(f"{parameter.name} of {fault.name} is {value!r}", f"give {allowed}")
    return value
