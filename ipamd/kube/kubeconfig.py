"""Reads a kubeconfig's current context. Errors must not quote the file: it contains secrets."""

import base64
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ipamd.config import proxies
from ipamd.config.proxies import Proxy
from ipamd.errors import Problem, SettingsError
from ipamd.kube.access import Access, Credential, Material, Server, Source, Stored, read
from ipamd.kube.plugin import Plugin

_EXEC_EXTENSION = "client.authentication.k8s.io/exec"
_UNSUPPORTED = ("auth-provider", "username", "password", "as", "as-uid", "as-groups")


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        alias_generator=lambda name: name.replace("_", "-"),
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """kubectl writes `null` for an empty list."""
        if isinstance(fields, dict):
            return {str(name): value for name, value in fields.items() if value is not None}
        return fields


class _Entry(_Section):
    """A named list item. Its content is validated only if the current context uses it."""

    name: str
    value: str = ""


class _File(_Section):
    current_context: str = ""
    contexts: tuple[_Entry, ...] = ()
    clusters: tuple[_Entry, ...] = ()
    users: tuple[_Entry, ...] = ()


class _Context(_Section):
    cluster: str
    user: str


class _Cluster(_Section):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    tls_server_name: Annotated[str, Field(pattern=r"^([\w:-]{1,63}\.?)*$")] = ""
    insecure_skip_tls_verify: bool = False
    proxy_url: str = ""
    extensions: tuple[_Entry, ...] = ()


class _Exec(_Section):
    command: str
    args: tuple[str, ...] = ()
    env: tuple[_Entry, ...] = ()
    version: Annotated[
        Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"],
        Field(alias="apiVersion"),
    ]
    mode: Annotated[Literal["Never", "IfAvailable"], Field(alias="interactiveMode")] = "Never"
    wants_cluster: Annotated[bool, Field(alias="provideClusterInfo")] = False
    hint: Annotated[str, Field(alias="installHint")] = ""


class _User(_Section):
    token: str = ""
    token_file: Annotated[str, Field(alias="tokenFile")] = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: _Exec | None = None


_S = TypeVar("_S", bound=_Section)


def load(path: Path, server: Server | None = None) -> Access:
    """`server` replaces the one in the file. Raises SettingsError."""
    try:
        return _access([path], "", server)
    except Problem as problem:
        raise SettingsError(f"IPAMD_KUBECONFIG {path}: {problem.cause}", problem.remedy) from None


def of_administrator(path: str, context: str) -> Access:
    """An empty argument means kubectl's default: the files in KUBECONFIG, or ~/.kube/config."""
    listed = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    named = [path] if path else [each for each in listed if each] or ["~/.kube/config"]
    paths = [found for each in named if os.path.exists(found := Path(os.path.expanduser(each)))]
    if not paths:
        raise Problem(
            f"there is no kubeconfig at {' or '.join(named)}",
            "name one with --kubeconfig or KUBECONFIG",
        )
    try:
        return _access(paths, context.strip(), None)
    except Problem as problem:
        shown = ", ".join(map(str, paths))
        raise Problem(f"the kubeconfig {shown}: {problem.cause}", problem.remedy) from None


