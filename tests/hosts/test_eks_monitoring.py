"""What EKS's node monitoring agent looks for, read in the places where it reads it."""

import json
import re

from tests.nodes import eventually

LOG = "/var/log/aws-routed-eni/ipamd.log"


def test_the_agent_finds_the_process_the_log_and_each_pods_rules_and_routes(launch):
    node = launch(MINIMUM_IP_TARGET=4, AWS_VPC_K8S_CNI_LOG_FILE=LOG)
    node.settle(enis=2, held=4)
    node.on_both_enis()
    assert "aws-k8s-agent" in node.sh("cat /proc/[0-9]*/comm 2>/dev/null || true").split()

    sandboxes = {pod.container_id: str(pod.address) for pod in node.lab.pods(node.name)}
    [card] = json.loads(node.get(61679, "/v1/enis")[1]).values()
    blocks = (b for eni in card["ENIs"].values() for b in eni["AvailableIPv4Cidrs"].values())
    entries = (entry for block in blocks for entry in block["IPAddresses"].values())
    keyed = (entry for entry in entries if all(entry["IPAMKey"].values()))
    assert {entry["IPAMKey"]["containerID"]: entry["Address"] for entry in keyed} == sandboxes
    rules, routes = node.sh("ip rule"), node.sh("ip route show table all")
    for address in sandboxes.values():
        assert re.search(rf"512:\s+from all to {address} lookup main", rules)
        assert re.search(rf"^{address} dev .+ scope link", routes, re.MULTILINE)
    [table] = re.findall(r"1536:\s+from .+ lookup (\w+)", rules)
    assert re.search(rf"default via .+ dev .+ table {table}\b", routes)

    def checkpoint():
        allocations = json.loads(node.path("/run/aws-node/ipam.json").read_text())["allocations"]
        return {each["containerID"]: each["ipv4"] for each in allocations}

    eventually(lambda: checkpoint() == sandboxes)

    shortage = "InsufficientFreeAddressesInSubnet"
    node.fault("error", action="AssignPrivateIpAddresses", code=shortage)
    node.restart(MINIMUM_IP_TARGET=5)
    eventually(lambda: shortage in node.path(LOG).read_text())
    assert node.stop() == 0
    assert node.path(LOG).read_text().count("Starting L-IPAMD") == 2
    assert set(node.path(LOG).read_text().splitlines()) <= set(node.log().splitlines())


def test_a_log_file_that_cannot_be_written_does_not_stop_the_daemon(launch):
    node = launch(AWS_VPC_K8S_CNI_LOG_FILE="/proc/none/ipamd.log")
    assert "the log is not written to /proc/none/ipamd.log" in node.log()
