"""The two back ends for NAT: choosing one, repairing it, and changing between them and upstream."""

import contextlib
import fcntl
import json

import pytest

from ipamd.lab.client import INTERNET_ADDRESS
from tests.ctl.on_node import as_json, besides_daemon, doctor, kernel_state, named
from tests.e2e.test_takeover import MARKS, SNAT
from tests.nodes import eventually

BACKENDS = ("iptables", "nftables")
NFTABLES = {"IPAMD_NAT_BACKEND": "nftables"}
TABLE = "ip routed-eni-nat"
# Every iptables program is a link to one of these two.
PROGRAMS = "$(command -v xtables-nft-multi) $(command -v xtables-legacy-multi)"
NO_XTABLES = f"""
printf '#!/bin/sh\\necho $0 >>/run/iptables-ran\\n' >/run/broken
echo 'echo "Extension comment revision 0 not supported" >&2; exit 4' >>/run/broken
chmod +x /run/broken; for program in {PROGRAMS}; do mount --bind /run/broken $program; done"""
NO_PROGRAMS = f"for program in {PROGRAMS}; do mount --bind /dev/null $program; done"
# As amazon-vpc-cni-k8s starts: it empties its own chains, and appends the rules that are missing.
UPSTREAM_STARTS = """
iptables() {
    case "$*" in
    *" -N "*) command iptables -t nat -F $4 2>/dev/null || command iptables "$@" ;;
    *) table=$2; shift 3; command iptables -t $table -C "$@" 2>/dev/null ||
        command iptables -t $table -A "$@" ;;
    esac
}
echo theirs >/opt/cni/bin/aws-cni
"""


@contextlib.contextmanager
def open_connections(node, far):
    """Out with SNAT, and in by a NodePort, for a pod on a secondary ENI."""
    node.sh(f"""nft -f - <<END
        add table ip proxy; add chain ip proxy dnat1 {{ type nat hook prerouting priority -100; }}
        add rule ip proxy dnat1 tcp dport 30080 dnat to {far}:80
END""")
    with (
        node.connection("far", "internet") as outward,
        node.connection("peer", "far", via=(node.address, 30080), port=80) as inward,
    ):
        node.sh("nft delete table ip proxy")  # or its hook would keep NAT on for ours

        def exchange():
            outward(), inward()

        yield exchange


def seen_through_a_service(node):
    node.sh(f"iptables -t nat -I PREROUTING -d 172.20.0.9 -j DNAT --to {INTERNET_ADDRESS}")
    service = {"port": 80, "via": ("172.20.0.9", 80)}
    return node.lab.connect(f"{node.name}/far", "internet", INTERNET_ADDRESS, **service)


@pytest.mark.parametrize("host", [NO_XTABLES, NO_PROGRAMS], ids=["no modules", "no programs"])
def test_auto_takes_nftables_on_a_host_without_xtables(launch, host):
    node = launch(start=False, ENABLE_IPv6="true")
    node.sh(f"iptables -P FORWARD DROP; {host}")
    node.start()
    node.sh("rm -f /run/iptables-ran")
    _, far = node.on_both_enis()
    assert node.seen_by_internet("far") == node.address
    assert node.reachable("far", far)
    assert not node.path("/run/iptables-ran").exists()
    assert "xt " not in node.sh("nft list ruleset")
    assert doctor(node)["findings"] == []
    status, found = as_json(node, "trace", "far", "203.0.113.10")
    assert (status, found["source"]) == (0, str(node.address))
    node.stop()
    assert as_json(node, "uninstall", "--force")[0] == 0
    assert "eni" not in node.sh("nft list ruleset")


def test_a_back_end_that_the_host_lacks_gives_way_to_the_other(launch):
    node = launch(start=False, IPAMD_NAT_BACKEND="iptables")
    node.sh(NO_XTABLES)
    node.start()
    node.add("web")
    assert node.seen_by_internet("web") == node.address
    assert named(doctor(node)["findings"], "the node", "IPAMD_NAT_BACKEND", "Extension comment")


def test_what_others_do_to_our_nftables_table_is_mended_without_polling(launch):
    node = launch(**NFTABLES)
    node.on_both_enis()
    node.settle(enis=3)
    eventually(lambda: doctor(node)["findings"] == [])
    healthy = sorted(node.sh(f"nft list table {TABLE}").splitlines())
    assert node.metric("ipamd_repairs_total") == 0
    last = "nat-postrouting"
    rule = json.loads(node.sh(f"nft -j list chain {TABLE} {last}"))["nftables"][-1]["rule"]
    handle, comment = rule["handle"], rule["comment"]
    for damage in (
        f"""nft 'replace rule {TABLE} {last} handle {handle} accept comment "{comment}"'""",
        "nft flush ruleset",
        f"nft flush table {TABLE}",
        f"nft flush chain {TABLE} set-marks",
        f"nft insert rule {TABLE} outbound drop",
        f"nft 'add table {TABLE} {{ flags dormant; }}'",
        f"nft 'add chain {TABLE} mangle-prerouting {{ policy drop; }}'",
        f"nft 'add chain {TABLE} more {{ type filter hook forward priority 5; policy drop; }}'",
        "{ echo flush ruleset; nft list ruleset; } >/run/saved; nft -f /run/saved",
    ):
        before = node.metric("ipamd_repairs_total", kind="nftables")
        node.sh(damage)
        # Far less than the period at which iptables is read.
        eventually(lambda b=before: node.metric("ipamd_repairs_total", kind="nftables") > b, 5)
        eventually(lambda: sorted(node.sh(f"nft list table {TABLE}").splitlines()) == healthy, 5)
        assert node.seen_by_internet("far") == node.address, damage


