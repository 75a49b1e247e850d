image:
  # No image is published. Build packaging/Containerfile, and name your own repository here.
  repository: localhost/routed-eni
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's settings by name, as docs/settings.md lists them. An empty string unsets one.
env: {}
# Entries of a container's env, for those that need valueFrom.
extraEnv: []
# When replacing an aws-node DaemonSet, keep the settings that it has and that env does not name.
inheritEnv: true
# Enforce Kubernetes NetworkPolicy. It sets IPAMD_NETWORK_POLICY and ANNOTATE_POD_IP, with their rights.
networkPolicy: false
# Replace an aws-node even though its aws-eks-nodeagent enforces NetworkPolicy, which then ends.
dropNetworkPolicy: false

serviceAccount:
  create: true
  name: aws-node
  # Such as eks.amazonaws.com/role-arn. Those of an account that exists already are kept.
  annotations: {}

# docs/performance.md has the measurements. A CPU limit would stall ADDs in a burst.
resources:
  requests:
    cpu: 25m
    memory: 128Mi
  limits:
    memory: 256Mi

# docs/install.md gives the reason for each.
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
            # These nodes of EKS have no ENIs for us to manage.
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
