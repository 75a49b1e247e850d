"""Checks against EC2 and instance metadata: addresses, ENIs, permissions and the subnet's room."""

from ipaddress import IPv4Address

from ipamd.aws import descriptions, ec2, permissions
from ipamd.ctl.doctor import kubelet
from ipamd.ctl.doctor.finding import SETTLING, START, Finding, Seen
from ipamd.ctl.facts import Facts, Unknown, holder
from ipamd.errors import Ec2Error, Problem
from ipamd.model import (
    CLUSTER_TAG,
    NODE_POOL,
    PREFIX_SIZE,
    Eni,
    Ownership,
    Subnet,
    SubnetFacts,
    is_egress,
)
from ipamd.pool import subnets

_METADATA_LAG_SECONDS = 20.0
# The daemon tries a refused call again within this time, if it still needs it.
_RECENT_SECONDS = 60


def check_ec2(facts: Facts) -> Seen:
    described = facts.cloud.described
    if isinstance(described, Unknown):
        raise described
    if isinstance(described, Problem):
        # A message may hold an ID that differs from one look to the next.
        passing = isinstance(described, Ec2Error) and described.transient
        cause = described.cause.partition(" (")[0] if passing else described.cause
        yield Finding("the node", cause, described.remedy, lags=passing)
        return
    attached = {eni.id for eni in described if eni.attachment}
    record = facts.stored.node
    known = [eni for eni in record.confirmed.enis if eni.attachment] if record else []
    for address, user in facts.users.items():
        if not is_egress(address) and holder(described, address) is None:
            former = holder(known, address)
            what = "detached" if former and former.id not in attached else "took it from"
            yield Finding(
                str(user),
                f"EC2 has {address} on no ENI of this node, so the VPC drops its packets",
                (f"somebody {what} {former.id}; " if former else "")
                + ("ipamd" if facts.report else f"{START}, which")
                + " takes it back if it is still free; otherwise recreate the pod",
                patience=SETTLING,
            )
    if record and facts.report:
        actual = {eni.id: eni.blocks for eni in described}
        for eni in known:
            if eni.id in record.confirmed.leaving or eni.ownership is Ownership.UNMANAGED:
                continue
            for block in sorted(
                eni.blocks - actual.get(eni.id, set()) - record.confirmed.withdrawn
            ):
                if not any(address in block for address in facts.users):
                    cause = f"ipamd counts on {block}, which EC2 does not have on this ENI"
                    remedy = "restart ipamd, which asks EC2 afresh"
                    yield Finding(eni.id, cause, remedy, patience=SETTLING)
    yield "every pod's address is on an attached ENI"


def check_metadata(facts: Facts) -> Seen:
    listed = facts.identity if isinstance(facts.identity, Problem) else facts.cloud.listed
    if isinstance(listed, Problem):
        yield Finding("the node", listed.cause, listed.remedy, lags=True)
        return
    blind = facts.settings.metadata_only
    remedy = (
        "assign the address to an ENI of this node again, or recreate the pod"
        if blind
        else "ipamd goes by EC2, so pods are not harmed; if it lasts, tell AWS support"
    )
    for address, user in facts.users.items():
        home = holder(list(facts.node.enis), address)
        if (home or blind) and not is_egress(address) and holder(listed, address) is None:
            omitted = home and all(eni.id != home.id for eni in listed)
            yield Finding(
                home.id if home and omitted else str(user),
                f"instance metadata does not list {'this ENI' if omitted else address}",
                remedy,
                patience=_METADATA_LAG_SECONDS,
                lags=True,
            )
    yield "it lists every pod's address"


def check_permissions(facts: Facts) -> Seen:
    found = permissions.probe(facts.cloud.client, facts.settings, facts.instance, _enis(facts))
    for error in found.denied.values():
        tags = f"; that policy needs the tag {CLUSTER_TAG} on the instance and its primary ENI"
        yield Finding("the node", error.cause, error.remedy + tags, patience=0)
    # The daemon's credentials may differ from ours, and its calls are real ones.
    last = facts.report and facts.report["last_ec2_error"]
    if last and last["code"] == permissions.DENIED and last["seconds_ago"] < _RECENT_SECONDS:
        if any(f"ec2:{action} " in last["cause"] for action in found.unknown):
            yield Finding("the node", last["cause"], last["remedy"], patience=0)
        else:
            yield f"{last['seconds_ago']:.0f} s ago, ipamd found that {last['cause']}"
    yield f"{len(found.allowed)} actions are not refused"
    for reason in dict.fromkeys(found.unknown.values()):
        actions = ", ".join(action for action, why in found.unknown.items() if why == reason)
        yield f"not checked: {actions} ({reason})"


