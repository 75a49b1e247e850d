# Every key of the chart of amazon-vpc-cni-k8s v1.23.1, with its default.
nameOverride: aws-node
fullnameOverride: aws-node
originalMatchLabels: false
image: &image
  tag: v1.23.1
  pullPolicy: IfNotPresent
  account: "602401143452"
  endpoint: ecr
  region: us-west-2
  domain: amazonaws.com
  overrideRepository:
  override:
imagePullSecrets: []
init:
  image: *image
  env: {DISABLE_TCP_EARLY_DEMUX: "false", ENABLE_IPv6: "false"}
  securityContext: {privileged: true}
  resources: {}
nodeAgent:
  enabled: true
  image: *image
  securityContext: {privileged: true}
  resources: {}
  enableCloudWatchLogs: "false"
  enablePolicyEventLogs: "false"
  enableIpv6: "false"
  logLevel: debug
  networkPolicyAgentLogFileLocation: /var/log/aws-routed-eni/network-policy-agent.log
  metricsBindAddr: "8162"
  healthProbeBindAddr: "8163"
  conntrackCacheCleanupPeriod: 300
  conntrackCacheTableSize: 524288
env:
  ADDITIONAL_ENI_TAGS: "{}"
  AWS_VPC_CNI_NODE_PORT_SUPPORT: "true"
  AWS_VPC_ENI_MTU: "9001"
  AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG: "false"
  AWS_VPC_K8S_CNI_EXTERNALSNAT: "false"
  AWS_VPC_K8S_CNI_LOGLEVEL: DEBUG
  AWS_VPC_K8S_CNI_LOG_FILE: /host/var/log/aws-routed-eni/ipamd.log
  AWS_VPC_K8S_CNI_RANDOMIZESNAT: prng
  AWS_VPC_K8S_CNI_VETHPREFIX: eni
  AWS_VPC_K8S_PLUGIN_LOG_FILE: /var/log/aws-routed-eni/plugin.log
  AWS_VPC_K8S_PLUGIN_LOG_LEVEL: DEBUG
  DISABLE_INTROSPECTION: "false"
  DISABLE_METRICS: "false"
  DISABLE_NETWORK_RESOURCE_PROVISIONING: "false"
  ENABLE_IMDS_ONLY_MODE: "false"
  ENABLE_IPv4: "true"
  ENABLE_IPv6: "false"
  ENABLE_MULTI_NIC: "false"
  ENABLE_POD_ENI: "false"
  ENABLE_PREFIX_DELEGATION: "false"
  ENABLE_SUBNET_DISCOVERY: "true"
  NETWORK_POLICY_ENFORCING_MODE: standard
  VPC_CNI_VERSION: v1.23.1
  WARM_ENI_TARGET: "1"
  WARM_PREFIX_TARGET: "1"
extraEnv: []
enableNetworkPolicy: "false"
enableWindowsIpam: "false"
enableWindowsPrefixDelegation: "false"
warmWindowsPrefixTarget: 0
warmWindowsIPTarget: 1
minimumWindowsIPTarget: 3
branchENICooldown: 60
cniConfig: {enabled: false, fileContents: ""}
eniConfig:
  create: false
  region: us-west-2
  subnets:
livenessProbe:
  exec: &exec {command: [/app/grpc-health-probe, "-addr=:50051"]}
  initialDelaySeconds: 60
readinessProbe: {exec: *exec, initialDelaySeconds: 1}
livenessProbeTimeoutSeconds: 10
readinessProbeTimeoutSeconds: 10
podSecurityContext: {}
securityContext:
  capabilities: {add: [NET_ADMIN, NET_RAW]}
serviceAccount:
  create: true
  name:
  annotations: {}
podMonitor: {create: false, labels: {}, annotations: {}, interval: 30s, scrapeTimeout: 30s, relabelings: []}
resources:
  requests: {cpu: 25m}
priorityClassName: system-node-critical
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}
tolerations: [{operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/os, operator: In, values: [linux]}
            - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, hybrid, auto]}
nodeSelector: {}
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []
