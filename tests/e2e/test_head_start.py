"""The plugin calls the daemon before its interpreter has finished starting."""

import json
import shutil
import subprocess

from tests.nodes import PLUGIN, Sandbox, eventually


def private_folder(node):
    [folder] = node.path("/opt/cni/bin/aws-cni.d").iterdir()
    return folder


def test_an_add_needs_nothing_of_the_rest_of_the_start(launch):
    node = launch()
    shutil.rmtree(private_folder(node) / "lib/encodings")  # no Python starts without these
    sandbox = Sandbox(node)
    assert node.reachable(sandbox.name, sandbox.call("ADD").address)
    assert node.sh(f"CNI_COMMAND=VERSION {PLUGIN} </dev/null 2>&1 || true").count("encodings")


def test_the_zipapp_also_works_with_an_interpreter_that_has_no_head_start(launch):
    node = launch()
    sandbox = Sandbox(node)
    variables = " ".join(f"{name}='{value}'" for name, value in sandbox.env.items())
    config = json.dumps({"cniVersion": "1.0.0", "name": "aws-cni", "type": "aws-cni"})
    result = node.sh(f"echo '{config}' | CNI_COMMAND=ADD {variables} python -IS {PLUGIN}")
    assert node.reachable(sandbox.name, json.loads(result)["ips"][0]["address"].partition("/")[0])


def test_a_closed_stdin_counts_as_empty(launch):
    node = launch()
    answer = node.sh(f"CNI_COMMAND=STATUS {PLUGIN} <&- || true")
    assert json.loads(answer)["msg"] == "stdin is empty"


def test_calls_that_are_opened_and_never_made_cost_the_daemon_nothing(launch):
    node = launch()
    files = node.path(f"/proc/{node.lab.daemon_pid(node.name)}/fd")
    before = len(list(files.iterdir()))
    node.sh(f"for _ in $(seq 100); do CNI_COMMAND=VERSION {PLUGIN} </dev/null; done")
    assert node.add("web")
    assert len(list(files.iterdir())) < before + 20
    assert " ERROR " not in node.log()


def test_a_restart_puts_back_a_plugin_that_was_changed(launch):
    node = launch()
    installed = node.path(PLUGIN).read_bytes()
    node.path(PLUGIN).write_bytes(installed[::-1])
    node.restart()
    assert node.path(PLUGIN).read_bytes() == installed


def test_a_damaged_copy_of_ec2s_model_is_made_again(launch):
    node = launch()
    copies = {path: path.read_bytes() for path in node.path("/run/aws-node/botocore").iterdir()}
    assert copies
    for path, content in copies.items():
        path.write_bytes(content[:40])
    node.restart()
    assert {path: path.read_bytes() for path in copies} == copies
    assert len(node.add(*"abcdefgh")) == 8


def test_a_call_that_was_opened_before_a_restart_reaches_the_new_daemon(launch):
    node = launch()
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    plugin = node.lab.popen(node.name, [PLUGIN], env={"CNI_COMMAND": "STATUS"}, **pipes)
    eventually(lambda: "ipamd.sock" in node.sh("ss -xH state established"))
    node.restart()
    stdout, _ = plugin.communicate(b'{"cniVersion": "1.1.0", "name": "aws-cni", "type": "aws-cni"}')
    assert (plugin.returncode, stdout) == (0, b"")
