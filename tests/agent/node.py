"""The real agent on the real kernel, in the test's own process. The test reports what EC2 holds."""

import asyncio
import errno
import json
import os
import secrets
import socket
import subprocess
import time
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ipamd.agent.agent import assemble
from ipamd.agent.features import Features
from ipamd.agent.report import report
from ipamd.agent.startup import StartupInfo, find_pods
from ipamd.agent.supervisor import Supervisor
from ipamd.agent.wakeup import now
from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.datapath.namespace import scratch
from ipamd.datapath.netlink import queries
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.model import Attachment, Confirmed, Eni, Instance, Limits, Ownership, Place, Subnet
from ipamd.pool.steps import Assign, Describe
from ipamd.server.calls import Calls
from ipamd.store.database import Database, NodeRecord
from tests.nodes import Answer

SUBNET = Subnet("subnet-1", IPv4Network("10.0.0.0/16"))
LIMITS = Limits(enis=3, addresses_per_eni=10, prefixes=True)
NOWHERE = "http://127.0.0.1:1"
ENDPOINTS = {"AWS_EC2_ENDPOINT": NOWHERE, "AWS_EC2_METADATA_SERVICE_ENDPOINT": NOWHERE}


def eni(device, addresses, ownership=Ownership.CREATED):
    return Eni(
        id=f"eni-{device}",
        mac=f"02:00:00:00:00:0{device}",
        subnet=SUBNET,
        address=IPv4Address(f"10.0.{device}.10"),
        blocks=frozenset(IPv4Network(f"10.0.{device}.{11 + n}") for n in range(addresses)),
        ownership=ownership,
        attachment=Attachment(f"attach-{device}", Place(0, device), deleted_on_termination=True),
        prefixes6=frozenset([] if device else [IPv6Network("2001:db8:0:0:1::/80")]),
    )


INSTANCE = Instance(
    *("i-1", "t3.small", "us-east-1", "us-east-1a", "vpc-1", (SUBNET.cidr,), SUBNET),
    *(eni(0, 0).address, eni(0, 0).mac, (), IPv6Address("2001:db8::10")),
)


class Loop(asyncio.SelectorEventLoop):
    """Its clock can be stopped. Then a timer fires only when the test advances the clock."""

    stopped_at = None

    def time(self):
        return super().time() if self.stopped_at is None else self.stopped_at


def stop_clock():
    asyncio.get_running_loop().stopped_at = time.monotonic()


async def advance_clock(seconds):
    asyncio.get_running_loop().stopped_at += seconds
    for _ in range(20):
        await asyncio.sleep(0)


async def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        await asyncio.to_thread(time.sleep, 0.01)
    return value


