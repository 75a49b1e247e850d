"""Puts our plugin, its runtime and the reference plugins in the host's CNI bin folder."""

from collections.abc import Collection, Iterable
from pathlib import Path

from ipamd.config import Settings
from ipamd.install import checksums, folders, reference, runtime
from ipamd.install.layout import COMPANIONS, OTHER_PLUGINS, PLUGIN, PROGRAMS, on_host

_SETTING = "HOST_CNI_BIN_PATH"


class Programs:
    """Both methods return the paths that they wrote, and raise Problem."""

    def __init__(self, settings: Settings) -> None:
        self.folder = Path(settings.bin_folder)
        self._runtime: Path | None = None
        self._bundled = Path(settings.bundled_plugins)

    def install_needed(self, called: Collection[str]) -> list[Path]:
        """What a pod cannot start without. `called` has the network configuration's plugins."""
        with folders.writing_in(self.folder, _SETTING):
            folders.require_executable(self.folder)
            written = []
            if not (self._runtime and checksums.match(self._runtime)):
                written += [self._runtime] if self._runtime else []
                self._runtime = runtime.install(self.folder, on_host(self.folder), self._bundled)
            programs = self._runtime / PROGRAMS
            if reference.copy_if_changed(programs / PLUGIN, self.folder / PLUGIN):
                written.append(self.folder / PLUGIN)
            written += self._install(programs, COMPANIONS, is_called=True)
            chained = [name for name in OTHER_PLUGINS if name in called]
            written += self._install(self._bundled, chained, is_called=True)
            in_use = {reference.runtime_of(self.folder / name) for name in COMPANIONS}
            runtime.remove_old(self._runtime, in_use)
        return written

    def install_others(self) -> list[Path]:
        with folders.writing_in(self.folder, _SETTING):
            return self._install(self._bundled, OTHER_PLUGINS, is_called=False)

    def _install(self, sources: Path, names: Iterable[str], is_called: bool) -> list[Path]:
        return [
            path
            for name in names
            if (source := sources / name).is_file()
            and reference.should_replace(
                path := self.folder / name, source, self._bundled / name, is_called
            )
            and reference.copy_if_changed(source, path)
        ]