def check_subnet(facts: Facts) -> Seen:
    _enis(facts)
    settings = facts.settings
    if not settings.ipv4:
        yield "pods take no IPv4 address from it"
        return
    enis = [eni for eni in facts.node.enis if eni.pool == NODE_POOL]
    held = sum(block.num_addresses for eni in enis for block in eni.blocks)
    grows = settings.changes_ec2 and held < kubelet.capacity(facts)
    try:
        yield from _subnets_of_named_pools(facts)
        usable = _subnets_of_node_pool(facts)
        prefixes = None
        if settings.prefix_delegation:
            prefixes = sum(_free_prefixes(facts, each.subnet) for each in usable)
    except Ec2Error as error:
        raise Unknown(error.cause, error.remedy) from None
    emptiest = max(usable, key=lambda each: each.free)
    subnet, free = emptiest.subnet, emptiest.free
    slots = kubelet.limits(facts).slots
    needs_eni = all(len(eni.blocks) >= slots for eni in enis)
    if grows and free <= needs_eni:
        left = "1 free address, and a new ENI needs 2" if free else "no free address"
        yield Finding(
            subnet.id,
            f"{subnet} has {left}, so the node cannot grow beyond the {held} that it holds",
            "lower the warm targets of its nodes, delete detached ENIs, or give its pods "
            "another subnet; `ipamctl subnets` shows who holds the addresses",
            patience=0,
        )
    elif grows and prefixes == 0:
        yield Finding(
            subnet.id,
            f"{subnet} is fragmented: it has {free} free addresses and no free /28, so the node "
            "gets single addresses and fits fewer pods",
            "keep room for prefixes with a subnet CIDR reservation, or use a new subnet",
            patience=0,
        )
    yield f"{subnet} has {free} free" + ("" if prefixes is None else f", and {prefixes} free /28s")
    if len(usable) > 1:
        yield f"it is the emptiest of {len(usable)}"


def _subnets_of_named_pools(facts: Facts) -> Seen:
    pools = facts.report["pools"] if facts.report else []
    named = [(p["name"], id) for p in pools if p["name"] != NODE_POOL for id in p["subnets"]]
    listed = {each.subnet.id: each for each in facts.cloud.ec2.subnets()} if named else {}
    for name, found in ((name, listed[id]) for name, id in named if id in listed):
        if found.free:
            yield f"pool {name} has {found.free} free in {found.subnet}"
        else:
            yield Finding(
                f"pool {name}",
                f"{found.subnet} has no free address, so the pool cannot grow",
                f"give ENIConfig {name} a subnet that has room, or free addresses there; "
                "`ipamctl subnets` shows who holds them",
                patience=0,
            )


def _subnets_of_node_pool(facts: Facts) -> list[SubnetFacts]:
    settings, listed = facts.settings, facts.cloud.ec2.subnets()
    # From the settings where they tell, since a subnet may have been tagged a moment ago.
    if not settings.custom_networking:
        spec = subnets.resolve(subnets.from_settings(settings), listed, facts.instance, settings)
        if isinstance(spec, Problem):
            raise Unknown(spec.cause, spec.remedy) if facts.report else spec
        return [each for each in listed if each.subnet in spec.subnets]
    pools = facts.report["pools"] if facts.report else []
    chosen = {id for pool in pools if pool["name"] == NODE_POOL for id in pool["subnets"]}
    if usable := [each for each in listed if each.subnet.id in chosen]:
        return usable
    raise Unknown("no running ipamd has a usable ENIConfig", "see the daemon and pools checks")


def _enis(facts: Facts) -> list[Eni]:
    described = facts.cloud.described
    if isinstance(described, Problem):
        cause = described.cause if isinstance(described, Unknown) else "EC2 gives no answer"
        raise Unknown(cause, described.remedy)
    return described


def _free_prefixes(facts: Facts, subnet: Subnet) -> int:
    taken = {subnet.cidr.network_address, subnet.cidr.broadcast_address}  # which EC2 keeps
    for described in ec2.describe_enis(facts.cloud.client, {"subnet-id": subnet.id}):
        taken.update(block.network_address for block in descriptions.blocks_of(described))
        if own := described.get("PrivateIpAddress"):
            taken.add(IPv4Address(own))
    return subnet.cidr.num_addresses // PREFIX_SIZE - len({int(a) // PREFIX_SIZE for a in taken})
