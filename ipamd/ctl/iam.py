"""`ipamctl iam-policy`: the policy for the nodes' role."""

from enum import StrEnum
from typing import Annotated

import typer

from ipamd.ctl.options import Cluster, Family, FamilyOption, Vpc
from ipamd.ctl.output import Format, Output, note, print_json

app = typer.Typer()


class Scope(StrEnum):
    CLUSTER = "cluster"
    NODE = "node"


@app.command(epilog="Example: ipamctl iam-policy --cluster prod --vpc vpc-0a1b2c3d")
def iam_policy(
    cluster: Cluster,
    vpc: Vpc,
    scope: Annotated[
        Scope,
        typer.Option(case_sensitive=False, help="Whose ENIs a node may change."),
    ] = Scope.CLUSTER,
    family: FamilyOption = Family.IPV4,
    pools: Annotated[
        bool,
        typer.Option(
            "--pools", help="With ENIConfigs, ENABLE_MULTI_NIC, or subnets or groups as settings."
        ),
    ] = False,
    peered_vpcs: Annotated[
        bool, typer.Option("--peered-vpcs", help="With IPAMD_EXCLUDE_SNAT_PEERED_VPCS.")
    ] = False,
    no_provisioning: Annotated[
        bool, typer.Option("--no-provisioning", help="With DISABLE_NETWORK_RESOURCE_PROVISIONING.")
    ] = False,
    imds_only: Annotated[
        bool, typer.Option("--imds-only", help="With ENABLE_IMDS_ONLY_MODE.")
    ] = False,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Also what amazon-vpc-cni-k8s needs, to go back.")
    ] = False,
    output: Output = Format.JSON,
) -> None:
    """Print the least-privilege IAM policy for the daemon. The output is always JSON.

    Tag each instance and its primary ENI cluster.k8s.amazonaws.com/name=NAME.

    With --scope node, also tag that ENI node.k8s.amazonaws.com/instance_id=ID.
    """
    from ipamd.aws.iam import Features, policy

    if imds_only and (pools or peered_vpcs):
        raise typer.BadParameter(
            "--pools and --peered-vpcs need EC2, which this mode never calls; leave one out",
            param_hint="--imds-only",
        )
    features = Features(
        family.versions, pools, peered_vpcs, not no_provisioning, not imds_only, rollback
    )
    print_json(policy(cluster, vpc, scope.value, features))
    if imds_only:
        note("the daemon never calls EC2 in this mode, so attach no policy")
