"""The installed plugin, called as a runtime calls it, against the real daemon and kernel."""

import hashlib
import json

import pytest

from cni import spec
from tests.nodes import LabNode, Sandbox, eventually

pytestmark = pytest.mark.xdist_group("plugin")
NEWEST = {"cniVersion": "1.1.0"}


@pytest.fixture(scope="module")
def shared(lab):
    node = LabNode(lab, "m5.large", {"IP_COOLDOWN_PERIOD": "0", "WARM_ENI_TARGET": "1"})
    node.start()
    yield node
    log = node.log()
    node.remove()
    assert "Traceback" not in log


@pytest.fixture
def node(shared):
    """Each test leaves no pod behind, and so shows that nothing else stays either."""
    yield shared
    shared.run("ip", "-all", "netns", "delete")
    eventually(lambda: shared.report()["pods"] == [] and shared.pod_state() == [])


def veth_name(text):
    return "eni" + hashlib.sha1(text.encode()).hexdigest()[:11]


@pytest.mark.parametrize("version", spec.VERSIONS)
def test_the_result_is_in_the_callers_version_and_matches_the_kernel(node, version):
    sandbox = Sandbox(node, "web-0")
    answer = sandbox.call("ADD", {"cniVersion": version})
    result = answer.document
    [ip] = result["ips"]
    host_end, pod_end = result["interfaces"]
    assert result["cniVersion"] == version
    assert ip.get("version") == ("4" if version < "1" else None)
    assert ("mtu" in pod_end) == (version == "1.1.0")
    assert result["interfaces"][ip["interface"]] is pod_end
    assert pod_end["sandbox"] == sandbox.env["CNI_NETNS"]
    assert host_end["name"] == veth_name("default.web-0")
    assert node.veths()[host_end["name"]]["address"] == host_end["mac"]
    [inside] = node.ip(f"-n {sandbox.name} address show eth0")
    assert (inside["address"], inside["mtu"]) == (pod_end["mac"], 9001)
    assert f"{inside['addr_info'][0]['local']}/32" == ip["address"]
    [neighbour] = node.ip(f"-n {sandbox.name} -4 neighbour")
    assert (neighbour["dst"], neighbour["lladdr"]) == ("169.254.1.1", host_end["mac"])
    assert neighbour["state"] == ["PERMANENT"]
    assert answer.address in node.held()
    assert node.reachable(sandbox.name, answer.address)


def test_a_new_veths_mac_is_set_so_that_udev_leaves_it(node):
    name = Sandbox(node).call("ADD").document["interfaces"][0]["name"]
    set_from_userspace = "3"
    assert node.sh(f"cat /sys/class/net/{name}/addr_assign_type") == set_from_userspace


def test_an_earlier_plugins_result_is_passed_through(node):
    earlier = {
        "interfaces": [{"name": "tap0"}],
        "ips": [{"address": "192.0.2.9/24", "interface": 0}],
    }
    result = Sandbox(node).call("ADD", {"prevResult": earlier}).document
    assert result["ips"][0] == earlier["ips"][0]
    assert result["interfaces"][result["ips"][1]["interface"]]["name"] == "eth0"


def test_version_lists_what_is_supported(node):
    for stdin, echoed in ((b'{"cniVersion": "0.4.0"}', "0.4.0"), (b"", "1.1.0")):
        versions = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]
        assert node.cni("VERSION", stdin) == (
            0,
            {"cniVersion": echoed, "supportedVersions": versions},
        )


def test_status_is_silent_when_an_add_would_work(node):
    assert node.cni("STATUS", NEWEST) == (0, None)


@pytest.mark.parametrize("how", ["twice", "namespace gone", "no CNI_NETNS"])
def test_del_succeeds_and_leaves_nothing(node, how):
    sandbox = Sandbox(node)
    assert sandbox.call("ADD").status == 0
    if how == "namespace gone":
        sandbox.vanish()
    netns = {"CNI_NETNS": ""} if how == "no CNI_NETNS" else {}
    assert sandbox.call("DEL", **netns) == sandbox.call("DEL", **netns) == (0, None)
    assert node.report()["pods"] == []
    eventually(lambda: node.pod_state() == [])


def test_del_of_an_unknown_sandbox_touches_nobody_elses(node):
    sandbox = Sandbox(node)
    address = sandbox.call("ADD").address
    assert sandbox.call("DEL", CNI_CONTAINERID="other") == (0, None)
    assert sandbox.call("DEL", CNI_IFNAME="eth1") == (0, None)
    assert node.reachable(sandbox.name, address)


