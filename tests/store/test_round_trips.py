"""Whatever an ADD accepts can be read back from every place in which it is stored."""

import json
import tempfile
from contextlib import closing
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from cni import spec, spool
from ipamd.datapath.pods import naming
from ipamd.model import Allocation, Pod, Sandbox, is_egress
from ipamd.store import checkpoint
from ipamd.store.database import Database

names = st.binary(max_size=40) | st.text(max_size=253).map(str.encode) | st.just(b"\x1b" * 253)
identifiers = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,159}", fullmatch=True)
ipv4 = st.ip_addresses(v=4).filter(lambda address: not is_egress(address))
ipv6 = st.ip_addresses(network="2000::/3")
egress4, egress6 = st.just(ip_address("169.254.172.9")), st.just(ip_address("fd00::ac:9"))


@st.composite
def allocations(draw):
    """From a call, as the daemon makes one."""
    environment = {
        b"CNI_COMMAND": b"ADD",
        b"CNI_CONTAINERID": draw(identifiers | st.just("c" * 160)).encode(),
        b"CNI_IFNAME": draw(st.from_regex(rb"[!-$&-.0-9;-~]{1,15}", fullmatch=True)),
        b"CNI_NETNS": b"/" + draw(names),
        b"CNI_ARGS": b"K8S_POD_NAMESPACE=%b;K8S_POD_NAME=%b;K8S_POD_UID=%b"
        % (draw(names), draw(names), draw(names)),
    }
    stdin = json.dumps({"cniVersion": "1.0.0", "name": draw(identifiers)}).encode()
    try:
        call = spec.parse(environment, stdin)
    except spec.CniError:
        assume(False)
    address, second = draw(
        st.tuples(ipv4, st.none() | ipv6 | egress6) | st.tuples(ipv6, st.none() | egress4)
    )
    return Allocation(
        Sandbox(call.container_id, call.ifname),
        address,
        "eni0123456789a",
        Pod(call.pod_namespace, call.pod_name) if call.pod_name else None,
        call.network,
        call.netns,
        netns_cookie=draw(st.integers(0, 2**62)),
        mtu=draw(st.integers(576, 9001)),
        allocated_ns=draw(st.integers(0, 2**62)),
        second=second,
        sticky_seconds=draw(st.floats(0, 86400)),
        pool=draw(st.sampled_from(["", "123", "web.us-east-1a"])),
        datapath=draw(st.sampled_from(["veth", "ipvlan"])),
        pod_uid=call.pod_uid,
    )


@given(allocations())
def test_the_database(allocation):
    with tempfile.TemporaryDirectory() as folder:
        cooling, kept = {allocation.address: 1.5}, {allocation.address: allocation.pod}
        with closing(Database(Path(folder))) as database:
            database.rewrite([], cooling, kept)
            database.put(allocation)
        with closing(Database(Path(folder))) as database:
            stored = database.stored
    assert (stored.allocations, stored.cooling) == ([allocation], cooling)
    assert stored.kept == (kept if allocation.pod else {})


@given(allocations())
@example(Allocation(Sandbox("c", "eth0"), ip_address("10.0.0.9"), "", Pod("bar", "café")))
def test_the_checkpoint(allocation):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(Path(folder), [checkpoint.encode(allocation)])
        [read] = checkpoint.peek(Path(folder))
    for field in ("sandbox", "pod", "network", "allocated_ns", "vpc_addresses"):
        assert getattr(read, field) == getattr(allocation, field)


@given(allocations())
def test_the_alias(allocation):
    alias = naming.alias(allocation)
    assert len(alias.encode()) <= 254  # the kernel's limit
    read = naming.from_alias(alias.rstrip("\0"), allocation.veth)
    wanted = Allocation(allocation.sandbox, allocation.address, allocation.veth, allocation.pod)
    wanted = replace(wanted, second=allocation.second, datapath=allocation.datapath)
    names_fit = len(str(allocation.pod).encode()) * 3 + len(allocation.sandbox.container_id) < 150
    assert read == wanted or (not names_fit and read == replace(wanted, pod=None))


@given(allocations())
def test_the_spool(allocation):
    sandbox = allocation.sandbox.container_id, allocation.sandbox.ifname
    with tempfile.TemporaryDirectory() as folder:
        spool.put(*sandbox, folder)
        assert spool.holds(*sandbox, folder)
        assert spool.pending(folder) == [sandbox]


@pytest.mark.parametrize(
    "rest",
    [
        "3f2a an-interface-name-too-long 10.0.1.17",
        "3f\x1b2a eth0 10.0.1.17",
        "3f2a eth0 2001:db8::1,2001:db8::2",
        "3f2a eth0 169.254.172.9",
        "3f2a eth0 fe80::1%eth0",
    ],
)
def test_an_alias_that_we_could_not_have_written_is_not_ours(rest):
    assert naming.from_alias(f"routed-eni/1 {rest}", "v") is None


def test_a_name_in_an_alias_stays_text():
    found = naming.from_alias("routed-eni/1 3f2a eth0 10.0.1.17 a%0A/b%1B", "v")
    assert found.pod == Pod(r"a\n", r"b\x1b")