def _access(paths: Sequence[Path], current: str, server: Server | None) -> Access:
    files = {path: _section(_File, _document(path), "the file") for path in paths}

    def first(kind: type[_S], noun: str, name: str) -> tuple[_S, Path]:
        """The first file that has the name counts. Its relative paths start at its folder."""
        for path, file in files.items():
            if any(entry.name == name for entry in getattr(file, f"{noun}s")):
                return _named(kind, getattr(file, f"{noun}s"), noun, name), path.parent
        entries = tuple(each for file in files.values() for each in getattr(file, f"{noun}s"))
        return _named(kind, entries, noun, name), paths[0].parent

    contexts = [entry.name for file in files.values() for entry in file.contexts]
    defaults = [file.current_context for file in files.values()] + contexts * (len(contexts) == 1)
    current = current or next(filter(None, defaults), "")
    if not current:
        raise Problem("it has no current-context", "choose one with `kubectl config use-context`")
    context, _ = first(_Context, "context", current)
    cluster, clusters_folder = first(_Cluster, "cluster", context.cluster)
    user, folder = first(_User, "user", context.user)
    for name in _UNSUPPORTED:
        if _extra(cluster, name) or _extra(user, name):
            raise Problem(
                f"{name} is not supported",
                "use a token, a client certificate or an exec plugin",
            )
    authorities = _material(
        clusters_folder, cluster.certificate_authority, cluster.certificate_authority_data, "the CA"
    )
    if authorities and cluster.insecure_skip_tls_verify:
        raise Problem("it has both a CA and insecure-skip-tls-verify", "remove one of them")
    server = server or Server.at(cluster.server.strip(), "the server")
    stored = Stored(
        folder / user.token_file if user.token_file else user.token.encode(),
        _material(folder, user.client_certificate, user.client_certificate_data, "the certificate"),
        _material(folder, user.client_key, user.client_key_data, "the key"),
    )
    credential = stored.read()
    source: Source = stored
    if credential == Credential():  # as with kubectl, stored credentials win over a plugin
        if user.exec is None:
            raise Problem(
                f"the user {context.user!r} has no credentials",
                "give it a token, tokenFile, client-certificate and client-key, or exec",
            )
        source = _plugin(user.exec, folder, _cluster_info(cluster, server, read(authorities)))
    verify = not cluster.insecure_skip_tls_verify
    named = cluster.proxy_url.strip()
    proxy = Proxy.at(named, "proxy-url") if named else proxies.for_url(str(server))
    access = Access(server, source, authorities, cluster.tls_server_name, verify, proxy)
    access.tls(read(authorities), credential)
    return access


def _document(path: Path) -> Any:
    try:
        documents = [each for each in yaml.safe_load_all(read(path)) if each is not None]
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "it"
        raise Problem(
            f"{where} is not valid YAML", "write it in UTF-8, and indent it with spaces"
        ) from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise Problem(
            "it is not a kubeconfig", "it must be one YAML document, with clusters, users, contexts"
        )
    return documents[0]


def _section(kind: type[_S], fields: Any, where: str) -> _S:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the content"
        why = "it should be a mapping" if fault["type"] == "model_type" else fault["msg"]
        raise Problem(
            f"in {where}, {place} is wrong ({why})", "correct it, for example with `kubectl config`"
        ) from None


def _named(kind: type[_S], entries: tuple[_Entry, ...], noun: str, name: str) -> _S:
    found = [entry for entry in entries if entry.name == name]
    if len(found) > 1:
        raise Problem(f"it has {len(found)} {noun}s named {name!r}", "keep one")
    if not found:
        others = ", ".join(repr(entry.name) for entry in entries)
        remedy = f"add it, or name one of {others}" if others else f"add it under `{noun}s`"
        raise Problem(f"it has no {noun} named {name!r}", remedy)
    return _section(kind, _extra(found[0], noun) or {}, f"the {noun} {name!r}")


def _extra(section: _Section, name: str) -> Any:
    return (section.model_extra or {}).get(name)


def _material(folder: Path, file: str, data: str, what: str) -> Material:
    if not data:
        return folder / file if file else b""
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise Problem(
            f"the data of {what} is not base64", "encode its PEM file with `base64 -w0`"
        ) from None


def _cluster_info(cluster: _Cluster, server: Server, authorities: bytes) -> dict[str, Any]:
    own = (_extra(each, "extension") for each in cluster.extensions if each.name == _EXEC_EXTENSION)
    info = {
        "server": str(server),
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authorities).decode(),
        "proxy-url": cluster.proxy_url,
        "config": next(own, None),
    }
    return {name: value for name, value in info.items() if value}


def _plugin(section: _Exec, folder: Path, cluster: dict[str, Any]) -> Plugin:
    command = str(folder / section.command) if "/" in section.command else section.command
    if shutil.which(command) is None:
        raise Problem(
            f"its credential plugin {command} is missing or not executable",
            " ".join(section.hint.split()) or "install it where ipamd runs, or give its full path",
        )
    variables = {entry.name: entry.value for entry in section.env}
    if any("=" in name for name in variables):
        raise Problem("a name in the plugin's env holds '='", "give `name` and `value` apart")
    cluster_info = cluster if section.wants_cluster else None
    return Plugin([command, *section.args], variables, section.version, cluster_info)
