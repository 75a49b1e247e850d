"""Checks the types in the API server's JSON, so that a wrong one is found where it is read.

A shape names only the fields that we read, and each of them may be missing. It is one of:

    str, int or bool     a value of that type
    range(1, 10)         a number in that range
    (SHAPE, SHAPE)       either of two shapes for a single value
    [SHAPE]              a list
    {"name": SHAPE}      an object
    {str: SHAPE}         a map, such as labels
"""

from typing import Any

Shape = Any

STRINGS = {str: str}
METADATA = {
    "name": str,
    "namespace": str,
    "uid": str,
    "resourceVersion": str,
    "creationTimestamp": str,
    "deletionTimestamp": str,
    "labels": STRINGS,
    "annotations": STRINGS,
}
# What parsing raises for JSON that has another form than expected.
FAULTS = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


def check(value: Any, shape: Shape, where: str = "the object") -> None:
    """Raises TypeError or ValueError. Removes null fields, which Kubernetes treats as missing."""
    if type(shape) is dict and type(value) is dict and str in shape:
        for name, item in value.items():
            check(name, str, where)
            check(item, shape[str], where)
    elif type(shape) is dict and type(value) is dict:
        for name in shape.keys() & value.keys():
            if value[name] is None:
                del value[name]
            else:
                check(value[name], shape[name], name)
    elif type(shape) is list and type(value) is list:
        for item in value:
            check(item, shape[0], where)
    elif not _fits(value, shape):
        raise TypeError(f"{where} has a wrong type or is out of range")
    elif type(value) is str and not value.isascii():
        value.encode()  # raises for half of a surrogate pair, which no message could carry


def _fits(value: Any, shape: Shape) -> bool:
    if type(shape) is tuple:
        return any(_fits(value, each) for each in shape)
    return type(value) is int and value in shape if type(shape) is range else type(value) is shape
