"""The host runs out of something for a while. The daemon waits, says so, and recovers."""

import contextlib
import json
import subprocess

from tests.nodes import Sandbox, eventually


def readiness(node):
    with contextlib.suppress(OSError, IndexError):  # it does not listen yet
        return node.get(61678, "/readyz")
    return 0, ""


@contextlib.contextmanager
def iptables_lock(node):
    argv = ["flock", "/run/xtables.lock", "sh", "-c", "echo; read line"]
    with node.lab.popen(node.name, argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield


def test_a_held_iptables_lock_delays_a_start_only_if_rules_must_be_written(launch):
    node = launch(start=False)
    node.sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
    with iptables_lock(node):
        node.start(wait=False)
        eventually(lambda: "xtables lock" in readiness(node)[1], 60)
        assert (readiness(node)[0], node.get(61678, "/livez")[0]) == (503, 200)
    eventually(lambda: readiness(node)[0] == 200)
    assert "AWS-SNAT" in node.sh("iptables-legacy -t nat -S")
    node.kill()
    with iptables_lock(node):
        node.start()
        node.add("web")
        assert node.seen_by_internet("web") == node.address


def test_without_file_descriptors_it_waits_and_then_serves_and_repairs_again(launch):
    node = launch()
    _, far = node.on_both_enis()
    node.settle()
    limit = f"prlimit --pid {node.lab.daemon_pid(node.name)} --nofile="
    sandbox = Sandbox(node)
    node.sh(f"{limit}3:; ip route delete {far}; rm /run/aws-node/ipam.json")
    adding = sandbox.begin("ADD")
    with node.lab.socket(node.name) as probe:
        probe.connect(("127.0.0.1", 61678))
        probe.sendall(b"GET /livez HTTP/1.0\r\n\r\n")
        eventually(lambda: "cannot repair [Errno 24]" in node.log())
        node.sh(f"{limit}1024:")
        assert b"200" in probe.recv(99)
    assert node.reachable(sandbox.name, adding.answer().address)
    eventually(lambda: node.reachable("far", far, 0.3))
    assert node.log().count("cannot repair") == 1


def test_a_full_state_folder_delays_a_first_start_and_shows_in_readiness(launch):
    node = launch(start=False)
    fill = "cat /dev/zero > /run/aws-node/filler || true"
    node.sh(f"mkdir /run/aws-node; mount -t tmpfs -o size=2m full /run/aws-node; {fill}")
    node.start(wait=False)
    eventually(lambda: "has room" in readiness(node)[1])
    node.sh("rm /run/aws-node/filler")
    eventually(lambda: readiness(node)[0] == 200)
    assert node.log().count("waits, and will try again") == 1
    node.sh(fill)
    assert readiness(node)[0] == 503
    assert "is full" in node.sh("ipamctl status")
    node.sh("rm /run/aws-node/filler")
    assert readiness(node)[0] == 200


def test_a_deleted_socket_is_made_again(launch):
    node = launch()
    pid = node.lab.daemon_pid(node.name)
    node.sh("rm /run/aws-node/ipamd.sock")
    assert node.reachable("web", node.add("web")["web"])
    assert node.lab.daemon_pid(node.name) == pid


def test_without_the_right_to_enter_a_namespace_it_is_never_ready(launch):
    node = launch(start=False)
    argv = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin", "ipamd"]
    env = {"HOST_CNI_BIN_PATH": "/opt/cni/bin", "HOST_CNI_CONFDIR_PATH": "/etc/cni/net.d"}
    with node.lab.popen(node.name, ["timeout", "90", *argv], env=env) as daemon:
        try:
            eventually(lambda: "CAP_SYS_ADMIN" in readiness(node)[1], 60)
            eventually(lambda: node.report()["pool"]["warm"])
            assert readiness(node)[0] == 503
            assert not node.path("/etc/cni/net.d/10-aws.conflist").exists()
        finally:
            daemon.terminate()


def test_an_operator_sees_and_frees_the_address_of_a_pod_without_a_veth(launch):
    node = launch()
    address = node.add("web")["web"]
    assert "default/web uses" in node.run("ipamctl", "free", str(address)).stderr
    assert node.run("ipamctl", "free", "web").returncode == 2
    node.sh(
        "ip -n web link set eth0 down; ip -n web link set eth0 name old; "
        "ip -n web link add eth0 type veth peer name inner; ip -n web link delete old"
    )
    eventually(lambda: node.metric("ipamd_unwired_pods") == 1)
    assert f"Unwired  default/web ({address})" in node.sh("ipamctl status")
    freed = json.loads(node.sh(f"ipamctl free ' {address}/32' -o json"))
    assert freed == {"pod": "default/web", "addresses": [str(address)]}
    assert node.report()["pods"] == []
