"""Checks the files that the container runtime uses: the plugins and the network configuration."""

import os
from functools import partial
from pathlib import Path

from ipamd import install
from ipamd.diagnose.doctor.finding import FIX, START, Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.errors import some
from ipamd.install import checksums, conflist, folders, layout, reference
from ipamd.install.chain import Json

_MULTUS = {"multus", "multus-shim"}


def check(node: NodeSnapshot) -> Results:
    settings = node.settings
    programs, folder = Path(settings.bin_folder), Path(settings.conf_folder)
    if not (programs.parent.is_dir() or folder.parent.is_dir()):
        raise Unknown(f"neither {programs} nor {folder} can be seen from here", "mount them")
    if programs.is_dir():
        folders.require_executable(programs)
    if node.report and (problem := node.report.get("files_problem")):
        yield Finding("the node", problem["cause"], problem["remedy"])
        return

    # A running daemon repairs these files itself, and two installers would use the same drafts.
    if node.report:
        broken = partial(Finding, "the node", remedy="restart ipamd, and read its log")
    else:
        reinstall = partial(install.plugins, settings)
        broken = partial(Finding, "the node", remedy=f"{FIX}, or {START}", fix=reinstall)
    if fault := _fault_of(programs / install.PLUGIN):
        yield broken(f"{fault}, so no pod can start")
    ours = conflist.location(folder)
    types = conflist.plugin_types(ours)
    if install.PLUGIN not in types:
        state = f"does not call {install.PLUGIN}" if ours.exists() else "is missing"
        cause = f"the network configuration {ours} {state}"
        if node.report is None:
            yield Finding("the node", cause, f"{START}, which writes it")
        elif node.report["ready"]:
            yield broken(cause)
    for name in dict.fromkeys(types):
        if name != install.PLUGIN and reference.is_broken(programs / name):
            state = "does not work" if (programs / name).exists() else "is missing"
            cause = f"{ours.name} calls {programs / name}, which {state}"
            if name in (*layout.COMPANIONS, *layout.OTHER_PLUGINS):
                yield broken(cause)
            else:
                remedy = f"restart what added that entry, or remove the entry from {ours}"
                yield Finding("the node", cause, remedy)
    yield from _other_configurations(ours, programs)
    yield f"{ours.name} calls {' and '.join(types)}" if types else f"no {ours.name} yet"


def _other_configurations(ours: Path, programs: Path) -> Results:
    """The runtime uses the first file in alphabetical order."""
    entries = conflist.read(ours).get("plugins", [])
    for other in (path for path in conflist.configurations(ours.parent) if path.name < ours.name):
        theirs = conflist.read(other).get("plugins", [])
        called = {entry["type"] for entry in theirs}
        delegated = _first_delegate(theirs[0]) if called & _MULTUS else []
        # The check of our own configuration names the plugins that both call.
        needed = {str(e.get("type")) for e in (*theirs, *delegated)} - {e["type"] for e in entries}
        if missing := [
            programs / n for n in sorted(needed) if not reference.is_present(programs / n)
        ]:
            yield Finding(
                "the node",
                f"{other} sorts before {ours.name} and calls {some(missing)}, which is missing, so "
                "no pod can start",
                "if that plugin was uninstalled, move the file out of its folder; else install it",
                grace=0,
            )
            continue
        if not called & {install.PLUGIN, *_MULTUS}:
            yield Finding(
                "the node",
                f"{other} sorts before {ours.name}, so the runtime uses it for new pods",
                "remove the plugin that wrote it, move it out of that folder, and recreate the "
                "pods that started meanwhile",
                grace=0,
            )
            continue
        # Cilium and the thin form of Multus copy our entries, and may not follow a change.
        copy = delegated if called & _MULTUS else theirs
        if copy and (difference := _difference(entries, copy)):
            writer = "Multus" if called & _MULTUS else "Cilium" if "cilium-cni" in called else ""
            yield Finding(
                "the node",
                f"{other}, which new pods use, is an outdated copy of {ours.name}: {difference}",
                f"restart this node's {writer} pod" if writer else "copy it again, or remove it",
            )


def _first_delegate(multus: Json) -> list[Json]:
    match multus:
        case {"delegates": [{"plugins": [*entries]}, *_]}:
            return [entry for entry in entries if isinstance(entry, dict)]
    return []


def _difference(entries: list[Json], copy: list[Json]) -> str | None:
    by_type = {str(entry.get("type")): entry for entry in copy}
    for entry in entries:
        if (copied := by_type.get(entry["type"])) is None:
            return f"it does not call {entry['type']}"
        if entry["type"] == install.PLUGIN and copied.get("mtu") != entry.get("mtu"):
            return f"its mtu is {copied.get('mtu')}, not {entry.get('mtu')}"
    return None


def is_replaced(programs: Path) -> bool:
    """Whether `aws-cni` is another plugin. amazon-vpc-cni-k8s uses the same names as we do."""
    plugin = programs / install.PLUGIN
    if not plugin.is_file() or interpreter_of(plugin):
        return False
    with plugin.open("rb") as file:
        line = file.readline(256)
    # After a power cut, our plugin may be empty, zeroed, or cut within its first line.
    return bool(line.strip(b"\0")) and not (line.startswith(b"#") and not line.endswith(b"\n"))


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
    if not (python.parent / checksums.FILE_NAME).exists():
        return None  # an earlier release installed it
    if not checksums.match(python.parent):
        return f"the plugin's runtime in {python.parent} is damaged"
    original = python.parent / layout.PROGRAMS / install.PLUGIN
    if plugin.read_bytes() != original.read_bytes():
        return f"the plugin {plugin} is damaged"
    return None
