"""Other software's links, addresses, routes and rules cost the daemon next to nothing."""

import asyncio
import errno
import select
from contextlib import closing

import pytest
from pyroute2.netlink import rtnl

from ipamd import metrics
from ipamd.datapath.netlink import kernel
from ipamd.datapath.netlink.monitor import Monitor, Watched
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.routing import declared, reader
from ipamd.errors import KernelError
from tests.agent.node import INSTANCE, SUBNET, eni, sh, until

ENIS = eni(0, 1), eni(1, 20)
OTHER = "ip link add other up type veth peer name other2; ip link set other2 up"
FOREIGN = [
    "link add x{n} up type veth peer name y{n}",
    "address add 172.20.{high}.{low}/32 dev other",
    "route add 100.64.{high}.{low}/32 dev other table 200",
    "route add 100.65.{high}.{low}/32 dev other",
    "route add 100.66.{high}.{low}/32 dev ens0 table 201",
    "route add 100.67.{high}.{low}/32 dev ens0",
    "route add 2001:db8:9::{n}/128 dev other",
    "rule add priority 900 from 192.0.{high}.{low} lookup 200",
    "neighbour add 172.21.{high}.{low} lladdr 02:00:00:00:01:01 dev other",
]


def batch(node, template, count):
    lines = (template.format(n=n, high=n >> 8, low=n & 255) for n in range(count))
    (node.folder / "batch").write_text("\n".join(lines))
    return f"ip -batch {node.folder}/batch"


def comparisons():
    return metrics.REGISTRY.get_sample_value("awscni_reconcile_count_total", {"fn": "kernel"})


@pytest.mark.parametrize("template", FOREIGN)
def test_the_kernel_drops_notifications_of_other_software(node, template):
    sh(f"{OTHER}; sysctl -w net.ipv4.ip_forward=1 net.ipv4.conf.default.rp_filter=0")
    sh("sysctl -w net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.other.disable_ipv6=0")
    with closing(Netlink()) as host:
        tables = {host.ifindex("ens0"): kernel.MAIN_TABLE}
    monitor = Monitor(1, (4, 6))
    ours = [INSTANCE.mac], tables, ["eni"], "routed-eni/", [SUBNET.cidr], declared.PRIORITIES, None
    monitor.watch(Watched(*ours))
    monitor.read()
    sh(batch(node, template, 20))
    assert not select.select([monitor], [], [], 0)[0]
    sh("ip route add 10.0.0.99 dev other")
    assert set(map(str, monitor.read().rerouted)) == {"10.0.0.99"}


async def test_beside_all_of_that_it_reads_little_and_still_repairs(node):
    node.plug_in(ENIS[1])
    sh(OTHER)
    for template in FOREIGN:
        sh(batch(node, template, 50 if template.startswith("link") else 2000))
    await node.start(*ENIS)
    near, far = await node.pod("near").add(), await node.pod("far").add()
    declared_node = declared.Node(node.agent.settings, INSTANCE, ENIS, node.agent.wiring.all())
    found = reader.read_node(declared_node, (4, 6))
    assert (len(found.links), len(found.rules) < 20, len(found.addresses) < 10) == (4, True, True)
    assert len(found.routes) < 400
    sh(f"ip route delete {far.address}; ip route flush table 2")
    await until(lambda: "default" in sh("ip route show table 2") and near.reaches(far))
    assert (await far.check()).status == 0


async def test_repair_goes_on_if_the_kernel_refuses_the_socket_filter(node, caplog):
    sh("sysctl -w net.core.optmem_max=512")  # each namespace has its own since Linux 6.8
    await node.start(ENIS[0])
    node.ec2_reports(*ENIS)
    node.plug_in(ENIS[1])
    await until(lambda: len(node.agent.state.ready_enis()) == 2)
    assert "net.core.optmem_max" in caplog.text


async def test_many_networks_in_the_main_table_get_no_rule_each(node):
    node.plug_in(ENIS[1])
    await node.start(*ENIS)
    sh(f"{OTHER}; ip address add 172.17.0.1/16 dev other")
    await until(lambda: "to 172.17.0.0/16" in sh("ip rule"))
    sh(batch(node, "route add 101.{high}.{low}.0/24 dev other", 2000))
    await until(lambda: "1020:" not in sh("ip rule"), 20)


async def test_adds_and_dels_during_a_comparison_are_taken_for_no_damage(node, caplog):
    node.plug_in(ENIS[1])
    await node.start(*ENIS)
    before, pods = comparisons(), []
    while comparisons() < before + 10:
        sh("ip rule add priority 1024 iif lo to 192.0.2.1 table 9; ip rule delete iif lo")
        for _ in range(10):
            pods.append(await node.pod("web").add())  # the older sandbox's veth is renamed
            await asyncio.sleep(0.002)
            if len(pods) > 3:
                await pods.pop(0).call("DEL")
    assert [(await pod.check()).status for pod in pods] == [0] * 3
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


def test_a_dump_that_ends_in_an_error_is_not_taken_for_a_whole_one(node):
    with closing(Netlink()) as netlink:
        netlink.ask_for_filtered_dumps()
        with pytest.raises(KernelError, match="table does not exist") as raised:
            netlink.dump(rtnl.RTM_GETROUTE, b"\2" + bytes(11) + kernel.route_selector(77, 0))
    assert raised.value.errno == errno.ENOENT
