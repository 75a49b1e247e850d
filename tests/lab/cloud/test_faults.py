"""Each fault does what its help says, to its target only, until it is cleared."""

import time
from ipaddress import IPv4Network

import pytest
from botocore.exceptions import ConnectionClosedError, ReadTimeoutError

from ipamd.errors import Problem

ASSIGN = "AssignPrivateIpAddresses"


@pytest.mark.parametrize(
    ("name", "arguments", "code", "status"),
    [
        ("throttle", {}, "RequestLimitExceeded", 503),
        ("error", {}, "InternalError", 500),
        ("error", {"code": "Unavailable"}, "Unavailable", 503),
        ("error", {"code": "InvalidParameterValue"}, "InvalidParameterValue", 400),
        ("deny", {}, "UnauthorizedOperation", 403),
    ],
)
def test_a_refusal_hits_its_action_until_cleared(site, refused, name, arguments, code, status):
    site.cloud.fault(name, action=ASSIGN, **arguments)
    for _ in range(2):
        with refused(code, status):
            site.assign(1)
    assert site.free() == 250
    site.cloud.clear_faults(name)
    assert site.assign(1)


def test_a_fault_ends_after_its_count(site, refused):
    site.cloud.fault("throttle", count=2)
    with refused("RequestLimitExceeded"):
        site.find()
    assert site.cloud.faults() == [{"name": "throttle", "count": 1}]
    with refused("RequestLimitExceeded"):
        site.assign(1)
    assert site.cloud.faults() == []
    assert site.assign(1)


def test_a_fault_for_one_instance_does_not_affect_the_others(site, refused):
    other = site.cloud.launch("t3.small").instance_id
    site.cloud.fault("error", instance=other)
    assert site.assign(1)
    site.cloud.stand_in("127.0.0.1", other)
    with refused("InternalError"):
        site.assign(1)


@pytest.mark.parametrize(("name", "assigned"), [("outage", 0), ("lose-reply", 2)])
def test_a_connection_is_dropped_before_or_after_the_effect(site, name, assigned):
    site.cloud.fault(name, action=ASSIGN)
    with pytest.raises(ConnectionClosedError):
        site.assign(2)
    assert len(site.secondaries()) == len(site.ports[site.eni].blocks) == assigned


def test_a_slow_call_takes_effect_after_its_client_has_gone(site, time_when, caplog):
    site.cloud.fault("slow", action=ASSIGN, seconds=0.6)
    site.ec2 = site.client(timeout=0.1)
    start = time.monotonic()
    with pytest.raises(ReadTimeoutError):
        site.assign(1)
    assert time_when(site.secondaries) - start >= 0.6
    assert not caplog.records


def test_a_new_eni_is_hidden_for_a_while(site, refused, time_when):
    site.cloud.fault("hide-new-enis", seconds=1)
    start = time.monotonic()
    eni = site.create()
    with refused("InvalidNetworkInterfaceID.NotFound"):
        site.attach(eni)
    assert site.find() == {site.eni}
    assert time_when(lambda: eni in site.find()) - start >= 1
    assert site.attach(eni)


def test_a_stale_describe_shows_the_past(site, time_when):
    site.cloud.fault("stale-describe", seconds=0.4)
    start = time.monotonic()
    filters = {"addresses.private-ip-address": site.assign(1)}
    assert time_when(lambda: site.find(filters)) - start >= 0.4


def test_stale_metadata_keeps_a_released_address(site):
    addresses = site.assign(1)
    site.cloud.fault("metadata-stale", instance=site.instance)
    site.ec2.unassign_private_ip_addresses(
        NetworkInterfaceId=site.eni, PrivateIpAddresses=addresses
    )
    assert site.about(site.eni, "local-ipv4s").split()[1:] == addresses
    site.cloud.clear_faults()
    assert site.about(site.eni, "local-ipv4s").split()[1:] == []


def test_an_instance_launched_while_metadata_is_stale_still_knows_itself(site):
    site.cloud.fault("metadata-stale")
    late = site.cloud.launch("t3.small")
    site.cloud.stand_in("127.0.0.2", late.instance_id)
    assert site.metadata("mac", source="127.0.0.2") == late.mac


def test_metadata_can_be_down_while_ec2_is_up(site):
    site.cloud.fault("metadata-down")
    with pytest.raises(ConnectionError):
        site.token()
    assert site.find() == {site.eni}


def test_metadata_can_omit_an_attached_eni(site):
    eni = site.create()
    site.attach(eni)
    site.cloud.fault("metadata-omit", eni=eni)
    assert site.metadata("network/interfaces/macs/") == f"{site.primary.mac}/"
    assert site.about(eni, "interface-id") == 404


def test_a_late_link_shows_after_ec2_calls_it_attached(site, time_when):
    site.cloud.fault("late-link", seconds=0.4)
    eni = site.create()
    start = time.monotonic()
    site.attach(eni)
    assert site.truth(eni)["Attachment"]["Status"] == "attached"
    assert time_when(lambda: eni in site.ports) - start >= 0.4


