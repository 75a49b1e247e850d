{{- /* EKS's controllers read this ConfigMap. routed-eni does not. */ -}}
{{- $data := include "routed-eni.controllerSettings" . | fromJson }}
{{- if and $data (not .Values.canary) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: amazon-vpc-cni
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- if include "routed-eni.isOlder" (lookup "v1" "ConfigMap" .Release.Namespace "amazon-vpc-cni") }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
