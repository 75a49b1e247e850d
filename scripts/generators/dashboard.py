"""Generates the dashboard with Grafana's SDK, whose types are made from Grafana's schema."""

import json
from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

_SOURCE = model.DataSourceRef("prometheus", "${datasource}")
# "All" is `.*`, which also matches where the scrape gives a series no `node` label.
_CHOSEN = 'node=~"$node",instance=~"$instance"'
_UP = f'up{{job="aws-node",{_CHOSEN}}}'
_NODE = "{{node}} {{instance}}"
_WORST = 10
_OF_DAEMONS = "and on (job, instance) ipamd_build_info"
# An idle node does not call EC2, so the newest reading of any node counts.
_NEWEST = "and bottomk by (subnet) (1, ipamd_subnet_reading_age_seconds)"

_Panel = stat.Panel | table.Panel | timeseries.Panel


def files() -> dict[Path, str]:
    board = (
        dashboard.Dashboard("routed-eni")
        .uid("routed-eni")
        .tags(["kubernetes", "network"])
        .refresh("1m")
        .time("now-6h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_selector("node", "Node", 'up{job="aws-node"}'))
        .with_variable(_selector("instance", "Address", 'up{job="aws-node",node=~"$node"}'))
    )
    for number, item in enumerate(_content(), 1):
        if isinstance(item, str):
            board.with_row(dashboard.Row(item).id(number))
        else:
            board.with_panel(item.id(number).datasource(_SOURCE))
    text = json.dumps(board.build(), cls=JSONEncoder, indent=2)
    return {Path("packaging/monitoring/dashboard.json"): text + "\n"}


def _content() -> Iterator[str | _Panel]:
    """A string begins a row."""
    yield "Now"
    yield _number("Nodes", f"count({_UP})")
    yield _number("Daemons down", f"sum(1 - {_UP})", is_trouble=True)
    yield _number("Pod addresses in use", _sum("awscni_assigned_ip_addresses"))
    yield _number("Room for more pods", _sum("ipamd_room_pods"))
    yield _number("ADDs waiting", _sum("ipamd_waiting_adds"))
    yield _number("Pods whose address is gone", _sum("ipamd_stranded_pods"), is_trouble=True)

    yield "The worst nodes"
    conntrack = f"{_of('ipamd_conntrack_entries')} / {_of('ipamd_conntrack_limit')}"
    exceeded = "ipamd_ena_allowance_exceeded_total"
    yield _nodes("Daemons that are down", f"{_UP} == 0", None)
    yield _nodes("Least room", f"bottomk({_WORST}, {_of('ipamd_room_pods')})", "Pods", lowest=True)
    yield _nodes("No address, last hour", _most("awscni_no_available_ip_addresses"), "ADDs")
    yield _nodes("EC2 errors, last hour", _most("awscni_ec2api_error_count"), "Calls")
    yield _nodes("Fullest conntrack", f"topk({_WORST}, {conntrack})", "Used").unit("percentunit")
    yield _nodes("Over an EC2 allowance, last hour", _most(exceeded), "Packets")

    yield "Subnets"
    free = "ipamd_subnet_free_addresses"
    in_use = f"and on (subnet) {_of('ipamd_subnet_addresses')}"
    used = f"max by (subnet) (1 - {free} / ipamd_subnet_addresses {_NEWEST}) {in_use}"
    yield _graph("Share in use", "percentunit", {"{{subnet}}": used}).max(1)
    lowest = f"min by (subnet) ({free} {_NEWEST}) {in_use}"
    yield _graph("Free addresses", "none", {"{{subnet}}": lowest})

    yield "Dropped packets"
    drops = "ipamd_policy_drops_total"
    no_ena, no_policy = "No link has the ENA driver's counters", "NetworkPolicy is off"
    yield _rates("Over an EC2 allowance", "pps", exceeded, "allowance").no_value(no_ena)
    yield _graph("Fullest conntrack", "percentunit", {"used": f"max({conntrack})"}).max(1)
    yield _rates("Dropped by NetworkPolicy", "pps", drops, "reason").no_value(no_policy)
    busiest = f"topk({_WORST}, {_rate(drops, 'node, instance')})"
    yield _graph("Dropped by NetworkPolicy, by node", "pps", {_NODE: busiest}).no_value(no_policy)

    yield "Addresses"
    held = {
        "used": _sum("awscni_assigned_ip_addresses"),
        "warm": _sum("ipamd_warm_addresses"),
        "cooling": _sum("ipamd_cooling_addresses"),
    }
    yield _graph("Addresses held", "none", held)
    enis = {
        "ENIs": _sum("awscni_eni_allocated"),
        "most ENIs": _sum("awscni_eni_max"),
        "prefixes": _sum("awscni_total_ipv4_prefixes"),
    }
    yield _graph("ENIs and prefixes", "none", enis)

    yield "Pods"
    calls = {
        "ADD": _rate("awscni_add_ip_req_count"),
        "DEL": _rate("awscni_del_ip_req_count"),
        "ADD with no address": _rate("awscni_no_available_ip_addresses"),
    }
    yield _graph("Calls", "ops", calls)
    yield _times("Wait for an address, where none was warm", "ipamd_add_wait_seconds")
    yield _times("ADD time", "ipamd_add_duration_seconds")
    yield _times("DEL time", "ipamd_del_duration_seconds")

    yield "EC2"
    yield _rates("EC2 calls", "ops", "awscni_ec2api_req_count", "fn")
    yield _rates("Failed EC2 calls", "ops", "awscni_aws_api_error_count", "error")
    yield _rates("Throttled EC2 calls", "ops", "ipamd_ec2_throttled_total", "action")
    mean = " / ".join(
        _rate(f"awscni_aws_api_latency_ms_{part}", "api") for part in ("sum", "count")
    )
    yield _graph("Mean time of an EC2 call", "ms", {"{{api}}": mean})

    yield "Daemon"
    yield _rates("Repairs", "ops", "ipamd_repairs_total", "kind")
    yield _rates("Failures", "ops", "awscni_ipamd_error_count", "fn")
    memory = f"max({_of('process_resident_memory_bytes')} {_OF_DAEMONS})"
    yield _graph("Memory, largest daemon", "bytes", {"resident": memory})
    cpu = f"max(rate({_of('process_cpu_seconds_total')}[$__rate_interval]) {_OF_DAEMONS})"
    yield _graph("CPU, busiest daemon", "percentunit", {"of one core": cpu})


def _of(metric: str) -> str:
    return f"{metric}{{{_CHOSEN}}}"


def _sum(metric: str) -> str:
    return f"sum({_of(metric)})"


def _rate(metric: str, by: str = "") -> str:
    return f"sum{by and f' by ({by}) '}(rate({_of(metric)}[$__rate_interval]))"


def _most(counter: str) -> str:
    return f"topk({_WORST}, round(sum by (node, instance) (increase({_of(counter)}[1h]))) > 0)"


def _selector(label: str, title: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def _number(title: str, query: str, is_trouble: bool = False) -> stat.Panel:
    steps = [model.Threshold(None, "text"), *[model.Threshold(1, "red")] * is_trouble]
    return (
        stat.Panel()
        .title(title)
        .span(4)
        .height(4)
        .decimals(0)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def _nodes(title: str, query: str, column: str | None, lowest: bool = False) -> table.Panel:
    """A table of nodes. `column` is the heading of the value, if that is shown."""
    names = {"node": "Node", "instance": "Address"} | ({"Value": column} if column else {})
    columns = {
        "excludeByName": {},
        "includeByName": dict.fromkeys(names, True),
        "indexByName": {name: index for index, name in enumerate(names)},
        "renameByName": names,
    }
    target = prometheus.Dataquery().ref_id("A").expr(query).instant().format(PromQueryFormat.TABLE)
    order = common.TableSortByFieldState().display_name(column or "Node")
    return (
        table.Panel()
        .title(title)
        .span(8)
        .height(8)
        .no_value("None")
        .sort_by([order.desc(bool(column) and not lowest)])
        .with_transformation(model.DataTransformerConfig("organize", options=columns))
        .with_target(target)
    )


def _graph(title: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` are by their legend."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(styles.LegendDisplayMode.LIST)
        .placement(styles.LegendPlacement.BOTTOM)
    )
    panel = timeseries.Panel().title(title).span(12).height(8).unit(unit).min(0).legend(legend)
    for name, (label, query) in zip("ABC", queries.items(), strict=False):
        panel.with_target(
            prometheus.Dataquery().ref_id(name).expr(query).legend_format(label).range()
        )
    return panel


def _rates(title: str, unit: str, counter: str, label: str) -> timeseries.Panel:
    return _graph(title, unit, {"{{" + label + "}}": _rate(counter, label)})


def _times(title: str, histogram: str) -> timeseries.Panel:
    buckets = _rate(f"{histogram}_bucket", "le")
    ranks = {"median": 0.5, "99th percentile": 0.99}
    queries = {name: f"histogram_quantile({rank}, {buckets})" for name, rank in ranks.items()}
    return _graph(title, "s", queries)
