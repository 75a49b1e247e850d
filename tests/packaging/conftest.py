"""An administrator's machine beside the test API server, on which no pod runs."""

import json
import sys
from pathlib import Path

import pytest

from ipamd.lab.kubernetes import programs
from ipamd.lab.kubernetes.services import ADMINISTRATOR
from tests.kube.member import kubeconfig
from tests.packaging import upstream


class Machine:
    def __init__(self, lab, api, folder):
        self.lab, self.api, self.folder = lab, api, folder
        (folder / "ca.crt").write_text(api.authority.pem)
        config = kubeconfig({"token": api.admin_token}, **{"certificate-authority": "ca.crt"})
        (folder / "config").write_text(config)
        homes = {name: str(folder / "home") for name in ADMINISTRATOR}
        self.env = homes | {"KUBECONFIG": str(folder / "config")}

    def run(self, *command, input=None, **env):
        return self.lab.run(self.api.host, command, input=input, env=self.env | env, timeout=None)

    def succeed(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *arguments, input=None):
        return self.succeed(programs.find("kubectl"), *arguments, input=input)

    def helm(self, *arguments, input=None):
        return self.succeed(programs.find("helm"), "-nkube-system", *arguments, input=input)

    def ipamctl(self, *arguments, **env):
        return self.run(Path(sys.executable).with_name("ipamctl"), *arguments, **env)

    def create(self, document):
        self.kubectl("create", "-f-", input=json.dumps(document))

    def daemonset(self):
        return self.api.call("GET", "/apis/apps/v1/namespaces/kube-system/daemonsets/aws-node")

    def values(self):
        done = self.ipamctl("preflight", "--values")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def preflight(self, *options, **env):
        done = self.ipamctl("preflight", "-ojson", *options, **env)
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        assert done.returncode == (not result["ready"])
        return result


@pytest.fixture
def machine(lab, api, tmp_path):
    made = Machine(lab, api, tmp_path)
    yield made
    upstream.remove_both(made)
