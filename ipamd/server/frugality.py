"""What keeps the daemon's process small, and quick to start. None of it changes what it does."""

import ctypes
import gc
import importlib.util
import sys

_M_ARENA_MAX = -8
# Start-up makes objects that stay, so looking among them for garbage only takes time.
_STARTING_GC_THRESHOLD = 1_000_000
_GC_THRESHOLD = 700  # CPython's own
# A start that takes longer is waiting for EC2 or metadata, and each failed call leaves garbage.
STARTING_SECONDS = 10.0


def before_imports() -> None:
    gc.set_threshold(_STARTING_GC_THRESHOLD)
    # glibc gives each thread a heap of its own, which under the GIL only costs memory.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    _defer("pyroute2")


def after_imports() -> None:
    gc.freeze()  # so that no collection need pause an ADD to scan what stays


def collect_as_usual() -> None:
    gc.set_threshold(_GC_THRESHOLD)


def after_start() -> None:
    gc.collect()
    gc.freeze()
    collect_as_usual()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _defer(name: str) -> None:
    """Lets a package's modules be imported without its `__init__`, which imports them all.

    That runs when somebody asks the package itself for something other than a module.
    """
    spec = importlib.util.find_spec(name)
    if name in sys.modules or spec is None or spec.loader is None:
        return
    loader, package = spec.loader, importlib.util.module_from_spec(spec)

    def attribute(wanted: str) -> object:
        if wanted.startswith("_") or importlib.util.find_spec(f"{name}.{wanted}"):
            raise AttributeError(wanted)  # `from package import module` then imports it
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, wanted)

    vars(package)["__getattr__"] = attribute
    sys.modules[name] = package
