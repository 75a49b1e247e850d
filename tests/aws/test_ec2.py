"""How the daemon's EC2 calls read EC2's errors, odd replies and unusual instances."""

import uuid
from datetime import UTC, datetime
from ipaddress import IPv4Network

import pytest

from ipamd import metrics
from ipamd.aws.metadata import Metadata
from ipamd.errors import DEVICE_IN_USE, ENI_IN_USE, MALFORMED, SHORTAGES, Ec2Error
from ipamd.model import (
    CLUSTER_TAG,
    INSTANCE_TAG,
    NO_MANAGE_TAG,
    OWNER,
    OWNER_TAG,
    Ownership,
    Place,
)


def create(ec2, count=0, prefixes=False, **more):
    return ec2.create(count, prefixes, str(uuid.uuid4()), datetime.now(UTC), **more)


def error_of(call, *arguments):
    with pytest.raises(Ec2Error) as caught:
        call(*arguments)
    return caught.value


def tags_of(region, eni_id):
    return {tag["Key"]: tag["Value"] for tag in region.enis()[eni_id]["TagSet"]}


@pytest.mark.parametrize("vague", [False, True])
def test_a_subnet_without_room_is_recognised_in_every_form(region, vague):
    ec2 = region.ec2()
    if vague:
        region.cloud.fault("vague-shortage")
    region.cloud.fault("subnet-fragmented")
    errors = [error_of(create, ec2, 1, True), error_of(ec2.assign, region.primary, 1, True)]
    region.cloud.fault("subnet-full")
    errors += [error_of(create, ec2), error_of(ec2.assign, region.primary, 1, False)]
    assert all(error.code in SHORTAGES and not error.transient for error in errors)
    assert ["InvalidParameterValue" in error.cause for error in errors] == [True, *[vague] * 3]


def test_the_meanings_of_invalid_parameter_value_are_told_apart(region):
    ec2, other = region.ec2(), region.attach_new(1, SecondaryPrivateIpAddressCount=1)
    [held] = next(eni.blocks for eni in ec2.describe_enis(False) if eni.id == other)
    errors = {
        "in use": error_of(ec2.delete, other),
        "device": error_of(ec2.attach, create(ec2).id, Place(0, 1)),
        "not assigned": error_of(ec2.unassign, region.primary, frozenset([held])),
        "another's": error_of(ec2.reclaim, region.primary, held),
        "outside": error_of(ec2.reclaim, region.primary, IPv4Network("10.9.0.9")),
    }
    assert all("InvalidParameterValue" in error.cause for error in errors.values())
    seen = {k: (e.code, e.transient, e.repeated(100).transient) for k, e in errors.items()}
    assert seen == {
        "in use": (ENI_IN_USE, True, True),
        "device": (DEVICE_IN_USE, True, False),
        "not assigned": ("InvalidParameterValue", True, False),
        "another's": ("InvalidParameterValue", False, False),
        "outside": ("InvalidParameterValue", False, False),
    }


@pytest.mark.parametrize(
    ("code", "lasts"),
    [("Novel", True), ("InvalidParameterValue", True), ("InternalError", False)],
)
def test_only_an_unknown_error_turns_lasting_when_it_keeps_coming(region, code, lasts):
    region.cloud.fault("error", code=code, message="Something new.")
    error = error_of(region.ec2().limits)
    assert (error.repeated(2).transient, error.repeated(100).transient) == (True, not lasts)
    assert f"{code} (Something new.)" in error.repeated(100).cause


@pytest.mark.parametrize("form", ["empty", "text", "html", "cut", "missing", "blank", "mistyped"])
def test_an_odd_reply_to_any_call_is_a_passing_error_and_is_counted(new_region, form):
    region = new_region("m5.4xlarge")
    ec2 = region.ec2()
    spare = create(ec2)
    calls = {
        "DescribeInstanceTypes": ec2.limits,
        "DescribeNetworkInterfaces": lambda: ec2.describe_enis(True),
        "DescribeSubnets": ec2.subnets,
        "AssignPrivateIpAddresses": lambda: ec2.assign(region.primary, 1, False),
        "AssignIpv6Addresses": lambda: ec2.assign_prefix6(region.primary, None),
        "CreateNetworkInterface": lambda: create(ec2, 1),
    }
    if form != "mistyped":  # any text may be an attachment's ID
        calls["AttachNetworkInterface"] = lambda: ec2.attach(spare.id, Place(0, 1))
    if form in ("empty", "text", "html", "cut"):  # these replies have no field
        calls["CreateTags"] = lambda: ec2.tag(region.primary)
        calls["DeleteNetworkInterface"] = lambda: ec2.delete(doomed.id)
    doomed = create(ec2)
    region.cloud.fault("malformed", form=form)
    for action, call in calls.items():
        labels = {"api": action, "error": MALFORMED}
        before = metrics.REGISTRY.get_sample_value("awscni_aws_api_error_count_total", labels) or 0
        error = error_of(call).repeated(100)
        assert (error.code, error.transient, error.uncertain) == (MALFORMED, True, True), action
        after = metrics.REGISTRY.get_sample_value("awscni_aws_api_error_count_total", labels)
        assert after == before + 1


