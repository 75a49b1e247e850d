"""`ipamctl status` and `ipamctl pods`."""

import json
import subprocess
import sys

from ipamd.ctl.status import pod_lines
from tests.ctl.on_node import fits, ipamctl, on_terminal
from tests.nodes import eventually


def test_status_shows_slots_and_room_and_colours_only_a_terminal(launch):
    node = launch(WARM_ENI_TARGET=1, IP_COOLDOWN_PERIOD=600)
    node.add("web", "db")
    node.delete("db")
    node.settle(enis=2, held=6)
    subnets = node.lab.ec2("DescribeSubnets", SubnetIds=[node.enis()[0]["SubnetId"]])["Subnets"]
    free = subnets[0]["AvailableIpAddressCount"]
    eventually(lambda: node.report()["node"]["subnet_free"] == free)
    text = ipamctl(node, "status").stdout
    assert fits(text)
    assert "1 used, 4 warm, 1 cooling" in text
    assert "room for 8 more pods, of 9" in text
    assert f"{free} free" in text
    assert "\033[" in on_terminal(node, "status")
    assert "\033" not in on_terminal(node, "status", env={"NO_COLOR": "1"})


def test_the_list_of_pods_fits_a_long_name_and_both_addresses():
    first, second = "192.168.100.200", "2001:db8:1234:5678:9abc:def0:1234:5678"
    pod = {"namespace": "default", "name": "coredns-5d78c9869d-abcde", "eni": "eni-" + "0" * 17}
    lines = list(pod_lines([pod | {"address": first, "addresses": [first, second]}]))
    assert fits("\n".join(lines))
    assert lines[1:] == [f"{first}  {pod['eni']}  default/{pod['name']}", f"  and {second}"]


def test_status_loads_none_of_the_heavy_libraries(launch):
    script = "import sys; from ipamd.ctl.main import main; sys.argv[1:] = ['status']; main()"
    done = launch().run(sys.executable, "-X", "importtime", "-c", script)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in loaded) == (0, True)
    assert loaded.isdisjoint({"boto3", "grpc", "ipamd.config", "pyroute2"})


def test_status_names_a_pod_whose_address_was_taken(launch, lab):
    node = launch()
    address = node.add("web")["web"]
    node.stop()
    lab.fault("take-address", address=str(address), keep=True)
    node.start()
    eventually(lambda: node.report()["pods"][0]["eni"] is None, 60)
    assert f"Stranded default/web ({address})" in ipamctl(node, "status").stdout


def test_a_watch_in_a_pipe_prints_changes_and_outlives_the_daemon(launch, lab):
    node = launch()
    command = ["ipamctl", "status", "--watch", "-o", "json"]
    with lab.popen(node.name, command, stdout=subprocess.PIPE) as watch:
        try:
            reports = map(json.loads, watch.stdout)
            assert next(reports)["pods"] == []
            node.add("web")
            assert any(report["pods"] for report in reports)
            node.stop()
            assert any("does not answer" in report.get("error", "") for report in reports)
        finally:
            watch.kill()
