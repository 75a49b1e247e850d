"""Every setting, once: its name, type, default and help. docs/settings.md is generated from here.

The environment is read here and nowhere else.
"""

import difflib
import json
import os
import re
from collections.abc import Mapping
from ipaddress import IPv4Network, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from ipamd.errors import SettingsError
from ipamd.model import Datapath

STATE_FOLDER = Path("/var/run/aws-node")
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
METRICS_PORT = 61678


def _setting(name: str, default: Any, allowed: str, text: str, **bounds: Any) -> Any:
    return Field(
        default, alias=name, description=text, json_schema_extra={"allowed": allowed}, **bounds
    )


def _switch(name: str, default: bool, text: str) -> Any:
    return _setting(name, default, "true or false", text)


def _count(name: str, text: str) -> Any:
    return _setting(name, None, "a whole number from 0 to 100000", text, ge=0, le=100_000)


def _unsupported(name: str, feature: str) -> Any:
    return _setting(
        name,
        False,
        f"only false: routed-eni does not support {feature}",
        "Refused at start unless false.",
    )


def _cidrs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    networks = [ip_network(part, strict=False) for part in re.split(r"[\s,]+", value) if part]
    # One list may serve clusters of both families; IPv6 entries cannot match our traffic.
    return tuple(dict.fromkeys(network for network in networks if network.version == 4))


def _mark(value: Any) -> Any:
    return int(value, 0) if isinstance(value, str) else value


