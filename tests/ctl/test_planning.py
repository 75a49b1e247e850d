"""`max-pods`, `plan` and `iam-policy`, and the shell's completion. All run inside a lab node."""

import json

import pytest

from ipamd.aws import iam


@pytest.fixture
def node(launch):
    return launch(start=False)


@pytest.fixture
def laptop(node, tmp_path):
    """Runs ipamctl with no credentials, and no variable that names a metadata service.

    The configuration file sends botocore to the lab's, which would give credentials if asked.
    """
    endpoint = node.sh("echo $AWS_EC2_METADATA_SERVICE_ENDPOINT")
    (tmp_path / "config").write_text(f"[default]\nec2_metadata_service_endpoint = {endpoint}\n")
    prefix = [
        "env",
        "-u",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        f"AWS_CONFIG_FILE={tmp_path}/config",
    ]
    return lambda *words, **env: node.run(*prefix, "ipamctl", *words, env=env)


def said(done):
    """Standard error, less its wrapping and the frame around a usage error."""
    return " ".join(done.stderr.replace("│", " ").split())


def test_max_pods_asks_ec2_and_prints_the_number_alone(node):
    done = node.run("ipamctl", "max-pods", " M5.Large ")
    assert (done.returncode, done.stdout, done.stderr) == (0, "29\n", "")
    assert len(node.calls("DescribeInstanceTypes")) == 1


@pytest.mark.parametrize(
    ("words", "number"),
    [
        ("m5.large --custom-networking", 20),
        ("m5.large --max-eni 1", 11),
        ("m5.large --prefixes", 110),
        ("m5.large --prefixes --uncapped", 434),
        ("m5.24xlarge --prefixes", 250),
        ("t3.nano --prefixes", 34),
        ("p4d.24xlarge", 737),  # one of its four network cards
    ],
)
def test_max_pods_follows_its_flags(node, words, number):
    done = node.run("ipamctl", "max-pods", *words.split(), "--offline", "-o", "json")
    assert json.loads(done.stdout)["max_pods"] == number


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["m5.lrage"], "us-east-1 has no instance type 'm5.lrage'; did you mean m5.large"),
        (["m5-large", "--offline"], "did you mean m5.large"),
        (["[red]\033[2J", "--offline"], r"'[red]\x1b[2j'"),
        (["t2.small", "--prefixes", "--offline"], "t2.small cannot take prefixes"),
        (["m5.large", "--region", "us-east-1a"], "not an AWS region"),
    ],
)
def test_max_pods_says_what_is_wrong(node, words, cause):
    done = node.run("ipamctl", "max-pods", *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in said(done)


def test_without_credentials_or_a_region_the_limits_come_from_moto(node, laptop):
    for env, lack in (({}, "no AWS region"), ({"AWS_REGION": "us-east-1"}, "no AWS credentials")):
        done = laptop("max-pods", "t3.small", **env)
        assert (done.returncode, done.stdout) == (0, "11\n")
        assert lack in said(done)
        assert "from moto's list" in said(done)
    assert node.calls() == []


def test_metadata_gives_credentials_only_when_asked_for(laptop):
    done = laptop("subnets", "--cluster", "blue", "--region", "us-east-1")
    assert done.returncode == 1
    assert "no AWS credentials were found; set AWS_PROFILE" in said(done)
    done = laptop("max-pods", "t3.small", "--region", "us-east-1", "--instance-role")
    assert (done.stdout, done.stderr) == ("11\n", "")


def test_without_moto_too_it_says_what_to_set(laptop, tmp_path):
    (tmp_path / "moto.py").touch()  # hides the real one, and has no list
    done = laptop("plan", "t3.small", "--pods", "1", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "set AWS_REGION" in said(done)
    assert "install routed-eni[lab]" in said(done)


def test_a_profile_that_does_not_exist_is_named(laptop):
    done = laptop("max-pods", "t3.small", AWS_PROFILE="prdo")
    assert done.returncode == 1
    assert "(prdo) could not be found; check AWS_PROFILE" in said(done)


@pytest.mark.parametrize(
    "settings",
    [
        {"WARM_IP_TARGET": 2, "MINIMUM_IP_TARGET": 5},
        {"ENABLE_PREFIX_DELEGATION": "true", "WARM_PREFIX_TARGET": 1},
    ],
)
def test_plan_agrees_with_a_real_node(launch, settings):
    node = launch(**settings)
    typed = ", ".join(f"{name.lower()} = {value}" for name, value in settings.items())
    done = node.run("ipamctl", "plan", "t3.small", "--pods", "5", "-s", typed, "-o", "json")
    [plan] = json.loads(done.stdout)["plans"]
    node.add_in_turn(5)
    node.settle(enis=plan["node"]["enis"], held=plan["node"]["held"])
    assert plan["cluster"]["addresses"] == len(node.held()) + len(node.enis())


def test_plan_compares_the_usual_settings_in_80_columns(node):
    done = node.run("ipamctl", "plan", "m5.large", "--nodes", "5000", "--pods", "30", "--offline")
    assert done.returncode == 0
    assert max(map(len, done.stdout.splitlines())) <= 80
    words = " ".join(done.stdout.split())
    assert "PODS WITH NO ADDRESS 3 3 3 0 0" in words
    assert "subnet needed 4x/16" in words
    assert "(2) WARM_ENI_TARGET=1" in words


@pytest.mark.parametrize(
    ("settings", "status", "cause"),
    [
        ("WARM_IP_TAGRET=1", 2, "did you mean WARM_IP_TARGET?"),
        ("WARM_IP_TARGET=two", 2, "WARM_IP_TARGET is 'two'"),
        ("WARM_IP_TARGET=1,WARM_IP_TARGET=2", 2, "repeat --settings to compare"),
        ("MAX_ENI=1", 1, "5 pods do not fit on t3.small"),
    ],
)
def test_plan_says_what_is_wrong(node, settings, status, cause):
    done = node.run("ipamctl", "plan", "t3.small", "--pods", "5", "--offline", "-s", settings)
    assert done.returncode == status
    assert cause in said(done)


def test_iam_policy_prints_the_document_alone_or_nothing(node, laptop):
    done = laptop("iam-policy", "--cluster", " Blue ", "--vpc", "VPC-0A1B2C3D ", "--scope", "Node")
    assert (json.loads(done.stdout), done.stderr) == (
        iam.policy("Blue", "vpc-0a1b2c3d", "node"),
        "",
    )
    for cluster, vpc in (("*", "vpc-0a1b2c3d"), ("blue", "vpc-*")):
        done = laptop("iam-policy", "--cluster", cluster, "--vpc", vpc)
        assert (done.returncode, done.stdout) == (2, "")


def test_bash_completes_commands_options_and_choices(node, tmp_path):
    script = """
        ipamctl --install-completion >&2
        source ~/.bash_completions/ipamctl.sh
        function=$(complete -p ipamctl | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        offer() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); $function ipamctl; echo $COMPREPLY; }
        offer ipamctl max
        offer ipamctl cleanup --y
        offer ipamctl iam-policy --scope n
    """
    done = node.run("bash", "-ec", script, env={"HOME": str(tmp_path)})
    assert done.stdout.split() == ["max-pods", "--yes", "node"], done.stderr


def test_starting_ipamctl_loads_no_heavy_library(node):
    loaded = node.sh("python -c 'import sys, ipamd.ctl.main; print(*sys.modules)'").split()
    assert not {"botocore", "grpc", "moto", "pydantic", "pyroute2"} & set(loaded)