def test_a_replaced_pods_late_del_leaves_its_successor_alone(node):
    old, new = Sandbox(node, "web-0"), Sandbox(node, "web-0")
    old_address = old.call("ADD").address
    added = new.call("ADD")
    assert added.document["interfaces"][0]["name"] == veth_name("default.web-0")
    assert node.reachable(old.name, old_address)
    assert old.call("DEL").status == 0
    eventually(lambda: list(node.veths()) == [veth_name("default.web-0")])
    assert node.reachable(new.name, added.address)
    assert new.call("CHECK", {"prevResult": added.document}) == (0, None)


def test_an_add_right_after_a_del_of_the_same_sandbox_works(node):
    sandbox = Sandbox(node)
    for _ in range(5):
        address = sandbox.call("ADD").address
        assert node.reachable(sandbox.name, address)
        assert sandbox.call("DEL").status == 0


def test_a_repeated_add_gives_the_same_answer_and_no_second_allocation(node):
    sandbox = Sandbox(node)
    first, *again = [call.answer() for call in [sandbox.begin("ADD") for _ in range(3)]]
    assert again == [first, first]
    node.sh(f"ip -n {sandbox.name} route flush all")
    assert sandbox.call("ADD").address == first.address
    assert node.reachable(sandbox.name, first.address)
    assert len(node.report()["pods"]) == 1


def test_a_second_interface_is_a_sandbox_of_its_own(node):
    sandbox = Sandbox(node)
    first, second = sandbox.call("ADD").address, sandbox.call("ADD", CNI_IFNAME="net1").address
    assert first != second
    assert sandbox.call("DEL", CNI_IFNAME="net1").status == 0
    assert node.reachable(sandbox.name, first)


def test_an_interface_that_exists_is_an_error_that_leaves_everything_as_it_was(node):
    sandbox = Sandbox(node)
    address = sandbox.call("ADD").address
    before = node.pod_state()
    assert (
        "already has an interface named eth0" in sandbox.call("ADD", CNI_CONTAINERID="other").text
    )
    assert node.pod_state() == before
    assert node.reachable(sandbox.name, address)
    assert len(node.report()["pods"]) == 1


def test_a_sandbox_that_vanishes_without_a_del_is_freed(node):
    sandbox = Sandbox(node)
    assert sandbox.call("ADD").status == 0
    sandbox.vanish()
    eventually(lambda: node.report()["pods"] == [] and node.pod_state() == [], 60)


@pytest.mark.parametrize("arguments", [None, "", "FOO=bar;no-equals;;K8S_POD_UID=1"])
def test_without_a_pods_name_the_veth_is_named_after_the_container(node, arguments):
    sandbox = Sandbox(node)
    result = sandbox.call("ADD", CNI_ARGS=arguments).document
    assert result["interfaces"][0]["name"] == veth_name(sandbox.env["CNI_CONTAINERID"])


def test_a_pods_name_stays_text(node):
    sandbox = Sandbox(node, "a b\x1b[2J'\"$(reboot)\nforged")
    assert node.reachable(sandbox.name, sandbox.call("ADD").address)
    eventually(lambda: "$(reboot)" in node.log())  # an ADD is logged after its reply
    for text in (node.log(), node.run("ipamctl", "pods").stdout):
        assert "$(reboot)" in text
        assert "\x1b" not in text
        assert "\nforged" not in text


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/etc/hostname", "is not a network namespace"),
        ("/run/fifo", "is not a network namespace"),
        ("/proc/1/ns/mnt", "is not a network namespace"),
        ("/run", "is not a network namespace"),
        ("/proc/1/ns/net", "the host's own"),
        ("/proc/self/ns/net", "the host's own"),
        ("/run/netns/none", "cannot be opened"),
    ],
)
def test_a_path_that_is_no_pods_namespace_is_refused_and_the_host_untouched(node, path, cause):
    node.sh("test -p /run/fifo || mkfifo /run/fifo")
    look = "ip -o link; ip -o -4 address; ip route; ip rule"
    node.settle()
    before = node.sh(look)
    answer = Sandbox(node).call("ADD", CNI_NETNS=path)
    assert answer.code == 4
    assert "CNI_NETNS" in answer.text
    assert cause in answer.text
    assert node.sh(look) == before


MALFORMED = [
    ("ADD", b"", {}, 6, "empty"),
    ("ADD", b"{nope", {}, 6, "not JSON"),
    ("DEL", b"[]", {}, 6, "not a JSON object"),
    ("ADD", b"\xff\xfe{", {}, 6, "not JSON"),
    ("ADD", b"[" * 100_000, {}, 6, "not JSON"),
    ("ADD", {"pad": "x" * (4 << 20)}, {}, 6, "4 MiB"),
    ("ADD", {"cniVersion": "9.9.9"}, {}, 1, "9.9.9"),
    ("ADD", {"cniVersion": None}, {}, 1, "missing"),
    ("CHECK", {"cniVersion": "0.3.1"}, {}, 1, "0.4.0"),
    ("GC", None, {}, 1, "1.1.0"),
    ("STATUS", None, {}, 1, "1.1.0"),
    ("ADD", {"name": ""}, {}, 7, "name"),
    (None, None, {}, 4, "CNI_COMMAND"),
    ("MAKE", None, {}, 4, "CNI_COMMAND"),
    ("ADD", None, {"CNI_NETNS": None}, 4, "CNI_NETNS"),
    ("DEL", None, {"CNI_CONTAINERID": None}, 4, "CNI_CONTAINERID"),
    ("DEL", None, {"CNI_CONTAINERID": "../../x"}, 4, "CNI_CONTAINERID"),
    ("ADD", None, {"CNI_IFNAME": "a" * 16}, 4, "CNI_IFNAME"),
]


