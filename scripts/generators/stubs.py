"""Generates the gRPC stubs in ipamd/server/stubs from proto/."""

import subprocess
import sys
import tempfile
from pathlib import Path


def files() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iipamd/server/stubs=proto"]
        subprocess.run([*protoc, *outputs, "proto/ipamd.proto"], check=True)
        made = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder): path.read_text() for path in made}
