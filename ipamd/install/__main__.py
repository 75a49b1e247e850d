"""Assembles the plugin's runtime when the image is built, so that nodes only copy it."""

import argparse
import sys
from pathlib import Path

from ipamd.errors import Problem
from ipamd.install import assembly, sources
from ipamd.install.layout import FOLDER, PREBUILT, PREBUILT_FOR


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m ipamd.install",
        description=__doc__,
        epilog="Example: python -m ipamd.install /usr/lib/cni",
    )
    parser.add_argument(
        "bundled", type=Path, help=f"the folder of the bundled plugins, which gets {PREBUILT}/"
    )
    bundled = parser.parse_args().bundled
    if (bundled / PREBUILT).exists():
        raise Problem(f"{bundled / PREBUILT} exists already", "remove it first")
    (bundled / PREBUILT).mkdir()
    found = sources.find(bundled)
    name = sources.runtime_name(found, PREBUILT_FOR)
    assembly.assemble(found, PREBUILT_FOR / FOLDER / name, bundled / PREBUILT / name)


if __name__ == "__main__":
    try:
        main()
    except (Problem, OSError) as error:
        sys.exit(f"ipamd.install: {error}")