def test_a_malformed_call_gets_the_specifications_error_with_or_without_a_daemon(launch):
    node = launch()
    sandbox = Sandbox(node)
    for daemon in ("up", "down"):
        for command, config, env, code, named in MALFORMED:
            answer = sandbox.call(command, config, **env)
            assert (answer.code, named in answer.text) == (code, True), (daemon, answer)
        node.kill()
    assert node.pod_state() == []
    assert not node.path("/run/aws-node/pending-dels").exists()
    assert node.cni("STATUS", NEWEST).code == 50
    assert node.cni("VERSION").status == 0


@pytest.mark.parametrize("size", [256 << 10, (4 << 20) - 200])
def test_large_annotations_pass_through_flow_control(node, size):
    annotations = {"io.kubernetes.cri.pod-annotations": {"note": "x" * size}}
    sandbox = Sandbox(node)
    assert node.reachable(sandbox.name, sandbox.call("ADD", {"runtimeConfig": annotations}).address)


def test_the_configurations_mtu_is_used_and_a_wrong_one_refused(node):
    sandbox = Sandbox(node)
    assert sandbox.call("ADD", {"mtu": "jumbo"}).code == 7
    assert sandbox.call("ADD", NEWEST | {"mtu": "1400"}).status == 0
    assert node.ip(f"-n {sandbox.name} link show eth0")[0]["mtu"] == 1400


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("address flush dev eth0", "address"),
        ("route delete default", "default via 169.254.1.1"),
        ("neighbour delete 169.254.1.1 dev eth0", "neighbour"),
        ("link set eth0 down", "down"),
    ],
)
def test_check_names_what_is_missing(node, damage, named):
    sandbox = Sandbox(node)
    config = {"prevResult": sandbox.call("ADD").document}
    assert sandbox.call("CHECK", config) == (0, None)
    node.sh(f"ip -n {sandbox.name} {damage}")
    assert named in sandbox.call("CHECK", config).text


def test_check_consults_the_previous_result(node):
    sandbox = Sandbox(node)
    result = sandbox.call("ADD").document
    assert sandbox.call("CHECK").code == 7
    assert sandbox.call("CHECK", {"prevResult": result}, CNI_CONTAINERID="other").code == 3
    result["ips"][0]["address"] = "10.9.9.9/32"
    assert "prevResult" in sandbox.call("CHECK", {"prevResult": result}).text


def test_gc_frees_just_what_the_runtime_no_longer_lists_in_that_network(node):
    kept, stale, elsewhere = (Sandbox(node, name) for name in ("kept", "stale", "elsewhere"))
    address = kept.call("ADD").address
    stale.call("ADD")
    elsewhere.call("ADD", {"name": "other"})
    assert node.cni("GC", NEWEST).code == 7
    valid = [{"containerID": kept.env["CNI_CONTAINERID"], "ifname": "eth0"}]
    assert node.cni("GC", NEWEST | {"cni.dev/valid-attachments": valid}) == (0, None)
    assert {pod["name"] for pod in node.report()["pods"]} == {"kept", "elsewhere"}
    assert node.reachable(kept.name, address)


def test_portmap_works_chained_after_it(node):
    conflist = json.loads(node.path("/etc/cni/net.d/10-aws.conflist").read_text())
    assert [plugin["type"] for plugin in conflist["plugins"]] == ["aws-cni", "portmap"]
    address = node.add("web", host_ports=[(8080, 80)])["web"]
    via = (node.address, 8080)
    assert node.lab.connect("internet", f"{node.name}/web", address, port=80, via=via)
    node.delete("web")
    assert "8080" not in node.sh("iptables-save")


def test_the_plugin_runs_in_a_root_that_has_no_python_and_no_libc(node):
    done = node.run(
        "sh",
        "-ec",
        "mkdir -p /run/bare/opt/cni; cp -a /opt/cni/bin /run/bare/opt/cni; "
        "for plugin in aws-cni loopback; do "
        "CNI_COMMAND=VERSION LANG=en_US.ISO-8859-1 chroot /run/bare /opt/cni/bin/$plugin; done",
        input="",
    )
    assert done.stdout.count("supportedVersions") == 2, done.stderr
