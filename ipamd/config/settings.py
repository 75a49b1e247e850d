"""Every setting's name, kind, default and help. docs/settings.md is generated from this."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from ipamd.config import kinds
from ipamd.config.kinds import count, mtu, path, seconds, setting, switch, url
from ipamd.errors import SettingsError
from ipamd.model import Datapath

METRICS_PORT = 61678
_METADATA6 = "http://[fd00:ec2::254]"


# amazon-vpc-cni-k8s reads these. routed-eni ignores them, so they may stay in a DaemonSet.
WITHOUT_EFFECT = (
    "AWS_VPC_K8S_CNI_BACKING_STORE",
    "AWS_VPC_K8S_CNI_CONFIGURE_RPFILTER",
    "AWS_VPC_K8S_PLUGIN_LOG_FILE",
    "AWS_VPC_K8S_PLUGIN_LOG_LEVEL",
    "DISABLE_TCP_EARLY_DEMUX",
    "ENABLE_NFTABLES",
    "VPC_CNI_VERSION",
)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    warm_eni_target: int | None = count(
        "WARM_ENI_TARGET", "Keep this many ENIs' worth of addresses free. ENIs are filled whole."
    )
    warm_ip_target: int | None = count(
        "WARM_IP_TARGET",
        "Keep this many addresses free. Above 0, it overrides the ENI and prefix targets.",
    )
    minimum_ip_target: int | None = count(
        "MINIMUM_IP_TARGET",
        "Hold at least this many addresses, used or free. Above 0, it overrides the ENI and "
        "prefix targets.",
    )
    warm_prefix_target: int | None = count(
        "WARM_PREFIX_TARGET",
        "Keep this many whole prefixes free. Read only with prefix delegation.",
    )
    max_eni: int = setting(
        "MAX_ENI", 0, "a whole number", "At most this many ENIs. 0 or less: the instance's limit."
    )
    cooldown: float = seconds(
        "IP_COOLDOWN_PERIOD",
        30,
        0,
        86400,
        "How long a freed address rests before another pod gets it.",
    )
    add_timeout: float = seconds(
        "IPAMD_ADD_TIMEOUT", 60, 1, 100, "How long an ADD may wait for an address."
    )
    prefix_delegation: bool = switch(
        "ENABLE_PREFIX_DELEGATION",
        False,
        "Fill each slot of an ENI with a /28. A node that is not Nitro or bare metal uses single "
        "addresses.",
    )
    no_provisioning: bool = switch(
        "DISABLE_NETWORK_RESOURCE_PROVISIONING",
        False,
        "Use the ENIs and addresses that are attached, and change nothing in EC2.",
    )
    metadata_only: bool = switch(
        "ENABLE_IMDS_ONLY_MODE",
        False,
        "Use the ENIs and addresses that instance metadata lists, and never call EC2.",
    )
    manage_untagged: bool = switch(
        "MANAGE_UNTAGGED_ENI",
        True,
        "Also use attached ENIs that [no tag marks as this node's](pool.md#which-enis-are-ours).",
    )
    no_leak_sweep: bool = switch(
        "DISABLE_LEAKED_ENI_CLEANUP", False, "Do not sweep for ENIs that other nodes left detached."
    )
    leak_sweep_period: float = seconds(
        "IPAMD_LEAK_SWEEP_PERIOD",
        3600,
        1,
        604800,
        "The mean time between a node's sweeps for leaked ENIs.",
    )
    cluster_name: str = setting(
        "CLUSTER_NAME",
        "",
        "up to 256 letters, digits and _ . : / = + @ -",
        "Tags the node's ENIs, and confines subnet discovery and the leak sweep to this cluster.",
        pattern=r"^[A-Za-z0-9_.:/=+@ -]+$",
        max_length=256,
    )
    eni_tags: Annotated[
        dict[str, str], BeforeValidator(kinds.tags), AfterValidator(kinds.taggable)
    ] = setting(
        "ADDITIONAL_ENI_TAGS",
        {},
        'a JSON object of up to 46 strings, such as {"team": "web"}, with no key that starts '
        "with aws: or holds k8s.amazonaws.com/",
        "More tags for the node's ENIs.",
        max_length=46,
    )
    ec2_endpoint: str = url("AWS_EC2_ENDPOINT", "", "Another EC2 endpoint than the region's.")
    metadata_endpoint: str = url(
        "AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254", "Where instance metadata is."
    )
    metadata_mode: Annotated[Literal["ipv4", "ipv6"], kinds.Lower] = setting(
        "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
        "ipv4",
        "IPv4 or IPv6",
        f"With IPv6, the default of AWS_EC2_METADATA_SERVICE_ENDPOINT is `{_METADATA6}`.",
    )

    ipv4: bool = switch("ENABLE_IPv4", True, "Give each pod an IPv4 address.")
    ipv6: bool = switch(
        "ENABLE_IPv6", False, "Give each pod an IPv6 address. With both, pods are dual-stack."
    )
    ipv4_egress: bool = switch(
        "ENABLE_V4_EGRESS", True, "Let IPv6-only pods reach IPv4 hosts, as the node."
    )
    ipv6_egress: bool = switch(
        "ENABLE_V6_EGRESS", False, "Let IPv4-only pods reach IPv6 hosts, as the node."
    )
    subnet_discovery: bool = switch(
        "ENABLE_SUBNET_DISCOVERY",
        True,
        "Put new ENIs in the emptiest of the node's subnet and those of its VPC and zone that are "
        "tagged `kubernetes.io/role/cni`. The value `0` excludes a subnet.",
    )
    subnet_tags: Annotated[tuple[tuple[str, str | None], ...], BeforeValidator(kinds.pairs)] = (
        setting(
            "IPAMD_SUBNET_TAGS",
            (),
            "KEY=VALUE or KEY, separated by commas",
            "Pods use only the subnets of the node's VPC and zone that have all these tags.",
        )
    )
    security_groups: Annotated[frozenset[str], BeforeValidator(kinds.groups)] = setting(
        "IPAMD_SECURITY_GROUPS",
        frozenset(),
        "up to 16 IDs such as sg-0a1b2c3d, separated by commas",
        "Pods use only ENIs that have exactly these security groups.",
        max_length=16,
    )
    custom_networking: bool = switch(
        "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG",
        False,
        "Pods use the node's ENIConfig, and never the primary ENI.",
    )
    eni_config_annotation: str = setting(
        "ENI_CONFIG_ANNOTATION_DEF",
        "k8s.amazonaws.com/eniConfig",
        "an annotation's key",
        "The Node's annotation that names its ENIConfig.",
    )
    eni_config_label: str = setting(
        "ENI_CONFIG_LABEL_DEF",
        "k8s.amazonaws.com/eniConfig",
        "a label's key",
        "The Node's label that names its ENIConfig.",
    )
    namespace_pools: bool = switch(
        "IPAMD_NAMESPACE_POOLS",
        False,
        "Let a namespace's or pod's `routed-eni/eni-config` annotation name its ENIConfig.",
    )
    sticky_limit: float = seconds(
        "IPAMD_STICKY_SECONDS",
        600,
        0,
        86400,
        "The longest that an address is kept for a pod annotated `routed-eni/sticky`.",
    )
    bandwidth: bool = switch(
        "ENABLE_BANDWIDTH_PLUGIN",
        False,
        "Honour pods' `kubernetes.io/ingress-bandwidth` and `egress-bandwidth`.",
    )
    exclude_peered_vpcs: bool = switch(
        "IPAMD_EXCLUDE_SNAT_PEERED_VPCS",
        False,
        "Peered VPCs see a pod's own address. The node asks EC2 for them about every ten minutes.",
    )

    external_snat: bool = switch(
        "AWS_VPC_K8S_CNI_EXTERNALSNAT", False, "Do no SNAT on the node, as behind a NAT gateway."
    )
    randomize_snat: Annotated[Literal["prng", "hashrandom", "none"], kinds.Lower] = setting(
        "AWS_VPC_K8S_CNI_RANDOMIZESNAT",
        "prng",
        "prng, hashrandom or none",
        "How SNAT picks a source port: `--random-fully`, `--random`, or the pod's own if free.",
    )
    exclude_snat_cidrs: kinds.Cidrs = setting(
        "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS",
        (),
        kinds.CIDRS,
        "Destinations outside the VPC that see the pod's own address.",
    )
    external_service_cidrs: kinds.Cidrs = setting(
        "AWS_EXTERNAL_SERVICE_CIDRS",
        (),
        kinds.CIDRS,
        "Destinations that follow the main table's specific routes, whichever ENI the pod is on.",
    )
    node_port_support: bool = switch(
        "AWS_VPC_CNI_NODE_PORT_SUPPORT",
        True,
        "Send replies to NodePort and hostPort traffic back by the ENI that it came in on.",
    )
    connmark: Annotated[
        int, BeforeValidator(kinds.mark), AfterValidator(kinds.leaves_free_bits)
    ] = setting(
        "AWS_VPC_K8S_CNI_CONNMARK",
        0x80,
        "a 32-bit mark other than 0, such as 0x80 or 128, that leaves 7 bits free besides 0xe000",
        "[Marks](network.md#marks) connections that must leave by the primary ENI.",
        ge=1,
        le=0xFFFFFFFF,
    )
    nat_backend: Annotated[Literal["auto", "iptables", "nftables"], kinds.Lower] = setting(
        "IPAMD_NAT_BACKEND",
        "auto",
        "auto, iptables or nftables",
        "[Where the rules for marks and SNAT go](network.md#the-two-back-ends). `auto` is iptables "
        "if that works on the node, and otherwise nftables.",
    )
    veth_prefix: Annotated[str, AfterValidator(kinds.veth_prefix)] = setting(
        "AWS_VPC_K8S_CNI_VETHPREFIX",
        "eni",
        "1 to 4 letters or digits that are not the start of eth, ens, enp, enx, vlan or lo",
        "How the names of the pods' host veths start.",
        pattern=r"^[A-Za-z][A-Za-z0-9]{0,3}$",
    )
    eni_mtu: int = mtu("AWS_VPC_ENI_MTU", 9001, "The ENIs' MTU.")
    own_pod_mtu: int | None = mtu("POD_MTU", None, "The pods' MTU, if it is to be below the ENIs'.")
    disable_pod_v6: bool = switch("DISABLE_POD_V6", False, "Turn IPv6 off inside new pods.")

    node_name: str = setting(
        "MY_NODE_NAME",
        "",
        "a Node's name: lower-case letters, digits, - and .",
        "This node's name in [Kubernetes](kubernetes.md). Without it, Kubernetes is not used.",
        pattern=r"^[a-z0-9][a-z0-9.-]*$",
        max_length=253,
    )
    kubeconfig: str = path(
        "IPAMD_KUBECONFIG", "", "A kubeconfig, to use instead of the pod's service account."
    )
    cluster_endpoint: str = setting(
        "CLUSTER_ENDPOINT",
        "",
        "an https:// URL, or HOST:PORT",
        "The API server's own address, which needs no kube-proxy.",
        pattern=r"^(https://)?[^\s/]+(/[^\s/]\S*|/)?$",
    )
    service_host: str = setting(
        "KUBERNETES_SERVICE_HOST", "", "a host", "The API server's Service. The kubelet sets it."
    )
    service_port: int = setting(
        "KUBERNETES_SERVICE_PORT", 443, "a port", "That Service's port.", ge=1, le=65535
    )
    annotate_pod_ip: bool = switch(
        "ANNOTATE_POD_IP", False, "Write each pod's address in its `vpc.amazonaws.com/pod-ips`."
    )
    taint_when_full: bool = switch(
        "IPAMD_TAINT_WHEN_FULL", False, "Taint the node NoSchedule while no pod can get an address."
    )
    canary: bool = switch(
        "IPAMD_CANARY",
        False,
        "The chart sets it for a [canary](install.md#a-canary). If the Node has lost the canary's "
        "label when the daemon stops, the daemon removes its policy rules, taint and condition.",
    )
    manage_cordoned: bool = switch(
        "AWS_MANAGE_ENIS_NON_SCHEDULABLE", False, "Attach more ENIs to a cordoned node too."
    )

    bin_folder: str = path(
        "HOST_CNI_BIN_PATH",
        "/host/opt/cni/bin",
        "Where to install the plugin. The host is taken to know it without a leading `/host`.",
        pattern=r"^/\S*$",
    )
    conf_folder: str = path(
        "HOST_CNI_CONFDIR_PATH", "/host/etc/cni/net.d", "Where to write the network configuration."
    )
    bundled_plugins: str = path(
        "IPAMD_BUNDLED_PLUGINS",
        "/usr/lib/cni",
        "Where to find the [reference plugins](chaining.md#the-reference-plugins) for the host.",
    )
    chained_plugins: Annotated[tuple[dict[str, Any], ...], BeforeValidator(kinds.plugins)] = (
        setting(
            "IPAMD_CHAINED_PLUGINS",
            (),
            'a JSON list of objects whose type names a plugin, such as [{"type": "sbr"}]',
            "[More plugins](chaining.md) for the runtime to call after ours.",
        )
    )

    log_level: Annotated[
        Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(kinds.log_level)
    ] = setting(
        "AWS_VPC_K8S_CNI_LOGLEVEL", "INFO", "DEBUG, INFO, WARN or ERROR", "What is worth logging."
    )
    log_file: str = setting(
        "AWS_VPC_K8S_CNI_LOG_FILE",
        "/host/var/log/aws-routed-eni/ipamd.log",
        "stderr, stdout or an absolute path",
        "A file gets a copy of the log on stderr; the default, only if its folder exists. It "
        "rotates at 10 MiB, and five old ones are kept.",
        pattern=r"^((?i:stderr|stdout)$|/)",
    )
    log_format: Annotated[Literal["text", "json"], kinds.Lower] = setting(
        "IPAMD_LOG_FORMAT", "text", "text or json", "The form of a log line."
    )
    no_metrics: bool = switch("DISABLE_METRICS", False, "Do not serve `:61678/metrics`.")
    no_introspection: bool = switch(
        "DISABLE_INTROSPECTION", False, "Do not serve the introspection routes."
    )
    introspection_address: Annotated[str, AfterValidator(kinds.listen_address)] = setting(
        "INTROSPECTION_BIND_ADDRESS",
        "127.0.0.1:61679",
        "HOST:PORT, or unix: and an absolute path",
        "Where the introspection routes are served.",
    )

    pod_eni: bool = switch(
        "ENABLE_POD_ENI",
        False,
        "Ask for a trunk ENI, so that pods can have [security groups](branches.md) of their own.",
    )
    branch_mode: Annotated[Literal["strict", "standard"], kinds.Lower] = setting(
        "POD_SECURITY_GROUP_ENFORCING_MODE",
        "strict",
        "strict or standard",
        "Whether a new branch pod's groups [apply to all its traffic](branches.md#the-two-modes).",
    )
    multi_nic: bool = switch(
        "ENABLE_MULTI_NIC", False, "Keep a pool on [each network card](cards.md) of the instance."
    )
    ena_express: bool = switch(
        "IPAMD_ENA_EXPRESS",
        False,
        "Attach ENIs with [ENA Express](cards.md#ena-express), if the instance type has it.",
    )
    ena_express_udp: bool = switch(
        "IPAMD_ENA_EXPRESS_UDP", False, "With IPAMD_ENA_EXPRESS: use it for UDP too."
    )
    network_policy: bool = switch(
        "IPAMD_NETWORK_POLICY", False, "Enforce [NetworkPolicy](policy.md) for the node's pods."
    )
    enforcing_mode: Annotated[Literal["standard", "strict"], kinds.Lower] = setting(
        "NETWORK_POLICY_ENFORCING_MODE",
        "standard",
        "standard or strict",
        "With IPAMD_NETWORK_POLICY: a pod is open until a policy selects it (standard), or closed "
        "until one allows its traffic (strict).",
    )
    policy_dialect: Annotated[Literal["kubernetes", "eks"], kinds.Lower] = setting(
        "IPAMD_POLICY_DIALECT",
        "kubernetes",
        "kubernetes or eks",
        "[Whose verdicts](policy.md#the-two-dialects) a policy gets where the two differ.",
    )
    policy_audit: bool = switch(
        "IPAMD_POLICY_AUDIT", False, "Log what policies would deny, and let it pass."
    )
    policy_log: Annotated[Literal["off", "denied", "all"], kinds.Lower] = setting(
        "IPAMD_POLICY_LOG",
        "denied",
        "off, denied or all",
        "Which connections go to the [flow log](policy-flows.md).",
    )
    policy_resolvers: kinds.Addresses = setting(
        "IPAMD_POLICY_RESOLVERS",
        (),
        "IP addresses separated by commas, such as 169.254.20.10",
        "Resolvers whose answers count for [domain names](policy-domains.md), beside the "
        "Service `kube-dns`.",
    )
    policy_max_peers: int = setting(
        "IPAMD_POLICY_MAX_PEERS",
        160_000,
        "a whole number from 10 to 10000000",
        "The most pods, Services and Nodes that the daemon [holds for policies](policy.md#size).",
        ge=10,
        le=10_000_000,
    )
    datapath: Annotated[Datapath, kinds.Lower] = setting(
        "IPAMD_DATAPATH", "veth", "veth or ipvlan", "How a new pod is [wired](datapaths.md)."
    )

    @property
    def pod_mtu(self) -> int:
        return self.own_pod_mtu or self.eni_mtu

    @property
    def changes_ec2(self) -> bool:
        return not (self.no_provisioning or self.metadata_only)

    @property
    def families(self) -> tuple[int, ...]:
        """The IP versions in which a pod gets a VPC address."""
        return (4,) * self.ipv4 + (6,) * self.ipv6

    @property
    def egress_family(self) -> int | None:
        """The IP version that single-stack pods reach only through SNAT, if that is on."""
        if self.ipv4 == self.ipv6:
            return None
        if self.ipv4:
            return 6 if self.ipv6_egress else None
        return 4 if self.ipv4_egress else None

    @property
    def carries_ipv6(self) -> bool:
        return self.ipv6 or self.egress_family == 6

    @model_validator(mode="before")
    @classmethod
    def _default_by_mode(cls, given: dict[str, str]) -> dict[str, str]:
        if given.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "").lower() == "ipv6":
            return {"AWS_EC2_METADATA_SERVICE_ENDPOINT": _METADATA6} | given
        return given

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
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
        if self.bandwidth and self.datapath == "ipvlan":
            raise SettingsError(
                "IPAMD_DATAPATH is 'ipvlan', whose traffic the bandwidth plugin cannot shape",
                "it must be veth with ENABLE_BANDWIDTH_PLUGIN",
            )
        chosen = bool(self.subnet_tags or self.security_groups)
        if self.custom_networking and chosen:
            raise SettingsError(
                "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG is 'true'",
                "it must be false with IPAMD_SUBNET_TAGS or IPAMD_SECURITY_GROUPS",
            )
        asks_ec2 = self.custom_networking or self.namespace_pools or self.exclude_peered_vpcs
        if self.metadata_only and (chosen or asks_ec2):
            raise SettingsError(
                "ENABLE_IMDS_ONLY_MODE is 'true'",
                "it must be false where subnets, groups or peered VPCs are to be found in EC2",
            )
        if self.metadata_only and self.pod_eni:
            raise SettingsError(
                "ENABLE_POD_ENI is 'true', and only EC2 can tell which ENI is the trunk",
                "it must be false with ENABLE_IMDS_ONLY_MODE",
            )
        if self.pod_mtu > self.eni_mtu:
            raise SettingsError(
                f"POD_MTU is '{self.pod_mtu}'",
                f"it must be from 576 to AWS_VPC_ENI_MTU, which is {self.eni_mtu}",
            )
        return self
