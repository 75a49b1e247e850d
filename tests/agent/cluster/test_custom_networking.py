"""The node's own pool, as its ENIConfig describes it."""

import pytest

from tests.nodes import eventually

pytestmark = pytest.mark.xdist_group("apiserver")

ON = {"AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG": True, "IP_COOLDOWN_PERIOD": 0}
KEY = "k8s.amazonaws.com/eniConfig"


def test_pods_are_in_the_subnet_of_the_eni_config_that_the_node_names(join, admin, subnet, group):
    ours = group(admits=["10.0.0.0/8"])
    cidrs = {}
    for name in ("default", "labelled", "annotated", "external"):
        subnet_id, cidrs[name] = subnet(secondary=True)
        admin.config(name, subnet_id, [ours])
    member, other = join(instance_type="m5.4xlarge", **ON), join()
    node = member.node
    address, neighbour = node.add("web")["web"], other.node.add("db")["db"]

    assert address in cidrs["default"]
    assert node.lab.connect(f"{node.name}/web", f"{other.node.name}/db", neighbour) == address
    assert node.seen_by_internet("web") == node.address
    assert node.reachable("web", address)
    assert 0 not in node.held().values()
    assert [each["GroupId"] for each in node.enis()[1]["Groups"]] == [ours]

    def moves_to(name):
        def attempt():
            placed = member.starts("probe")
            node.delete("probe")
            return placed in cidrs[name]

        eventually(attempt, 60)

    member.mark(labels={KEY: "labelled"})
    moves_to("labelled")
    member.mark(annotations={KEY: "annotated"})
    moves_to("annotated")
    member.mark(labels={"vpc.amazonaws.com/externalEniConfig": "external"})
    moves_to("external")
    assert node.reachable("web", address)

    node.stop()
    member.relay.cut()
    member.start(watching=False)
    assert node.add("alone")["alone"] in cidrs["external"]


def test_each_fault_of_an_eni_config_is_named_and_none_needs_a_restart(join, admin, subnet):
    admin.undefine()
    (near, cidr), (far, _) = subnet(), subnet(zone="us-east-1b")
    member = join(start=False, **ON)
    member.mark(labels={KEY: "pods"})
    member.start(wait=False)

    def reported(*words):
        eventually(lambda: any(all(w in line for w in words) for line in member.warnings()), 60)

    reported("CustomResourceDefinition eniconfigs.crd.k8s.amazonaws.com")
    eventually(lambda: "CustomResourceDefinition" in member.condition().get("message", ""))
    admin.define()
    reported("ENIConfig pods does not exist")
    eventually(lambda: "ENIConfig pods does not exist" in member.node.get(61678, "/readyz")[1])
    assert member.node.get(61678, "/readyz")[0] == 503
    admin.config("pods", "10.0.0.0/24")
    reported("ENIConfig pods", "'10.0.0.0/24' in spec.subnet")
    admin.config("pods", near, securitygroups=["sg-0a1b2c3d"])
    reported("ENIConfig pods", "spec.securitygroups")
    admin.config("pods", far)
    reported("ENIConfig pods", far, "us-east-1b")
    admin.config("pods", near, ["sg-0123456789abcdef0"])
    reported("sg-0123456789abcdef0")
    assert not member.node.held()

    admin.config("pods", near)
    address = member.starts("web")
    assert address in cidr
    assert member.node.reachable("web", address)
    eventually(lambda: member.condition()["status"] == "False")
    eventually(lambda: member.node.get(61678, "/readyz")[0] == 200)
