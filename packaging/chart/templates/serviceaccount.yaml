{{- if .Values.serviceAccount.create }}
{{- $found := lookup "v1" "ServiceAccount" .Release.Namespace .Values.serviceAccount.name }}
{{- $annotations := dict }}
{{- if $found }}
  {{- /* Keep the existing annotations. One may name the IAM role that the daemon needs to call EC2. */}}
  {{- $annotations = omit ($found.metadata.annotations | default dict) "kubectl.kubernetes.io/last-applied-configuration" "meta.helm.sh/release-name" "meta.helm.sh/release-namespace" }}
  {{- if ne (dig "metadata" "labels" "app.kubernetes.io/part-of" "" $found) "routed-eni" }}
    {{- $_ := set $annotations "helm.sh/resource-policy" "keep" }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Values.serviceAccount.name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- with mergeOverwrite $annotations (.Values.serviceAccount.annotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- with $found.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
