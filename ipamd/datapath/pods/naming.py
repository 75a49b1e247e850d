"""The names of a pod's links, and the host veth's alias, which records the sandbox."""

import hashlib
import re
from ipaddress import IPv4Address, ip_address
from urllib.parse import quote, unquote

from ipamd.datapath.routing import branches
from ipamd.errors import printable
from ipamd.model import VLANS, Address, Allocation, Branch, Datapath, Pod, Sandbox, is_egress

ALIAS_PREFIX = "routed-eni/"

_DIGITS = 11
_ALIAS_FORMATS: dict[Datapath, str] = {"veth": "routed-eni/1", "ipvlan": "routed-eni/1+ipvlan"}
_DATAPATHS = {word: datapath for datapath, word in _ALIAS_FORMATS.items()}
_NAME_LIMIT = 15
_ALIAS_LIMIT = 254
# Any program can set an alias, and what it says is stored and logged.
_ALIAS = re.compile(
    r"(?P<format>\S+) (?P<id>[!-~]{1,160}) (?P<ifname>[!-~]{1,15}) "
    r"(?P<first>[0-9a-f.:]+)(,(?P<second>[0-9a-f.:]+))?( (?P<pod>\S*)( .*)?)?"
)
_BRANCH_FORMAT = re.compile(
    r"routed-eni/1\+vlan=(?P<vlan>[0-9]{1,3}),(?P<mac>([0-9a-f]{2}:){5}[0-9a-f]{2}),"
    r"(?P<gateway>[0-9.]*),(?P<mode>strict|standard)"
)
_VETH_NAME = re.compile(rf"([A-Za-z0-9]{{1,4}})[0-9a-f]{{{_DIGITS}}}")


def _hashed(prefix: str, text: str) -> str:
    return prefix + hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()[:_DIGITS]


def usual_name(prefix: str, sandbox: Sandbox, pod: Pod | None) -> str:
    """Calico in policy-only mode computes the same name, so the formula must not change."""
    text = f"{pod.namespace}.{pod.name}" if pod else sandbox.container_id
    return _hashed(prefix, f"{text}.{sandbox.position}" if sandbox.position else text)


def prefix_for(usual: str, branch: Branch | None) -> str:
    return branches.PREFIX if branch and branch.strict else usual


def spare_name(prefix: str, sandbox: Sandbox) -> str:
    """The name to use when another sandbox has the usual name."""
    return _hashed(prefix, f"{sandbox.container_id}/{sandbox.ifname}")


def pod_end(allocation: Allocation) -> str:
    """The veth's name inside the pod. With ipvlan, the ipvlan link has the requested name."""
    ifname = allocation.sandbox.ifname
    return ifname if allocation.datapath == "veth" else _prefixed("host", ifname)


def ipvlan_name(allocation: Allocation, address: Address) -> str:
    """The name of the pod's ipvlan link whose first address is `address`."""
    ifname = allocation.sandbox.ifname
    return ifname if address == allocation.address else _prefixed("ipv6", ifname)


def _prefixed(word: str, ifname: str) -> str:
    name = f"{word}-{ifname}"
    return name if len(name.encode()) <= _NAME_LIMIT else _hashed(word, ifname)


def prefix_of(name: str) -> str | None:
    match = _VETH_NAME.fullmatch(name)
    return match[1] if match else None


def alias(allocation: Allocation) -> str:
    """Pads with NULs, which the kernel ignores, so that one request template fits all aliases."""
    sandbox, pod = allocation.sandbox, allocation.pod
    addresses = ",".join(map(str, allocation.addresses))
    form = _ALIAS_FORMATS[allocation.datapath]
    if branch := allocation.branch:
        mode = "strict" if branch.strict else "standard"
        form += f"+vlan={branch.vlan},{branch.mac},{branch.gateway or ''},{mode}"
    text = f"{form} {sandbox.container_id} {sandbox.ifname} {addresses}"
    if pod:
        with_pod = f"{text} {quote(pod.namespace, safe='')}/{quote(pod.name, safe='')}"
        if len(with_pod) <= _ALIAS_LIMIT:
            text = with_pod
    return text.ljust(_ALIAS_LIMIT, "\0")


def from_alias(text: str, veth: str) -> Allocation | None:
    """Returns the fields of the allocation that the alias records, or None if it is not ours."""
    if not (match := _ALIAS.fullmatch(text)):
        return None
    try:
        branch = None if match["format"] in _DATAPATHS else _branch(match["format"])
        address, second = (
            ip_address(match["first"]),
            match["second"] and ip_address(match["second"]),
        )
    except ValueError:
        return None
    if is_egress(address) or (second and second.version == address.version):
        return None
    names = match["pod"] and (printable(unquote(each)) for each in match["pod"].partition("/")[::2])
    return Allocation(
        Sandbox(match["id"], match["ifname"]),
        address,
        veth,
        Pod(*names) if names else None,
        second=second or None,
        datapath=_DATAPATHS.get(match["format"], "veth"),
        branch=branch,
    )


def _branch(form: str) -> Branch:
    if not (match := _BRANCH_FORMAT.fullmatch(form)) or int(match["vlan"]) not in VLANS:
        raise ValueError(form)
    gateway = IPv4Address(match["gateway"]) if match["gateway"] else None
    return Branch(int(match["vlan"]), match["mac"], gateway, match["mode"] == "strict")
