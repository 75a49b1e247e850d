"""Writes the generated files. With --check, only lists those that are out of date."""

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path


def main() -> int:
    folder = str(Path(__file__).parent)
    names = [module.name for module in pkgutil.iter_modules([folder]) if module.name != "__main__"]
    parser = argparse.ArgumentParser(
        prog="scripts/generate", description=__doc__, epilog="Example: scripts/generate --check"
    )
    parser.add_argument("--check", action="store_true", help="change nothing; exit 1 if stale")
    parser.add_argument("--only", choices=names, action="append", help="just this generator")
    arguments = parser.parse_args()
    stale = False
    for name in arguments.only or names:
        for path, text in importlib.import_module(f"{__package__}.{name}").files().items():
            if path.exists() and path.read_text() == text:
                continue
            stale = True
            if arguments.check:
                print(f"{path} is stale; run scripts/generate", file=sys.stderr)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
                print(f"wrote {path}")
    return int(stale and arguments.check)


sys.exit(main())
