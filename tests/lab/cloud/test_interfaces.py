"""ENIs are created, attached, found, tagged and deleted by EC2's rules."""

import pytest


def tagged(**tags):
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    return [{"ResourceType": "network-interface", "Tags": listed}]


def test_an_instance_takes_only_as_many_enis_as_its_type_allows(site, refused):
    site.attach(site.create(), 1)
    site.attach(site.create(), 2)
    with refused("AttachmentLimitExceeded"):
        site.attach(site.create(), 3)
    assert sorted(port.device for port in site.ports.values()) == [0, 1, 2]


def test_a_device_index_and_an_eni_are_each_attached_once(site, refused):
    eni = site.create()
    site.attach(eni, 1)
    with refused("InvalidParameterValue"):
        site.attach(site.create(), 1)
    with refused("InvalidNetworkInterface.InUse"):
        site.attach(eni, 2)


def test_each_network_card_has_its_own_device_indexes(new_site, refused):
    site = new_site("p4d.24xlarge")
    site.attach(site.create(), 1)
    second = site.create()
    site.attach(second, 1, NetworkCardIndex=3)
    assert site.about(second, "network-card") == "3"
    with refused("InvalidParameterValue"):
        site.attach(site.create(), 1, NetworkCardIndex=4)


def test_an_eni_with_too_many_addresses_or_in_another_zone_cannot_be_attached(site, refused):
    with refused("PrivateIpAddressLimitExceeded"):
        site.attach(site.create(SecondaryPrivateIpAddressCount=4))
    params = {"VpcId": site.vpc, "CidrBlock": "10.0.9.0/24", "AvailabilityZone": "us-east-1b"}
    elsewhere = site.cloud.admin("CreateSubnet", params)["Subnet"]["SubnetId"]
    with refused("InvalidParameterCombination"):
        site.attach(site.create(SubnetId=elsewhere))


def test_an_eni_is_deleted_only_once_detached_and_then_frees_its_addresses(site, refused):
    eni = site.create(SecondaryPrivateIpAddressCount=3)
    attachment = site.attach(eni)
    with refused("InvalidParameterValue"):
        site.ec2.delete_network_interface(NetworkInterfaceId=eni)
    site.ec2.detach_network_interface(AttachmentId=attachment)
    assert set(site.ports) == {site.eni}
    with refused("InvalidAttachmentID.NotFound"):
        site.ec2.detach_network_interface(AttachmentId=attachment)
    site.ec2.delete_network_interface(NetworkInterfaceId=eni)
    assert site.free() == 250
    with refused("InvalidNetworkInterfaceID.NotFound"):
        site.ec2.describe_network_interfaces(NetworkInterfaceIds=[eni])


def test_the_primary_eni_cannot_be_detached(site, refused):
    attachment = site.truth(site.eni)["Attachment"]["AttachmentId"]
    with refused("OperationNotPermitted"):
        site.ec2.detach_network_interface(AttachmentId=attachment, Force=True)


def test_a_client_token_gives_the_same_eni_and_only_for_the_same_parameters(site, refused):
    assert site.create(ClientToken="once") == site.create(ClientToken="once")
    assert len(site.find()) == 2
    with refused("IdempotentParameterMismatch"):
        site.create(ClientToken="once", Description="different")


def test_an_eni_without_groups_gets_the_default_group_and_not_the_nodes(site, refused):
    assert [group["GroupName"] for group in site.truth(site.create())["Groups"]] == ["default"]
    with refused("InvalidGroup.NotFound"):
        site.create(Groups=["sg-0123"])
    with refused("DependencyViolation"):
        site.ec2.delete_security_group(GroupId=site.primary.security_groups[0])


def test_attributes_change_one_at_a_time_and_reach_the_port(site, refused):
    eni = site.create()
    site.attach(eni)
    changes = {"SourceDestCheck": {"Value": False}, "Groups": list(site.primary.security_groups)}
    with refused("InvalidParameterCombination"):
        site.ec2.modify_network_interface_attribute(NetworkInterfaceId=eni, **changes)
    for name, value in changes.items():
        site.ec2.modify_network_interface_attribute(NetworkInterfaceId=eni, **{name: value})
    assert not site.ports[eni].source_dest_check
    assert site.ports[eni].security_groups == site.primary.security_groups