def _tags(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    parts = [part.partition("=") for part in value.split(",") if part.strip()]
    pairs = tuple((key.strip(), text.strip() if equals else None) for key, equals, text in parts)
    if not all(key for key, _ in pairs):
        raise ValueError(value)
    return pairs


def _groups(value: Any) -> Any:
    groups = frozenset(re.findall(r"[^\s,]+", value.lower()))
    if not all(re.fullmatch(r"sg-[0-9a-f]{8,17}", group) for group in groups):
        raise ValueError(value)
    return groups


def _taggable(tags: dict[str, str]) -> dict[str, str]:
    for key, value in tags.items():
        if not 0 < len(key) <= 128 or len(value) > 256:
            raise ValueError(key)
        if key.startswith("aws:") or "k8s.amazonaws.com/" in key:
            raise ValueError(key)
    return tags


def _veth_prefix(prefix: str) -> str:
    # iptables matches `<prefix>+`, which must not catch the host's own links.
    if any(name.startswith(prefix) for name in ("eth", "vlan", "lo", "ens", "enp", "enx", "enX")):
        raise ValueError(prefix)
    return prefix


def _listen_address(value: str) -> str:
    if not value.startswith("unix:/") and not 0 < int(value.rpartition(":")[2]) < 65536:
        raise ValueError(value)
    return value


def _log_level(value: Any) -> Any:
    level = str(value).upper()
    return {"WARN": "WARNING", "FATAL": "ERROR", "PANIC": "ERROR"}.get(level, level)


def _off(value: bool) -> bool:
    if value:
        raise ValueError(value)
    return value


_Lower = BeforeValidator(lambda value: str(value).lower())
_Cidrs = Annotated[tuple[IPv4Network, ...], BeforeValidator(_cidrs)]
_Off = Annotated[bool, AfterValidator(_off)]
_CIDRS = "CIDRs separated by commas, such as 10.1.0.0/16,172.16.0.0/12"
_MTU = "a whole number from 576 to 9001"
_URL = "an http:// or https:// URL"
_URL_PATTERN = r"^https?://[^\s/]+(/\S*)?$"
_FOLDER = "an absolute path"

# amazon-vpc-cni-k8s reads these. Nothing here needs them, and they may stay in a DaemonSet.
WITHOUT_EFFECT = (
    "AWS_VPC_K8S_CNI_CONFIGURE_RPFILTER",
    "AWS_VPC_K8S_PLUGIN_LOG_FILE",
    "AWS_VPC_K8S_PLUGIN_LOG_LEVEL",
    "DISABLE_TCP_EARLY_DEMUX",
    "ENABLE_NFTABLES",
    "POD_SECURITY_GROUP_ENFORCING_MODE",
    "VPC_CNI_VERSION",
)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    warm_eni_target: int | None = _count(
        "WARM_ENI_TARGET", "Keep this many ENIs' worth of addresses free. ENIs are filled whole."
    )
    warm_ip_target: int | None = _count(
        "WARM_IP_TARGET",
        "Keep this many addresses free. Above 0, it overrides the ENI and prefix targets.",
    )
    minimum_ip_target: int | None = _count(
        "MINIMUM_IP_TARGET",
        "Hold at least this many addresses, used or free. Above 0, it overrides the ENI and "
        "prefix targets.",
    )
    warm_prefix_target: int | None = _count(
        "WARM_PREFIX_TARGET",
        "Keep this many whole prefixes free. Read only with prefix delegation.",
    )
    max_eni: int = _setting(
        "MAX_ENI", 0, "a whole number", "At most this many ENIs. 0 or less: the instance's limit."
    )
    cooldown: float = _setting(
        "IP_COOLDOWN_PERIOD",
        30,
        "seconds, from 0 to 86400",
        "How long a freed address rests before another pod gets it.",
        ge=0,
        le=86400,
    )
    add_timeout: float = _setting(
        "IPAMD_ADD_TIMEOUT",
        60,
        "seconds, from 1 to 100",
        "How long an ADD may wait for an address.",
        ge=1,
        le=100,
    )
    prefix_delegation: bool = _switch(
        "ENABLE_PREFIX_DELEGATION",
        False,
        "Fill each slot of an ENI with a /28. Nitro and bare metal instances only.",
    )
    no_provisioning: bool = _switch(
        "DISABLE_NETWORK_RESOURCE_PROVISIONING",
        False,
        "Use the ENIs and addresses that are attached, and change nothing in EC2.",
    )
    metadata_only: bool = _switch(
        "ENABLE_IMDS_ONLY_MODE",
        False,
        "Use the ENIs and addresses that instance metadata lists, and never call EC2.",
    )
    no_leak_sweep: bool = _switch(
        "DISABLE_LEAKED_ENI_CLEANUP", False, "Do not sweep for ENIs that other nodes left detached."
    )
    leak_sweep_period: float = _setting(
        "IPAMD_LEAK_SWEEP_PERIOD",
        3600,
        "seconds, from 1 to 604800",
        "The mean time between a node's sweeps for leaked ENIs.",
        ge=1,
        le=604800,
    )
    cluster_name: str = _setting(
        "CLUSTER_NAME",
        "",
        "up to 256 letters, digits and _ . : / = + @ -",
        "Tags new ENIs, and confines the leak sweep to this cluster's.",
        pattern=r"^[A-Za-z0-9_.:/=+@ -]+$",
        max_length=256,
    )
    eni_tags: Annotated[dict[str, str], BeforeValidator(_tags), AfterValidator(_taggable)] = (
        _setting(
            "ADDITIONAL_ENI_TAGS",
            {},
            'a JSON object of up to 46 strings, such as {"team": "web"}, with no key that starts '
            "with aws: or holds k8s.amazonaws.com/",
            "More tags for new ENIs.",
            max_length=46,
        )
    )
    ec2_endpoint: str = _setting(
        "AWS_EC2_ENDPOINT",
        "",
        _URL,
        "Another EC2 endpoint than the region's.",
        pattern=_URL_PATTERN,
    )
    metadata_endpoint: str = _setting(
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        "http://169.254.169.254",
        _URL,
        "Where instance metadata is.",
        pattern=_URL_PATTERN,
    )

    ipv4: bool = _switch("ENABLE_IPv4", True, "Give each pod an IPv4 address.")
    ipv6: bool = _switch(
        "ENABLE_IPv6", False, "Give each pod an IPv6 address. With both, pods are dual-stack."
    )
    ipv4_egress: bool = _switch(
        "ENABLE_V4_EGRESS", True, "Let IPv6-only pods reach IPv4 hosts, as the node."
    )
    ipv6_egress: bool = _switch(
        "ENABLE_V6_EGRESS", False, "Let IPv4-only pods reach IPv6 hosts, as the node."
    )
    subnet_discovery: bool = _switch(
        "ENABLE_SUBNET_DISCOVERY",
        True,
        "Put new ENIs in the emptiest of the node's subnet and those of its VPC and zone that are "
        "tagged `kubernetes.io/role/cni`. The value `0` excludes a subnet.",
    )
    subnet_tags: Annotated[tuple[tuple[str, str | None], ...], BeforeValidator(_pairs)] = _setting(
        "IPAMD_SUBNET_TAGS",
        (),
        "KEY=VALUE or KEY, separated by commas",
        "Pods use only the subnets of the node's VPC and zone that have all these tags.",
    )
    security_groups: Annotated[frozenset[str], BeforeValidator(_groups)] = _setting(
        "IPAMD_SECURITY_GROUPS",
        frozenset(),
        "up to 16 IDs such as sg-0a1b2c3d, separated by commas",
        "Pods use only ENIs that have exactly these security groups.",
        max_length=16,
    )
    custom_networking: bool = _switch(
        "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG",
        False,
        "Pods use the node's ENIConfig, and never the primary ENI.",
    )
    eni_config_annotation: str = _setting(
        "ENI_CONFIG_ANNOTATION_DEF",
        "k8s.amazonaws.com/eniConfig",
        "an annotation's key",
        "The Node's annotation that names its ENIConfig.",
    )
    eni_config_label: str = _setting(
        "ENI_CONFIG_LABEL_DEF",
        "k8s.amazonaws.com/eniConfig",
        "a label's key",
        "The Node's label that names its ENIConfig.",
    )
    namespace_pools: bool = _switch(
        "IPAMD_NAMESPACE_POOLS",
        False,
        "Let a namespace's or pod's `routed-eni/eni-config` annotation name its ENIConfig.",
    )
    sticky_limit: float = _setting(
        "IPAMD_STICKY_SECONDS",
        600,
        "seconds, from 0 to 86400",
        "The longest that an address is kept for a pod annotated `routed-eni/sticky`.",
        ge=0,
        le=86400,
    )
    bandwidth: bool = _switch(
        "ENABLE_BANDWIDTH_PLUGIN",
        False,
        "Honour pods' `kubernetes.io/ingress-bandwidth` and `egress-bandwidth`.",
    )
    spare_peered_vpcs: bool = _switch(
        "IPAMD_EXCLUDE_SNAT_PEERED_VPCS",
        False,
        "Peered VPCs see a pod's own address. The node asks EC2 for them about every ten minutes.",
    )

    external_snat: bool = _switch(
        "AWS_VPC_K8S_CNI_EXTERNALSNAT", False, "Do no SNAT on the node, as behind a NAT gateway."
    )
    randomize_snat: Annotated[Literal["prng", "hashrandom", "none"], _Lower] = _setting(
        "AWS_VPC_K8S_CNI_RANDOMIZESNAT",
        "prng",
        "prng, hashrandom or none",
        "How SNAT picks a source port: `--random-fully`, `--random`, or the pod's own if free.",
    )
    exclude_snat_cidrs: _Cidrs = _setting(
        "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS",
        (),
        _CIDRS,
        "Destinations outside the VPC that see the pod's own address.",
    )
    external_service_cidrs: _Cidrs = _setting(
        "AWS_EXTERNAL_SERVICE_CIDRS",
        (),
        _CIDRS,
        "Destinations that the main table routes, whichever ENI the pod is on.",
    )
    node_port_support: bool = _switch(
        "AWS_VPC_CNI_NODE_PORT_SUPPORT",
        True,
        "Send replies to NodePort and hostPort traffic back by the primary ENI.",
    )
    connmark: Annotated[int, BeforeValidator(_mark)] = _setting(
        "AWS_VPC_K8S_CNI_CONNMARK",
        0x80,
        "a 32-bit mark other than 0, such as 0x80 or 128",
        "Marks connections that must leave by the primary ENI.",
        ge=1,
        le=0xFFFFFFFF,
    )
    veth_prefix: Annotated[str, AfterValidator(_veth_prefix)] = _setting(
        "AWS_VPC_K8S_CNI_VETHPREFIX",
        "eni",
        "1 to 4 letters or digits that are not the start of eth, ens, enp, enx, vlan or lo",
        "How the names of the pods' host veths start.",
        pattern=r"^[A-Za-z][A-Za-z0-9]{0,3}$",
    )
    eni_mtu: int = _setting("AWS_VPC_ENI_MTU", 9001, _MTU, "The ENIs' MTU.", ge=576, le=9001)
    own_pod_mtu: int | None = _setting(
        "POD_MTU", None, _MTU, "The pods' MTU, if it is to be below the ENIs'.", ge=576, le=9001
    )
    disable_pod_v6: bool = _switch("DISABLE_POD_V6", False, "Turn IPv6 off inside new pods.")

    node_name: str = _setting(
        "MY_NODE_NAME",
        "",
        "a Node's name: lower-case letters, digits, - and .",
        "This node's name in [Kubernetes](kubernetes.md). Without it, Kubernetes is not used.",
        pattern=r"^[a-z0-9][a-z0-9.-]*$",
        max_length=253,
    )
    kubeconfig: str = _setting(
        "IPAMD_KUBECONFIG",
        "",
        _FOLDER,
        "A kubeconfig, to use instead of the pod's service account.",
        pattern=r"^/",
    )
    cluster_endpoint: str = _setting(
        "CLUSTER_ENDPOINT",
        "",
        "an https:// URL, or HOST:PORT",
        "The API server's own address, which needs no kube-proxy.",
        pattern=r"^(https://)?[^\s/]+(/[^\s/]\S*|/)?$",
    )
    service_host: str = _setting(
        "KUBERNETES_SERVICE_HOST", "", "a host", "The API server's Service. The kubelet sets it."
    )
    service_port: int = _setting(
        "KUBERNETES_SERVICE_PORT", 443, "a port", "That Service's port.", ge=1, le=65535
    )
    annotate_pod_ip: bool = _switch(
        "ANNOTATE_POD_IP", False, "Write each pod's address in its `vpc.amazonaws.com/pod-ips`."
    )
    taint_when_full: bool = _switch(
        "IPAMD_TAINT_WHEN_FULL", False, "Taint the node NoSchedule while no pod can get an address."
    )
    manage_cordoned: bool = _switch(
        "AWS_MANAGE_ENIS_NON_SCHEDULABLE", False, "Attach more ENIs to a cordoned node too."
    )

    bin_folder: str = _setting(
        "HOST_CNI_BIN_PATH",
        "/host/opt/cni/bin",
        _FOLDER,
        "Where to install the plugin. The host is taken to know it without a leading `/host`.",
        pattern=r"^/\S*$",
    )
    conf_folder: str = _setting(
        "HOST_CNI_CONFDIR_PATH",
        "/host/etc/cni/net.d",
        _FOLDER,
        "Where to write the network configuration.",
        pattern=r"^/",
    )
    bundled_plugins: str = _setting(
        "IPAMD_BUNDLED_PLUGINS",
        "/usr/lib/cni",
        _FOLDER,
        "Where to find `loopback` and `portmap`, for a host that lacks them.",
        pattern=r"^/",
    )

    log_level: Annotated[
        Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(_log_level)
    ] = _setting(
        "AWS_VPC_K8S_CNI_LOGLEVEL", "INFO", "DEBUG, INFO, WARN or ERROR", "What is worth logging."
    )
    log_file: str = _setting(
        "AWS_VPC_K8S_CNI_LOG_FILE",
        "stderr",
        "stderr, stdout or an absolute path",
        "Where the log goes. A file rotates at 10 MiB, and five old ones are kept.",
        pattern=r"^((?i:stderr|stdout)$|/)",
    )
    log_format: Annotated[Literal["text", "json"], _Lower] = _setting(
        "IPAMD_LOG_FORMAT", "text", "text or json", "The form of a log line."
    )
    no_metrics: bool = _switch("DISABLE_METRICS", False, "Do not serve `:61678/metrics`.")
    no_introspection: bool = _switch(
        "DISABLE_INTROSPECTION", False, "Do not serve the introspection routes."
    )
    introspection_address: Annotated[str, AfterValidator(_listen_address)] = _setting(
        "INTROSPECTION_BIND_ADDRESS",
        "127.0.0.1:61679",
        "HOST:PORT, or unix: and an absolute path",
        "Where the introspection routes are served.",
    )

    pod_eni: _Off = _unsupported("ENABLE_POD_ENI", "trunk ENIs")
    multi_nic: _Off = _unsupported("ENABLE_MULTI_NIC", "several network cards")
    network_policy: bool = _switch(
        "IPAMD_NETWORK_POLICY", False, "Enforce Kubernetes NetworkPolicy for the node's pods."
    )
    enforcing_mode: Annotated[Literal["standard", "strict"], _Lower] = _setting(
        "NETWORK_POLICY_ENFORCING_MODE",
        "standard",
        "standard or strict",
        "With IPAMD_NETWORK_POLICY: a pod is open until a policy selects it (standard), or closed "
        "until one allows its traffic (strict).",
    )
    datapath: Annotated[Datapath, _Lower] = _setting(
        "IPAMD_DATAPATH", "veth", "veth or ipvlan", "How a new pod is wired."
    )

    @property
    def pod_mtu(self) -> int:
        return self.own_pod_mtu or self.eni_mtu

    @property
    def changes_ec2(self) -> bool:
        return not (self.no_provisioning or self.metadata_only)

    @property
    def families(self) -> tuple[int, ...]:
        """Those in which a pod gets an address of the VPC."""
        return (4,) * self.ipv4 + (6,) * self.ipv6

    @property
    def egress_family(self) -> int | None:
        """The other family, if pods reach it through SNAT."""
        if self.ipv4 == self.ipv6:
            return None
        if self.ipv4:
            return 6 if self.ipv6_egress else None
        return 4 if self.ipv4_egress else None

    @property
    def carries_ipv6(self) -> bool:
        return self.ipv6 or self.egress_family == 6

    @model_validator(mode="after")
    def _choices_agree(self) -> Self:
        if not self.families:
            raise SettingsError("ENABLE_IPv4 is 'false'", "it or ENABLE_IPv6 must be true")
        if self.carries_ipv6 and self.pod_mtu < 1280:
            name = "POD_MTU" if self.own_pod_mtu else "AWS_VPC_ENI_MTU"
            raise SettingsError(f"{name} is '{self.pod_mtu}'", "with IPv6 it must be 1280 or more")
        if self.carries_ipv6 and self.disable_pod_v6:
            raise SettingsError(
                "DISABLE_POD_V6 is 'true'", "it must be false with ENABLE_IPv6 or ENABLE_V6_EGRESS"
            )
        if self.network_policy and self.datapath == "ipvlan":
            raise SettingsError(
                "IPAMD_DATAPATH is 'ipvlan', whose traffic would bypass NetworkPolicy",
                "it must be veth with IPAMD_NETWORK_POLICY",
            )
        chosen = bool(self.subnet_tags or self.security_groups)
        if self.custom_networking and chosen:
            raise SettingsError(
                "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG is 'true'",
                "it must be false with IPAMD_SUBNET_TAGS or IPAMD_SECURITY_GROUPS",
            )
        asks_ec2 = self.custom_networking or self.namespace_pools or self.spare_peered_vpcs
        if self.metadata_only and (chosen or asks_ec2):
            raise SettingsError(
                "ENABLE_IMDS_ONLY_MODE is 'true'",
                "it must be false where subnets, groups or peered VPCs are to be found in EC2",
            )
        return self

    @model_validator(mode="after")
    def _pod_mtu_fits(self) -> Self:
        if self.pod_mtu > self.eni_mtu:
            raise SettingsError(
                f"POD_MTU is '{self.pod_mtu}'",
                f"it must be from 576 to AWS_VPC_ENI_MTU, which is {self.eni_mtu}",
            )
        return self


FIELDS = {str(field.alias): field for field in Settings.model_fields.values()}


def allowed(name: str) -> str:
    extra = FIELDS[name].json_schema_extra
    assert isinstance(extra, dict)
    return str(extra["allowed"])


def given(environment: Mapping[str, str]) -> dict[str, str]:
    """The settings that are set, less the spaces and quotes that typing YAML by hand leaves."""
    values = {}
    for name in FIELDS:
        value = environment.get(name, "").strip()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1].strip()
        if value:
            values[name] = value
    return values


