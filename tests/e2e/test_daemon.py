"""The daemon starting, stopping and dying, with pods running and calls under way."""

import json
import signal

import grpc as grpcio
import pytest

from cni import grpc
from ipamd.errors import Problem
from ipamd.server.stubs import ipamd_pb2, ipamd_pb2_grpc
from tests.nodes import Sandbox, eventually

DATABASE = "/run/aws-node/ipamd.db"
CHECKPOINT = "/run/aws-node/ipam.json"


def addresses(node):
    return {pod["name"]: pod["address"] for pod in node.report()["pods"]}


def test_a_restart_or_a_kill_costs_no_pod_its_address_or_a_packet(launch):
    node = launch(AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS="10.1.0.0/16")
    pods = node.add_in_turn(5)
    node.settle(enis=3)
    before = addresses(node), node.pod_state()
    for end in (node.stop, node.kill):
        with node.datagrams_from("p4") as count_lost:
            assert end() in (0, None)
            node.start()
            assert count_lost() == 0
        assert (addresses(node), node.pod_state()) == before
    assert node.add("new")["new"] not in pods.values()


def test_a_del_while_the_daemon_is_down_is_finished_when_it_is_back(launch):
    node = launch()
    gone, again = Sandbox(node, "gone"), Sandbox(node, "again")
    gone.call("ADD"), again.call("ADD")
    node.kill()
    assert gone.call("DEL") == again.call("DEL") == (0, None)
    adding = again.begin("ADD")
    node.start()
    address = adding.answer().address
    eventually(lambda: addresses(node) == {"again": str(address)})
    assert node.reachable(again.name, address)
    assert not any(node.path("/run/aws-node/pending-dels").iterdir())


def test_an_add_that_is_waiting_outlives_a_restart(launch):
    node = launch(WARM_IP_TARGET=1)
    node.fault("outage")
    node.add("first")
    sandbox = Sandbox(node)
    adding = sandbox.begin("ADD")
    eventually(lambda: node.report()["waiting"])
    assert node.stop() == 0
    node.lab.clear_faults()
    node.start()
    assert node.reachable(sandbox.name, adding.answer().address)


def test_an_add_gives_up_on_a_daemon_that_stays_away(launch):
    node = launch()
    node.stop()
    answer = Sandbox(node).call("ADD")
    assert answer.code == 11
    assert "ipamd does not answer" in answer.text


def test_an_add_that_is_killed_or_deleted_while_it_waits_leaves_nothing(launch):
    node = launch(WARM_IP_TARGET=1)
    node.fault("outage")
    node.add("first")
    killed, deleted = Sandbox(node, "killed"), Sandbox(node, "deleted")
    calls = killed.begin("ADD"), deleted.begin("ADD")
    eventually(lambda: len(node.report()["waiting"]) == 2)
    calls[0].process.send_signal(signal.SIGKILL)
    assert deleted.call("DEL").status == 0
    assert calls[1].answer().code == 11
    eventually(lambda: not node.report()["waiting"])
    node.lab.clear_faults()
    node.settle(held=2)
    assert list(addresses(node)) == ["first"]


@pytest.mark.parametrize(
    "damage",
    [
        f'rm {DATABASE}*; echo \'{{"version": "vpc\' > {CHECKPOINT}',
        f"rm {DATABASE}-*; truncate -s 5000 {DATABASE}; rm {CHECKPOINT}",
        f"rm {DATABASE}-*; head -c 9000 /dev/urandom | tee {CHECKPOINT} > {DATABASE}; "
        "ip route flush scope link proto boot",
    ],
    ids=["lost", "truncated", "garbage"],
)
def test_damaged_state_is_set_aside_and_rebuilt_from_the_kernel(launch, damage):
    node = launch()
    pods = node.add_in_turn(5)
    before = addresses(node)
    node.kill()
    node.sh(damage)
    node.start()
    assert addresses(node) == before
    assert list(node.path("/run/aws-node").glob("*.damaged"))
    assert all(node.reachable(name, address) for name, address in pods.items())
    assert set(node.add("a", "b", "c", "d").values()).isdisjoint(pods.values())
    node.delete(*pods, *"abcd")
    eventually(lambda: node.pod_state() == [])


def test_with_a_full_state_folder_add_fails_cleanly_and_del_works(launch):
    node = launch(start=False)
    node.sh("mkdir /run/aws-node; mount -t tmpfs -o size=2m full /run/aws-node")
    node.start(IP_COOLDOWN_PERIOD=0, WARM_ENI_TARGET=2)
    node.settle(enis=2)
    pods = node.add("stays", "goes")
    node.run("sh", "-c", "cat /dev/zero > /run/aws-node/filler")
    # The database has some room of its own, so the first few may still be stored.
    for attempt in range(100):
        [pod] = node.lab.pod_add(node.name, f"n{attempt}")
        if pod.error:
            break
        node.delete(pod.name)
    assert (pod.error["code"], "/var/run/aws-node" in pod.error["msg"]) == (5, True)
    node.delete("goes")
    eventually(lambda: len(node.veths()) == 1)
    assert addresses(node) == {"stays": str(pods["stays"])}
    node.sh("rm /run/aws-node/filler")
    node.add("later")
    node.kill()
    node.start()
    assert addresses(node).keys() == {"stays", "later"}


