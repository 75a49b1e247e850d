"""Checks that use EC2 and instance metadata: addresses, ENIs, permissions and subnet space."""

from ipaddress import IPv4Address

from ipamd import model
from ipamd.aws import descriptions, iam, permissions
from ipamd.diagnose.doctor import kubelet
from ipamd.diagnose.doctor.finding import EC2_GRACE, START, Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown, eni_with
from ipamd.errors import DENIED, SHORTAGES, Ec2Error, Problem, some
from ipamd.model import NODE_POOL, Eni, Ownership, Subnet, SubnetInfo, is_egress
from ipamd.pool import subnets

_METADATA_LAG_SECONDS = 20.0
# The daemon retries a refused call within this time, so an older refusal is no longer a fault.
_RECENT_SECONDS = 60


def check_ec2(node: NodeSnapshot) -> Results:
    described = node.cloud.ec2_enis
    if isinstance(described, Unknown):
        raise described
    if isinstance(described, Problem):
        # Drop EC2's own message. It may contain a request ID, and findings must compare equal.
        transient = isinstance(described, Ec2Error) and described.transient
        cause = described.cause.partition(" (")[0] if transient else described.cause
        yield Finding("the node", cause, described.remedy, lags=transient)
        return
    attached = {eni.id for eni in described if eni.attachment}
    record = node.stored.node
    known = [eni for eni in record.confirmed.enis if eni.attachment] if record else []
    for address, pod in node.pod_addresses.items():
        if not (is_egress(address) or pod.branch) and eni_with(described, address) is None:
            former = eni_with(known, address)
            what = "detached" if former and former.id not in attached else "took it from"
            yield Finding(
                str(pod),
                f"EC2 has {address} on no ENI of this node, so the VPC drops its packets",
                (f"somebody {what} {former.id}; " if former else "")
                + ("ipamd" if node.report else f"{START}, which")
                + " takes it back if it is still free; otherwise recreate the pod",
                grace=EC2_GRACE,
            )
    if record and node.report:
        actual = {eni.id: eni.blocks for eni in described}
        for eni in known:
            if eni.id in record.confirmed.leaving or eni.ownership is Ownership.UNMANAGED:
                continue
            missing = eni.blocks - actual.get(eni.id, set()) - record.confirmed.withdrawn
            for block in sorted(missing):
                if not any(address in block for address in node.pod_addresses):
                    cause = f"ipamd counts on {block}, which EC2 does not have on this ENI"
                    remedy = "restart ipamd, which asks EC2 afresh"
                    yield Finding(eni.id, cause, remedy, grace=EC2_GRACE)
    yield from _lost_branches(node)
    yield from _outdated_groups(node, described)
    yield from _lasting_error(node)
    yield "every pod's address is on an attached ENI"


def _lost_branches(node: NodeSnapshot) -> Results:
    pods = {p.allocation.branch.mac: p.allocation for p in node.sandboxes if p.allocation.branch}
    try:
        found = node.cloud.ec2.branches(list(pods)) if pods else {}
    except Ec2Error as error:
        raise Unknown(error.cause, error.remedy) from None
    for mac in sorted(pods.keys() - found.keys()):
        cause = f"EC2 no longer has its branch ENI, with the MAC {mac}"
        yield Finding(str(pods[mac]), cause, "recreate the pod", grace=EC2_GRACE)


def _outdated_groups(node: NodeSnapshot, described: list[Eni]) -> Results:
    if not subnets.follows_primary_groups(node.settings):
        return
    for eni in subnets.with_outdated_groups(_managed(node, described)):
        yield Finding(
            eni.id,
            f"its security groups ({some(sorted(eni.groups))}) are not the primary ENI's, so its "
            "pods are under other rules than the node",
            ("restart ipamd" if node.report else START)
            + ", which copies them; if they stay different, its log says why",
            grace=EC2_GRACE,
        )


def _lasting_error(node: NodeSnapshot) -> Results:
    """An EC2 error that the daemon keeps getting. Denials and shortages have their own checks."""
    last = node.report and node.report.get("lasting_ec2_error")
    if last and last["code"] not in (DENIED, *SHORTAGES):
        # Without EC2's own message, which may differ each time: findings must compare equal.
        cause, _, message = last["cause"].partition(" (")
        said = f" (EC2 said: {message.rpartition(')')[0]})" if message else ""
        yield Finding("the node", f"{cause}, and that lasts", last["remedy"] + said, grace=0)


