"""Each alert fires on the trouble it names, stays quiet on the near miss, and links to help."""

import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
RULES = ROOT / "packaging/monitoring/alerts.yaml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
RISING, ONCE, ZERO = "0+1x60", "0x20 1x39", "0x60"


def steady(value):
    return f"{value}x60"


def add_times(instance, within_five_seconds):
    name = "ipamd_add_duration_seconds_bucket"
    counts = {"5": within_five_seconds, "10": RISING, "+Inf": RISING}
    return {f'{name}{{instance="{instance}",le="{le}"}}': each for le, each in counts.items()}


def reading(instance, subnet, free, age):
    labels = f'{{instance="{instance}",subnet="{subnet}"}}'
    return {
        f"ipamd_subnet_addresses{labels}": steady(251),
        f"ipamd_subnet_free_addresses{labels}": steady(free),
        f"ipamd_subnet_reading_age_seconds{labels}": steady(age),
    }


def exceeded(instance, allowance, values):
    labels = f'{{instance="{instance}",eni="e",allowance="{allowance}"}}'
    return {f"ipamd_ena_allowance_exceeded_total{labels}": values}


# An hour of samples, a minute apart, and the labels of the one alert that fires at its end.
CASES = {
    "RoutedEniDaemonDown": (
        {
            'up{job="aws-node",instance="bad"}': ZERO,
            'up{job="aws-node",instance="restarting"}': "1x57 0 0 0",
            'up{job="other",instance="bad"}': ZERO,
        },
        {"job": "aws-node", "instance": "bad"},
    ),
    "RoutedEniPodsGetNoAddress": (
        {
            'awscni_no_available_ip_addresses{instance="bad"}': RISING,
            'awscni_no_available_ip_addresses{instance="recovered"}': ONCE,
        },
        {"instance": "bad"},
    ),
    "RoutedEniPodsStranded": (
        {
            'ipamd_stranded_pods{instance="bad"}': steady(1),
            'ipamd_stranded_pods{instance="reclaiming"}': "0x58 1 1",
        },
        {"instance": "bad"},
    ),
    "RoutedEniNodeFull": (
        {
            'ipamd_room_pods{instance="bad"}': ZERO,
            'ipamd_room_pods{instance="one-left"}': steady(1),
        },
        {"instance": "bad"},
    ),
    "RoutedEniConntrackNearlyFull": (
        {
            'ipamd_conntrack_entries{instance="bad"}': steady(910),
            'ipamd_conntrack_limit{instance="bad"}': steady(1000),
            'ipamd_conntrack_entries{instance="busy"}': steady(890),
            'ipamd_conntrack_limit{instance="busy"}': steady(1000),
        },
        {"instance": "bad"},
    ),
    "RoutedEniAllowanceExceeded": (
        exceeded("bad", "linklocal", RISING)
        | exceeded("once", "conntrack", "0x50 900x9")
        | exceeded("bursty", "bw_in", "0+600x60"),
        {"instance": "bad", "allowance": "linklocal"},
    ),
    "RoutedEniSubnetNearlyFull": (
        reading("a", "filled", free=20, age=5)
        | reading("b", "filled", free=200, age=9000)
        | reading("c", "emptied", free=200, age=5)
        | reading("d", "emptied", free=20, age=9000),
        {"subnet": "filled"},
    ),
    "RoutedEniAddsSlow": (add_times("bad", ZERO) | add_times("quick", RISING), {"instance": "bad"}),
    "RoutedEniEc2Throttled": (
        {
            'ipamd_ec2_throttled_total{instance="a",action="Assign"}': "0+2x60",
            'ipamd_ec2_throttled_total{instance="b",action="Assign"}': "0+2x60",
            'ipamd_ec2_throttled_total{instance="a",action="Attach"}': RISING,
        },
        {"action": "Assign"},
    ),
    "RoutedEniEc2CallsFailing": (
        {
            'awscni_aws_api_error_count{instance="bad",api="A",error="AuthFailure"}': RISING,
            'awscni_aws_api_error_count{instance="a",api="A",error="InternalError"}': "0x50 1x9",
            'awscni_aws_api_error_count{instance="a",api="A",error="RequestLimitExceeded"}': RISING,
        },
        {"instance": "bad", "api": "A", "error": "AuthFailure"},
    ),
    "RoutedEniRepairsRepeating": (
        {
            'ipamd_repairs_total{instance="bad",kind="rule"}': RISING,
            'ipamd_repairs_total{instance="once",kind="rule"}': "0x55 40x4",
        },
        {"instance": "bad", "kind": "rule"},
    ),
    "RoutedEniPolicyStale": (
        {
            'ipamd_policy_current{instance="bad"}': ZERO,
            'ipamd_policy_current{instance="restarting"}': "1x57 0 0 0",
        },
        {"instance": "bad"},
    ),
    "RoutedEniDaemonErrors": (
        {
            'awscni_ipamd_error_count{instance="bad",fn="store"}': RISING,
            'awscni_ipamd_error_count{instance="once",fn="ADD"}': "0x55 1x4",
        },
        {"instance": "bad", "fn": "store"},
    ),
}


def promtool_case(name):
    series, labels = CASES[name]
    annotations = {
        key: re.sub(r"{{ \$labels\.(\w+) }}", lambda found: labels[found[1]], text)
        for key, text in ALERTS[name]["annotations"].items()
    }
    alert = {"exp_labels": labels | ALERTS[name]["labels"], "exp_annotations": annotations}
    return {
        "interval": "1m",
        "input_series": [{"series": each, "values": values} for each, values in series.items()],
        "alert_rule_test": [{"eval_time": "60m", "alertname": name, "exp_alerts": [alert]}],
    }


def test_promtool_sees_each_alert_fire_for_the_bad_case_alone(tmp_path):
    tests = {"rule_files": [str(RULES)], "tests": [promtool_case(name) for name in ALERTS]}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    argv = ["promtool", "test", "rules", tmp_path / "tests.yaml"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_links_to_a_section_that_names_it():
    sections = re.split(r"^###? ", (ROOT / "docs/troubleshooting.md").read_text(), flags=re.M)
    by_anchor = {
        re.sub(r"[^\w -]", "", text.partition("\n")[0].lower()).replace(" ", "-"): text
        for text in sections
    }
    for name, rule in ALERTS.items():
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert page == "docs/troubleshooting.md"
        assert name in by_anchor[anchor]
