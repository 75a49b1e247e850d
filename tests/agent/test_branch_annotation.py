"""The annotation that describes a pod's branch ENI, as written well and badly."""

import json
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipamd import config
from ipamd.agent.sandboxes import branch_annotation
from ipamd.datapath.pods import naming
from ipamd.errors import NoAddress
from ipamd.model import Allocation, Branch, Pod, Sandbox

ENTRY = {
    "eniId": "eni-0a1b",
    "ifAddress": "02:AF:7e:00:00:01",
    "privateIp": "10.0.1.37",
    "ipv6Addr": "2001:db8::25",
    "vlanId": 1,
    "subnetCidr": "10.0.0.0/20",
}
V4, V6 = ip_address("10.0.1.37"), ip_address("2001:db8::25")


def place(entry, **env):
    text = entry if isinstance(entry, str) else json.dumps([entry])
    settings = config.load({"ENABLE_POD_ENI": "true"} | env)
    return branch_annotation.placement(settings, Pod("shop", "db"), text)


def test_a_pod_gets_the_families_that_both_the_node_and_its_branch_have():
    found = place({key.upper(): value for key, value in ENTRY.items()})
    assert found.branch == Branch(1, "02:af:7e:00:00:01", ip_address("10.0.0.1"), True, "eni-0a1b")
    assert found.branch_addresses == (V4,)
    assert place(ENTRY, ENABLE_IPv6="true").branch_addresses == (V4, V6)
    assert place(ENTRY | {"ipv6Addr": ""}, ENABLE_IPv6="true").branch_addresses == (V4,)
    only6 = place(ENTRY, ENABLE_IPv6="true", ENABLE_IPv4="false")
    assert (only6.branch_addresses, only6.branch.gateway) == ((V6,), None)
    assert not place(ENTRY, POD_SECURITY_GROUP_ENFORCING_MODE="Standard").branch.strict


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{", "is not JSON"),
        ("[]", "not a list of one or more objects"),
        ("[" * 5000, "more than 4096 characters"),
        ({}, "has no vlanId"),
        (ENTRY | {"vlanId": 154}, "154 as its vlanId"),  # its table would be `main`
        (ENTRY | {"vlanId": True}, "true as its vlanId"),
        (ENTRY | {"ifAddress": "ff:ff:ff:ff:ff:ff"}, "ifAddress"),
        (ENTRY | {"privateIp": "10.9.0.5"}, "an address for an ENI in 10.0.0.0/20"),
        (ENTRY | {"privateIp": "10.0.0.1"}, "an address for an ENI"),
        (ENTRY | {"privateIp": "\x1b[2J"}, "not an IPv4 address"),
        (ENTRY | {"privateIp": "169.254.169.254", "subnetCidr": "169.254.0.0/16"}, "no ENI can"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_malformed_annotation_is_refused_by_name(entry, words):
    with pytest.raises(NoAddress) as refusal:
        place(entry)
    assert "vpc.amazonaws.com/pod-eni of shop/db" in refusal.value.cause
    assert words in refusal.value.cause
    assert refusal.value.cause.isprintable()


@given(
    st.dictionaries(
        st.sampled_from(list(ENTRY)),
        st.none() | st.integers(-1, 300) | st.text() | st.ip_addresses().map(str),
        max_size=2,
    )
)
def test_whatever_is_accepted_fits_an_alias(changes):
    try:
        found = place(ENTRY | changes, ENABLE_IPv6="true")
    except NoAddress:
        return
    first, second = (*found.branch_addresses, None)[:2]
    allocation = Allocation(
        Sandbox("c" * 64, "eth0"), first, "v", second=second, branch=found.branch
    )
    back = naming.from_alias(naming.alias(allocation).rstrip("\0"), "v")
    assert (back.addresses, back.branch.vlan) == (allocation.addresses, found.branch.vlan)
