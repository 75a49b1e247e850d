"""`ipamctl plan`: compares what a cluster takes from its subnets under different settings."""

import difflib
import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ipamd.ctl import options
from ipamd.ctl.options import Family, FamilyOption
from ipamd.ctl.output import Format, Output, note, show, table, wrapped
from ipamd.errors import Problem

app = typer.Typer()

_CUSTOM_NETWORKING = "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG"
_NAMES = (
    _CUSTOM_NETWORKING,
    "ENABLE_IPv4",
    "ENABLE_IPv6",
    "ENABLE_MULTI_NIC",
    "ENABLE_POD_ENI",
    "ENABLE_PREFIX_DELEGATION",
    "MAX_ENI",
    "MINIMUM_IP_TARGET",
    "WARM_ENI_TARGET",
    "WARM_IP_TARGET",
    "WARM_PREFIX_TARGET",
)
_SPELLINGS = {name.upper(): name for name in _NAMES}
_COLUMNS = 5
_LARGEST_SUBNET = 16


@app.command(epilog="Example: ipamctl plan m5.large --nodes 100 --pods 20 -s WARM_IP_TARGET=2")
def plan(
    name: options.TypeName,
    pods: Annotated[
        int,
        typer.Option(min=0, max=2000, metavar="N", help="Per node, without host-network pods."),
    ],
    nodes: Annotated[int, typer.Option(min=1, max=20_000, metavar="N", help="How many nodes.")] = 1,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--settings",
            "-s",
            metavar="NAME=VALUE,…",
            help="One column's settings, or 'default'. Repeatable.",
        ),
    ] = None,
    family: FamilyOption = Family.IPV4,
    custom_networking: options.CustomNetworking = False,
    extra_pool: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="N", help="N of the pods are in another pool. Repeatable."),
    ] = None,
    region: options.Region = "",
    instance_role: options.InstanceRole = False,
    offline: options.Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Compare settings: ENIs, held and idle addresses, and the subnet needed.

    Exits 1 if the pods fit under none of them.
    """
    from ipamd.diagnose import capacity

    extra = tuple(extra_pool or ())
    if sum(extra) > pods:
        raise typer.BadParameter(
            f"these pools have {sum(extra)} pods, and --pods is {pods}; it must count theirs too",
            param_hint="--extra-pool",
        )
    shared = {f"ENABLE_IPv{n}": str(n in family.versions) for n in (4, 6)}
    shared[_CUSTOM_NETWORKING] = str(custom_networking)
    with options.as_usage_error("--settings"):
        choices = [capacity.choice(_settings(text), shared, extra) for text in settings or ()]
    kind = options.instance_type(name, region, instance_role, offline)
    usual = capacity.usual_settings(kind, family.versions)
    choices = choices or [capacity.choice(values, shared, extra) for values in usual]
    plans = [capacity.plan(kind, choice, nodes, pods) for choice in choices]
    limits = kind.limits
    title = f"{nodes} x {name} ({limits.enis} ENIs of {limits.slots} slots), {pods} pods on each"
    document = {"instance_type": name, "nodes": nodes, "pods_per_node": pods, "plans": plans}
    show(output, document, [title, *_comparison(plans)])
    if all(each["node"]["pods_without_address"] for each in plans):
        remedy = "prefixes, fewer pools or a larger type" if extra else "prefixes, or a larger type"
        note(f"{pods} pods do not fit on {name}; use {remedy}")
        raise typer.Exit(1)


def _settings(text: str) -> dict[str, str]:
    """Reads one column's --settings."""
    values = {}
    for word in re.findall(r"[^\s,;]+", re.sub(r"\s*[=:]\s*", "=", text)):
        if word.lower() == "default":
            continue
        given, equals, value = word.partition("=")
        upper = given.upper().replace("-", "_")
        if (name := _SPELLINGS.get(upper)) is None:
            nearest = _SPELLINGS[difflib.get_close_matches(upper, _SPELLINGS, n=1, cutoff=0)[0]]
            raise Problem(f"{given!r} is not a setting of the pool", f"did you mean {nearest}?")
        if not equals or name in values:
            raise Problem(f"{name} needs one value, as in {name}=1", "repeat --settings to compare")
        values[name] = value
    return values


def _comparison(plans: list[dict[str, Any]]) -> Iterator[str]:
    for start in range(0, len(plans), _COLUMNS):
        shown = plans[start : start + _COLUMNS]
        node, cluster = ([each[part] for each in shown] for part in ("node", "cluster"))
        unserved = [each["pods_without_address"] for each in node]
        prefixes6 = [each["ipv6_prefixes"] for each in node]
        yield ""
        yield from table(
            ("Each node", *(f"({start + n + 1})" for n in range(len(shown)))),
            ("  ENIs", *(each["enis"] for each in node)),
            ("  addresses held", *(each["held"] for each in node)),
            ("  of those, idle", *(each["idle"] for each in node)),
            *([("  IPv6 prefixes", *prefixes6)] if any(prefixes6) else []),
            *([("  PODS WITH NO ADDRESS", *unserved)] if any(unserved) else []),
            ("All nodes", *[""] * len(shown)),
            ("  ENIs", *(each["enis"] for each in cluster)),
            ("  addresses taken", *(each["addresses"] for each in cluster)),
            ("  of those, idle", *(each["idle"] for each in cluster)),
            ("  taken while filling", *(each["peak_addresses"] for each in cluster)),
            ("  subnet needed", *(_subnet(each["subnet_prefix_length"]) for each in cluster)),
            *_pool_rows(shown),
        )
    yield ""
    for number, each in enumerate(plans, 1):
        words = " ".join(f"{name}={value}" for name, value in each["settings"].items())
        yield from wrapped(words or "the default: sized by demand", f"({number}) ")


def _pool_rows(plans: list[dict[str, Any]]) -> Iterator[tuple[object, ...]]:
    """Rows for each pool, if a pool may be in another subnet than the node."""
    if not any(each["custom_networking"] or each["pools"][1:] for each in plans):
        return
    for number, pools in enumerate(zip(*(each["pools"] for each in plans), strict=True)):
        yield (f"Extra pool {number}" if number else "The node's own pool", *[""] * len(plans))
        yield ("  pods on each node", *(each["node"]["pods"] for each in pools))
        yield ("  ENIs on each node", *(each["node"]["enis"] for each in pools))
        lengths = (each["cluster"]["subnet_prefix_length"] for each in pools)
        yield ("  subnet needed", *map(_subnet, lengths))


def _subnet(length: int) -> str:
    if length >= _LARGEST_SUBNET:
        return f"/{length}"
    return f"{2 ** (_LARGEST_SUBNET - length)}x/{_LARGEST_SUBNET}"
