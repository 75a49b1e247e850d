"""The plugin calls the daemon before its interpreter has finished starting."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.nodes import PLUGIN, Sandbox, eventually

# All that there is to each frozen module's code. The import system's own is not in a file.
FROZEN_CODE = """
import _imp
def shown(value):
    if isinstance(value, type(shown.__code__)):
        names = value.co_names, value.co_varnames, value.co_cellvars, value.co_freevars
        return shown((value.co_qualname, value.co_code, names, value.co_consts))
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return [shown(item) for item in value] if isinstance(value, tuple) else value
for name in _imp._frozen_module_names():
    code = get_frozen_object(name) if name == "_frozen_importlib" else _imp.get_frozen_object(name)
    print(name, ascii(shown(code)))
"""
BUILT_IN = "import _imp; get_frozen_object = _imp.create_builtin(_imp.__spec__).get_frozen_object"
INSTALL = """
from pathlib import Path
from ipamd.server.install import interpreter
interpreter.install(Path("/opt/cni/bin"), Path("/opt/cni/bin"))
"""


def private_folder(node):
    [folder] = node.path("/opt/cni/bin/aws-cni.d").iterdir()
    return folder


def test_an_add_needs_nothing_of_the_rest_of_the_start(launch):
    node = launch()
    shutil.rmtree(private_folder(node) / "lib/encodings")  # no Python starts without these
    sandbox = Sandbox(node)
    assert node.reachable(sandbox.name, sandbox.call("ADD").address)
    assert node.sh(f"CNI_COMMAND=VERSION {PLUGIN} </dev/null 2>&1 || true").count("encodings")


def private_python(node):
    return f"/opt/cni/bin/aws-cni.d/{private_folder(node).name}/python"


def test_the_plugins_interpreter_has_every_frozen_module_as_the_original_has_it(launch):
    node = launch()
    ours, original = (
        node.run(python, "-ISc", BUILT_IN + FROZEN_CODE)
        for python in (private_python(node), sys.executable)
    )
    assert (ours.returncode, original.returncode) == (0, 0), ours.stderr + original.stderr
    assert {"_frozen_importlib", "zipimport", "os"} < set(ours.stdout.split())
    assert ours.stdout == original.stdout


def test_a_start_finds_no_names_to_intern_in_the_frozen_modules(launch):
    node = launch()
    modules = ("_frozen_importlib_external", "zipimport", "os")
    program = f"{BUILT_IN}; print(any(get_frozen_object(name).co_names for name in {modules}))"
    # Later versions make a frozen module's objects only when it is imported.
    expected = sys.version_info >= (3, 13)
    assert node.run(private_python(node), "-ISc", program).stdout == f"{expected}\n"


def test_a_head_start_that_fails_its_trial_is_left_out_with_a_warning(launch):
    node = launch(start=False)
    # This installer sees only some of the frozen modules, so its head start lacks the others.
    done = node.run(sys.executable, "-X", "frozen_modules=off", "-c", INSTALL)
    assert "the plugin gets no head start" in done.stderr
    node.start()
    assert "the plugin gets no head start" in node.log()
    assert not (private_folder(node) / "frozen").exists()
    assert node.cni("VERSION").status == 0
    sandbox = Sandbox(node)
    assert node.reachable(sandbox.name, sandbox.call("ADD").address)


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


@pytest.mark.parametrize(
    "damage", ["chmod -x python", "dd if=/dev/zero of=frozen/codecs bs=100 count=1 conv=notrunc"]
)
def test_a_restart_puts_back_an_interpreter_that_was_damaged_and_kept_its_size(launch, damage):
    node = launch()
    node.sh(f"cd {os.path.dirname(private_python(node))}; {damage}")
    assert node.run("sh", "-c", f"CNI_COMMAND=VERSION {PLUGIN} </dev/null").returncode
    node.restart()
    assert node.cni("VERSION").status == 0


def test_the_plugins_interpreter_has_the_codecs_that_a_hosts_locale_may_ask_for(launch):
    node = launch()
    codecs = ("EUC-JP", "EUC-KR", "GB18030", "GBK", "BIG5", "BIG5-HKSCS", "KOI8-R", "ISO-8859-15")
    done = node.run(private_python(node), "-ISc", f"for name in {codecs}: 'a'.encode(name)")
    assert done.returncode == 0, done.stderr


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
