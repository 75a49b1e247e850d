"""`ipamctl max-pods`: the kubelet's maxPods for an instance type."""

from typing import Annotated

import typer

from ipamd.ctl import options
from ipamd.ctl.options import Family, FamilyOption
from ipamd.ctl.output import Format, Output, show

app = typer.Typer()


@app.command(epilog="Example: ipamctl max-pods m5.large --prefixes")
def max_pods(
    name: options.TypeName,
    family: FamilyOption = Family.IPV4,
    prefixes: Annotated[
        bool, typer.Option("--prefixes", help="With ENABLE_PREFIX_DELEGATION=true.")
    ] = False,
    custom_networking: options.CustomNetworking = False,
    extra_pools: Annotated[
        int, typer.Option(min=0, metavar="N", help="With N pools beside the node's own.")
    ] = 0,
    max_eni: Annotated[
        int, typer.Option("--max-eni", metavar="N", help="With this MAX_ENI.", show_default=False)
    ] = 0,
    pod_eni: Annotated[
        bool, typer.Option("--pod-eni", help="With ENABLE_POD_ENI=true: a trunk takes one ENI.")
    ] = False,
    branches: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="With --pod-eni: add N pods on branch ENIs."),
    ] = None,
    uncapped: Annotated[
        bool,
        typer.Option("--uncapped", help="Lift the cap of 110 (250 above 30 vCPUs) on --prefixes."),
    ] = False,
    region: options.Region = "",
    instance_role: options.InstanceRole = False,
    offline: options.Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Print the kubelet's maxPods for an instance type."""
    from ipamd.diagnose import capacity

    if uncapped and family is Family.IPV6:
        raise typer.BadParameter(
            "in IPv6 alone, the cap is the only limit; leave it out", param_hint="--uncapped"
        )
    if branches is not None and not pod_eni:
        raise typer.BadParameter("it needs --pod-eni", param_hint="--branches")
    kind = options.instance_type(name, region, instance_role, offline)
    found = capacity.max_pods(
        kind,
        family.versions,
        prefixes,
        custom_networking,
        extra_pools,
        max_eni,
        uncapped,
        capacity.branches(kind, branches) if pod_eni else None,
    )
    show(output, found, [str(found["max_pods"])])
