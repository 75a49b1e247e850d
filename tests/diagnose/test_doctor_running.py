"""Doctor beside a running daemon, and its checks of the cloud and the kubelet."""

import itertools
import json
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ipamd.lab.client import Lab, LabSpec
from tests.ctl.on_node import besides_daemon, check, doctor, fits, ipamctl, named
from tests.nodes import LabNode, eventually

NODE = "the node"


def test_a_healthy_node_gives_no_finding_while_pods_churn_and_its_pool_grows():
    with Lab.up(LabSpec(nodes=0, ec2_latency="realistic")) as lab:
        node = LabNode(lab, "m5.xlarge", {"WARM_IP_TARGET": "1", "IP_COOLDOWN_PERIOD": "1"})
        node.start()
        idle = ipamctl(node, "doctor")
        assert (idle.returncode, idle.stdout.splitlines()[-1]) == (0, "No findings."), idle.stdout
        assert fits(idle.stdout)
        enough = threading.Event()

        def churn(worker):
            for turn in itertools.takewhile(lambda _: not enough.is_set(), itertools.count()):
                kept = [f"kept-{worker}-{turn}-{n}" for n in range(2) if turn < 7]
                node.add(f"job-{worker}", *kept)
                node.delete(f"job-{worker}")

        with ThreadPoolExecutor() as threads:
            workers = [threads.submit(churn, worker) for worker in range(3)]
            try:
                runs = 0
                while runs < 3 or len(node.enis()) < 4:
                    assert doctor(node)["findings"] == []
                    assert not any(worker.done() for worker in workers)
                    runs += 1
            finally:
                enough.set()
            for worker in workers:
                worker.result()


def test_fix_repairs_what_a_running_daemon_does_not_watch(launch):
    node = launch()
    node.add("web")
    node.sh("ip -n web route del default")
    assert node.seen_by_internet("web", 0.4) is None
    found = doctor(node, "--fix")
    assert named(found["fixed"], "default/web", "in the pod, route")
    assert found["healthy"]
    node.add("newer")
    assert node.seen_by_internet("web") == node.seen_by_internet("newer") == node.address


def test_a_configuration_that_sorts_first_is_named_unless_it_calls_ours(launch):
    node = launch()
    for name, plugin in (("00-multus.conf", "multus"), ("05-a\033[2J.conf", "bridge")):
        node.path(f"/etc/cni/net.d/{name}").write_text(json.dumps({"type": plugin}))
    node.path("/etc/cni/net.d/99-loopback.conf").write_text('{"type": "loopback"}')
    node.sh("cp /bin/true /opt/cni/bin/multus")
    done = ipamctl(node, "doctor", "--fix")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 finding.")
    assert r"05-a\x1b[2J.conf sorts before 10-aws.conflist" in done.stdout
    assert fits(done.stdout)


def test_an_address_or_an_eni_that_was_taken_in_ec2_is_named(launch, lab):
    node = launch(WARM_IP_TARGET=1)
    addresses = node.add_in_turn(4)
    node.settle()
    node.stop()
    eni = node.enis()[1]["NetworkInterfaceId"]
    lab.fault("take-address", address=str(addresses["p0"]), keep=True)
    lab.fault("take-eni", eni=eni)
    found = [f for f in doctor(node)["findings"] if f["check"] == "ec2"]
    assert [finding["subject"] for finding in found] == ["default/p0", "default/p3"]
    assert named(found, "default/p0", addresses["p0"], "no ENI of this node")
    assert f"detached {eni}" in found[1]["remedy"]
    assert not node.reachable("p0", addresses["p0"], 0.4)


def test_each_missing_permission_is_named_and_no_probe_changes_anything(launch, lab):
    node = launch(WARM_IP_TARGET=5)
    node.settle(enis=2, held=5)
    node.stop()
    before = node.enis(), node.tagged_enis()
    assert check(doctor(node), "iam")["notes"] == ["10 actions are not refused"]
    assert (node.enis(), node.tagged_enis()) == before
    denied = ["AssignPrivateIpAddresses", "AttachNetworkInterface", "CreateNetworkInterface"]
    denied += ["DetachNetworkInterface", "UnassignPrivateIpAddresses"]
    statements = [
        {"Effect": "Allow", "Action": "ec2:*", "Resource": "*"},
        {"Effect": "Deny", "Action": [f"ec2:{action}" for action in denied], "Resource": "*"},
    ]
    lab.set_policy({"Version": "2012-10-17", "Statement": statements})
    found = besides_daemon(doctor(node))
    assert len(found) == len(denied)
    assert all(named(found, NODE, f"ec2:{action} ") for action in denied)


def test_the_least_policy_gives_no_finding(launch, lab):
    node = launch(CLUSTER_NAME="prod", WARM_IP_TARGET=1)
    eventually(lambda: node.enis()[0]["TagSet"])  # with no policy in its way, it tags its own ENI
    vpc = node.enis()[0]["VpcId"]
    lab.set_policy(
        json.loads(ipamctl(node, "iam-policy", "--cluster", "prod", "--vpc", vpc).stdout)
    )
    lab.ec2("DeleteTags", Resources=[node.primary_eni])
    [finding, _] = doctor(node)["findings"]
    assert "on the instance and its primary ENI" in finding["remedy"]
    tags = [{"Key": "cluster.k8s.amazonaws.com/name", "Value": "prod"}]
    lab.ec2("CreateTags", Resources=[node.instance_id, node.primary_eni], Tags=tags)
    assert doctor(node)["findings"] == []
    node.add("a", "b", "c", "d")
    node.settle(enis=2)
    assert check(doctor(node), "iam")["notes"] == ["10 actions are not refused"]


