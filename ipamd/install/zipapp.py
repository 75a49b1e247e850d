"""Builds the plugin: a #! line, followed by a zip of the `cni` package's bytecode."""

import ast
import importlib.util
import io
import marshal
import zipfile
from pathlib import Path
from types import CodeType

import cni
from ipamd.errors import SettingsError

SOURCE = Path(cni.__file__).parent
# `python aws-cni` would also run __main__, but through runpy, whose imports slow every call.
_COMMAND = 'import sys,zipimport;exec(zipimport.zipimporter(sys.argv[1]).get_code("__main__"))'
_LINE_LIMIT = 255
# The flags and hash of a .pyc that is never compared with a source file (PEP 552).
_UNCHECKED = b"\x01\0\0\0" + bytes(8)


def build(python: Path) -> bytes:
    # -I ignores PYTHON* variables, and -S skips `site`. A #! line allows only one argument.
    line = f"#!{python} -ISc{_COMMAND}\n".encode()
    if len(line) > _LINE_LIMIT:
        raise SettingsError(
            f"the plugin's #! line has {len(line)} bytes, and the kernel reads {_LINE_LIMIT}",
            "set HOST_CNI_BIN_PATH to a shorter path",
        )
    modules = {f"cni/{path.name}": ast.parse(path.read_bytes()) for path in SOURCE.glob("*.py")}
    modules["__main__.py"] = _inline_grpc(modules.pop("cni/main.py"), modules["cni/grpc.py"])
    buffer = io.BytesIO()
    buffer.write(line)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name in sorted(modules):
            code = compile(modules[name], name, "exec", dont_inherit=True, optimize=2)
            archive.writestr(zipfile.ZipInfo(f"{name}c"), pyc(code))
    return buffer.getvalue()


def pyc(code: CodeType) -> bytes:
    return importlib.util.MAGIC_NUMBER + _UNCHECKED + marshal.dumps(code)


def _inline_grpc(main: ast.Module, grpc: ast.Module) -> ast.Module:
    """Inlines `grpc` into `main`, because each import from a zip file is slow."""
    body: list[ast.stmt] = []
    for statement in main.body:
        imports_grpc = isinstance(statement, ast.ImportFrom) and statement.module == "cni.grpc"
        body += grpc.body if imports_grpc else [statement]
    return ast.Module(body, [])
