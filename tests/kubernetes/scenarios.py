"""Policies, and who then reaches whom: worked out from Kubernetes' documentation, not by our code.

Each pod has the label `pod` with its name. Each `a` has tier=back, and the ports web (80/TCP) and
dns (81/UDP). Each `b` has tier=front, and web (81/TCP). A `c` has neither. Namespace x has
team=one; y has team=one and env=prod; z has no label of ours.

A table's row begins with its clients, or `*` for all the rest. Its columns are the servers:

    xa xb xc  ya yb yc  za zb zc

`.` is everything, `#` is nothing, `4` and `6` are all of one family, and a letter is as in LETTERS.
A pod's way to itself is not tried. `<xa4>` in a policy is xa's IPv4 address.
"""

from typing import NamedTuple

LETTERS = {
    "a": {"tcp80"},
    "b": {"tcp81"},
    "c": {"tcp80", "tcp81"},
    "d": {"tcp81", "tcp82"},
    "T": {"tcp80", "tcp81", "tcp82"},
    "u": {"udp80"},
    "v": {"udp81"},
    "U": {"udp80", "udp81"},
    "s": {"sctp80"},
    "m": {"tcp80", "udp81"},
}


class Scenario(NamedTuple):
    policies: tuple[str, ...]  # each is a namespace, a colon, and the spec in YAML
    table: str


def _given(*policies, table):
    return Scenario(policies, table)


A = "podSelector: {matchLabels: {pod: a}}"
B = "podSelector: {matchLabels: {pod: b}}"
C = "podSelector: {matchLabels: {pod: c}}"
ALL = "podSelector: {}"
IN_Y = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: 'y'}}"
ONLY_EGRESS = "policyTypes: [Egress]"


def _where(kind, key, operator, values=""):
    listed = f", values: [{values}]" if values else ""
    return f"{kind}Selector: {{matchExpressions: [{{key: {key}, operator: {operator}{listed}}}]}}"


def _into(pods, *rules):
    return f"x: {pods}, ingress: [{', '.join(f'{{{rule}}}' for rule in rules)}]"


def _out_of(pods, *rules):
    return f"x: {pods}, {ONLY_EGRESS}, egress: [{', '.join(f'{{{rule}}}' for rule in rules)}]"


def _from(*peers):
    return f"from: [{', '.join(f'{{{peer}}}' for peer in peers)}]"


def _to(*peers):
    return f"to: [{', '.join(f'{{{peer}}}' for peer in peers)}]"


