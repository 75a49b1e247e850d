"""Runs benchmarks in the lab, and shows each figure beside its target."""

import argparse
import importlib
import sys
from pathlib import Path

from ipamd.ctl.output import print_json, print_table
from ipamd.errors import Problem
from scripts.benchmarks.figures import Figure, Options

NAMES = (
    "add",
    "footprint",
    "burst",
    "idle",
    "repair",
    "busy",
    "policy",
    "policy_scale",
    "datapath",
    "fleet",
    "chaos",
    "soak",
)
_VERDICTS = {None: "", True: "met", False: "MISSED"}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/bench", description=__doc__, epilog="Example: scripts/bench add --check"
    )
    parser.add_argument("name", nargs="?", choices=NAMES, help="one benchmark; else all of them")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    parser.add_argument("--short", action="store_true", help="a small run, to try a benchmark out")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text")
    parser.add_argument("--charts", type=Path, metavar="FOLDER", help="draw fleet.svg there")
    arguments = parser.parse_args()
    if arguments.charts and not arguments.charts.is_dir():
        parser.error(f"--charts takes a folder that exists, and {str(arguments.charts)!r} is none")

    results: dict[str, list[Figure]] = {}
    for name in [arguments.name] if arguments.name else NAMES:
        print(f"Running {name}...", file=sys.stderr)
        module = importlib.import_module(f"{__package__}.{name}")
        results[name] = module.run(Options(arguments.seed, arguments.short))
        if arguments.charts and name == "fleet":
            from scripts.benchmarks import charts  # matplotlib takes long to load

            charts.draw_fleet(results[name], arguments.charts / "fleet.svg")
        elif arguments.charts:
            print(f"{name} has no chart; only fleet has one", file=sys.stderr)
        if arguments.output == "text":
            rows = [(f.name, f.shown, f.target, _VERDICTS[f.met]) for f in results[name]]
            print_table((name.upper(), "FIGURE", "TARGET", ""), *rows)
            print(flush=True)
    if arguments.output == "json":
        print_json({name: list(map(_document, figures)) for name, figures in results.items()})
    missed = any(figure.met is False for figures in results.values() for figure in figures)
    return int(arguments.check and missed)


def _document(figure: Figure) -> dict[str, object]:
    keys = ("name", "value", "unit", "target", "met")
    return {key: getattr(figure, key) for key in keys}


try:
    sys.exit(main())
except Problem as problem:
    sys.exit(f"scripts/bench: {problem}")
