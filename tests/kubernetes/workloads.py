"""Pods and Services for tests. Every pod serves HTTP on port 80 (IPv6: 86) and echoes on 7."""

import json
import secrets
import select
import subprocess
from typing import NamedTuple

import pytest

from ipamd.lab.kubernetes import images, programs
from ipamd.lab.spec import CONTROL_PLANE, INTERNET_ADDRESS

# The first test waits for the cluster, and on a new machine for the image's base too.
ON_THE_CLUSTER = [pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(1500)]
PATIENCE = 180

_SERVE = """
mkdir -p /www/cgi-bin && cd /www && echo ok >index.html
printf '#!/bin/sh\\necho; echo `hostname` $REMOTE_ADDR\\n' >cgi-bin/who && chmod +x cgi-bin/who
trap exit TERM
nc -ll -p 7 -e cat &
httpd -f -p 0.0.0.0:80 &
httpd -f -p '[::]:86' &
wait
"""


class Pod(NamedTuple):
    name: str
    node: str
    address: str


class Reply(NamedTuple):
    pod: str
    source: str  # the client's address, as the pod saw it


def template(app, node=None):
    container = {
        "name": "main",
        "image": images.BUSYBOX,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", _SERVE],
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 10},
        "ports": [{"containerPort": 80}],
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": app}},
    }
    spec = {
        "containers": [container],
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
        "topologySpreadConstraints": [spread],
    }
    return {"metadata": {"labels": {"app": app}}, "spec": spec}


def is_ready(thing):
    conditions = thing["status"].get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


class Space:
    def __init__(self, cluster):
        self.cluster = cluster
        self.name = f"test-{secrets.token_hex(4)}"
        self._conversations = []
        cluster.kubectl("create", "namespace", self.name)

    def kubectl(self, *arguments, input=None):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, input=input)

    def items(self, *arguments):
        return self.cluster.items(f"--namespace={self.name}", *arguments)

    def apply(self, document):
        return json.loads(self.kubectl("apply", "-ojson", "-f-", input=json.dumps(document)))

    def deploy(self, app, replicas=1, **options):
        spec = {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": app}},
            "template": template(app, **options),
        }
        self.apply(
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app}, "spec": spec}
        )

    def ready(self, app, count=1):
        """Waits until the kubelet's probes reach that many pods, and returns them."""
        self.cluster.wait(f"{app} has {count} pods", lambda: len(self.pods(app)) >= count)
        return self.pods(app)

    def pods(self, app):
        return [
            Pod(pod["metadata"]["name"], pod["spec"]["nodeName"], pod["status"]["podIP"])
            for pod in self.items("pods", f"-lapp={app}")
            if is_ready(pod)
        ]

    def expose(self, pod, **options):
        """A NodePort Service for this pod alone. Returns its address, and its HTTP node port."""
        self.kubectl("label", "pod", pod.name, f"pod={pod.name}")
        ports = [{"name": "http", "port": 80}, {"name": "echo", "port": 7}]
        spec = {"type": "NodePort", "selector": {"pod": pod.name}, "ports": ports, **options}
        metadata = {"name": f"to-{secrets.token_hex(4)}"}
        made = self.apply(
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
        )
        return made["spec"]["clusterIP"], made["spec"]["ports"][0]["nodePort"]

    def ask(self, client, address, port=80):
        """Who answers a pod or a host of the lab at this address, or None."""
        url = f"http://{address}:{port}/cgi-bin/who"
        fetch = ["busybox", "timeout", "5", "busybox", "wget", "-Y", "off", "-qO-", url]
        if isinstance(client, Pod):
            client, fetch = CONTROL_PLANE, self._in_pod(client, *fetch)
        done = self.cluster.lab.run(client, fetch)
        return Reply(*done.stdout.split()) if done.returncode == 0 and done.stdout else None

    def converse(self, pod, address, port=7):
        """Opens one TCP connection from a pod, which stays until the test ends."""
        command = self._in_pod(pod, "nc", str(address), str(port))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._conversations.append(self.cluster.lab.popen(CONTROL_PLANE, command, **pipes))
        return Conversation(self._conversations[-1])

    def events(self, reason):
        return self.items("events", f"--field-selector=reason={reason}")

    def remove(self):
        for process in self._conversations:
            process.kill()
            process.communicate()
        self.kubectl("delete", "deployments,replicasets,services,pods", "--all", "--wait=false")
        self.cluster.wait("the pods are gone", lambda: not self.items("pods"))
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false")

    def _in_pod(self, pod, *command):
        return [programs.find("kubectl"), "-n", self.name, "exec", "-i", pod.name, "--", *command]


class Conversation:
    def __init__(self, process):
        self._process = process

    def say(self, line):
        self._process.stdin.write(line)

    def hear(self):
        assert select.select([self._process.stdout], [], [], PATIENCE)[0], "nothing came"
        return self._process.stdout.readline()

    def echoes(self):
        self.say(line := f"{secrets.token_hex(8)}\n".encode())
        return self.hear() == line


def enis(cluster, node):
    """The addresses for pods that EC2 has on a node, by their ENI's device number."""
    instance = cluster.lab.nodes[node].instance_id
    attached = [{"Name": "attachment.instance-id", "Values": [instance]}]
    found = cluster.lab.ec2("DescribeNetworkInterfaces", Filters=attached)["NetworkInterfaces"]
    return {
        eni["Attachment"]["DeviceIndex"]: [
            each["PrivateIpAddress"] for each in eni["PrivateIpAddresses"] if not each["Primary"]
        ]
        for eni in found
    }


def on_secondary_eni(cluster, pods, node):
    primary = enis(cluster, node)[0]
    return [pod for pod in pods if pod.node == node and pod.address not in primary]


def call_the_internet(space, pod):
    """A connection from a pod to the internet: the pod's end, and the socket at the other."""
    with space.cluster.lab.socket("internet") as listener:
        listener.settimeout(PATIENCE)
        listener.bind((str(INTERNET_ADDRESS), 0))
        listener.listen()
        conversation = space.converse(pod, *listener.getsockname())
        server, _ = listener.accept()
    server.settimeout(PATIENCE)
    return conversation, server


def in_daemons_pod(cluster, node, *command, input=None):
    """Runs a command beside that node's daemon, and returns what it printed."""
    system = "--namespace=kube-system"
    [pod] = cluster.items(
        "pods", system, "-lk8s-app=aws-node", f"--field-selector=spec.nodeName={node}"
    )
    name = pod["metadata"]["name"]
    return cluster.kubectl(system, "exec", "-i", name, "--", *command, input=input or "")
