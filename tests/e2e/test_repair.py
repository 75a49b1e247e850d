"""What others do to the host, and the daemon undoing it."""

from scripts.benchmarks.nodes import daemon_stat
from tests.nodes import eventually

STATE = """ip rule; ip -4 route show table all; ip -o -4 address
grep -H . /proc/sys/net/ipv4/conf/*/forwarding"""


def state(node):
    return sorted(node.sh(STATE).splitlines())


def faults_of_programs_run_by(node):
    return int(daemon_stat(node.lab, node)[8])


def test_damage_to_routing_is_repaired_and_counted(launch):
    node = launch(WARM_ENI_TARGET=0)
    near, far = node.on_both_enis()
    node.settle()
    link = node.link_of(node.enis()[1])
    veth = node.ip(f"route get {far}")[0]["dev"]
    healthy = state(node)
    assert node.metric("ipamd_repairs_total") == 0
    for damage in (
        "while ip rule delete priority 512; do :; done; ip rule delete priority 1536",
        "ip route flush table 2",
        f"ip route delete {far}",
        f"ip link set {link} down",
        f"ip link set {link} down; ip link set {link} up",
        f"ip address flush dev {link} scope global",
        f"ip link set {veth} down; ip link set {veth} up",
        f"ip route add default via 10.0.0.1 dev {link} onlink metric 1; "
        f"ip route add 10.1.0.0/16 via 10.0.0.1 dev {link} onlink",
        f"ip rule add priority 1536 from {near} lookup 2",
        f"ip nexthop add id 5 via 10.0.0.1 dev {link} onlink; ip route add 10.1.0.0/16 nhid 5",
        f"ip route add 10.1.0.0/16 nexthop dev ens5 nexthop via 10.0.0.1 dev {link} onlink",
        "sysctl -w net.ipv4.ip_forward=0",
        *(f"sysctl -w net.ipv4.conf.{name}.forwarding=0" for name in (link, veth, "default")),
    ):
        before = node.metric("ipamd_repairs_total")
        node.sh(damage)
        eventually(lambda: state(node) == healthy, 10)
        assert node.metric("ipamd_repairs_total") > before, damage
        assert node.reachable("far", far), damage
        assert node.reachable("near", near), damage


def test_traffic_returns_after_damage_that_takes_the_hosts_own_routing_too(launch):
    node = launch()
    near, far = node.on_both_enis()
    veth = node.ip(f"route get {far}")[0]["dev"]
    for damage in (
        "ip rule flush",
        f"ip link delete {veth}",
        "ip route flush table main",
        "ip link set ens5 down",
    ):
        node.sh(damage)
        eventually(lambda: node.reachable("far", far, 0.3) and node.reachable("near", near, 0.3))
        assert node.seen_by_internet("far") == node.address


def test_what_is_not_ours_is_left_alone(launch):
    node = launch()
    _, far = node.on_both_enis()
    node.settle(enis=3)
    node.sh(
        "ip rule add priority 512 to 192.0.2.9 lookup main; "
        "ip rule add priority 100 from 10.0.0.9 lookup 77; "
        "ip rule add priority 1536 from 10.0.0.9 iif lo lookup 77; "
        "ip link add enigma type veth peer name other; ip link set enigma up; "
        "ip route add 192.0.2.10 dev enigma; "
        "iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE"
    )
    expected = state(node)
    node.sh(f"ip route delete {far}")
    eventually(lambda: state(node) == expected)
    node.restart()
    assert state(node) == expected
    assert "MASQUERADE" in node.sh("iptables -t nat -S POSTROUTING")


def test_a_firewall_reload_is_repaired_and_a_sound_table_is_never_rewritten(launch):
    sound, legacy, flushed_legacy = launch(), launch(start=False), launch(start=False)
    for node in (legacy, flushed_legacy):
        node.sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
        node.start(AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS="10.1.0.0/16")
    flushed = launch()
    flushed.on_both_enis()

    def reload_and_wait():
        flushed.sh("for t in nat mangle filter; do iptables -t $t -F; iptables -t $t -X; done")
        assert flushed.seen_by_internet("far", 0.3) is None
        eventually(lambda: flushed.seen_by_internet("far", 0.3) == flushed.address, 45)

    reload_and_wait()  # by then the others, which started earlier, have checked their tables
    assert flushed_legacy.metric("ipamd_repairs_total") == 0
    flushed_legacy.sh("iptables-legacy -t nat -F")
    faults = faults_of_programs_run_by(sound)
    reload_and_wait()
    eventually(lambda: flushed.metric("ipamd_repairs_total", kind="iptables") >= 2)
    eventually(lambda: flushed_legacy.metric("ipamd_repairs_total", kind="iptables"), 25)
    assert legacy.metric("ipamd_repairs_total") == sound.metric("ipamd_repairs_total") == 0
    assert faults_of_programs_run_by(sound) == faults  # nothing had changed, so it ran none


def test_a_chain_that_iptables_cannot_list_gets_our_rules_only_once(launch):
    node = launch(start=False)
    node.sh("iptables -P FORWARD DROP; nft add rule ip filter FORWARD 'ct mark { 7, 9 } drop'")
    assert node.run("iptables", "-S", "FORWARD").returncode
    node.start()
    node.restart()
    assert node.sh("nft list chain ip filter FORWARD").count('"eni*"') == 2
    assert node.reachable("web", node.add("web")["web"])
