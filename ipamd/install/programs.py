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
            if reference.copy_if_changed(self._source(PLUGIN), self.folder / PLUGIN):
                written.append(self.folder / PLUGIN)
            chained = (name for name in OTHER_PLUGINS if name in called)
            written += self._install((*COMPANIONS, *chained), is_called=True)
            # A plugin that the image no longer has is not replaced, so it keeps its old runtime.
            in_use = {reference.runtime_of(self.folder / n) for n in (*COMPANIONS, *OTHER_PLUGINS)}
            runtime.remove_old(self._runtime, in_use)
        return written

    def install_others(self) -> list[Path]:
        with folders.writing_in(self.folder, _SETTING):
            return self._install(OTHER_PLUGINS, is_called=False)

    def _install(self, names: Iterable[str], is_called: bool) -> list[Path]:
        written = []
        for name in names:
            source, path = self._source(name), self.folder / name
            if (
                source.is_file()
                and reference.should_replace(path, source, self._bundled / name, is_called)
                and reference.copy_if_changed(source, path)
            ):
                written.append(path)
        return written

    def _source(self, name: str) -> Path:
        """The runtime's copy of a plugin does not need the host's libraries."""
        patched = self._runtime and self._runtime / PROGRAMS / name
        return patched if patched and patched.is_file() else self._bundled / name
