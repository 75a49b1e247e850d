"""Searches the host for the network namespace of a sandbox whose path is unknown or gone."""

from collections.abc import Iterator
from contextlib import closing, suppress

from ipamd.datapath import namespace
from ipamd.datapath.netlink import nsids, queries
from ipamd.datapath.netlink.kernel import Link
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import branches
from ipamd.errors import BadNamespace
from ipamd.model import Allocation


def pod_veths(host: Netlink) -> dict[int, Link]:
    """The host's links that have the name or the alias of a pod's veth or VLAN link."""

    def may_be_pods(link: Link) -> bool:
        has_name = naming.prefix_of(link.name) or branches.vlan_of(link.name)
        return link.alias.startswith(naming.ALIAS_PREFIX) or bool(has_name)

    return queries.search_links(host, may_be_pods)


def mounted(host: Netlink) -> Iterator[tuple[int, str, int]]:
    """The nsid, path and cookie of each mounted namespace that has had a veth to the host."""
    for path in map(str, namespace.MOUNTED.glob("*")):
        with suppress(BadNamespace), namespace.PodNamespace(path) as found:
            if (nsid := nsids.of_file(host, found.file)) is not None:
                yield nsid, path, found.cookie


def candidates_for(allocation: Allocation) -> set[int]:
    """The nsids of the namespaces that may be a sandbox's, if neither its path nor its veth tells.

    A namespace that has the sandbox's address may be. If no namespace was ever recorded for the
    sandbox, so may any mounted one that has had a link to the host and has no pod's veth now.
    """
    with closing(Netlink()) as host:
        host.ask_for_filtered_dumps()
        found = {nsid for nsid in nsids.listed(host) if nsids.has(host, nsid, allocation.address)}
        known = allocation.netns_cookie
        maybe = {nsid for nsid, _, cookie in mounted(host) if known in (0, cookie)}
        if maybe and not known:
            maybe -= {link.peer_nsid for link in pod_veths(host).values()}
    return found | maybe