SCENARIOS = {
    # Isolation, and the defaults of policyTypes
    "default deny of ingress": _given(f"x: {ALL}, policyTypes: [Ingress]", table="*: ### ... ..."),
    "default deny of egress": _given(
        f"x: {ALL}, {ONLY_EGRESS}", table="xa xb xc: ### ### ### | *: ... ... ..."
    ),
    "default deny of both": _given(
        f"x: {ALL}, policyTypes: [Ingress, Egress]", table="xa xb xc: ### ### ### | *: ### ... ..."
    ),
    "allowing all ingress overrules a default deny": _given(
        f"x: {ALL}", _into(A, ""), table="*: .## ... ..."
    ),
    "allowing all egress overrules a default deny": _given(
        f"x: {ALL}, {ONLY_EGRESS}", _out_of(A, ""), table="xb xc: ### ### ### | *: ... ... ..."
    ),
    "without policyTypes or rules it is for ingress": _given(f"x: {A}", table="*: #.. ... ..."),
    "without policyTypes egress rules isolate both ways": _given(
        f"x: {A}, egress: [{{{_to(B)}}}]", table="xa: #.# ### ### | *: #.. ... ..."
    ),
    "rules of a direction that policyTypes omits do nothing": _given(
        f"x: {A}, {ONLY_EGRESS}, ingress: [{{{_from(C)}}}], egress: [{{{_to(ALL)}}}]",
        table="xa: ... ### ### | *: ... ... ...",
    ),
    "empty lists of peers and ports mean any": _given(
        f"x: {ALL}", _into(B, "from: [], ports: []"), table="*: #.# ... ..."
    ),
    # Selectors
    "a pod selector is for the policy's namespace": _given(
        _into(A, _from(B)), table="xb: ... ... ... | *: #.. ... ..."
    ),
    "an empty pod selector is the whole namespace": _given(
        _into(ALL, _from(ALL)), table="xa xb xc: ... ... ... | *: ### ... ..."
    ),
    "a namespace by its name": _given(
        _into(A, _from(IN_Y)), table="ya yb yc: ... ... ... | *: #.. ... ..."
    ),
    "namespaces by two labels": _given(
        _into(B, _from("namespaceSelector: {matchLabels: {team: one, env: prod}}")),
        table="ya yb yc: ... ... ... | *: .#. ... ...",
    ),
    "an empty namespace selector is every namespace": _given(
        _into(A, _from(f"namespaceSelector: {{}}, {C}")),
        table="xc yc zc: ... ... ... | *: #.. ... ...",
    ),
    "two selectors in one peer must both hold": _given(
        _into(A, _from(f"{IN_Y}, {B}")), table="yb: ... ... ... | *: #.. ... ..."
    ),
    "of two peers either will do": _given(
        _into(A, _from(IN_Y, B)), table="xb ya yb yc: ... ... ... | *: #.. ... ..."
    ),
    "In": _given(
        _into(
            _where("pod", "pod", "In", "a, b"), _from(_where("namespace", "team", "In", "one, two"))
        ),
        table="za zb zc: ##. ... ... | *: ... ... ...",
    ),
    "NotIn takes in those without the label": _given(
        _into(
            A,
            _from(
                f"{_where('namespace', 'env', 'NotIn', 'prod')}, "
                f"{_where('pod', 'tier', 'NotIn', 'front')}"
            ),
        ),
        table="xc za zc: ... ... ... | *: #.. ... ...",
    ),
    "Exists": _given(
        _into(_where("pod", "tier", "Exists"), _from(_where("namespace", "env", "Exists"))),
        table="ya yb yc: ... ... ... | *: ##. ... ...",
    ),
    "DoesNotExist": _given(
        _out_of(
            _where("pod", "tier", "DoesNotExist"), _to(_where("namespace", "team", "DoesNotExist"))
        ),
        table="xc: ### ### ... | *: ... ... ...",
    ),
    "a peer that selects nobody allows nobody": _given(
        _into(A, _from("podSelector: {matchLabels: {pod: nobody}}")), table="*: #.. ... ..."
    ),
    # Ports
    "a port is TCP by default": _given(_into(A, "ports: [{port: 81}]"), table="*: b.. ... ..."),
    "UDP": _given(_into(B, "ports: [{protocol: UDP, port: 80}]"), table="*: .u. ... ..."),
    "SCTP": _given(
        _into(A, "ports: [{protocol: SCTP, port: 80}]"),
        _into(B, "ports: [{protocol: SCTP, port: 81}]"),
        table="*: s#. ... ...",
    ),
    "a protocol without a port is all its ports": _given(
        _into(A, "ports: [{protocol: UDP}]"),
        _into(B, "ports: [{protocol: TCP}]"),
        table="*: UT. ... ...",
    ),
    "a range includes both its ends": _given(
        _into(A, "ports: [{port: 81, endPort: 82}]"),
        _out_of(B, "ports: [{port: 1, endPort: 81}]"),
        table="xb: bcc ccc ccc | *: d.. ... ...",
    ),
    "a named port is each server's own": _given(
        _into(ALL, "ports: [{port: web}]"), table="*: ab# ... ..."
    ),
    "a named port has a protocol": _given(
        _into(A, "ports: [{port: dns, protocol: UDP}]"),
        _into(B, "ports: [{port: web, protocol: UDP}]"),
        table="*: v#. ... ...",
    ),
    "in egress a named port is the destination's": _given(
        _out_of(C, "ports: [{port: web}, {port: dns, protocol: UDP}]"),
        table="xc: mb# mb# mb# | *: ... ... ...",
    ),
    "each rule's ports go with its own peers": _given(
        _into(A, f"{_from(B)}, ports: [{{port: 80}}]", f"{_from(IN_Y)}, ports: [{{port: 81}}]"),
        table="xb: a.. ... ... | ya yb yc: b.. ... ... | *: #.. ... ...",
    ),
    # CIDRs
    "a CIDR in ingress": _given(
        _into(
            A,
            _from(
                "ipBlock: {cidr: <yb4>/32}",
                "ipBlock: {cidr: '<yb6>/128'}",
                "ipBlock: {cidr: '<za6>/128'}",
            ),
        ),
        table="yb: ... ... ... | za: 6.. ... ... | *: #.. ... ...",
    ),
    "a CIDR is of one family": _given(
        _out_of(A, _to("ipBlock: {cidr: 0.0.0.0/0}")),
        _out_of(B, _to("ipBlock: {cidr: '::/0'}")),
        table="xa: 444 444 444 | xb: 666 666 666 | *: ... ... ...",
    ),
    "except": _given(
        _out_of(
            A,
            _to(
                "ipBlock: {cidr: 10.0.0.0/8, except: [<xb4>/32, <zc4>/32]}",
                "ipBlock: {cidr: '::/0', except: ['<xb6>/128']}",
            ),
        ),
        table="xa: .#. ... ..6 | *: ... ... ...",
    ),
    "except does not take away what another policy allows": _given(
        _into(A, _from("ipBlock: {cidr: 10.0.0.0/8, except: [<ya4>/32, <yb4>/32]}")),
        _into(A, _from("ipBlock: {cidr: <yb4>/32}")),
        table="ya: #.. ... ... | *: 4.. ... ...",
    ),
    # Several policies
    "policies add up": _given(
        _into(ALL, f"{_from(IN_Y)}, ports: [{{port: 80}}]"),
        _into(A, "ports: [{port: 81}]"),
        table="ya yb yc: caa ... ... | *: b## ... ...",
    ),
    "both ends must allow a connection": _given(
        _out_of(ALL, f"{_to(IN_Y)}, ports: [{{port: 80}}, {{port: 81}}]"),
        f"y: {A}, ingress: [{{ports: [{{port: 81, endPort: 82}}]}}]",
        f"y: {B}",
        table="xa xb xc: ### b#c ### | *: ... d#. ...",
    ),
    "replies pass between two pods that are closed the other way": _given(
        f"x: {A}, policyTypes: [Ingress, Egress], egress: [{{{_to(IN_Y)}}}]",
        f"y: {ALL}, policyTypes: [Ingress, Egress], ingress: [{{}}]",
        table="xa: ### ... ### | ya yb yc: ### ### ### | *: #.. ... ...",
    ),
}
