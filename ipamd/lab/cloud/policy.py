"""IAM's policy language: whether a document allows one action on one resource.

A document with an unsupported element is refused, so that no part of a policy is ignored.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import eq
from typing import Any

from ipamd.errors import Problem
from ipamd.lab.cloud.model import Document
from ipamd.lab.cloud.wildcards import is_like

# The values of a request's condition keys. Keys are in lower case, since IAM ignores theirs.
Context = Mapping[str, Sequence[str]]


def _is_like_arn(arn: str, pattern: str) -> bool:
    # ArnEquals takes wildcards just as ArnLike does, and none reaches across a colon.
    parts, patterns = arn.split(":", 5), pattern.split(":", 5)
    return pattern == "*" or (
        len(parts) == len(patterns) == 6 and all(map(is_like, parts, patterns))
    )


def _equal_ignoring_case(one: str, other: str) -> bool:
    return one.lower() == other.lower()


_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "StringEquals": eq,
    "StringEqualsIgnoreCase": _equal_ignoring_case,
    "StringLike": is_like,
    "ArnEquals": _is_like_arn,
    "ArnLike": _is_like_arn,
    "Bool": _equal_ignoring_case,
}
_OPERATOR = re.compile(
    r"(?:(ForAllValues|ForAnyValue):)?(?:(String|Arn)(Not)?(\w+?)|(Bool))(IfExists)?"
)
_VARIABLE = re.compile(r"\$\{([^}]*)\}")
_ELEMENTS = ("Sid", "Effect", "Action", "NotAction", "Resource", "NotResource", "Condition")


@dataclass(frozen=True)
class _Condition:
    key: str
    values: tuple[str, ...]
    # None for the Null operator.
    compare: Callable[[str, str], bool] | None
    quantifier: str | None = None
    negated: bool = False
    if_exists: bool = False

    def holds(self, context: Context, variables: Context | None) -> bool:
        actual = context.get(self.key, ())
        if self.compare is None:
            return str(not actual).lower() in map(str.lower, self.values)
        if not actual and self.if_exists:
            return True
        wanted = _filled_in(self.values, variables)
        hits = [any(self.compare(value, each) for each in wanted) for value in actual]
        if self.quantifier is None:
            return any(hits) != self.negated
        quantify = all if self.quantifier == "ForAllValues" else any
        return quantify(hit != self.negated for hit in hits)


@dataclass(frozen=True)
class _Statement:
    allows: bool
    actions: tuple[str, ...]
    not_action: bool
    resources: tuple[str, ...]
    not_resource: bool
    conditions: tuple[_Condition, ...]

    def covers(self, action: str, arn: str, context: Context, variables: Context | None) -> bool:
        resources = _filled_in(self.resources, variables)
        return (
            any(is_like(action.lower(), each.lower()) for each in self.actions) != self.not_action
            and any(_is_like_arn(arn, each) for each in resources) != self.not_resource
            and all(condition.holds(context, variables) for condition in self.conditions)
        )


class Policy:
    def __init__(self, document: Document) -> None:
        if not isinstance(document, dict) or not document.get("Statement"):
            raise _malformed("it has no Statement")
        self._statements = [_statement(each) for each in _listed(document["Statement"])]
        # Under the older version of the language, ${...} is plain text.
        self._has_variables = document.get("Version") == "2012-10-17"

    def allows(self, action: str, arn: str, context: Context) -> bool:
        variables = context if self._has_variables else None
        effects = {s.allows for s in self._statements if s.covers(action, arn, context, variables)}
        return effects == {True}


def _filled_in(texts: Sequence[str], variables: Context | None) -> Sequence[str]:
    """The texts with their variables replaced. One whose variable has no value matches nothing."""
    if variables is None:
        return texts
    return [
        _VARIABLE.sub(lambda found: variables[found[1].lower()][0], text)
        for text in texts
        if all(len(variables.get(name.lower(), ())) == 1 for name in _VARIABLE.findall(text))
    ]


def _statement(given: Any) -> _Statement:
    if not isinstance(given, dict) or not set(given) <= set(_ELEMENTS):
        raise _malformed(f"a statement is an object with only {', '.join(_ELEMENTS)}")
    if given.get("Effect") not in ("Allow", "Deny"):
        raise _malformed("a statement's Effect is Allow or Deny")
    for element in ("Action", "Resource"):
        if (element in given) == (f"Not{element}" in given):
            raise _malformed(f"a statement has either {element} or Not{element}")
    blocks = given.get("Condition", {})
    if not isinstance(blocks, dict) or not all(isinstance(b, dict) for b in blocks.values()):
        raise _malformed("a Condition maps each operator to an object of keys and values")
    return _Statement(
        allows=given["Effect"] == "Allow",
        actions=_texts(given.get("Action", given.get("NotAction"))),
        not_action="NotAction" in given,
        resources=_texts(given.get("Resource", given.get("NotResource"))),
        not_resource="NotResource" in given,
        conditions=tuple(
            _condition(operator, key.lower(), _texts(values))
            for operator, block in blocks.items()
            for key, values in block.items()
        ),
    )


def _condition(operator: str, key: str, values: tuple[str, ...]) -> _Condition:
    if operator == "Null":
        return _Condition(key, values, None)
    if found := _OPERATOR.fullmatch(operator):
        quantifier, family, negated, test, boolean, if_exists = found.groups()
        if compare := _COMPARISONS.get(boolean or family + test):
            return _Condition(key, values, compare, quantifier, bool(negated), bool(if_exists))
    raise _malformed(
        f"the lab knows Null, {', '.join(_COMPARISONS)} and their forms, not {operator}"
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(str(v).lower() if isinstance(v, bool) else str(v) for v in _listed(value))


def _malformed(rule: str) -> Problem:
    return Problem(f"the IAM policy cannot be enforced: {rule}", "correct the document")
