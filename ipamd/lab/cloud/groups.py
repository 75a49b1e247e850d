"""Security groups: moto keeps them, and the lab checks their rules and tells the network."""

from collections.abc import Iterator
from ipaddress import ip_network

from ipamd.lab.cloud.account import Account
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Call, Document, GroupRules, Rule

_PROTOCOLS = {"-1": None, "icmp": 1, "tcp": 6, "udp": 17, "icmpv6": 58}
_SIDES = {"IpPermissions": False, "IpPermissionsEgress": True}


def rules_by_group(account: Account) -> GroupRules:
    return {
        group["GroupId"]: tuple(
            rule
            for side, egress in _SIDES.items()
            for permission in group.get(side, [])
            for rule in _rules(permission, egress)
        )
        for group in account.call("DescribeSecurityGroups", {})["SecurityGroups"]
    }


def change(inventory: Inventory, call: Call) -> Document:
    try:
        return inventory.account.call(call.action, call.params)
    finally:
        # moto may have carried out a part of a call that it then refused.
        inventory.note_rules(rules_by_group(inventory.account))


def authorize(inventory: Inventory, call: Call) -> Document:
    params = call.params
    short_form = params | {"IpRanges": [params] if "CidrIp" in params else []}
    for permission in params.get("IpPermissions") or [short_form]:
        if permission.get("PrefixListIds"):
            raise ApiError("UnsupportedOperation", "The lab does not model prefix lists.")
        list(_rules(permission, egress=False))
    return change(inventory, call)


def delete(inventory: Inventory, call: Call) -> Document:
    deleted = call.params.get("GroupId")
    if any(deleted in eni.groups for eni in inventory.enis.values()) or any(
        rule.peer == deleted != group
        for group, rules in rules_by_group(inventory.account).items()
        for rule in rules
    ):
        raise ApiError("DependencyViolation", f"resource {deleted} has a dependent object")
    return change(inventory, call)


def _rules(permission: Document, egress: bool) -> Iterator[Rule]:
    protocol = _protocol(str(permission.get("IpProtocol", "-1")).lower())
    first, last = permission.get("FromPort", -1), permission.get("ToPort", -1)
    if protocol in (6, 17) and not 0 <= first <= last <= 65535:
        raise ApiError.invalid(f"Invalid TCP/UDP port range ({first}:{last}).")
    if protocol in (1, 58) and not (-1 <= first <= 255 and -1 <= last <= 255):
        raise ApiError.invalid(f"Invalid ICMP type and code ({first}:{last}).")
    for pair in permission.get("UserIdGroupPairs", []):
        yield Rule(egress, pair.get("GroupId", ""), protocol, first, last)
    for ranges, key in (("IpRanges", "CidrIp"), ("Ipv6Ranges", "CidrIpv6")):
        for each in permission.get(ranges, []):
            try:
                cidr = ip_network(each.get(key, ""), strict=False)
            except ValueError as error:
                raise ApiError.invalid(f"Invalid {key}: {error}") from error
            yield Rule(egress, cidr, protocol, first, last)


def _protocol(name: str) -> int | None:
    if name in _PROTOCOLS:
        return _PROTOCOLS[name]
    if not name.isdecimal() or int(name) > 255:
        raise ApiError.invalid(f"Invalid value '{name}' for IP protocol.")
    return int(name)
