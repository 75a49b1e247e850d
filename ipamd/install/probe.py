"""Prints, as JSON, the modules and shared libraries that CPython loads to run the plugin.

`sources` runs this script in a new interpreter. The argument is the folder that contains `cni`.
Import as little as possible here: every imported module is copied into the runtime.
"""

import sys

# The codecs of East Asian locales need these modules. Some builds of CPython lack them.
_CODEC_MODULES = (
    "_multibytecodec",
    "_codecs_cn",
    "_codecs_hk",
    "_codecs_jp",
    "_codecs_kr",
    "_codecs_tw",
)


def main() -> None:
    specs = [getattr(module, "__spec__", None) for module in sys.modules.values()]
    path_finder = sys.meta_path[-1]

    class Recorder:
        """Records every import. sys.modules can miss a module that replaces its own entry."""

        def find_spec(self, name: str, path: "list[str] | None", target: None = None) -> None:
            specs.append(path_finder.find_spec(name, path))

    sys.meta_path.insert(-1, Recorder())  # type: ignore[arg-type]
    sys.path.append(sys.argv[1])
    import contextlib
    import json

    for name in ("cni.main", "cni.offline"):
        __import__(name)
    for name in _CODEC_MODULES:
        with contextlib.suppress(ImportError):
            __import__(name)

    modules = {s.name: s.origin for s in specs if s and s.has_location and s.parent != "cni"}
    with open("/proc/self/maps") as maps:
        executable = {line.split(None, 5)[-1].strip() for line in maps if " r-x" in line}
    print(json.dumps([modules, sorted(path for path in executable if path.startswith("/"))]))


if __name__ == "__main__":
    main()