def test_a_pool_that_cannot_serve_is_named(launch):
    node = launch(start=False)
    node.start(wait=False, IPAMD_SUBNET_TAGS="team=nobody")
    eventually(lambda: ipamctl(node, "status").returncode == 0)
    [finding] = (each for each in doctor(node)["findings"] if each["check"] == "pools")
    assert named([finding], "the node's pool", "no subnet", "IPAMD_SUBNET_TAGS")
    assert "team=nobody" in finding["remedy"]


def test_a_fragmented_and_a_full_subnet_are_named(launch, lab):
    node = launch(ENABLE_PREFIX_DELEGATION="true")
    node.settle()
    subnet = node.enis()[0]["SubnetId"]
    lab.fault("subnet-fragmented")
    assert named(doctor(node)["findings"], subnet, "fragmented", "no free /28")
    lab.fault("subnet-full")
    assert named(doctor(node)["findings"], subnet, "no free address")


def test_ec2_and_metadata_that_do_not_answer_are_named(launch):
    node = launch()
    node.fault("outage")
    node.fault("metadata-down")
    found = doctor(node)
    assert [finding["check"] for finding in found["findings"]] == ["ec2", "metadata"]
    assert check(found, "iam")["state"] == "skipped"


def test_checks_that_cannot_be_made_are_skipped_with_the_reason(launch):
    node = launch(ENABLE_IMDS_ONLY_MODE="true")
    found = doctor(node)
    assert (found["findings"], node.calls()) == ([], [])
    skipped = {c["name"]: c["notes"][0] for c in found["checks"] if c["state"] == "skipped"}
    assert skipped.keys() == {"ec2", "iam", "groups", "subnet", "max-pods"}
    assert "ENABLE_IMDS_ONLY_MODE" in skipped["iam"]
    assert "ENABLE_IMDS_ONLY_MODE" in skipped["groups"]
    assert "no kubelet" in skipped["max-pods"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "110 (its default)"),
        ("--config /run/k/config.yaml --config-dir=/run/k/d", "17 (/run/k/d/20-b.conf)"),
        ("--config /run/k/config.yaml --max-pods=11", None),
    ],
)
def test_max_pods_is_read_as_the_kubelet_reads_it(launch, lab, flags, cause):
    node = launch()
    node.stop()
    node.sh(
        "mkdir -p /run/k/d; cd /run/k; echo 'maxPods: 58' > config.yaml; "
        """echo 'maxPods: 5' > d/10-a.conf; echo '{"maxPods": 17}' > d/20-b.conf"""
    )
    command = ["bash", "-c", f"exec -a kubelet sh -c 'echo; read x' {flags and 'x'} {flags}"]
    with lab.popen(node.name, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kubelet:
        kubelet.stdout.readline()
        found = doctor(node)
    if cause:
        [finding] = besides_daemon(found)
        assert named([finding], NODE, cause, "addresses for 9 pods")
        assert "set max-pods to 11" in finding["remedy"]
    else:
        assert (besides_daemon(found), check(found, "max-pods")["state"]) == ([], "ok")


def test_in_the_pod_max_pods_comes_from_the_node(launch, lab):
    node = launch()
    node.stop()
    account = "/run/secrets/kubernetes.io/serviceaccount"
    node.sh(
        f"mkdir -p {account}; cd {account}; echo made-up > token; openssl req -x509 -nodes "
        "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=api -keyout key -out ca.crt "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(node.path(f"{account}/ca.crt"), node.path(f"{account}/key"))
    body = json.dumps({"items": [{"status": {"capacity": {"pods": "58"}}}]}).encode()

    with lab.socket(node.name) as listener, ThreadPoolExecutor() as threads:
        listener.bind(("127.0.0.1", 6443))
        listener.listen()
        listener.settimeout(120)
        path = node.path("/run/aws-node/settings.json")
        cluster = {"MY_NODE_NAME": "n1", "CLUSTER_ENDPOINT": "127.0.0.1:6443"}
        path.write_text(json.dumps(json.loads(path.read_text()) | cluster))
        examined = threads.submit(doctor, node)
        with tls.wrap_socket(listener.accept()[0], server_side=True) as connection:
            assert b"/api/v1/nodes?fieldSelector=metadata.name%3Dn1" in connection.recv(4096)
            connection.sendall(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            assert named(examined.result()["findings"], NODE, "58 (the Node)")


def test_metadata_that_never_catches_up_is_named(launch):
    node = launch(WARM_IP_TARGET=1)
    node.settle(held=1)
    node.fault("metadata-stale")
    node.add("early")
    address = node.add("late")["late"]
    assert named(doctor(node)["findings"], "default/late", "metadata does not list", address)


def test_off_a_node_and_without_root_each_command_says_why(launch):
    node = launch(start=False)
    assert named(doctor(node)["findings"], NODE, "ipamd has not run here")
    for words in (["status"], ["trace", "web", "10.0.0.2"], ["bundle", "/run"]):
        done = ipamctl(node, *words)
        assert (done.returncode, done.stdout) == (1, "")
        assert "run this on a node" in done.stderr
    # In a user namespace of its own, a program is nobody, and can still read this checkout.
    for words in (["doctor"], ["uninstall"]):
        done = node.run("unshare", "--user", "ipamctl", *words)
        assert (done.returncode, done.stderr.rpartition("; ")[2]) == (1, "run it as root\n")
    assert node.calls() == []