def test_our_nftables_table_is_mended_while_the_xtables_lock_is_held(launch):
    node = launch(start=False, **NFTABLES)
    node.sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
    node.start()
    with node.path("/run/xtables.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(3):
            node.sh("nft flush ruleset")
            eventually(lambda: TABLE in node.sh("nft list tables"), 5)  # iptables waits for 10 s


def test_doctor_and_trace_find_a_flushed_nftables_table_and_fix_repairs_it(launch):
    node = launch(**NFTABLES)
    node.on_both_enis()
    node.settle(enis=3)
    node.stop()
    node.sh(f"nft flush chain {TABLE} snat-chain-0")
    assert as_json(node, "trace", "far", "203.0.113.10")[1]["verdict"] == "dropped"
    found = doctor(node, "--fix")
    assert named(found["fixed"], "the node", "routed-eni-nat", "reach nothing outside")
    assert besides_daemon(found) == []
    assert node.seen_by_internet("far") == node.address


@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_with_nftables_pod_traffic_passes_a_drop_policy_of_iptables(launch, iptables):
    node = launch(start=False)
    node.sh(f"{iptables} -P FORWARD DROP")
    for backend in ("nftables", "iptables", "nftables"):
        node.start(IPAMD_NAT_BACKEND=backend)
        if not node.veths():
            node.on_both_enis()
        assert node.seen_by_internet("far") == node.address
        rules = node.sh(f"{iptables} -S FORWARD").splitlines()
        assert (rules[0], [" eni+ " in rule for rule in rules[1:]]) == ("-P FORWARD DROP", [1, 1])
        assert doctor(node)["findings"] == []
        node.stop()


def test_with_nftables_a_drop_policy_that_comes_later_is_noticed(launch):
    node = launch(**NFTABLES)
    node.add("web")
    node.sh("iptables -P FORWARD DROP")
    eventually(lambda: node.seen_by_internet("web", 0.3) == node.address, 5)


@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_a_change_of_back_end_loses_no_packet_and_leaves_no_rule(launch, iptables):
    node = launch(start=False, ENABLE_V6_EGRESS="true")
    node.sh(f"{iptables} -t mangle -N KUBE-IPTABLES-HINT")
    node.start()
    _, far = node.on_both_enis()
    node.settle(enis=3)
    eventually(lambda: doctor(node)["findings"] == [])
    before = kernel_state(node)
    with open_connections(node, far) as exchange, node.datagrams_from("far") as count_lost:
        node.restart(**NFTABLES)
        exchange()
        saved = node.sh(f"{iptables}-save; {iptables.replace('ip', 'ip6')}-save")
        assert not any(word in saved for word in ("-A ", "AWS", "ROUTED")), saved
        node.restart()
        exchange()
        assert count_lost() == 0
    assert kernel_state(node) == before


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_going_back_to_upstream_and_forth_again_keeps_connections(launch, backend, marks):
    node = launch(IPAMD_NAT_BACKEND=backend)
    near, far = node.on_both_enis()
    # Unlike us, it spares the peered VPC. None of our rules may overrule that.
    upstream = f"NODE={node.address}{UPSTREAM_STARTS}{SNAT}{MARKS[marks]}"
    with open_connections(node, far) as exchange:
        exchange()
        node.stop()
        node.sh(upstream)
        exchange()
        assert (node.seen_by_peer("near"), node.seen_by_peer("far")) == (near, far)
        assert as_json(node, "uninstall")[0] == 0
        exchange()
        state = kernel_state(node)
        assert not any(word in state.lower() for word in ("routed-eni", "1021:", "1023:", "nop"))
        assert node.seen_by_internet("far") == node.address

        node.start()
        exchange()
    assert "aws-cni" not in node.sh("nft list tables")
    upstreams = [line for line in node.sh("iptables-save").splitlines() if "restore-mark" in line]
    assert [" -i vlan+ " in line for line in upstreams] == [True]
    assert node.seen_by_peer("far") == seen_through_a_service(node) == node.address


def test_a_node_on_which_neither_back_end_works_is_refused_unchanged(launch):
    node = launch(start=False)
    before = kernel_state(node)
    done = node.run("setpriv", "--bounding-set=-net_admin", "ipamd")
    assert (done.returncode, "neither back end" in done.stderr) == (1, True), done.stderr
    assert kernel_state(node) == before