def _managed(node: NodeSnapshot, described: list[Eni]) -> list[Eni]:
    """The ENIs that the daemon manages, as EC2 has them now."""
    ids = {eni.id for eni in node.declared.enis}
    return [eni for eni in described if eni.id in ids and eni.attachment]


def check_metadata(node: NodeSnapshot) -> Results:
    instance = node.instance_or_problem
    listed = instance if isinstance(instance, Problem) else node.cloud.metadata_enis
    if isinstance(listed, Problem):
        yield Finding("the node", listed.cause, listed.remedy, lags=True)
        return
    metadata_only = node.settings.metadata_only
    remedy = (
        "assign the address to an ENI of this node again, or recreate the pod"
        if metadata_only
        else "ipamd goes by EC2, so pods are not harmed; if it lasts, tell AWS support"
    )
    for address, pod in node.pod_addresses.items():
        holder = eni_with(list(node.declared.enis), address)
        expected = (holder or metadata_only) and not is_egress(address)
        if expected and eni_with(listed, address) is None:
            omitted = holder and all(eni.id != holder.id for eni in listed)
            yield Finding(
                holder.id if holder and omitted else str(pod),
                f"instance metadata does not list {'this ENI' if omitted else address}",
                remedy,
                grace=_METADATA_LAG_SECONDS,
                lags=True,
            )
    yield "it lists every pod's address"


def check_permissions(node: NodeSnapshot) -> Results:
    enis = node.cloud.require_ec2_enis()
    found = permissions.probe(node.cloud.client, node.settings, node.instance, enis)
    for error in found.denied.values():
        tags = (
            f"; that policy needs the tag {model.CLUSTER_TAG} on the instance and its primary ENI"
        )
        yield Finding("the node", error.cause, error.remedy + tags, grace=0)
    if not found.denied:
        yield from _optional_permissions(node, _managed(node, enis))
    # Also use the daemon's last error: its credentials may differ, and its calls are no dry runs.
    last = node.report and node.report["last_ec2_error"]
    if last and last["code"] == DENIED and last["seconds_ago"] < _RECENT_SECONDS:
        if any(f"ec2:{action} " in last["cause"] for action in found.unknown):
            yield Finding("the node", last["cause"], last["remedy"], grace=0)
        else:
            yield f"{last['seconds_ago']:.0f} s ago, ipamd found that {last['cause']}"
    yield f"{len(found.allowed)} actions are not refused"
    for reason in dict.fromkeys(found.unknown.values()):
        actions = ", ".join(action for action, why in found.unknown.items() if why == reason)
        yield f"not checked: {actions} ({reason})"


def _optional_permissions(node: NodeSnapshot, managed: list[Eni]) -> Results:
    """Permissions that no pod needs to start. The IAM policies of earlier releases lack them."""
    settings = node.settings
    if not (settings.changes_ec2 and managed):
        return
    asking = node.cloud.client, settings, node.instance
    update = "give the role the policy that `ipamctl iam-policy` prints now"
    needs_groups = iam.Features.of(settings).makes_enis and subnets.follows_primary_groups(settings)
    sample = max(managed, key=lambda eni: eni.is_removable)
    if needs_groups and permissions.refuses_groups(*asking, sample):
        yield Finding(
            "the node",
            "the node's IAM role may not set an ENI's security groups "
            "(ec2:ModifyNetworkInterfaceAttribute on a security group), so a change of the primary "
            "ENI's groups does not reach the pods on other ENIs",
            update,
            grace=0,
        )
    for eni in managed:
        missing = sorted(node.cloud.ec2.missing_tags(eni.id))
        if missing and permissions.refuses_tags(*asking, eni):
            yield Finding(
                eni.id,
                f"it lacks the tags {some(missing)}, and the node's IAM role may not add them "
                "(ec2:CreateTags), so amazon-vpc-cni-k8s could not start on this node",
                f"{update}, and tag the ENI {model.CLUSTER_TAG}; or add all the tags yourself",
                grace=0,
            )


