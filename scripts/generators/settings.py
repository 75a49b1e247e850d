"""docs/settings.md, from the daemon's own list of settings."""

from pathlib import Path

from ipamd import config

_HEAD = """\
# Settings

<!-- Generated from ipamd/config/settings.py by scripts/generate. -->

`ipamd` reads these environment variables once, at start. A wrong value stops it, with the
setting's name, the value and what is allowed. An unknown name that starts with `IPAMD_` gets a
warning with the nearest one.

Spaces and quotes around a value are ignored, and an empty value counts as unset. `true`, `True`,
`TRUE`, `1`, `yes` and `on` mean the same. A list may have spaces and a trailing comma.

With no `WARM_*` or `MINIMUM_IP_TARGET` set, [the pool](pool.md) sizes itself by demand.

| Variable | Default | Meaning | Allowed |
|---|---|---|---|
"""


def _default(name: str) -> str:
    value = config.FIELDS[name].default
    if value in (None, "", (), {}, frozenset()):
        return ""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value:#x}`" if name.endswith("CONNMARK") else f"`{value}`"


def files() -> dict[Path, str]:
    rows = "".join(
        f"| `{name}` | {_default(name)} | {field.description} | {config.allowed(name)} |\n"
        for name, field in config.FIELDS.items()
    )
    ignored = "".join(f"- `{name}`\n" for name in config.WITHOUT_EFFECT)
    tail = "\nThese settings of amazon-vpc-cni-k8s are accepted, and have no effect:\n\n"
    return {Path("docs/settings.md"): _HEAD + rows + tail + ignored}
