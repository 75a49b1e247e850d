"""The archive for a bug report. Every secret here is made up."""

import json
import tarfile

import pytest

from ipamd.diagnose.redaction import Redactor
from tests.ctl.on_node import as_json, ipamctl

SECRET_KEY = "made0Up/" * 5
IN_TEXT = {
    "ASIAMADEUPMADEUP0000": "signed with {} today",
    SECRET_KEY: "the key is {}.",
    "eyJtYWRl.eyJ1cCI6.c2lnbmVk": "got {} from the kubelet",
    "opaque-bearer-value": "Authorization: Bearer {}",
    "hunter2": "proxy http://admin:{}@proxy.example:3128 refused",
    "two words": '{{"password": "{}"}}',
    "escaped-value": r'{{"message": "{{\"SessionToken\": \"{}\"}}"}}',
    "in-a-query": "GET /?X-Amz-Security-Token={}",
    "bWFkZSB1cA": "-----BEGIN EC PRIVATE KEY-----\n{}\n-----END EC PRIVATE KEY-----",
}


def members(path):
    with tarfile.open(path) as archive:
        return {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}


@pytest.mark.parametrize(("secret", "line"), IN_TEXT.items())
def test_a_secret_is_known_by_its_shape(secret, line):
    assert secret not in Redactor({}).text(line.format(secret))


def test_what_a_bug_report_needs_is_not_taken_for_a_secret():
    line = f"ADD default/token-server-0 {'3f2a' * 16}/eth0 10.0.1.17 eni-0a1b2c3d4e5f60718 HTTP 401"
    assert Redactor({"AWS_REGION": "default/token"}).text(line) == line


def test_a_bundle_has_the_nodes_state_and_no_secret_with_the_daemon_up_or_down(launch):
    tags = json.dumps({"team": "web", "deploy-token": "in-a-setting"})
    node = launch(AWS_VPC_K8S_CNI_LOG_FILE="/var/log/own/ipamd.log", ADDITIONAL_ENI_TAGS=tags)
    address = node.add("web")["web"]
    with node.path("/var/log/own/ipamd.log").open("a") as log:
        print(*(line.format(secret) for secret, line in IN_TEXT.items()), sep="\n", file=log)
        print("somebody logged shapeless-and-logged", file=log)
    other = {"type": "other", "etcd_key": "in-a-configuration"}
    node.path("/etc/cni/net.d/20-other.conf").write_text(json.dumps(other))
    env = {"VAULT_TOKEN": "shapeless-and-logged", "HARMLESS": "in-the-environment"}
    secrets = [*IN_TEXT, *env.values(), "in-a-setting", "in-a-configuration"]

    for name in ("up", "down"):
        status, written = as_json(node, "bundle", f"/run/{name}.tgz", env=env)
        path = node.path(written["path"])
        files = members(path)
        assert (status, path.stat().st_mode & 0o777) == (0, 0o600)
        assert [secret for secret in secrets if secret in "".join(files.values())] == []
        for member in ("kernel.txt", "database.json", "ec2.json", "logs/var/log/own/ipamd.log"):
            assert str(address) in files[member]
        assert "AWS-SNAT-CHAIN-0" in files["iptables.txt"]
        assert "team" in json.loads(files["settings.json"])["ADDITIONAL_ENI_TAGS"]
        assert json.loads(files["doctor.json"])["healthy"] == (name == "up")
        assert list(written["missing"]) == ([] if name == "up" else ["status.json"])
        node.stop()

    before = path.read_bytes()
    again = ipamctl(node, "bundle", "/run/down.tgz")
    assert (again.returncode, path.read_bytes()) == (1, before)
    assert "File exists" in again.stderr
