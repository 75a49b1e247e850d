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


@pytest.fixture
def node(launch, tmp_path):
    node = launch(WARM_IP_TARGET=1)
    job = {"job_name": "aws-node", "static_configs": [{"targets": [f"{node.address}:61678"]}]}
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


def values(node, query):
    query = query.replace("$instance", ".*").replace("$__rate_interval", "5m")
    found = [float(each["value"][1]) for each in api(node, "query", query=query)["result"]]
    return [value for value in found if not math.isnan(value)]


def scraped(node):
    try:
        return node.get(9090, "/-/ready")[0] == 200 and values(node, "up") == [1]
    except ConnectionRefusedError:
        return False


def test_every_query_of_the_dashboard_has_data_and_the_alerts_see_a_real_node(node):
    node.add(*"abcdefghi")  # more than are warm, so some wait
    node.refused("one-too-many")
    node.delete("a")

    queries = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", ())]
    assert queries

    def pending():
        return {alert["labels"]["alertname"] for alert in api(node, "alerts")["alerts"]}

    eventually(lambda: values(node, "ipamd_del_duration_seconds_count") == [1], every=0.3)
    assert [query for query in queries if not values(node, query)] == []
    eventually(lambda: "RoutedEniPodsGetNoAddress" in pending(), every=0.3)
    assert not pending() & {"RoutedEniDaemonDown", "RoutedEniSubnetNearlyFull"}

    names = set(re.findall(r"\b(?:awscni|ipamd)_\w+", (FOLDER / "alerts.yaml").read_text()))
    # This node enforces no NetworkPolicy. The tests of that read the gauge.
    assert names - set(api(node, "label/__name__/values")) == {"ipamd_policy_current"}
    nodes = DASHBOARD["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", nodes).groups()
    assert api(node, f"label/{label}/values", **{"match[]": metric}) == [f"{node.address}:61678"]

    node.stop()
    eventually(lambda: "RoutedEniDaemonDown" in pending(), every=0.3)
