"""Generates docs/settings.md from ipamd/config/settings.py."""

from pathlib import Path

from ipamd import config

_HEAD = """\
# Settings

<!-- Generated from ipamd/config/settings.py by scripts/generate. -->

`ipamd` reads these environment variables once, at start. If a value is invalid, it exits with an
error that shows the setting, the value and the allowed values. If an unknown variable starts with
`IPAMD_`, it logs a warning that suggests the most similar setting.

Spaces and quotes around a value are ignored, and an empty value counts as unset. `true`, `True`,
`TRUE`, `1`, `yes` and `on` all mean true. A list may have spaces and a trailing comma.

If you set no `WARM_*` and no `MINIMUM_IP_TARGET`, [the pool](pool.md) sizes itself by demand.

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
