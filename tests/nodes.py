"""A lab node as tests use it. What it reports comes from the kernel and the lab's EC2."""

import contextlib
import json
import secrets
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_interface
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from ipamd.lab.client import INTERNET_ADDRESS, INTERNET_ADDRESS6, PEER_ADDRESS, PEER_ADDRESS6
from scripts.benchmarks import nodes

PLUGIN = "/opt/cni/bin/aws-cni"
PEER = {4: PEER_ADDRESS, 6: PEER_ADDRESS6}
INTERNET = {4: INTERNET_ADDRESS, 6: INTERNET_ADDRESS6}


def eventually(condition, seconds=30, every=0.05):
    """Waits for a condition, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(every)
    return value


class Answer(NamedTuple):
    status: int
    document: dict | None

    @property
    def address(self):
        return self.addresses[-1]

    @property
    def addresses(self):
        assert self.status == 0, self.document
        return [ip_interface(entry["address"]).ip for entry in self.document["ips"]]

    @property
    def code(self):
        assert self.status != 0
        return self.document["code"]

    @property
    def text(self):
        return f"{self.document['msg']}; {self.document['details']}"


class Execution:
    """The plugin, started and not yet waited for."""

    def __init__(self, process):
        self.process = process

    def answer(self):
        stdout, stderr = self.process.stdout.read(), self.process.stderr.read()
        self.process.wait()
        assert b"Traceback" not in stderr, stderr.decode()
        return Answer(self.process.returncode, json.loads(stdout) if stdout else None)


class Sandbox:
    """A namespace, for tests that play the runtime themselves."""

    def __init__(self, node, pod="pod", ifname="eth0"):
        self.node = node
        self.name = f"s{secrets.token_hex(4)}"
        self.target = f"{node.name}/{self.name}"
        node.sh(f"ip netns add {self.name}; ip -n {self.name} link set lo up")
        self.env = {
            "CNI_CONTAINERID": secrets.token_hex(32),
            "CNI_NETNS": f"/var/run/netns/{self.name}",
            "CNI_IFNAME": ifname,
            "CNI_ARGS": f"IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod}",
        }

    def begin(self, command, config=None, **env):
        return self.node.begin(command, config, **self.env | env)

    def call(self, command, config=None, **env):
        return self.begin(command, config, **env).answer()

    def vanish(self):
        self.node.sh(f"ip netns delete {self.name}")


class LabNode:
    def __init__(self, lab, instance_type, env, **options):
        self.lab = lab
        made = lab.add_node(instance_type, env, start_daemon=False, **options)
        self.name, self.instance_id = made.name, made.instance_id
        self.address, self.primary_eni = made.address, made.primary_eni
        self.address6 = made.address6

    def remove(self):
        """ENIs that outlive their instance would be in the way of later tests."""
        self.lab.remove_node(self.name)
        for eni in self.tagged_enis():
            self.lab.ec2("DeleteNetworkInterface", NetworkInterfaceId=eni["NetworkInterfaceId"])

    # The daemon

    def start(self, wait=True, **env):
        self.lab.daemon_start(self.name, {k: str(v) for k, v in env.items()}, wait)

    def stop(self):
        return self.lab.daemon_stop(self.name)

    def kill(self):
        self.lab.daemon_kill(self.name)

    def restart(self, **env):
        assert self.stop() == 0
        self.start(**env)

    def log(self):
        return self.lab.daemon_log(self.name)

    def report(self):
        return nodes.report(self.lab, self.name)

    def get(self, port, path):
        """The HTTP status and body."""
        with self.lab.socket(self.name) as connection:
            connection.settimeout(10)
            connection.connect(("127.0.0.1", port))
            connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
        return int(head.split()[1]), body.decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get(61678, "/metrics")[1])
            for sample in family.samples
            if name in (sample.name, family.name) and labels.items() <= sample.labels.items()
        )

    # Programs and pods

    def run(self, *argv, **options):
        return self.lab.run(self.name, list(argv), **options)

    def sh(self, script):
        done = self.run("sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def path(self, path):
        return self.lab.path(self.name, path)

    def add(self, *names, **options):
        """Starts pods side by side, and returns their addresses by name."""
        pods = self.lab.pod_add(self.name, *names, **options)
        assert [pod.error for pod in pods] == [None] * len(names)
        return {pod.name: pod.address for pod in pods}

    def addresses(self, name):
        """All of a running pod's addresses, by family."""
        [pod] = (pod for pod in self.lab.pods(self.name) if pod.name == name)
        return {address.version: address for address in pod.addresses}

    def add_in_turn(self, count, prefix="p"):
        return {f"{prefix}{n}": self.add(f"{prefix}{n}")[f"{prefix}{n}"] for n in range(count)}

    def on_both_enis(self):
        """Starts `near` on a t3.small's primary ENI and `far` on another. Their addresses."""
        pods = self.add("near") | self.add("b", "c") | self.add("far")
        held = self.held()
        assert (held[pods["near"]], held[pods["far"]] > 0) == (0, True)
        return pods["near"], pods["far"]

    def refused(self, name, **options):
        """The error that a pod gets."""
        [pod] = self.lab.pod_add(self.name, name, **options)
        assert pod.error, pod
        return Answer(1, pod.error)

    def delete(self, *names):
        assert not any(pod.error for pod in self.lab.pod_del(self.name, *names))

    def begin(self, command, config=None, **env):
        """Executes the plugin. `config` adds to a minimal one; as bytes, it is stdin itself."""
        if not isinstance(config, bytes):
            minimal = {"cniVersion": "1.0.0", "name": "aws-cni", "type": "aws-cni"}
            config = json.dumps(minimal | (config or {})).encode()
        variables = {"CNI_COMMAND": command, "CNI_PATH": "/opt/cni/bin"} | env
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = {name: value for name, value in variables.items() if value is not None}
        process = self.lab.popen(self.name, [PLUGIN], env=env, bufsize=0, **pipes)
        try:
            while config:
                config = config[process.stdin.write(config) :]
        except BrokenPipeError:
            pass  # it had read enough to refuse
        process.stdin.close()
        return Execution(process)

    def cni(self, command, config=None, **env):
        return self.begin(command, config, **env).answer()

    # Traffic

    def seen_by_peer(self, pod, timeout=2, family=4):
        """The source that a host in the peered VPC sees; None if nothing arrives."""
        return self.lab.connect(f"{self.name}/{pod}", "peer", PEER[family], timeout=timeout)

    def seen_by_internet(self, pod, timeout=2, family=4):
        return self.lab.connect(f"{self.name}/{pod}", "internet", INTERNET[family], timeout=timeout)

    def reachable(self, pod, address, timeout=2):
        """Whether a connection from outside the node, to the pod's address, works both ways."""
        target = f"{self.name}/{pod}"
        seen = self.lab.connect("peer", target, address, timeout=timeout)
        return seen == PEER[ip_address(address).version]

    def connection_to_peer(self, pod=None, host="peer"):
        return self.connection(pod or self.name, host)

    @contextlib.contextmanager
    def connection(self, client, server, address=None, family=4, via=None, port=0):
        """An open TCP connection, as a function that sends several full packets each way.

        Each end is a host of the lab or a pod of this node. `via` is an address and port with DNAT.
        """
        hosts = {"peer": PEER, "internet": INTERNET}
        address = via[0] if via else address or hosts[server][family]
        kind = socket.AF_INET if address.version == 4 else socket.AF_INET6
        client, server = (
            end if end in hosts or end.startswith("node-") else f"{self.name}/{end}"
            for end in (client, server)
        )
        with self.lab.socket(server, kind) as listener, self.lab.socket(client, kind) as near:
            listener.bind(("", port))
            listener.listen()
            near.settimeout(10)
            near.connect((str(address), via[1] if via else listener.getsockname()[1]))
            with listener.accept()[0] as far:
                far.settimeout(10)

                def exchange():
                    for sender, receiver in ((far, near), (near, far)):
                        sender.sendall(payload := secrets.token_bytes(20_000))
                        with receiver.makefile("rb") as stream:
                            assert stream.read(len(payload)) == payload

                yield exchange

    @contextlib.contextmanager
    def datagrams_from(self, pod):
        """UDP there and back without a break, as a function that ends it and counts the losses."""
        udp = socket.SOCK_DGRAM
        with (
            self.lab.socket("peer", type=udp) as echo,
            self.lab.socket(f"{self.name}/{pod}", type=udp) as client,
            ThreadPoolExecutor() as threads,
        ):
            echo.bind((str(PEER_ADDRESS), 0))
            echo.settimeout(1)
            client.settimeout(1)
            done = threading.Event()

            def bounce():
                lost = 0
                while not done.wait(0.002):
                    try:
                        client.sendto(b"x", echo.getsockname())
                        echo.sendto(*echo.recvfrom(1))
                        client.recv(1)
                    except OSError:
                        lost += 1
                return lost

            bouncing = threads.submit(bounce)
            try:
                yield lambda: done.set() or bouncing.result()
            finally:
                done.set()

    # The kernel

    def ip(self, words):
        return json.loads(self.sh(f"ip -json {words}") or "[]")

    def veths(self):
        return {link["ifname"]: link for link in self.ip("link") if len(link["ifname"]) > 11}

    def pod_state(self):
        """Every link, route and rule that is there for a pod."""
        routes = self.ip("route") + self.ip("-6 route")
        # The kernel itself gives each link a route for its link-local addresses.
        routes = [r for r in routes if len(r.get("dev", "")) > 11 and r["dst"] != "fe80::/64"]
        rules = [r for r in self.ip("rule") + self.ip("-6 rule") if r["priority"] in (512, 1536)]
        return [*self.veths(), *routes, *rules]

    def link_of(self, eni):
        return next(
            link["ifname"] for link in self.ip("link") if link["address"] == eni["MacAddress"]
        )

    # EC2

    def enis(self):
        """Those attached, in the order of their device numbers."""
        found = nodes.enis(self.lab, "attachment.instance-id", self.instance_id)
        return sorted(found, key=lambda eni: eni["Attachment"]["DeviceIndex"])

    def tagged_enis(self):
        """Those with the instance's tag, attached or not, except the primary ENI."""
        found = nodes.enis(self.lab, "tag:node.k8s.amazonaws.com/instance_id", self.instance_id)
        return [eni for eni in found if eni["NetworkInterfaceId"] != self.primary_eni]

    def held(self):
        """The device number of each address that EC2 has assigned for pods."""
        return {
            address: eni["Attachment"]["DeviceIndex"]
            for eni in self.enis()
            for block in nodes.blocks(eni)
            for address in block
        }

    def prefixes6(self):
        """The device number of each IPv6 prefix that EC2 has assigned."""
        return {
            prefix: eni["Attachment"]["DeviceIndex"]
            for eni in self.enis()
            for prefix in nodes.prefixes6(eni)
        }

    def calls(self, action=""):
        log = self.lab.call_log()
        return [
            c for c in log if c["instance"] == self.instance_id and c["action"].startswith(action)
        ]

    def create_by_hand(self, addresses, tags=None, description=""):
        listed = [{"Key": key, "Value": value} for key, value in (tags or {}).items()]
        tagging = [{"ResourceType": "network-interface", "Tags": listed}] if listed else []
        primary = self.enis()[0]
        return self.lab.ec2(
            "CreateNetworkInterface",
            SubnetId=primary["SubnetId"],
            Groups=[group["GroupId"] for group in primary["Groups"]],
            Description=description,
            TagSpecifications=tagging,
            **({"SecondaryPrivateIpAddressCount": addresses} if addresses else {}),
        )["NetworkInterface"]["NetworkInterfaceId"]

    def attach_by_hand(self, device, addresses, tags=None, description=""):
        eni = {"NetworkInterfaceId": self.create_by_hand(addresses, tags, description)}
        attachment = self.lab.ec2(
            "AttachNetworkInterface", InstanceId=self.instance_id, DeviceIndex=device, **eni
        )["AttachmentId"]
        bound = {"AttachmentId": attachment, "DeleteOnTermination": True}
        self.lab.ec2("ModifyNetworkInterfaceAttribute", Attachment=bound, **eni)
        eventually(lambda: f"ens{5 + device}" in self.sh("ip link"))

    def fault(self, name, **arguments):
        self.lab.fault(name, node=self.name, **arguments)

    def settle(self, enis=None, held=None, seconds=60):
        """Waits until the pool is at rest, with that many ENIs and addresses if they are given."""

        def settled():
            report = self.report()
            return (
                not report["pool"]["under_way"]
                and all(eni["state"] in ("up", "not ours") for eni in report["enis"])
                and report["pool"]["held"] == len(self.held())
                and enis in (None, len(report["enis"]))
                and held in (None, report["pool"]["held"])
            )

        try:
            eventually(settled, seconds, every=0.2)
        except AssertionError:
            print(self.report(), self.held())
            raise
