"""What existing dashboards and scripts read from amazon-vpc-cni-k8s is there, by the same names."""

import json
import re
from datetime import datetime
from pathlib import Path

from tests.nodes import eventually

MANUAL = Path(__file__).parents[2] / "docs/monitoring.md"
COMPATIBLE = {
    "gauge": "eni_allocated eni_max ip_max total_ip_addresses assigned_ip_addresses "
    "total_ipv4_prefixes assigned_ip_per_cidr{cidr} assigned_ip_per_eni{eni} "
    "ipamd_action_inprogress{fn} build_info{goversion,version} connmark_backend{backend}",
    "counter": "add_ip_req_count del_ip_req_count{reason} no_available_ip_addresses "
    "ipamd_error_count{fn} reconcile_count{fn} ec2api_req_count{fn} ec2api_error_count{fn} "
    "aws_api_error_count{api,error} aws_utils_error_count{error,fn} force_removed_enis "
    "force_removed_ips connmark_reconcile_total{result} pod_eni_error_count{fn}",
    "histogram": "ipamd_startup_duration_seconds{failure_reason,success,with_api_server} "
    "ipamd_node_initialization_duration_seconds{success}",
    "summary": "aws_api_latency_ms{api,error,status}",
}


def families(node):
    """Each family that has a sample, as name{labels}, with its type.

    From the raw text, since prometheus-client's parser adds _total to counters.
    """
    text = node.get(61678, "/metrics")[1]
    found = {}
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", text, re.M):
        sample = name + ("_count" if kind in ("summary", "histogram") else "")
        for labels in re.findall(rf"^{sample}({{.*}})? \S+$", text, re.M):
            keys = ",".join(sorted(re.findall(r'(\w+)="', labels)))
            found[f"{name}{{{keys}}}" if keys else name] = kind
    return found


def test_a_fresh_node_has_every_series_and_the_manual_lists_them(launch):
    node = launch()
    eventually(lambda: "ipamd_subnet_free_addresses{subnet}" in families(node))
    found = families(node)
    assert {name: kind for name, kind in found.items() if name.startswith("awscni_")} == {
        f"awscni_{name}": kind for kind, names in COMPATIBLE.items() for name in names.split()
    }
    listed = re.findall(r"^\| `((?:awscni|ipamd)_\S+)` \| (\w+) \|", MANUAL.read_text(), re.M)
    assert dict(listed) == {k: v for k, v in found.items() if not k.startswith("process_")}
    for name in ("ec2api_error_count", "ipamd_error_count", "del_ip_req_count"):
        assert node.metric(f"awscni_{name}") == 0
    assert node.metric("awscni_connmark_reconcile_total") > 0
    seconds = "awscni_ipamd_{}_duration_seconds_sum".format
    assert node.metric(seconds("startup")) > 0
    assert node.metric(seconds("node_initialization")) > 0


def test_metrics_and_introspection_agree_with_ec2(lab, launch):
    node = launch(start=False, WARM_IP_TARGET=1, IP_COOLDOWN_PERIOD=600, MANAGE_UNTAGGED_ENI=0)
    subnet = node.enis()[0]["SubnetId"]
    other = lab.ec2("CreateNetworkInterface", SubnetId=subnet)["NetworkInterface"]
    attachment = lab.ec2(
        "AttachNetworkInterface",
        NetworkInterfaceId=other["NetworkInterfaceId"],
        InstanceId=node.instance_id,
        DeviceIndex=2,
    )
    lab.ec2(
        "ModifyNetworkInterfaceAttribute",
        NetworkInterfaceId=other["NetworkInterfaceId"],
        Attachment={"AttachmentId": attachment["AttachmentId"], "DeleteOnTermination": True},
    )
    node.start()
    pods = node.add_in_turn(4)
    node.delete("p0")
    node.settle(enis=3, held=5)
    wanted = {
        "awscni_eni_allocated": 2,
        "awscni_eni_max": 2,
        "awscni_ip_max": 6,
        "awscni_total_ip_addresses": 5,
        "awscni_assigned_ip_addresses": 3,
        "awscni_assigned_ip_per_eni": 3,
        "awscni_assigned_ip_per_cidr": 3,
        "awscni_add_ip_req_count": 4,
        "awscni_del_ip_req_count": 1,
        "awscni_ec2api_req_count": len(node.calls()),
        "ipamd_warm_addresses": 1,
        "ipamd_cooling_addresses": 1,
        "ipamd_subnet_addresses": 4091,
    }
    assert {name: node.metric(name) for name in wanted} == wanted

    def route(name):
        status, body = node.get(61679, f"/v1/{name}")
        assert status == 200
        return json.loads(body)

    [(card, pool)] = route("enis").items()
    assert (card, pool["TotalIPs"], pool["AssignedIPs"]) == ("0", 5, 3)
    assert [
        (e["ID"], e["IsPrimary"], e["DeviceNumber"], e["SubnetID"]) for e in pool["ENIs"].values()
    ] == [
        (eni["NetworkInterfaceId"], device == 0, device, subnet)
        for device, eni in enumerate(node.enis()[:2])
    ]
    block = pool["ENIs"][node.primary_eni]["AvailableIPv4Cidrs"][f"{pods['p1']}/32"]
    entry = block["IPAddresses"][str(pods["p1"])]
    assert block["IsPrefix"] is False
    assert entry.keys() == {"Address", "IPAMKey", "IPAMMetadata", "AssignedTime", "UnassignedTime"}
    assert entry["IPAMMetadata"]["k8sPodName"] == "p1"
    assert datetime.fromisoformat(entry["AssignedTime"]).year > 2000
    [container] = (pod.container_id for pod in lab.pods(node.name) if pod.name == "p1")
    assert entry["IPAMKey"] == {
        "networkName": "aws-cni",
        "containerID": container,
        "ifName": "eth0",
    }
    assert route("eni-configs") == "default"
    assert route("ipamd-env-settings")["WARM_IP_TARGET"] == 1
    assert route("networkutils-env-settings")["AWS_VPC_ENI_MTU"] == 9001

    # With nothing to change, the reading that a daemon takes at its start is the truth.
    node.restart()
    [described] = lab.ec2("DescribeSubnets", SubnetIds=[subnet])["Subnets"]
    free = described["AvailableIpAddressCount"]
    eventually(lambda: node.metric("ipamd_subnet_free_addresses", subnet=subnet) == free)


def test_subnet_room_is_absent_and_not_zero_when_ec2_will_not_say(launch):
    node = launch(start=False)
    node.fault("deny", action="DescribeSubnets")
    node.start()
    eventually(lambda: node.metric("awscni_ec2api_error_count", fn="DescribeSubnets"))
    assert "ipamd_subnet_free_addresses{subnet}" not in families(node)


def test_steps_have_the_names_that_were_released_in_metrics_and_in_json(launch):
    node = launch(start=False, WARM_IP_TARGET=4)
    node.fault("slow", action="ModifyNetworkInterfaceAttribute", seconds=3)
    node.start()
    eventually(lambda: node.report()["pool"]["under_way"] == ["bind"])
    text = node.get(61678, "/metrics")[1]
    running = dict(re.findall(r'^awscni_ipamd_action_inprogress{fn="(\w+)"} (\S+)$', text, re.M))
    idle = "Look Assign AssignPrefix6 Reclaim Unassign Create Attach Remove"
    assert running == {"Bind": "1.0"} | dict.fromkeys(idle.split(), "0.0")