def load(environment: Mapping[str, str]) -> Settings:
    values: dict[str, Any] = given(environment)
    try:
        return Settings(**values)
    except ValidationError as error:
        names = dict.fromkeys(str(fault["loc"][0]) for fault in error.errors())
        *others, last = [
            SettingsError(f"{name} is {values[name]!r}", f"it must be {allowed(name)}")
            for name in names
        ]
        raise SettingsError("\n".join([*map(str, others), last.cause]), last.remedy) from None


def has_kubernetes(settings: Settings) -> bool:
    """For the daemon, on its node. Raises SettingsError if a setting needs a cluster in vain."""
    token = SERVICE_ACCOUNT / "token"
    if not settings.node_name:
        lack, remedy = "MY_NODE_NAME is not set", "set it to this Node's name"
    elif settings.kubeconfig:
        return True
    elif not os.path.exists(token):
        lack = f"there are no credentials at {token}"
        remedy = "mount the service account's token, or set IPAMD_KUBECONFIG"
    elif not (settings.cluster_endpoint or settings.service_host):
        lack, remedy = "KUBERNETES_SERVICE_HOST is not set", "set CLUSTER_ENDPOINT"
    else:
        return True
    needy = ("annotate_pod_ip", "taint_when_full", "custom_networking", "namespace_pools")
    for field in (*needy, "network_policy", "kubeconfig", "cluster_endpoint"):
        if getattr(settings, field):
            name = Settings.model_fields[field].alias
            raise SettingsError(f"{name} needs Kubernetes, and {lack}", remedy)
    return False


def for_child(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment of a program that we run on the operator's behalf: ours, and these."""
    return {**os.environ, **variables}


def misspelt(environment: Mapping[str, str]) -> list[str]:
    """A warning for each variable that looks meant for us and is no setting."""
    by_upper_case = {name.upper(): name for name in FIELDS}
    warnings = []
    for name in sorted(environment.keys() - FIELDS.keys()):
        if name.upper().startswith("IPAMD_") or name.upper() in by_upper_case:
            [nearest] = difflib.get_close_matches(name.upper(), by_upper_case, n=1, cutoff=0)
            warnings.append(f"{name!r} is not a setting; did you mean {by_upper_case[nearest]}?")
    return warnings
