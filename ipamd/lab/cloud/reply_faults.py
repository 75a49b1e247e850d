"""The faults that change what EC2 answers, and not what it does. Used under the cloud's lock."""

import re

from ipamd.errors import SHORTAGES, Problem
from ipamd.lab.cloud.account import subnet_of
from ipamd.lab.cloud.active_faults import ActiveFaults
from ipamd.lab.cloud.addresses import no_room
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Call, Document

_PAGES = {
    "empty": "",
    "text": "upstream connect error",
    "html": "<html><body><p>Sign in to go on.</p></body></html>",
}
_FORMS = (*_PAGES, "cut", "missing", "blank", "mistyped")


def check_malformed(arguments: Document) -> None:
    if arguments["form"] not in _FORMS:
        raise Problem(f"there is no form {arguments['form']!r}", f"use one of {', '.join(_FORMS)}")
    if not re.fullmatch(r"\w+", arguments.get("field", "all")):
        raise Problem(f"{arguments['field']!r} is no XML element", "write it like macAddress")


def result_for(
    faults: ActiveFaults, inventory: Inventory, who: str | None, call: Call, result: Document
) -> Document:
    if call.action != "DescribeSubnets":
        return result
    own = inventory.node_subnet.id
    hidden = {fault.arguments.get("subnet", own) for fault in faults.all_named("hide-subnet")}
    for subnet_id in hidden.intersection(call.params.get("SubnetIds", ())):
        raise ApiError("InvalidSubnetID.NotFound", f"The subnet ID '{subnet_id}' does not exist")
    subnets = [subnet for subnet in result["Subnets"] if subnet["SubnetId"] not in hidden]
    if faults.trigger("count-reserved", who):
        subnets = [
            subnet | {"AvailableIpAddressCount": inventory.space(subnet_of(subnet)).unused}
            if subnet.get("CidrBlock")
            else subnet
            for subnet in subnets
        ]
    return result | {"Subnets": subnets}


def error_for(faults: ActiveFaults, who: str | None, action: str, error: ApiError) -> ApiError:
    vague = error.code in SHORTAGES and "Ipv6" not in action
    return no_room() if vague and faults.trigger("vague-shortage", who, action) else error


def body_for(faults: ActiveFaults, who: str | None, action: str, xml: str) -> str:
    if not (fault := faults.trigger("malformed", who, action)):
        return xml
    form, field = fault.arguments["form"], fault.arguments.get("field")
    if form in _PAGES:
        return _PAGES[form]
    if form == "cut":
        return xml[: len(xml) // 2]
    # Without a field: each element that holds a value, but for the request's ID.
    pattern = rf"<({field})>.*?</\1>" if field else r"<(?!requestId)(\w+)>[^<]*</\1>"
    instead = {"missing": "", "blank": r"<\1/>", "mistyped": r"<\1>?</\1>"}[form]
    return re.sub(pattern, instead, xml)
