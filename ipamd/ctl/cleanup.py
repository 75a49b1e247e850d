"""`ipamctl cleanup`: the ENIs and security groups that a cluster left behind."""

from collections import Counter
from typing import Annotated, Any

import typer

from ipamd.ctl import options
from ipamd.ctl.output import WIDTH, Format, Output, note, show, wrapped
from ipamd.errors import printable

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

    It deletes nothing that is shared or in use, and no group in a VPC where the
    cluster still has a node. Exits 1 if something leaked remains.
    """
    from ipamd.aws.account import Account
    from ipamd.aws.teardown import Teardown

    account = Account(region, instance_role)
    documents: list[dict[str, Any]] = []
    last_heading = None
    for outcome in Teardown(account, deleting=yes).run(cluster, vpc, security_groups):
        documents.append(document := outcome.document())
        if output is Format.TEXT:  # row by row, because EC2 allows only a few changes a second
            heading = _ENI_HEADING if document["kind"] == "eni" else _GROUP_HEADING
            if heading != last_heading:
                print(f"\n{heading}" if last_heading else heading)
                last_heading = heading
            print("\n".join(_lines(document, outcome.reason)), flush=True)
        if outcome.error:
            note(f"{document['id']}: {outcome.error}")

    what = "detached ENI or security group" if security_groups else "detached ENI"
    nothing = f"No {what} in {vpc or account.region} is tagged for cluster {cluster!r}."
    show(output, documents, wrapped(_summary(documents) or nothing))
    if any(each["state"] in ("leaked", "failed") for each in documents):
        raise typer.Exit(1)


def _lines(item: dict[str, Any], reason: str | None) -> list[str]:
    state = item["state"]
    if item["kind"] == "eni":
        state = f"{state}: {reason}" if reason else state
        return [_ENI_ROW.format(item["id"], item["subnet_id"], item["addresses"], state)]
    if item["kind"] == "rule":
        what = f"{item['direction']} {item['traffic']} of {item['group_id']}"
        return [_GROUP_ROW.format(f"  {item['id']}", state, what)]
    row = _GROUP_ROW.format(item["id"], state, printable(item["name"]))
    row = row if len(row) <= WIDTH else row[: WIDTH - 3] + "..."
    return [row, *wrapped(reason or "", _GROUP_ROW.format("", "", ""))]


def _summary(documents: list[dict[str, Any]]) -> str:
    sentences = []
    only_enis = all(each["kind"] == "eni" for each in documents)
    for kind, label in _LABELS.items():
        if states := Counter(each["state"] for each in documents if each["kind"] == kind):
            counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
            sentences.append(f"{counts}." if only_enis else f"{label}: {counts}.")
    if any(each["state"] == "leaked" for each in documents):
        sentences.append("--yes deletes the leaked ones.")
    return " ".join(sentences)
