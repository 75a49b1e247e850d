{{- $config := .Values.eniConfig | default dict }}
{{- if and $config.create (not .Values.canary) }}
{{- range $name, $subnet := required "eniConfig.create is true, so eniConfig.subnets must name a subnet for each ENIConfig" $config.subnets }}
---
apiVersion: crd.k8s.amazonaws.com/v1alpha1
kind: ENIConfig
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "routed-eni.labels" $ | nindent 4 }}
  {{- if include "routed-eni.isOlder" (lookup "crd.k8s.amazonaws.com/v1alpha1" "ENIConfig" "" $name) }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  subnet: {{ quote $subnet.id }}
  {{- with $subnet.securityGroups }}
  securityGroups:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