def test_a_describe_that_lacks_one_field_is_an_error_or_still_tells_the_truth(region):
    region.attach_new(1, SecondaryPrivateIpAddressCount=2)
    ec2 = region.ec2()

    def described():
        return {(e.id, e.mac, e.address, e.blocks, e.place) for e in ec2.describe_enis(False)}

    truth, refused = described(), set()
    fields = """networkInterfaceSet item networkInterfaceId macAddress subnetId attachment status
        attachmentId deviceIndex privateIpAddress privateIpAddressesSet primary groupSet"""
    for field in fields.split():
        for form in ("missing", "blank"):
            region.cloud.fault("malformed", form=form, field=field)
            try:
                assert described() == truth, (form, field)
            except Ec2Error as error:
                refused.add((field, error.code))
    assert refused == {(f, MALFORMED) for f in fields.split() if f not in ("primary", "groupSet")}


def test_a_new_eni_takes_the_primarys_timeouts_and_has_the_tag_that_eks_sweeps_by(region):
    ec2 = region.ec2("blue")
    plain = create(ec2)
    timeouts = {"TcpEstablishedTimeout": 432_000, "UdpTimeout": 45}
    region.admin(
        "ModifyNetworkInterfaceAttribute",
        NetworkInterfaceId=region.primary,
        ConnectionTrackingSpecification=timeouts,
    )
    ec2.describe_enis(False)
    copied, nameless = create(ec2), create(region.ec2())
    assert "ConnectionTrackingConfiguration" not in region.enis()[plain.id]
    assert region.enis()[copied.id]["ConnectionTrackingConfiguration"] == timeouts
    assert tags_of(region, copied.id)[OWNER_TAG] == OWNER
    assert OWNER_TAG not in tags_of(region, nameless.id)


def test_the_most_additional_tags_still_fit_on_an_eni_of_a_named_pool(region):
    ec2 = region.ec2("blue", {f"key-{n}": "value" for n in range(46)})
    assert len(tags_of(region, create(ec2, pool="web").id)) == 50


def test_missing_tags_are_found_and_added(region):
    ec2 = region.ec2("blue", {"team": "web"})
    ec2.describe_enis(False)
    wanted = {
        INSTANCE_TAG: region.instance_id,
        CLUSTER_TAG: "blue",
        OWNER_TAG: OWNER,
        "team": "web",
    }
    assert ec2.missing_tags(region.primary) == wanted
    ec2.tag(region.primary)
    assert (ec2.missing_tags(region.primary), tags_of(region, region.primary)) == ({}, wanted)


def test_whose_each_kind_of_eni_is(new_region):
    region = new_region("p4d.24xlarge")
    ours = {"Description": f"aws-K8S-{region.instance_id}"}
    expected = {
        region.primary: Ownership.ADOPTED,
        region.attach_new(1, **ours): Ownership.CREATED,
        region.attach_new(2): Ownership.UNTAGGED,
        region.attach_new(3, tags={INSTANCE_TAG: region.instance_id}): Ownership.ADOPTED,
        region.attach_new(4, tags={NO_MANAGE_TAG: "false"}): Ownership.ADOPTED,
        region.attach_new(5, tags={NO_MANAGE_TAG: "true"}, **ours): Ownership.UNMANAGED,
        region.attach_new(6, InterfaceType="efa"): Ownership.UNTAGGED,
        region.attach_new(7, InterfaceType="trunk"): Ownership.UNMANAGED,
        region.attach_new(8, card=1): Ownership.UNMANAGED,
    }
    ec2 = region.ec2()
    assert {eni.id: eni.ownership for eni in ec2.describe_enis(True)} == expected

    # The device index of an ENI on another card is free, but only if the call names the card.
    new = {"NetworkInterfaceId": create(ec2).id, "InstanceId": region.instance_id, "DeviceIndex": 8}
    assert (
        error_of(lambda: region.client.call("AttachNetworkInterface", **new)).code == DEVICE_IN_USE
    )
    assert ec2.attach(new["NetworkInterfaceId"], Place(0, 8)).place == Place(0, 8)


@pytest.mark.parametrize("unnamed", [False, True])
def test_the_primary_eni_is_known_by_its_mac(region, unnamed):
    region.cloud.fault("shift-primary", instance=region.instance_id, unnamed=unnamed)
    region.cloud.fault("hide-subnet")
    [eni] = region.ec2().describe_enis(False)
    assert (eni.id, eni.device, eni.is_primary, eni.is_managed) == (region.primary, 1, True, True)
    assert [eni.is_primary for eni in Metadata(region.metadata_url).enis()] == [True]
