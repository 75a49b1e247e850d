"""Installs the plugin and its network configuration on the host.

Each file is written under a temporary name, synced and then renamed, so the container runtime never
runs or reads a partly written file. The daemon uses `repair.FileRepair`.
"""

from pathlib import Path

from ipamd.config import Settings
from ipamd.install import conflist, layout
from ipamd.install.layout import CONFLIST as CONFLIST
from ipamd.install.layout import PLUGIN as PLUGIN
from ipamd.install.layout import on_host as on_host
from ipamd.install.programs import Programs
from ipamd.install.reference import is_ours as is_ours
from ipamd.store import files


def plugins(settings: Settings) -> None:
    """Installs our plugin and the reference plugins once."""
    programs = Programs(settings)
    programs.install_needed(conflist.called_plugins(settings))
    programs.install_others()


def side_files(bin_folder: Path, conf_folder: Path) -> list[Path]:
    """Our copies of the configuration, and the drafts that a killed daemon may have left."""
    copies = [conf_folder / layout.BACKUP, conf_folder / layout.DAMAGED]
    programs = [bin_folder / name for name in (PLUGIN, *layout.COMPANIONS, *layout.OTHER_PLUGINS)]
    return [*copies, *map(files.draft_of, [*copies, conf_folder / CONFLIST, *programs])]
