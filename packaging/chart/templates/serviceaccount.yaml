{{- /* A canary shares the account of the DaemonSet beside it, and so its IAM role. */ -}}
{{- if and .Values.serviceAccount.create (not .Values.canary) }}
{{- $name := include "routed-eni.serviceAccountName" . }}
{{- $found := lookup "v1" "ServiceAccount" .Release.Namespace $name }}
{{- $annotations := dict }}
{{- if $found }}
  {{- /* Keep the existing annotations. One may name the IAM role that the daemon needs to call EC2. */}}
  {{- $annotations = omit ($found.metadata.annotations | default dict) "kubectl.kubernetes.io/last-applied-configuration" "meta.helm.sh/release-name" "meta.helm.sh/release-namespace" }}
{{- end }}
{{- if or (include "routed-eni.isOlder" $found) (include "routed-eni.podsOutlive" .) }}
  {{- $_ := set $annotations "helm.sh/resource-policy" "keep" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- with mergeOverwrite $annotations (include "routed-eni.strings" .Values.serviceAccount.annotations | fromJson) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- with $found.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