def test_a_late_link_never_shows_if_its_eni_was_detached_meanwhile(site, time_when):
    gone, kept = site.create(), site.create()
    site.cloud.fault("late-link", seconds=0.2)
    site.ec2.detach_network_interface(AttachmentId=site.attach(gone))
    site.attach(kept)
    time_when(lambda: kept in site.ports)
    assert gone not in site.ports


def test_other_enis_fill_the_subnet_until_the_fault_is_cleared(site, refused):
    site.cloud.fault("subnet-full")
    site.cloud.fault("subnet-full", leave=2)
    assert site.free() == 2
    assert sum(len(site.truth(eni)["PrivateIpAddresses"]) for eni in site.find()) == 249
    with refused("InsufficientFreeAddressesInSubnet"):
        site.assign(3)
    site.assign(2)
    site.cloud.clear_faults()
    assert (site.free(), site.find()) == (248, {site.eni})


def test_a_fragmented_subnet_has_addresses_but_no_prefix(site, refused):
    site.cloud.fault("subnet-fragmented")
    with refused("InsufficientCidrBlocks"):
        site.assign(Ipv4PrefixCount=1)
    assert 236 <= site.free() < 250
    site.cloud.clear_faults("subnet-fragmented")
    assert site.assign(Ipv4PrefixCount=1)


@pytest.mark.parametrize(
    ("count", "name"),
    [("SecondaryPrivateIpAddressCount", "PrivateIpAddresses"), ("Ipv4PrefixCount", "Ipv4Prefixes")],
)
def test_a_taken_address_can_be_reclaimed_unless_it_is_kept(site, refused, count, name):
    loose, kept = site.assign(**{count: 2})
    site.cloud.fault("take-address", address=loose)
    site.cloud.fault("take-address", address=kept, keep=True)
    assert not site.ports[site.eni].blocks
    site.assign(**{name: [loose]})
    with refused("InvalidParameterValue"):
        site.assign(**{name: [kept]}, AllowReassignment=True)
    assert site.ports[site.eni].blocks == {IPv4Network(loose)}


def test_an_eni_is_taken_away(site):
    detached, deleted = site.create(), site.create()
    site.attach(detached, 1)
    site.attach(deleted, 2)
    site.cloud.fault("take-eni", eni=detached)
    site.cloud.fault("take-eni", eni=deleted, delete=True)
    assert set(site.ports) == {site.eni}
    assert site.find({"status": ["available"]}) == {detached}


def test_an_added_cidr_shows_in_ec2_and_metadata(site):
    site.cloud.fault("add-cidr", cidr="100.64.0.0/16")
    blocks = site.ec2.describe_vpcs(VpcIds=[site.vpc])["Vpcs"][0]["CidrBlockAssociationSet"]
    expected = ["10.0.0.0/16", "100.64.0.0/16"]
    assert [block["CidrBlock"] for block in blocks] == expected
    assert site.about(site.eni, "vpc-ipv4-cidr-blocks").split() == expected


def test_termination_leaks_the_enis_not_set_to_be_deleted(site, refused):
    leaked, tidy = site.create(), site.create()
    site.attach(leaked, 1)
    change = {"AttachmentId": site.attach(tidy, 2), "DeleteOnTermination": True}
    site.ec2.modify_network_interface_attribute(NetworkInterfaceId=tidy, Attachment=change)
    site.cloud.fault("terminate", instance=site.instance)
    assert site.ports == {}
    assert site.find() == site.find({"status": ["available"]}) == {leaked}
    with refused("IncorrectInstanceState"):
        site.attach(leaked)


def test_a_wrong_fault_is_refused_with_what_is_allowed(site):
    for name, arguments, message in [
        ("earthquake", {}, "throttle, error, malformed"),
        ("throttle", {"seconds": 1}, "it takes action, instance, count"),
        ("throttle", {"count": 0}, "1 or more"),
        ("throttle", {"action": "AssignPrivateIpAddress"}, ASSIGN),
        ("throttle", {"instance": "i-0123"}, "InvalidInstanceID.NotFound"),
        ("slow", {"seconds": "long"}, "a number from 0 to 600"),
        ("metadata-omit", {}, "needs eni"),
        ("take-address", {"address": "10.0.0.1"}, "no ENI holds 10.0.0.1"),
        ("take-eni", {"eni": site.eni}, "OperationNotPermitted"),
        ("add-cidr", {"cidr": "10.0.8.0/24"}, "outside 10.0.0.0/16"),
        ("add-cidr", {"cidr": "wide"}, "not an IP address"),
    ]:
        with pytest.raises(Problem, match=message):
            site.cloud.fault(name, **arguments)
    assert site.cloud.faults() == []