def test_describe_pages_without_gaps_while_enis_are_deleted(site):
    enis = {site.create() for _ in range(12)}
    pages = []
    paginator = site.ec2.get_paginator("describe_network_interfaces")
    spare = [{"Name": "status", "Values": ["available"]}]
    for page in paginator.paginate(Filters=spare, PaginationConfig={"PageSize": 5}):
        pages.append([eni["NetworkInterfaceId"] for eni in page["NetworkInterfaces"]])
        site.ec2.delete_network_interface(NetworkInterfaceId=pages[-1][-1])
    assert [len(page) for page in pages] == [5, 5, 2]
    assert {eni for page in pages for eni in page} == enis


def test_describe_filters(site):
    ours = site.create(
        Description="aws-K8S-<i>&",
        SecondaryPrivateIpAddressCount=1,
        TagSpecifications=tagged(cluster="blue", empty=""),
    )
    params = {"SubnetId": site.subnet, "InterfaceType": "trunk", "Description": "a*"}
    trunk = site.cloud.admin("CreateNetworkInterface", params)["NetworkInterface"]
    trunk = trunk["NetworkInterfaceId"]
    for filters, expected in [
        ({"attachment.instance-id": [site.instance]}, {site.eni}),
        ({"status": ["available"]}, {ours, trunk}),
        ({"vpc-id": [site.vpc], "subnet-id": [site.subnet]}, {site.eni, ours, trunk}),
        ({"description": ["aws-K8S-*"]}, {ours}),
        ({"description": ["aws-K8S-<?>&"]}, {ours}),
        ({"description": ["aws-K8S"]}, set()),
        ({"description": [r"a\*"]}, {trunk}),
        ({"network-interface-id": [ours, "eni-0123"]}, {ours}),
        ({"interface-type": ["trunk", "efa"]}, {trunk}),
        ({"addresses.private-ip-address": site.secondaries(ours)}, {ours}),
        ({"tag:cluster": ["b*"]}, {ours}),
        ({"tag:cluster": ["blue"], "status": ["in-use"]}, set()),
        ({"tag-key": ["empty"]}, {ours}),
    ]:
        assert site.find(filters) == expected, filters


@pytest.mark.parametrize(
    ("params", "code"),
    [
        ({"Filters": [{"Name": "instance-id", "Values": ["i-1"]}]}, "InvalidParameterValue"),
        ({"MaxResults": 1001}, "InvalidParameterValue"),
        ({"MaxResults": 5, "NetworkInterfaceIds": ["eni-1"]}, "InvalidParameterCombination"),
        ({"NextToken": "made up"}, "InvalidPaginationToken"),
    ],
)
def test_a_wrong_describe_is_refused(site, refused, params, code):
    with refused(code):
        site.ec2.describe_network_interfaces(**params)


def test_tags_are_added_and_deleted_on_enis_and_on_motos_resources_alike(site, refused):
    both = [site.eni, site.subnet]
    site.ec2.create_tags(Resources=both, Tags=tagged(a="1", b="2", c="3")[0]["Tags"])
    site.ec2.delete_tags(Resources=both, Tags=[{"Key": "a"}, {"Key": "b", "Value": "other"}])
    left = tagged(b="2", c="3")[0]["Tags"]
    assert site.truth(site.eni)["TagSet"] == left
    assert site.ec2.describe_subnets(SubnetIds=[site.subnet])["Subnets"][0]["Tags"] == left
    with refused("InvalidParameterValue"):
        site.ec2.create_tags(Resources=[site.eni], Tags=[{"Key": "aws:mine", "Value": ""}])
    with refused("TagLimitExceeded"):
        site.create(TagSpecifications=tagged(**{f"key{n}": "" for n in range(51)}))


def test_describe_instances_shows_the_labs_enis(site):
    eni = site.create()
    site.attach(eni)
    instance = site.ec2.describe_instances()["Reservations"][0]["Instances"][0]
    assert instance["PrivateIpAddress"] == str(site.primary.primary_address)
    assert [each["NetworkInterfaceId"] for each in instance["NetworkInterfaces"]] == [site.eni, eni]
