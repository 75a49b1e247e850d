"""The chart's PodMonitor is optional, and finds the DaemonSet's pods and port."""

import subprocess
from pathlib import Path

import yaml

from ipamd.lab.kubernetes import programs

CHART = Path(__file__).parents[2] / "packaging/chart"


def rendered(*values):
    argv = [programs.find("helm"), "template", "routed-eni", CHART, "--namespace=kube-system"]
    argv += [f"--kube-version={programs.VERSION}", *(f"--set={value}" for value in values)]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def test_there_is_no_podmonitor_unless_asked_for():
    assert "PodMonitor" not in rendered()


def test_the_podmonitor_selects_the_daemons_as_the_job_that_the_alerts_expect():
    found = rendered(
        "podMonitor.create=true", "podMonitor.interval=15s", "podMonitor.labels.release=watch"
    )
    monitor, pod = found["PodMonitor"], found["DaemonSet"]["spec"]["template"]
    labels = pod["metadata"]["labels"]
    assert monitor["metadata"]["labels"]["release"] == "watch"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["spec"]["jobLabel"]] == "aws-node"
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    assert (ports[endpoint["port"]], endpoint["interval"]) == (61678, "15s")
