"""Addresses and prefixes are given out as strictly as EC2 gives them."""

from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network, IPv6Network
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipamd.lab.cloud.addresses import AddressSpace
from ipamd.lab.cloud.model import ApiError


def test_addresses_are_distinct_scattered_and_never_reserved(site):
    with ThreadPoolExecutor(8) as threads:
        enis = list(threads.map(lambda _: site.create(SecondaryPrivateIpAddressCount=10), range(8)))
    held = [each["PrivateIpAddress"] for e in enis for each in site.truth(e)["PrivateIpAddresses"]]
    hosts = {int(address.removeprefix("10.0.0.")) for address in held}
    assert len(hosts) == 88
    assert hosts <= set(range(4, 255))
    assert len({host // 16 for host in hosts}) > 12
    assert site.free() == 251 - 89


def test_the_seed_decides_which_addresses_are_chosen(new_site):
    assert new_site(seed=1).assign(3) == new_site(seed=1).assign(3) != new_site(seed=2).assign(3)


def test_a_small_subnet_gives_all_that_is_asked_or_nothing(new_site, refused):
    site = new_site("m5.4xlarge", subnet_size=28)
    with refused("InsufficientFreeAddressesInSubnet", 400):
        site.assign(20)
    with refused("InsufficientFreeAddressesInSubnet"):
        site.create(SecondaryPrivateIpAddressCount=10)
    assert len(site.assign(10)) == 10
    assert site.free() == 0


def test_addresses_and_prefixes_share_the_slots_of_the_instance_type(site, refused):
    with refused("PrivateIpAddressLimitExceeded"):
        site.assign(14)
    site.assign(2)
    site.assign(Ipv4PrefixCount=1)
    with refused("PrivateIpAddressLimitExceeded"):
        site.assign(1)


def test_an_assign_lists_only_what_it_added_and_the_network_knows_first(site):
    first, second = site.assign(2), site.assign(1)
    assert (len(first), len(second)) == (2, 1)
    assert site.secondaries() == first + second
    assert site.ports[site.eni].blocks == set(map(IPv4Network, first + second))
    site.ec2.unassign_private_ip_addresses(NetworkInterfaceId=site.eni, PrivateIpAddresses=first)
    assert site.ports[site.eni].blocks == set(map(IPv4Network, second))


def test_prefixes_are_aligned_and_wholly_free(site, refused):
    spoilt = {0, 15, site.primary.primary_address.packed[3] // 16}
    whole = {f"10.0.0.{16 * n}/28" for n in range(16) if n not in spoilt}
    with refused("InvalidParameterValue"):
        site.create(Ipv4PrefixCount=len(whole) + 1)
    eni = site.create(Ipv4PrefixCount=len(whole))
    assert {each["Ipv4Prefix"] for each in site.truth(eni)["Ipv4Prefixes"]} == whole
    assert site.free() == 251 - 2 - 16 * len(whole)


def test_a_prefix_that_was_given_back_can_be_asked_for_by_name(site, refused):
    prefixes = site.assign(Ipv4PrefixCount=1)
    other = site.create()
    with refused("InvalidParameterValue"):
        site.assign(eni=other, Ipv4Prefixes=prefixes)
    with refused("InvalidParameterValue"):
        site.assign(PrivateIpAddresses=[str(IPv4Network(prefixes[0])[5])], AllowReassignment=True)
    site.ec2.unassign_private_ip_addresses(NetworkInterfaceId=site.eni, Ipv4Prefixes=prefixes)
    assert site.assign(eni=other, Ipv4Prefixes=prefixes) == prefixes


def test_prefixes_need_nitro_or_bare_metal(new_site, refused):
    assert new_site("m5.metal").assign(Ipv4PrefixCount=1)
    xen = new_site("m4.large")
    with refused("UnsupportedOperation"):
        xen.assign(Ipv4PrefixCount=1)
    with refused("UnsupportedOperation"):
        xen.attach(xen.create(Ipv4PrefixCount=1))


def test_an_address_held_elsewhere_moves_only_with_allow_reassignment(site, refused):
    other = site.create(SecondaryPrivateIpAddressCount=1)
    wanted = site.secondaries(other)
    with refused("InvalidParameterValue"):
        site.assign(PrivateIpAddresses=wanted)
    with refused("InvalidIPAddress.InUse"):
        site.create(PrivateIpAddress=wanted[0])
    primary = site.truth(other)["PrivateIpAddress"]
    with refused("InvalidParameterValue"):
        site.assign(PrivateIpAddresses=[*wanted, primary], AllowReassignment=True)
    assert site.secondaries(other) == wanted
    free = site.free()
    assert site.assign(PrivateIpAddresses=wanted, AllowReassignment=True) == wanted
    assert (site.secondaries(other), site.free()) == ([], free)


def test_an_eni_can_be_created_with_named_addresses(site):
    listed = [{"PrivateIpAddress": "10.0.0.4"}, {"PrivateIpAddress": "10.0.0.5", "Primary": True}]
    eni = site.create(PrivateIpAddresses=listed)
    assert site.truth(eni)["PrivateIpAddress"] == "10.0.0.5"
    assert site.secondaries(eni) == ["10.0.0.4"]


def test_unassigning_what_the_eni_lacks_changes_nothing(site, refused):
    held = site.assign(2)
    for stranger in ("10.0.0.1", str(site.primary.primary_address)):
        with refused("InvalidParameterValue"):
            site.ec2.unassign_private_ip_addresses(
                NetworkInterfaceId=site.eni, PrivateIpAddresses=[*held, stranger]
            )
    assert site.secondaries() == held


@pytest.mark.parametrize(
    ("params", "code"),
    [
        ({}, "MissingParameter"),
        ({"count": 0}, "InvalidParameterValue"),
        ({"count": 1, "Ipv4PrefixCount": 1}, "InvalidParameterCombination"),
        ({"PrivateIpAddresses": ["10.0.0.3"]}, "InvalidParameterValue"),
        ({"PrivateIpAddresses": ["10.0.0.255"]}, "InvalidParameterValue"),
        ({"PrivateIpAddresses": ["10.0.1.9"]}, "InvalidParameterValue"),
        ({"PrivateIpAddresses": ["10.0.0.9/32"]}, "InvalidParameterValue"),
        ({"Ipv4Prefixes": ["10.0.0.40/28"]}, "InvalidParameterValue"),
        ({"Ipv4Prefixes": ["10.0.0.32/27"]}, "InvalidParameterValue"),
        ({"count": 1, "eni": "eni-0123"}, "InvalidNetworkInterfaceID.NotFound"),
    ],
)
def test_a_wrong_assign_is_refused(site, refused, params, code):
    with refused(code):
        site.assign(**params)


def test_ipv6_prefixes_are_distinct_80s_of_the_subnet(site, refused):
    target = {"NetworkInterfaceId": site.eni}
    prefixes = site.ec2.assign_ipv6_addresses(**target, Ipv6PrefixCount=2)["AssignedIpv6Prefixes"]
    blocks = set(map(IPv6Network, prefixes))
    subnet = IPv6Network(site.about(site.eni, "subnet-ipv6-cidr-blocks"))
    assert [(block.prefixlen, block.subnet_of(subnet)) for block in blocks] == [(80, True)] * 2
    assert site.ports[site.eni].ipv6_blocks == blocks | site.primary.ipv6_blocks
    with refused("PrivateIpAddressLimitExceeded"):
        site.ec2.assign_ipv6_addresses(**target, Ipv6AddressCount=2)
    with refused("InvalidParameterValue"):
        site.create(Ipv6Prefixes=[{"Ipv6Prefix": prefixes[0]}])
    site.ec2.unassign_ipv6_addresses(**target, Ipv6Prefixes=prefixes)
    assert site.ports[site.eni].ipv6_blocks == site.primary.ipv6_blocks


def test_a_subnet_made_later_has_its_own_addresses(site, refused):
    made = site.cloud.admin("CreateSubnet", {"VpcId": site.vpc, "CidrBlock": "10.0.64.0/27"})
    subnet = made["Subnet"]["SubnetId"]
    eni = site.create(SubnetId=subnet, SecondaryPrivateIpAddressCount=2)
    site.attach(eni)
    assert site.ports[eni].primary_address in site.ports[eni].subnet == IPv4Network("10.0.64.0/27")
    assert (site.free(subnet), site.free()) == (24, 250)
    with refused("DependencyViolation"):
        site.ec2.delete_subnet(SubnetId=subnet)


STEPS = st.tuples(st.sampled_from(["addresses", "prefixes", "release"]), st.integers(1, 12))


@given(st.integers(24, 28), st.integers(0, 999), st.lists(STEPS, max_size=25))
def test_the_allocator_refuses_only_what_is_not_there_and_gives_nothing_twice(length, seed, steps):
    cidr = IPv4Network(f"10.0.3.0/{length}")
    space = AddressSpace(cidr, Random(seed))
    free, held = set(list(cidr)[4:-1]), []
    for step, count in steps:
        if step == "release":
            for block in held[:count]:
                space.release(block)
                free |= set(block)
            del held[:count]
            continue
        size = 32 if step == "addresses" else 28
        choose = space.choose_addresses if size == 32 else space.choose_prefixes
        possible = {block for block in cidr.subnets(new_prefix=size) if set(block) <= free}
        if count > len(possible):
            with pytest.raises(ApiError, match="Insufficient"):
                choose(count)
            continue
        chosen = choose(count)
        assert len(set(chosen) & possible) == len(chosen) == count
        for block in chosen:
            space.take(block)
            free -= set(block)
        held += chosen
        assert space.free == len(free)


def test_reservations_keep_their_addresses_from_being_chosen(new_site, refused):
    site = new_site("m5.4xlarge")
    blocks = [IPv4Network(f"10.0.0.{start}/28") for start in (16, 32, 48)]
    prefix, explicit = [b for b in blocks if site.primary.primary_address not in b][:2]
    before = site.free()
    for block, kind in ((prefix, "prefix"), (explicit, "explicit")):
        made = site.ec2.create_subnet_cidr_reservation(
            SubnetId=site.subnet, Cidr=str(block), ReservationType=kind
        )
    assert site.free() == before - 32
    site.cloud.fault("count-reserved")
    assert site.free() == before
    assert site.assign(Ipv4PrefixCount=1) == [str(prefix)]
    site.cloud.fault("subnet-full")
    with refused("InsufficientFreeAddressesInSubnet"):
        site.assign(1)
    with refused("InsufficientCidrBlocks"):
        site.assign(Ipv4PrefixCount=1)
    assert site.assign(PrivateIpAddresses=[str(explicit[1])]) == [str(explicit[1])]
    reservation = made["SubnetCidrReservation"]["SubnetCidrReservationId"]
    site.ec2.delete_subnet_cidr_reservation(SubnetCidrReservationId=reservation)
    assert len(site.assign(15)) == 15
