# The values of amazon-vpc-cni-k8s's chart are accepted too. docs/values.md says what each does.

image:
  # No image is published. Build packaging/Containerfile, push it, and set your repository here.
  repository: localhost/routed-eni
  # If empty, the chart's appVersion is used.
  tag: ""
  # Such as sha256:0a1b... If set, it is used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's settings, as NAME: value. See docs/settings.md. An empty string unsets a setting.
env: {}
# More container env entries, for settings that need valueFrom.
extraEnv: []
# Container envFrom entries.
extraEnvFrom: []
# When replacing an aws-node DaemonSet, keep its settings. Those in `env` override them.
inheritEnv: true
# Enforce Kubernetes NetworkPolicy. This turns on IPAMD_NETWORK_POLICY and ANNOTATE_POD_IP, and
# grants the permissions that they need.
networkPolicy: false
# Replace an aws-node whose aws-eks-nodeagent enforces NetworkPolicy, and stop enforcing the
# policies.
dropNetworkPolicy: false

# Run only on the nodes that have the label routed-eni/canary=true, beside the existing DaemonSet.
canary: false
# For `helm template` and Argo CD: run a Job that removes what an apply leaves of the old DaemonSet.
# Set it to false again once the rollout has finished.
takeOver: false
# The selector of the existing DaemonSet, for tools that render the chart without the cluster.
selector: {}
nameOverride: aws-node
fullnameOverride: aws-node

# Where the container runtime of your nodes keeps these. docs/values.md has the folders of k3s.
hostPaths:
  plugins: /opt/cni/bin
  configuration: /etc/cni/net.d
  namespaces: /var/run/netns

serviceAccount:
  create: true
  # If empty, the DaemonSet's name is used.
  name: ""
  # For example eks.amazonaws.com/role-arn. An existing service account keeps its annotations.
  annotations: {}

# See docs/performance.md. There is no CPU limit, because it would delay ADDs when many pods start.
resources:
  requests:
    cpu: 25m
    memory: 128Mi
  limits:
    memory: 256Mi

# docs/security.md explains why each privilege is needed.
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [NET_ADMIN, NET_RAW, SYS_ADMIN]
  seccompProfile:
    type: RuntimeDefault
  seLinuxOptions:
    type: spc_t

updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            # These kinds of EKS node have no ENIs for the daemon to manage.
            - key: eks.amazonaws.com/compute-type
              operator: NotIn
              values: [fargate, hybrid, auto]
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []

# Needs the Prometheus operator's CRDs.
podMonitor:
  create: false
  labels: {}
  interval: 30s
