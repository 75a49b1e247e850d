"""Checks that kube-proxy does not take the node's pods for clients outside the cluster."""

import re
from ipaddress import ip_network

from ipamd.diagnose.doctor.finding import Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot

# With a clusterCIDR, the iptables and IPVS modes masquerade what comes from any other address.
_OUTSIDERS = re.compile(
    r"^-A KUBE-(?:SVC-\w+|SERVICES) ! -s (\S+) .*-j KUBE-MARK-MASQ$", re.MULTILINE
)


def check(node: NodeSnapshot) -> Results:
    for family in node.settings.families:
        for cidr in {
            cidr for each in node.rulesets(family) for cidr in _OUTSIDERS.findall(each.text)
        }:
            addresses = (a for pod in node.sandboxes for a in pod.allocation.vpc_addresses)
            if any(a.version == family and a not in ip_network(cidr) for a in addresses):
                yield Finding(
                    "the node",
                    f"kube-proxy's clusterCIDR is {cidr}, which lacks pods of this node, so a "
                    "Service's backends see the node's address instead of theirs",
                    'remove that setting; with kops, set kubeProxy.clusterCIDR to ""',
                    grace=0,
                )
    yield "no iptables rule of kube-proxy takes pods for outsiders"