def check_subnet(node: NodeSnapshot) -> Results:
    node.cloud.require_ec2_enis()
    settings = node.settings
    if not settings.ipv4:
        yield "pods take no IPv4 address from it"
        return
    enis = [eni for eni in node.declared.enis if eni.pool == NODE_POOL]
    held = sum(block.num_addresses for eni in enis for block in eni.blocks)
    grows = settings.changes_ec2 and held < kubelet.capacity(node)
    try:
        yield from _subnets_of_named_pools(node)
        usable = _subnets_of_node_pool(node)
        prefixes = None
        if settings.prefix_delegation:
            prefixes = sum(_free_prefixes(node, each.subnet) for each in usable)
    except Ec2Error as error:
        raise Unknown(error.cause, error.remedy) from None
    if not usable:
        yield f"EC2 does not list {node.instance.subnet}, so its free addresses are not known"
        return
    emptiest = max(usable, key=lambda each: each.free)
    subnet, free = emptiest.subnet, emptiest.free
    slots = kubelet.limits(node).slots
    needs_eni = all(len(eni.blocks) >= slots for eni in enis)
    # The count may leave out the prefixes in a CIDR reservation. A new ENI cannot use those alone.
    if grows and free < (2 if needs_eni else 1) and (needs_eni or not prefixes):
        left = "1 free address, and a new ENI needs 2" if free else "no free address"
        yield Finding(
            subnet.id,
            f"{subnet} has {left}, so the node cannot grow beyond the {held} that it holds",
            "lower the warm targets of its nodes, delete detached ENIs, or give its pods "
            "another subnet; `ipamctl subnets` shows who holds the addresses",
            grace=0,
        )
    elif grows and prefixes == 0:
        yield Finding(
            subnet.id,
            f"{subnet} is fragmented: it has {free} free addresses and no free /28, so the node "
            "gets single addresses and fits fewer pods",
            "keep room for prefixes with a subnet CIDR reservation, or use a new subnet",
            grace=0,
        )
    yield f"{subnet} has {free} free" + ("" if prefixes is None else f", and {prefixes} free /28s")
    if len(usable) > 1:
        yield f"it is the emptiest of {len(usable)}"


def _subnets_of_named_pools(node: NodeSnapshot) -> Results:
    pools = node.report["pools"] if node.report else []
    named = [
        (p["name"], id)
        for p in pools
        if not model.is_default_pool(p["name"])
        for id in p["subnets"]
    ]
    listed = {each.subnet.id: each for each in node.cloud.ec2.subnets()} if named else {}
    for name, found in ((name, listed[id]) for name, id in named if id in listed):
        if found.free:
            yield f"pool {name} has {found.free} free in {found.subnet}"
        else:
            yield Finding(
                f"pool {name}",
                f"{found.subnet} has no free address, so the pool cannot grow",
                f"give ENIConfig {name} a subnet that has room, or free addresses there; "
                "`ipamctl subnets` shows who holds them",
                grace=0,
            )


def _subnets_of_node_pool(node: NodeSnapshot) -> list[SubnetInfo]:
    settings, listed = node.settings, node.cloud.ec2.subnets()
    # Prefer the settings to the daemon's report, which may not yet have a newly tagged subnet.
    if not settings.custom_networking:
        spec = subnets.resolve(subnets.from_settings(settings), listed, node.instance, settings)
        if isinstance(spec, Problem):
            raise Unknown(spec.cause, spec.remedy) if node.report else spec
        return [each for each in listed if each.subnet in spec.subnets]
    pools = node.report["pools"] if node.report else []
    chosen = {id for pool in pools if pool["name"] == NODE_POOL for id in pool["subnets"]}
    if usable := [each for each in listed if each.subnet.id in chosen]:
        return usable
    raise Unknown("no running ipamd has a usable ENIConfig", "see the daemon and pools checks")


def _free_prefixes(node: NodeSnapshot, subnet: Subnet) -> int:
    if subnet.cidr is None:
        return 0
    taken = {subnet.cidr.network_address, subnet.cidr.broadcast_address}  # reserved by AWS
    for described in node.cloud.client.describe("NetworkInterfaces", {"subnet-id": subnet.id}):
        taken.update(block.network_address for block in descriptions.blocks_of(described))
        if own := described.get("PrivateIpAddress"):
            taken.add(IPv4Address(own))
    in_use = {int(address) // model.PREFIX_SIZE for address in taken}
    return subnet.cidr.num_addresses // model.PREFIX_SIZE - len(in_use)
