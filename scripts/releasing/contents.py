"""Reads an OCI archive, without running it: its paths, and the files that name what it bundles."""

import json
import posixpath
import re
import tarfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from ipamd.errors import Problem

_WANTED = re.compile(
    r"var/lib/dpkg/status|usr/share/doc/[^/]+/(copyright|origin)|usr/share/common-licenses/.+"
    r"|opt/routed-eni/([^/]+\.dist-info/.+|ipamd/aws/data/NOTICE)"
)
_PLUGIN = re.compile(r"usr/lib/cni/[^/]+")
# Go records each module of a program in lines like these.
_GO_MODULE = re.compile(rb"\ndep\t([!-~]+)\t(v[!-~]+)\t")


class Contents(NamedTuple):
    digest: str
    paths: dict[str, tarfile.TarInfo]  # of all layers, also those that a later one deletes
    files: dict[str, bytes]
    go_modules: set[tuple[str, str]]


def read(archive: Path) -> Contents:
    try:
        with tarfile.open(archive) as outer:
            return _read(outer)
    except (tarfile.TarError, KeyError, ValueError) as error:
        raise Problem(
            f"the image is not an OCI archive of one image ({error})",
            "write it with `buildah push IMAGE oci-archive:FILE`",
        ) from None


def _read(outer: tarfile.TarFile) -> Contents:
    def blob(descriptor: dict[str, Any]) -> IO[bytes]:
        return _open(outer, "blobs/" + descriptor["digest"].replace(":", "/"))

    [image] = json.load(_open(outer, "index.json"))["manifests"]
    found = Contents(image["digest"], {}, {}, set())
    for descriptor in json.load(blob(image))["layers"]:
        with tarfile.open(fileobj=blob(descriptor), mode="r|*") as layer:
            for member in layer:
                found.paths[path := posixpath.normpath(member.name)] = member
                if member.isfile() and _WANTED.fullmatch(path):
                    found.files[path] = _open(layer, member).read()
                elif member.isfile() and _PLUGIN.fullmatch(path):
                    modules = _GO_MODULE.findall(_open(layer, member).read())
                    found.go_modules.update((n.decode(), v.decode()) for n, v in modules)
    return found


def _open(archive: tarfile.TarFile, member: str | tarfile.TarInfo) -> IO[bytes]:
    if (file := archive.extractfile(member)) is None:
        raise KeyError(member)
    return file
