"""A real Prometheus, inside a lab node, scrapes the daemon and runs every query that we ship."""

import json
import math
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.nodes import eventually

FOLDER = Path(__file__).parents[2] / "packaging/monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
# This node has no ENA device and enforces no NetworkPolicy. Other tests read these metrics.
ABSENT_HERE = {
    "ipamd_ena_allowance_exceeded_total",
    "ipamd_policy_current",
    "ipamd_policy_drops_total",
}
EMPTY_HERE = {
    "Daemons that are down",
    "Dropped by NetworkPolicy",
    "Dropped by NetworkPolicy, by node",
    "Over an EC2 allowance",
    "Over an EC2 allowance, last hour",
}


@pytest.fixture
def node(launch, tmp_path):
    node = launch(WARM_IP_TARGET=1)
    target = {"targets": [f"{node.address}:61678"], "labels": {"node": node.name}}
    job = {"job_name": "aws-node", "static_configs": [target]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FOLDER / "alerts.yaml")],
        "scrape_configs": [job],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    argv = [
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        "--web.listen-address=127.0.0.1:9090",
    ]
    with node.lab.popen(node.name, argv, stdin=subprocess.DEVNULL) as prometheus:
        try:
            eventually(lambda: scraped(node), seconds=90, every=0.3)
            yield node
        finally:
            prometheus.kill()


def api(node, path, **parameters):
    status, body = node.get(9090, f"/api/v1/{path}?{urlencode(parameters)}")
    assert status == 200, body
    return json.loads(body)["data"]


def values(node, query, chosen=None):
    query = query.replace("$instance", ".*").replace("$node", chosen or node.name)
    query = query.replace("$__rate_interval", "5m")
    found = [float(each["value"][1]) for each in api(node, "query", query=query)["result"]]
    return [value for value in found if not math.isnan(value)]


def scraped(node):
    try:
        return node.get(9090, "/-/ready")[0] == 200 and values(node, "up") == [1]
    except ConnectionRefusedError:
        return False


def test_every_query_of_the_dashboard_has_data_and_the_alerts_see_a_real_node(node):
    node.fault("deny", action="DescribeSubnets")  # an EC2 error that no pod suffers from
    node.add(*"abcdefghi")  # more than are warm, so some wait
    node.refused("one-too-many")
    node.delete("a")

    panels = DASHBOARD["panels"]
    queries = {
        each["expr"]: panel["title"] for panel in panels for each in panel.get("targets", ())
    }

    def pending():
        return {alert["labels"]["alertname"] for alert in api(node, "alerts")["alerts"]}

    eventually(lambda: values(node, "sum(awscni_ec2api_error_count) > 0"), 60, 0.3)
    eventually(lambda: values(node, "ipamd_del_duration_seconds_count") == [1], every=0.3)
    assert {title for query, title in queries.items() if not values(node, query)} == EMPTY_HERE
    assert not any(values(node, query, "another-node") for query in queries)
    eventually(lambda: "RoutedEniPodsGetNoAddress" in pending(), every=0.3)
    assert not pending() & {"RoutedEniDaemonDown", "RoutedEniSubnetNearlyFull"}

    shipped = " ".join([*queries, (FOLDER / "alerts.yaml").read_text()])
    names = set(re.findall(r"\b(?:awscni|ipamd)_\w+", shipped))
    assert names - set(api(node, "label/__name__/values")) == ABSENT_HERE

    node.stop()
    eventually(lambda: "RoutedEniDaemonDown" in pending(), every=0.3)
    by_title = {title: query for query, title in queries.items()}
    assert values(node, by_title["Daemons down"]) == [1]
    assert values(node, by_title["Daemons that are down"]) == [0]
    selectors = DASHBOARD["templating"]["list"][1:]
    for selector, wanted in zip(selectors, (node.name, f"{node.address}:61678"), strict=True):
        query = selector["query"].replace("$node", node.name)
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        assert api(node, f"label/{label}/values", **{"match[]": series}) == [wanted]
