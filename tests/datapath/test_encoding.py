from ipaddress import ip_address

from hypothesis import given
from hypothesis import strategies as st
from pyroute2.netlink import rtnl

from ipamd.datapath.netlink import requests
from ipamd.datapath.pods import naming
from ipamd.errors import printable
from ipamd.model import Allocation, Pod, Sandbox

U32 = st.integers(0, 2**32 - 1)
INDEX = st.integers(0, 2**31 - 1)
# Two of one family.
ADDRESSES = st.one_of(
    *(st.tuples(st.ip_addresses(v=v), st.none() | st.ip_addresses(v=v)) for v in (4, 6))
)
LONGEST = ip_address("10.200.200.200"), ip_address("2600:1f14:aaaa:bbbb:cccc:dddd:eeee:ffff")
MAC = st.binary(min_size=6, max_size=6)
NAME = st.from_regex(r"[a-z0-9]{1,15}", fullmatch=True)


def same(encode, *shape, **holes):
    return encode(*shape, **holes) == encode.__wrapped__(*shape, **holes)


@given(NAME, NAME, MAC, MAC, U32, U32, INDEX, ADDRESSES)
def test_a_filled_template_is_what_pyroute2_would_encode(
    name, peer, mac, peer_mac, one, other, index, addresses
):
    address, optional = addresses
    veth = {"name": name, "mac": mac, "peer_name": peer, "peer_mac": peer_mac}
    assert same(requests.add_veth, **veth, peer_netns=one, mtu=other)
    assert same(requests.set_link, None, index=index, alias=name, group=one)
    assert same(requests.add_ipvlan, name=name, parent=index, netns=one, mtu=other)
    assert same(requests.delete_link, index=index, nsid=one)
    assert same(requests.delete_address, 32, index=index, address=address)
    assert same(requests.add_address, 32, index=index, address=address)
    assert same(requests.add_neighbour, index=index, address=address, mac=mac)
    route = {"destination": address, "index": index, "gateway": optional}
    assert same(requests.route, rtnl.RTM_NEWROUTE, 0, 32, table=one, metric=other, **route)
    assert same(requests.find_route, destination=address)
    rule = {"source": optional, "destination": address}
    assert same(
        requests.rule, rtnl.RTM_DELRULE, address.version, 32, 32, priority=one, table=other, **rule
    )


@given(
    st.from_regex(r"[a-z0-9]{1,160}", fullmatch=True),
    NAME,
    st.text(),
    st.text(min_size=1),
    st.sampled_from([(LONGEST[0], None), (LONGEST[1], None), LONGEST, LONGEST[::-1]]),
    st.sampled_from(["veth", "ipvlan"]),
)
def test_an_alias_fits_and_gives_its_sandbox_back(
    container_id, ifname, namespace, name, addresses, datapath
):
    allocation = Allocation(
        Sandbox(container_id, ifname),
        addresses[0],
        "v",
        Pod(namespace, name),
        second=addresses[1],
        datapath=datapath,
    )
    alias = naming.alias(allocation)
    assert len(alias.encode()) < 255
    back = naming.from_alias(alias.rstrip("\0"), "v")
    assert (back.sandbox, back.addresses) == (allocation.sandbox, allocation.addresses)
    assert back.datapath == datapath
    assert back.pod in (Pod(printable(namespace), printable(name)), None)
