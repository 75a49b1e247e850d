"""`ipamctl cleanup`: the ENIs and security groups that a cluster left behind."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from ipamd.ctl import account_options as options
from ipamd.ctl.output import WIDTH, Format, Output, plain, print_json, wrapped

if TYPE_CHECKING:
    from ipamd.aws.teardown import Outcome

app = typer.Typer()

_ENI_ROW = "{:<21}  {:<24}  {:<5}  {}"
_GROUP_ROW = "{:<23}  {:<7}  {}"
_ENI_HEADING = _ENI_ROW.format("ENI", "SUBNET", "ADDRS", "STATE")
_GROUP_HEADING = _GROUP_ROW.format("GROUP", "STATE", "NAME, AND THE RULES THAT REFER TO IT")
_LABELS = {"eni": "ENIs", "security-group": "Security groups", "rule": "Rules"}


@app.command(epilog="Example: ipamctl cleanup --cluster prod --security-groups --yes")
def cleanup(
    cluster: options.Cluster,
    security_groups: Annotated[
        bool,
        typer.Option(
            "--security-groups",
            help="Also the groups that a deleted cluster owned, and the rules that refer to them.",
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed as leaked.")] = False,
    vpc: options.AnyVpc = None,
    region: options.Region = "",
    instance_role: options.InstanceRole = False,
    output: Output = Format.TEXT,
) -> None:
    """List the ENIs and security groups that a cluster leaked, or delete them.

    Nothing shared or in use is deleted, and no group in a VPC where the cluster
    still has a node. Exits 1 if something leaked remains.
    """
    from ipamd.aws import leftovers, owned_groups, teardown
    from ipamd.aws.account import Account

    account = Account(region, instance_role)
    enis = leftovers.find(account, cluster, vpc, datetime.now(UTC))
    groups = owned_groups.find(account, cluster, vpc) if security_groups else []
    outcomes: list[Outcome] = []
    for outcome in teardown.Teardown(account, deleting=yes).run(enis, groups):
        if output is Format.TEXT:  # as it goes, since EC2 allows only a few changes a second
            if len(outcomes) == len(enis):
                print(("\n" if enis else "") + _GROUP_HEADING)
            elif not outcomes:
                print(_ENI_HEADING)
            print("\n".join(_lines(outcome)), flush=True)
        if outcome.error:
            options.note(f"{outcome.thing.id}: {outcome.error}")
        outcomes.append(outcome)

    documents = list(map(_document, outcomes))
    if output is Format.JSON:
        print_json(documents)
    elif documents:
        print("\n".join(wrapped(_summary(documents))))
    else:
        what = "detached ENI or security group" if security_groups else "detached ENI"
        where = vpc or account.region
        print("\n".join(wrapped(f"No {what} in {where} is tagged for cluster {cluster!r}.")))
    if any(outcome.state in ("leaked", "failed") for outcome in outcomes):
        raise typer.Exit(1)


def _lines(outcome: Outcome) -> list[str]:
    from ipamd.aws.leftovers import Leftover
    from ipamd.aws.owned_groups import Rule

    thing, state, reason = outcome.thing, outcome.state, outcome.reason
    if isinstance(thing, Leftover):
        said = f"{state}: {reason}" if reason else state
        return [_ENI_ROW.format(thing.id, thing.subnet_id, thing.addresses, said)]
    if isinstance(thing, Rule):
        what = f"{thing.direction} {thing.traffic} of {thing.group_id}"
        return [_GROUP_ROW.format(f"  {thing.id}", state, what)]
    row = _GROUP_ROW.format(thing.id, state, plain(thing.name))
    row = row if len(row) <= WIDTH else row[: WIDTH - 3] + "..."
    return [row, *wrapped(reason or "", _GROUP_ROW.format("", "", ""))]


def _document(outcome: Outcome) -> dict[str, object]:
    from ipamd.aws.leftovers import Leftover
    from ipamd.aws.owned_groups import Rule

    thing = outcome.thing
    fields: dict[str, object]
    if isinstance(thing, Leftover):
        created = thing.created and thing.created.isoformat()
        fields = {"kind": "eni", **vars(thing), "created": created}
        del fields["spared"]
    elif isinstance(thing, Rule):
        fields = {"kind": "rule", **vars(thing)}
    else:
        fields = {"kind": "security-group", "id": thing.id, "name": thing.name}
        fields["vpc_id"] = thing.vpc_id
    reason = outcome.error.cause if outcome.error else outcome.reason
    return fields | {"state": outcome.state, "reason": reason}


def _summary(documents: list[dict[str, object]]) -> str:
    sentences = []
    only_enis = all(each["kind"] == "eni" for each in documents)
    for kind, label in _LABELS.items():
        if states := Counter(str(each["state"]) for each in documents if each["kind"] == kind):
            counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
            sentences.append(f"{counts}." if only_enis else f"{label}: {counts}.")
    if any(each["state"] == "leaked" for each in documents):
        sentences.append("--yes deletes the leaked ones.")
    return " ".join(sentences)
