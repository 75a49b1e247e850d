"""`ipamctl plan`: what a cluster would take from its subnets, under settings side by side."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ipamd.ctl import account_options as options
from ipamd.ctl.families import Family, FamilyOption, no_ipv6
from ipamd.ctl.output import Format, Output, print_json, table, wrapped
from ipamd.errors import SettingsError

if TYPE_CHECKING:
    from ipamd.model import Limits
    from ipamd.pool.simulation import Layout, Settled
    from ipamd.pool.targets import Targets

app = typer.Typer()

_CUSTOM_NETWORKING = "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG"
_NAMES = (
    _CUSTOM_NETWORKING,
    "ENABLE_IPv4",
    "ENABLE_IPv6",
    "ENABLE_PREFIX_DELEGATION",
    "MAX_ENI",
    "MINIMUM_IP_TARGET",
    "WARM_ENI_TARGET",
    "WARM_IP_TARGET",
    "WARM_PREFIX_TARGET",
)
_SPELLINGS = {name.upper(): name for name in _NAMES}
_USUAL = ("default", "WARM_ENI_TARGET=1", "WARM_IP_TARGET=5")
_USUAL_WITH_PREFIXES = (
    "ENABLE_PREFIX_DELEGATION=true",
    "ENABLE_PREFIX_DELEGATION=true,WARM_PREFIX_TARGET=1",
)
_COLUMNS = 5
_LARGEST_SUBNET = 16


class _Choice(NamedTuple):
    """One column."""

    settings: dict[str, str]
    targets: Targets
    layout: Layout


@app.command(epilog="Example: ipamctl plan m5.large --nodes 100 --pods 20 -s WARM_IP_TARGET=2")
def plan(
    name: options.TypeName,
    pods: Annotated[
        int,
        typer.Option(min=0, max=2000, metavar="N", help="On each node, less host-network ones."),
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
    custom_networking: Annotated[
        bool, typer.Option("--custom-networking", help="With no pod on the primary ENI.")
    ] = False,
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
    extra = tuple(extra_pool or ())
    if sum(extra) > pods:
        raise typer.BadParameter(
            f"these pools have {sum(extra)} pods, and --pods is {pods}; it must count theirs too",
            param_hint="--extra-pool",
        )
    shared = {f"ENABLE_IPv{n}": str(n in family.versions) for n in (4, 6)}
    shared[_CUSTOM_NETWORKING] = str(custom_networking)
    choices = [_choice(text, shared, extra) for text in settings or ()]
    limits = options.instance_type(name, region, instance_role, offline).limits
    usual = _USUAL + (_USUAL_WITH_PREFIXES if limits.prefixes else ())
    usual = usual if 4 in family.versions else usual[:1]  # the others size only IPv4
    choices = choices or [_choice(text, shared, extra) for text in usual]
    for choice in () if limits.prefixes else choices:
        if 6 in choice.layout.families:
            raise no_ipv6(name)
        if choice.targets.prefixes:
            raise options.no_prefixes(name)

    plans = [_plan(choice, limits, nodes, pods) for choice in choices]
    if output is Format.JSON:
        print_json({"instance_type": name, "nodes": nodes, "pods_per_node": pods, "plans": plans})
    else:
        print(f"{nodes} x {name} ({limits.enis} ENIs of {limits.slots} slots), {pods} pods on each")
        print("\n".join(_comparison(plans)))
    if all(each["node"]["pods_without_address"] for each in plans):
        remedy = "prefixes, fewer pools or a larger type" if extra else "prefixes, or a larger type"
        options.note(f"{pods} pods do not fit on {name}; use {remedy}")
        raise typer.Exit(1)


def _choice(text: str, shared: dict[str, str], extra: tuple[int, ...]) -> _Choice:
    """A column's own settings go before those that the flags give to all."""
    from difflib import get_close_matches

    from ipamd import config
    from ipamd.pool.simulation import Layout
    from ipamd.pool.targets import Targets

    values = {}
    for word in re.findall(r"[^\s,;]+", re.sub(r"\s*[=:]\s*", "=", text)):
        if word.lower() == "default":
            continue
        given, equals, value = word.partition("=")
        upper = given.upper().replace("-", "_")
        if (name := _SPELLINGS.get(upper)) is None:
            nearest = _SPELLINGS[get_close_matches(upper, _SPELLINGS, n=1, cutoff=0)[0]]
            raise _misuse(f"{given!r} is not a setting of the pool; did you mean {nearest}?")
        if not equals or name in values:
            raise _misuse(f"{name} needs one value, as in {name}=1; repeat --settings to compare")
        values[name] = value
    try:
        loaded = config.load(shared | config.given(values))
    except SettingsError as error:
        raise _misuse(str(error)) from None
    layout = Layout(loaded.families, not loaded.custom_networking, extra)
    return _Choice(config.given(values), Targets.of(loaded), layout)


def _misuse(text: str) -> typer.BadParameter:
    return typer.BadParameter(text, param_hint="--settings")


def _plan(choice: _Choice, limits: Limits, nodes: int, pods: int) -> dict[str, Any]:
    from ipamd.pool.simulation import settle, subnet_length

    settings, targets, layout = choice
    ipv4 = 4 in layout.families
    settled = settle(limits, targets, pods, layout)
    rest = settled.rest
    idle = rest.held - settled.pods if ipv4 else 0

    def in_subnets(part: Settled) -> dict[str, int]:
        return {
            "addresses": nodes * part.rest.addresses,
            "peak_addresses": nodes * part.peak.addresses,
            "subnet_prefix_length": subnet_length(part.peak, nodes, targets.prefixes and ipv4),
        }

    return {
        "settings": settings,
        "families": layout.families,
        "custom_networking": not layout.primary,
        "node": {
            "enis": rest.enis,
            "held": rest.held,
            "idle": idle,
            "ipv6_prefixes": rest.prefixes6,
            "pods_without_address": pods - settled.pods,
        },
        "cluster": {"enis": nodes * rest.enis, "idle": nodes * idle, **in_subnets(settled)},
        "pools": [
            {
                "node": {"pods": pool.pods, "enis": pool.rest.enis, "held": pool.rest.held},
                "cluster": in_subnets(pool),
            }
            for pool in settled.pools
        ],
    }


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
    """Each pool's share, where it may have a subnet of its own."""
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
