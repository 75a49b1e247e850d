"""Records the mode and SHA-256 of each file of a runtime, to detect damage later."""

import hashlib
import json
from pathlib import Path

FILE_NAME = "checksums.json"


def record(folder: Path) -> None:
    (folder / FILE_NAME).write_text(json.dumps(_of_files(folder), indent=2, sort_keys=True))


def match(folder: Path) -> bool:
    """False if a file is missing, added or changed, for example zeroed by a power failure."""
    try:
        return bool(json.loads((folder / FILE_NAME).read_bytes()) == _of_files(folder))
    except (OSError, ValueError):
        return False


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _of_files(folder: Path) -> dict[str, str]:
    return {
        str(path.relative_to(folder)): f"{path.stat().st_mode & 0o7777:o} {sha256(path)}"
        for path in folder.rglob("*")
        if path.is_file() and path.name != FILE_NAME
    }
