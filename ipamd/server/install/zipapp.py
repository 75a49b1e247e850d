"""Builds the plugin: a #! line, and a zip of the `cni` package's bytecode."""

import ast
import importlib.util
import io
import marshal
import zipfile
from pathlib import Path
from types import CodeType

import cni
from ipamd.errors import Problem

SOURCE = Path(cni.__file__).parent
# Going to zipimport directly skips runpy's imports.
COMMAND = 'import sys,zipimport;exec(zipimport.zipimporter(sys.argv[1]).get_code("__main__"))'
_LINE_LIMIT = 255
_UNCHECKED = b"\x01\0\0\0" + bytes(8)  # a .pyc's flags and hash: it needs no source beside it


def build(python: Path) -> bytes:
    line = f"#!{python} -ISc{COMMAND}\n".encode()  # the kernel passes on one argument
    if len(line) > _LINE_LIMIT:
        raise Problem(
            f"the plugin's #! line has {len(line)} bytes, and the kernel reads {_LINE_LIMIT}",
            "set HOST_CNI_BIN_PATH to a shorter path",
        )
    # The courier comes first, which is where the head start looks for it.
    modules = {"__main__": _compiled(_with_grpc_inlined(_parsed("courier")), "cni/courier.py")}
    modules |= {
        f"cni/{path.stem}": _compiled(_parsed(path.stem), f"cni/{path.name}")
        for path in sorted(SOURCE.glob("*.py"))
        if path.stem not in ("courier", "head_start")
    }
    buffer = io.BytesIO()
    buffer.write(line)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, code in modules.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.pyc"), pyc(code))
    return buffer.getvalue()


def pyc(code: CodeType) -> bytes:
    return importlib.util.MAGIC_NUMBER + _UNCHECKED + marshal.dumps(code)


def _parsed(name: str) -> ast.Module:
    return ast.parse((SOURCE / f"{name}.py").read_bytes())


def _compiled(module: ast.Module, name: str) -> CodeType:
    return compile(module, name, "exec", dont_inherit=True, optimize=2)


def _with_grpc_inlined(courier: ast.Module) -> ast.Module:
    """Each import from a zip costs about as much as the call to the daemon, so ADD makes none."""
    body: list[ast.stmt] = []
    for statement in courier.body:
        inlined = isinstance(statement, ast.ImportFrom) and statement.module == "cni.grpc"
        body += _parsed("grpc").body if inlined else [statement]
    return ast.Module(body, [])
