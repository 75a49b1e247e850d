"""Builds the wheel, the image, the chart and the manifest, with checksums, an SBOM and notices."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ipamd import __version__
from ipamd.errors import Problem
from ipamd.lab.kubernetes import images, programs
from scripts.releasing import contents, sbom

_PLACEHOLDER = "localhost/routed-eni"  # the repository in the chart and the manifest


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/release",
        description=__doc__,
        epilog="Example: scripts/release --base debian:bookworm-slim@sha256:DIGEST "
        "--repository registry.example/routed-eni",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--base", help=f"the base image, best with its digest; {images.BASE} needs no registry"
    )
    source.add_argument("--image", type=Path, help="an OCI archive that was built already")
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--repository", default=_PLACEHOLDER, help="where you will push the image")
    parser.add_argument("--out", type=Path, default=Path("dist"), help="a new or empty folder")
    given = parser.parse_args()
    out = given.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Problem(f"{out} is not an empty folder", "remove it, or name another with --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    # A release that fails midway leaves nothing that could be taken for a whole one.
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        (draft := Path(scratch, "release")).mkdir()
        archive = draft / f"routed-eni-{__version__}-image.tar"
        if given.image:
            shutil.copyfile(given.image, archive)
        else:
            images.build_afresh(given.base, archive, given.build_arg)
        _describe(archive, draft)
        uv = Path(sys.executable).with_name("uv")
        _run(uv, "build", "--wheel", "--no-create-gitignore", "--out-dir", draft, images.CHECKOUT)
        _chart_and_manifest(given.repository, Path(scratch, "chart"), draft)
        sums = [f"{_sha256(path)}  {path.name}\n" for path in sorted(draft.iterdir())]
        (draft / "SHA256SUMS").write_text("".join(sums))
        draft.rename(out)
    print("\n".join(map(str, sorted(out.iterdir()))))


def _describe(archive: Path, folder: Path) -> None:
    found = contents.read(archive)
    document = json.dumps(sbom.document(found), indent=2)
    (folder / f"routed-eni-{__version__}.cdx.json").write_text(f"{document}\n")
    (folder / "NOTICES.txt").write_text(sbom.notices(found))


def _chart_and_manifest(repository: str, chart: Path, folder: Path) -> None:
    packaging = images.CHECKOUT / "packaging"
    shutil.copytree(packaging / "chart", chart)
    for source, target in (
        (chart / "values.yaml", chart / "values.yaml"),
        (packaging / "routed-eni.yaml", folder / f"routed-eni-{__version__}.yaml"),
    ):
        target.write_text(source.read_text().replace(_PLACEHOLDER, repository))
    _run(programs.find("helm"), "package", chart, "--destination", folder)


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Problem(f"{command[0]} {command[1]} failed", f"it said:\n{done.stderr.strip()}")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


try:
    main()
except (Problem, OSError) as error:
    sys.exit(f"scripts/release: {error}")
