"""A pool for a namespace, on real kubelets, with the rights and the definition of the chart."""

import json
from ipaddress import ip_address

from tests.kubernetes.workloads import ON_THE_CLUSTER, Space
from tests.vpc import Vpc

pytestmark = ON_THE_CLUSTER

AT_ONCE = ("--set", "updateStrategy.rollingUpdate.maxUnavailable=2")


def admits(cluster, node, pod):
    with cluster.lab.socket(node) as connection:
        connection.settimeout(1)
        return connection.connect_ex((pod.address, 80)) == 0


def take_enis(lab, subnet):
    """The daemon would give them back, but only once the next test had begun."""
    filters = [{"Name": "subnet-id", "Values": [subnet]}]
    for eni in lab.ec2("DescribeNetworkInterfaces", Filters=filters)["NetworkInterfaces"]:
        lab.fault("take-eni", eni=eni["NetworkInterfaceId"], delete=True)


def test_a_namespaces_pods_get_its_subnet_and_groups(cluster, space):
    other = Space(cluster)
    with Vpc(cluster.lab) as vpc:
        subnet, cidr = vpc.subnet()
        # The kubelet's probes do not cross the VPC, so the group need admit nobody.
        config = {
            "apiVersion": "crd.k8s.amazonaws.com/v1alpha1",
            "kind": "ENIConfig",
            "metadata": {"name": "pay", "annotations": {"routed-eni/namespaces": space.name}},
            "spec": {"subnet": subnet, "securityGroups": [vpc.group()]},
        }
        try:
            cluster.install(*AT_ONCE, env={"IPAMD_NAMESPACE_POOLS": "true"})
            cluster.kubectl("apply", "-f-", input=json.dumps(config))
            cluster.kubectl("annotate", "namespace", space.name, "routed-eni/eni-config=pay")
            cluster.wait_for_daemons()
            space.deploy("pay", node="node-1")
            other.deploy("web", node="node-2")
            [pay], [web] = space.ready("pay"), other.ready("web")

            assert [ip_address(pod.address) in cidr for pod in (pay, web)] == [True, False]
            assert space.ask(pay, web.address) == (web.name, pay.address)
            assert (admits(cluster, "node-1", web), admits(cluster, "node-2", pay)) == (True, False)
            assert space.events("FailedCreatePodSandBox") == []
            assert not any("forbidden" in cluster.daemon_log(node) for node in cluster.lab.nodes)
        finally:
            space.kubectl("delete", "deployments", "--all", "--cascade=foreground")
            other.remove()
            cluster.kubectl("delete", "eniconfigs", "--all")
            take_enis(cluster.lab, subnet)
            cluster.install(*AT_ONCE)
            cluster.wait_for_daemons()
