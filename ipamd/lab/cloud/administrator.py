"""What an administrator's credentials reach: EC2 with no policy or fault, and two calls of IAM."""

import re
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from ipamd.lab.cloud.active_faults import ActiveFaults
from ipamd.lab.cloud.endpoint import Ec2Endpoint
from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.servers import Reply, Request
from ipamd.lab.cloud.timing import DELAYS

_SIGNATURE = re.compile(r"Credential=AKIALABADMINISTRATOR/\d+/[\w-]+/(\w+)/")
_XMLNS = 'xmlns="https://iam.amazonaws.com/doc/2010-05-08/"'


class Administrator:
    """It passes the requests that others have signed on to `nodes`."""

    def __init__(self, inventory: Inventory, nodes: Ec2Endpoint) -> None:
        self._nodes = nodes
        self._ec2 = Ec2Endpoint(inventory, ActiveFaults(), DELAYS["none"])
        self._role = f"arn:aws:iam::{inventory.account.id}:role/node"

    def answer(self, request: Request) -> Reply:
        signed = _SIGNATURE.search(request.headers.get("authorization", ""))
        if not signed:
            return self._nodes.answer(request)
        if signed[1] != "iam":
            return self._ec2.answer(request)
        form = dict(parse_qsl(request.body.decode(errors="replace")))
        match action := form.get("Action"):
            case "GetInstanceProfile":
                roles = f"<Roles><member><Arn>{self._role}</Arn></member></Roles>"
                content = f"<InstanceProfile>{roles}</InstanceProfile>"
            case "SimulatePrincipalPolicy":
                content = f"<EvaluationResults>{self._simulate(form)}</EvaluationResults>"
            case _:
                error = "<Error><Code>InvalidAction</Code></Error>"
                return Reply(400, f"<ErrorResponse {_XMLNS}>{error}</ErrorResponse>", "text/xml")
        result = f"<{action}Result>{content}</{action}Result>"
        return Reply(200, f"<{action}Response {_XMLNS}>{result}</{action}Response>", "text/xml")

    def _simulate(self, form: dict[str, str]) -> str:
        """Every role has the nodes' policy. Only the first resource and value of a list count."""
        context = {
            name.lower(): [form.get(key.replace("KeyName", "KeyValues.member.1"), "")]
            for key, name in form.items()
            if key.endswith(".ContextKeyName")
        }
        policy, arn = self._nodes.policy, form.get("ResourceArns.member.1", "*")
        results = []
        for action in (value for key, value in form.items() if key.startswith("ActionNames.")):
            allowed = policy is None or policy.allows(action, arn, context)
            decision = f"<EvalDecision>{'allowed' if allowed else 'implicitDeny'}</EvalDecision>"
            name = f"<EvalActionName>{escape(action)}</EvalActionName>"
            results.append(f"<member>{name}{decision}</member>")
        return "".join(results)