def sh(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Pod:
    def __init__(self, node, name, annotations):
        self.node, self.namespace = node, scratch()
        self.path = f"/proc/{os.getpid()}/fd/{self.namespace.file}"
        self.config = {"runtimeConfig": {"io.kubernetes.cri.pod-annotations": annotations}}
        self.env = {
            "CNI_CONTAINERID": secrets.token_hex(8),
            "CNI_NETNS": self.path,
            "CNI_IFNAME": "eth0",
            "CNI_ARGS": f"K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}",
        }

    async def call(self, command, config=None, **env):
        return await self.node.call(command, self.config | (config or {}), **self.env | env)

    async def add(self):
        self.added = await self.call("ADD")
        self.address = self.added.addresses[0]
        self.veth = self.added.document["interfaces"][0]["name"]
        return self

    async def check(self):
        return await self.call("CHECK", {"prevResult": self.added.document})

    def sh(self, command):
        return sh(f"nsenter --net={self.path} {command}")

    def reaches(self, other, index=0):
        """Whether a datagram arrives, at the other pod's address with that index."""
        address = other.added.addresses[index]
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        with self.namespace.entered():
            sender = socket.socket(family, socket.SOCK_DGRAM)
        with other.namespace.entered():
            receiver = socket.socket(family, socket.SOCK_DGRAM)
        with sender, receiver:
            receiver.bind(("", 0))
            receiver.settimeout(0.5)
            try:
                sender.sendto(b"x", (str(address), receiver.getsockname()[1]))
                return receiver.recv(1) == b"x"
            except OSError:
                return False

    def vanish(self):
        self.node.pods.remove(self)
        self.namespace.close()


class Node:
    def __init__(self, folder):
        self.folder, self.pods, self._vpc, self._tasks = folder, [], scratch(), set()
        self.plug_in(eni(0, 0))
        sh(f"""ip link set lo up; ip link set ens0 up; ip address add {INSTANCE.address}/16 dev ens0
            ip address add {INSTANCE.address6}/64 dev ens0 nodad
            ip route add default via 10.0.0.1""")

    def plug_in(self, new):
        vpc, number = f"/proc/{os.getpid()}/fd/{self._vpc.file}", new.device
        sh(f"ip link add ens{number} address {new.mac} type veth peer name e{number} netns {vpc}")
        self.set_carrier(new, True)

    def set_carrier(self, of, on):
        vpc = f"/proc/{os.getpid()}/fd/{self._vpc.file}"
        sh(f"nsenter --net={vpc} ip link set e{of.device} {'up' if on else 'down'}")

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def start(self, *enis, **env):
        """Call it again for a restart."""
        await self.stop()
        given = {"IPAMD_NAT_BACKEND": "nftables", "IP_COOLDOWN_PERIOD": 0} | ENDPOINTS | env
        features = Features({name: str(value) for name, value in given.items()})
        database, host = Database(self.folder), Netlink()
        recovered = find_pods(host, database, "eni")
        record = NodeRecord(INSTANCE, LIMITS, Confirmed())
        ec2 = Ec2(Client(INSTANCE.region, NOWHERE), INSTANCE, "", {})
        self.agent = assemble(
            StartupInfo(features, self.folder, database, record, ec2, host, recovered)
        )
        await self.agent.adopt_pods()
        self.ec2_reports(*enis or [eni(0, 4)])
        await self.agent.take_over_kernel()
        others = asyncio.all_tasks()
        self._supervisor = Supervisor()
        self._supervisor.start(self.agent.local_tasks())
        self._tasks = asyncio.all_tasks() - others

    def ec2_reports(self, *enis):
        state = self.agent.state
        state.request_resync()
        steps, _ = state.begin_steps({}, None)
        [describe] = [step for step in steps if isinstance(step, Describe)]
        state.step_succeeded(describe, list(enis))

    def ec2_assigns(self, count):
        """Answers the pool's request for more addresses on the primary ENI."""
        state = self.agent.state
        steps, _ = state.begin_steps(self.agent.warm_pool.wanted, now())
        [assign] = [step for step in steps if isinstance(step, Assign)]
        state.step_succeeded(assign, eni(0, count).blocks)

    def pod(self, name="web", **annotations):
        self.pods.append(Pod(self, name, {f"routed-eni/{k}": v for k, v in annotations.items()}))
        return self.pods[-1]

    async def call(self, command, config=None, **env):
        stdin = json.dumps({"cniVersion": "1.1.0", "name": "aws-cni"} | (config or {})).encode()
        variables = {k.encode(): v.encode() for k, v in (env | {"CNI_COMMAND": command}).items()}
        status, stdout = await Calls(self.agent, lambda: None).answer(variables, stdin)
        return Answer(status, json.loads(stdout) if stdout else None)

    def report(self):
        return report(self.agent, ready=True)

    def addresses(self):
        """The report's entry for each address of the ENIs."""
        entries = (each for one in self.report()["enis"] for each in one["addresses"])
        return {IPv4Address(each["address"]): each for each in entries}

    def kernel_state(self):
        found = queries.snapshot(self.agent.wiring.host)
        links = {(link.name, link.up, link.mtu) for link in found.links.values()}
        return links, found.routes, found.rules

    @contextmanager
    def failing_request(self, number):
        """The daemon's netlink socket fails that one send, as if the kernel had no memory."""
        host, sent = self.agent.wiring.host, []

        class Failing(socket.socket):
            def send(self, data):
                sent.append(data)
                if len(sent) == number:
                    raise OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS))
                return super().send(data)

        real, host.socket = host.socket, Failing(fileno=os.dup(host.socket.fileno()))
        try:
            yield
        finally:
            host.socket.close()
            host.socket = real

    def close(self):
        for namespace in (self._vpc, *(pod.namespace for pod in self.pods)):
            namespace.close()
