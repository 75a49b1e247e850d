{{- /* This role is not named aws-node, because the old pods need that role until the rollout has replaced them. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: routed-eni
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- if include "routed-eni.podsOutlive" . }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  {{- if include "routed-eni.isOn" (list . "ANNOTATE_POD_IP") }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
  {{- if include "routed-eni.isOn" (list . "IPAMD_TAINT_WHEN_FULL") }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  {{- end }}
  {{- if include "routed-eni.isOn" (list . "ENABLE_POD_ENI") }}
  - apiGroups: [vpcresources.k8s.aws]
    resources: [cninodes]
    verbs: [list, watch, patch]
  {{- end }}
  {{- $pools := include "routed-eni.isOn" (list . "IPAMD_NAMESPACE_POOLS") }}
  {{- $policy := include "routed-eni.isOn" (list . "IPAMD_NETWORK_POLICY") }}
  {{- if $policy }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.aws]
    resources: [clusternetworkpolicies, applicationnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - clusternetworkpolicies.policy.networking.k8s.io
      - adminnetworkpolicies.policy.networking.k8s.io
      - baselineadminnetworkpolicies.policy.networking.k8s.io
      - clusternetworkpolicies.networking.k8s.aws
      - applicationnetworkpolicies.networking.k8s.aws
    verbs: [list, watch]
  {{- end }}
  {{- if or $pools $policy }}
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  {{- end }}
  {{- if or $pools (include "routed-eni.isOn" (list . "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG")) }}
  - apiGroups: [crd.k8s.amazonaws.com]
    resources: [eniconfigs]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: routed-eni
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- if include "routed-eni.podsOutlive" . }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: routed-eni
subjects:
  - kind: ServiceAccount
    name: {{ include "routed-eni.serviceAccountName" . | quote }}
    namespace: {{ .Release.Namespace }}
