"""Tunes CPython's garbage collector and glibc's allocator, for a small daemon that starts quickly.

None of this changes what the daemon does.
"""

import ctypes
import gc

_M_ARENA_MAX = -8  # see mallopt(3)
_USUAL_GC_THRESHOLD = gc.get_threshold()[0]
# Most objects made at start-up live for ever, so collecting garbage then only takes time.
_STARTING_GC_THRESHOLD = 1_000_000
# A start that takes longer is retrying EC2 or metadata, and each failed call leaves garbage.
STARTING_SECONDS = 10.0


def before_imports() -> None:
    gc.set_threshold(_STARTING_GC_THRESHOLD)
    # glibc gives each thread its own heap. Under the GIL that gains no speed, and costs memory.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl lacks it
        mallopt(_M_ARENA_MAX, 1)


def after_imports() -> None:
    gc.freeze()  # later collections skip these objects, and so pause an ADD for less time


def collect_as_usual() -> None:
    gc.set_threshold(_USUAL_GC_THRESHOLD)


def after_start() -> None:
    """Frees the garbage of the start-up, and returns its pages to the kernel."""
    gc.collect()
    gc.freeze()
    collect_as_usual()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
