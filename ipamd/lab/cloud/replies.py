"""EC2's XML replies, written from botocore's shapes.

moto's serialiser takes milliseconds for each ENI, on the cores that the benchmarks measure.
"""

from datetime import datetime
from typing import Any
from uuid import uuid4
from xml.sax.saxutils import escape

from ipamd.lab.cloud.model import ApiError, Document

_PROLOGUE = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15/"


def result_xml(operation: Any, result: Document) -> str:
    shape = operation.output_shape
    content = _content(shape, result) if shape else "<return>true</return>"
    root = f"{operation.name}Response"
    request_id = f"<requestId>{uuid4()}</requestId>"
    return f'{_PROLOGUE}<{root} xmlns="{_NAMESPACE}">{request_id}{content}</{root}>'


def error_xml(error: ApiError) -> str:
    return (
        f"{_PROLOGUE}<Response><Errors><Error><Code>{escape(error.code)}</Code>"
        f"<Message>{escape(error.message)}</Message></Error></Errors>"
        f"<RequestID>{uuid4()}</RequestID></Response>"
    )


def _element(shape: Any, default_name: str, value: Any) -> str:
    name = shape.serialization.get("name", default_name)
    return f"<{name}>{_content(shape, value)}</{name}>"


def _content(shape: Any, value: Any) -> str:
    match value:
        case str():
            return escape(value)
        case dict():
            members = shape.members
            return "".join(_element(members[name], name, item) for name, item in value.items())
        case list():
            return "".join(_element(shape.member, "item", item) for item in value)
        case bool():
            return "true" if value else "false"
        case datetime():
            return value.strftime("%Y-%m-%dT%H:%M:%S.000Z")
        case _:
            return str(value)
