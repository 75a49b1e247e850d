"""The image's bill of materials in CycloneDX, and the notices of everything in it."""

import re
from collections.abc import Iterator
from email.parser import HeaderParser
from typing import Any, NamedTuple
from urllib.parse import quote

from packaging.utils import canonicalize_name

from ipamd import __version__
from scripts.releasing.contents import Contents

_RULE = "=" * 79
_DOCS = "usr/share/doc"
_LICENCE_FILE = re.compile(r".*/(licenses/.+|(LICEN[CS]E|COPYING|NOTICE)[^/]*)", re.IGNORECASE)


class Component(NamedTuple):
    name: str
    version: str
    purl: str
    licence: str  # as its metadata names it, if it does
    notices: list[str]  # paths in the image


def document(image: Contents) -> dict[str, Any]:
    def described(each: Component) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": "library", "name": each.name, "purl": each.purl}
        entry |= {"version": each.version} if each.version else {}
        return entry | ({"licenses": [{"license": {"name": each.licence}}]} if each.licence else {})

    own = {"type": "container", "name": "routed-eni", "version": __version__}
    digest = {"alg": "SHA-256", "content": image.digest.removeprefix("sha256:")}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": own | {"hashes": [digest]}},
        "components": [described(each) for each in components(image)],
    }


def notices(image: Contents) -> str:
    sections = {
        f"{each.name} {each.version}": each.notices
        for each in components(image)
        if not each.purl.startswith("pkg:golang")
    }
    sections["The copy of botocore's data"] = ["opt/routed-eni/ipamd/aws/data/NOTICE"]
    common = sorted(path for path in image.files if path.startswith("usr/share/common-licenses/"))
    sections["The licences that Debian's notices refer to"] = common
    parts = [f"The image of routed-eni {__version__} contains the following software.\n"]
    for title, paths in sections.items():
        texts = [image.files[path].decode(errors="replace") for path in paths]
        body = "\n".join(texts) or "Its package has no notice. The SBOM names its licence.\n"
        parts.append(f"{_RULE}\n{title}\n{_RULE}\n{body}")
    modules = "".join(f"{name} {version}\n" for name, version in sorted(image.go_modules))
    heading = "Go modules in cni-plugins. Each one's notice is in its source"
    return "\n".join([*parts, f"{_RULE}\n{heading}\n{_RULE}\n{modules}"])


def components(image: Contents) -> Iterator[Component]:
    yield from _debian_packages(image)
    yield from _python_packages(image)
    purl = image.files[f"{_DOCS}/cni-plugins/origin"].decode().strip()
    yield Component(
        "cni-plugins", purl.partition("@")[2], purl, "Apache-2.0", _copyright(image, "cni-plugins")
    )
    for name, version in sorted(image.go_modules):
        yield Component(name, version, f"pkg:golang/{name}@{quote(version)}", "", [])


def _debian_packages(image: Contents) -> Iterator[Component]:
    for stanza in image.files["var/lib/dpkg/status"].decode().split("\n\n"):
        fields = HeaderParser().parsestr(stanza)
        if fields.get("Status", "").endswith(" installed"):
            name, version = fields["Package"], fields["Version"]
            purl = f"pkg:deb/debian/{quote(name)}@{quote(version)}?arch={fields['Architecture']}"
            yield Component(name, version, purl, "", _copyright(image, name))


def _python_packages(image: Contents) -> Iterator[Component]:
    for path in sorted(path for path in image.files if path.endswith(".dist-info/METADATA")):
        fields, folder = (
            HeaderParser().parsestr(image.files[path].decode()),
            path.removesuffix("METADATA"),
        )
        name, version = canonicalize_name(fields["Name"]), fields["Version"]
        classified = [
            c.rpartition(" :: ")[2]
            for c in fields.get_all("Classifier", ())
            if c.startswith("License")
        ]
        licence = (
            fields["License-Expression"] or " or ".join(classified) or fields.get("License", "")
        )
        files = [
            each
            for each in sorted(image.files)
            if each.startswith(folder) and _LICENCE_FILE.fullmatch(each)
        ]
        yield Component(
            name, version, f"pkg:pypi/{name}@{version}", licence.partition("\n")[0], files
        )


def _copyright(image: Contents, package: str) -> list[str]:
    """A Debian package's folder may be a link to that of another package from the same source."""
    while (folder := image.paths.get(f"{_DOCS}/{package}")) and folder.issym():
        package = folder.linkname.rstrip("/").rpartition("/")[2]
    return [path] if (path := f"{_DOCS}/{package}/copyright") in image.files else []
