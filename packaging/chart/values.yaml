image:
  # No image is published. Build packaging/Containerfile, push it, and set your repository here.
  repository: localhost/routed-eni
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's settings, as NAME: value. See docs/settings.md. An empty string unsets a setting.
env: {}
# More container env entries, for settings that need valueFrom.
extraEnv: []
# When replacing an aws-node DaemonSet, keep its settings. Those in `env` override them.
inheritEnv: true
# Enforce Kubernetes NetworkPolicy. This turns on IPAMD_NETWORK_POLICY and ANNOTATE_POD_IP, and
# grants the permissions that they need.
networkPolicy: false
# Replace an aws-node whose aws-eks-nodeagent enforces NetworkPolicy, and stop enforcing the
# policies.
dropNetworkPolicy: false

# Where the container runtime of your nodes keeps these. docs/install.md has the folders of k3s.
hostPaths:
  plugins: /opt/cni/bin
  configuration: /etc/cni/net.d
  namespaces: /var/run/netns

serviceAccount:
  create: true
  name: aws-node
  # For example eks.amazonaws.com/role-arn. An existing service account keeps its annotations.
  annotations: {}

# See docs/performance.md. There is no CPU limit, because it would delay ADDs when many pods start.
resources:
  requests:
    cpu: 25m
    memory: 128Mi
  limits:
    memory: 256Mi

# docs/install.md explains why each privilege is needed.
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