def test_a_second_daemon_refuses_and_the_first_is_unharmed(launch):
    node = launch()
    second = node.run("ipamd")
    assert second.returncode == 1
    assert "another ipamd is already running" in second.stderr
    assert grpc.is_serving(str(node.path("/run/aws-node/ipamd.sock")))
    assert node.reachable("web", node.add("web")["web"])


@pytest.mark.parametrize(
    ("instance_type", "env", "said"),
    [
        ("t3.small", {"WARM_IP_TARGET": "lots"}, "WARM_IP_TARGET is 'lots'; it must be a whole"),
        ("t2.small", {"ENABLE_IPv4": "0", "ENABLE_IPv6": "1"}, "t2.small cannot have prefixes"),
        ("t3.small", {"HOST_CNI_BIN_PATH": "/proc/none"}, "HOST_CNI_BIN_PATH must be a writable"),
    ],
)
def test_a_wrong_setting_stops_it_before_a_runtime_can_call(launch, instance_type, env, said):
    node = launch(instance_type, start=False, **env)
    with pytest.raises(Problem, match=said):
        node.start()
    assert not node.path("/etc/cni/net.d/10-aws.conflist").exists()


def test_it_is_not_ready_and_writes_no_configuration_until_it_has_an_address(launch):
    node = launch(start=False)
    node.fault("outage", action="AssignPrivateIpAddresses")
    node.start(wait=False)
    eventually(lambda: len(node.calls("Assign")) > 1, 60)
    socket = str(node.path("/run/aws-node/ipamd.sock"))
    assert (node.get(61678, "/livez")[0], node.get(61678, "/readyz")[0]) == (200, 503)
    assert not grpc.is_serving(socket)
    assert node.cni("STATUS", {"cniVersion": "1.1.0"}).code == 50
    assert not node.path("/etc/cni/net.d/10-aws.conflist").exists()
    node.lab.clear_faults()
    eventually(lambda: grpc.is_serving(socket), 60)
    assert node.get(61678, "/readyz")[0] == 200
    assert node.path("/etc/cni/net.d/10-aws.conflist").exists()


def test_ipamctl_lists_what_the_node_holds(launch):
    node = launch(WARM_ENI_TARGET=1)
    address = str(node.add("web")["web"])
    node.settle(enis=2)
    status, enis, pods = (
        json.loads(node.sh(f"ipamctl {command} -o json")) for command in ("status", "enis", "pods")
    )
    assert (status["pool"]["used"], status["pool"]["warm"]) == (1, 5)
    assert [eni["id"] for eni in enis] == [eni["NetworkInterfaceId"] for eni in node.enis()]
    assert [(pod["name"], pod["address"], pod["eni"]) for pod in pods] == [
        ("web", address, node.primary_eni)
    ]
    assert f"{address}  {node.primary_eni}" in node.sh("ipamctl pods")
    assert node.primary_eni in node.sh("ipamctl enis")


def test_a_pod_whose_veth_went_while_the_daemon_was_down_keeps_its_address(launch):
    node = launch(IP_COOLDOWN_PERIOD=0)
    address = node.add("web")["web"]
    node.stop()
    node.sh(f"ip link delete {next(iter(node.veths()))}")
    node.start()
    assert node.reachable("web", address)
    assert address not in node.add("a", "b", "c").values()


def test_credentials_that_cannot_be_read_do_not_stop_it_serving(launch):
    node = launch()
    node.stop()
    node.start(
        AWS_WEB_IDENTITY_TOKEN_FILE="/run/none", AWS_ROLE_ARN="arn:aws:iam::123456789012:role/x"
    )
    assert node.reachable("web", node.add("web")["web"])
    assert "a readable token" in node.log()


def test_it_stops_when_its_folder_is_emptied_so_that_it_can_be_started_afresh(launch):
    node = launch()
    node.add("web")
    before = addresses(node)
    node.sh("rm -r /run/aws-node/*")
    eventually(lambda: not node.lab.daemon_running(node.name))
    node.start()
    assert addresses(node) == before


def test_a_stock_grpc_client_may_compress_and_is_refused_past_the_size_limit(launch):
    with grpcio.insecure_channel(f"unix:{launch().path('/run/aws-node/ipamd.sock')}") as channel:
        call = ipamd_pb2_grpc.IpamdStub(channel).Cni
        version = ipamd_pb2.CniRequest(environment=[b"CNI_COMMAND=VERSION"], stdin=b" " * 999)
        assert b"supportedVersions" in call(version, compression=grpcio.Compression.Gzip).stdout
        with pytest.raises(grpcio.RpcError, match="RESOURCE_EXHAUSTED"):
            call(ipamd_pb2.CniRequest(stdin=bytes(9 << 20)))
