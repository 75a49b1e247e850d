"""Checks the files that the container runtime uses: the plugins and the network configuration."""

import json
import os
from functools import partial
from pathlib import Path

from ipamd import install
from ipamd.diagnose.doctor.finding import FIX, START, Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.install import layout

_ENDINGS = (".conf", ".conflist", ".json")


def check(node: NodeSnapshot) -> Results:
    settings = node.settings
    programs, folder = Path(settings.bin_folder), Path(settings.conf_folder)
    if not (programs.parent.is_dir() or folder.parent.is_dir()):
        raise Unknown(f"neither {programs} nor {folder} can be seen from here", "mount them")

    def reinstall() -> None:
        installed = install.plugins(settings)
        # The configuration makes the node Ready, so write it only if the daemon can serve pods.
        if node.report and node.report["ready"]:
            install.network_configuration(settings, installed)

    broken = partial(Finding, "the node", remedy=f"{FIX}, or restart ipamd", fix=reinstall)
    if fault := _fault_of(programs / install.PLUGIN):
        yield broken(f"{fault}, so no pod can start")
    conflist = folder / install.CONFLIST
    types = plugin_types(conflist)
    if install.PLUGIN not in types:
        state = f"does not call {install.PLUGIN}" if conflist.exists() else "is missing"
        cause = f"the network configuration {conflist} {state}"
        if node.report is None:
            yield Finding("the node", cause, f"{START}, which writes it")
        elif node.report["ready"]:
            yield broken(cause)
    for name in types:
        if name != install.PLUGIN and not os.access(programs / name, os.X_OK):
            yield broken(f"{conflist.name} calls {programs / name}, which is missing")
    for other in configurations(folder):
        # A configuration such as Multus's sorts first on purpose, and calls our plugin.
        chained = {install.PLUGIN, "multus", "multus-shim"} & set(plugin_types(other))
        if other.name < conflist.name and not chained:
            yield Finding(
                "the node",
                f"{other} sorts before {conflist.name}, so the runtime uses it for new pods",
                "remove the plugin that wrote it, move it out of that folder, and recreate the "
                "pods that started meanwhile",
                grace=0,
            )
    yield f"{conflist.name} calls {' and '.join(types)}" if types else f"no {conflist.name} yet"


def is_replaced(programs: Path) -> bool:
    """Whether `aws-cni` is another plugin. amazon-vpc-cni-k8s uses the same names as we do."""
    plugin = programs / install.PLUGIN
    return plugin.is_file() and interpreter_of(plugin) is None


def takeover(node: NodeSnapshot) -> Finding | None:
    """A finding if another plugin runs the node. Doctor then checks nothing else."""
    programs = Path(node.settings.bin_folder)
    if node.report is not None or not is_replaced(programs):
        return None
    return Finding(
        "the node",
        f"{programs / install.PLUGIN} is another plugin's and ipamd does not answer, so "
        "routed-eni does not run this node, and nothing is checked or fixed",
        "use that plugin's own tools; or, to move the node to routed-eni, stop its daemon "
        f"and {START}",
    )


def configurations(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in _ENDINGS and path.is_file())


def plugin_types(configuration: Path) -> list[str]:
    """The plugins that a configuration calls. Empty if the file is missing or invalid."""
    try:
        document = json.loads(configuration.read_bytes())
        return [str(plugin["type"]) for plugin in document.get("plugins", [document])]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def interpreter_of(plugin: Path) -> Path | None:
    """The local path of the Python in our plugin's #! line. None if the plugin is not ours."""
    with plugin.open("rb") as file:
        line = file.readline(256).decode(errors="replace")
    _, ours, rest = line.partition(" ")[0].rpartition(f"/{layout.FOLDER}/")
    return plugin.parent / layout.FOLDER / rest if ours and line.startswith("#!") else None


def _fault_of(plugin: Path) -> str | None:
    if not plugin.is_file():
        return f"the plugin {plugin} is missing"
    if not os.access(plugin, os.X_OK):
        return f"the plugin {plugin} is not executable"
    python = interpreter_of(plugin)
    if python is None:
        return f"{plugin} is not routed-eni's plugin"
    if not os.access(python, os.X_OK):
        return f"the plugin's interpreter {python} is missing"
    return None
