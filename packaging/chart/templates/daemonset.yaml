{{- include "routed-eni.check" . }}
{{- $pod := include "routed-eni.pod" . | fromYaml }}
{{- $annotations := dict }}
{{- if include "routed-eni.podsOutlive" . }}
  {{- $_ := set $annotations "helm.sh/resource-policy" "keep" }}
  {{- $_ := set $annotations "routed-eni/inherited" (include "routed-eni.inherited" .) }}
{{- end }}
{{- with include "routed-eni.notes" . }}
  {{- /* `helm template` does not show NOTES.txt. */}}
  {{- $_ := set $annotations "routed-eni/notes" . }}
{{- end }}
{{- if and .Values.takeOver (not .Values.canary) }}
  {{- /*
  An apply merges this DaemonSet with the old one, and the result must be valid: a probe has only one
  handler, and a privileged container cannot forbid escalation. So the probes are left to the Job of
  takeover.yaml, which replaces the merged pod template with the one in this annotation.
  */}}
  {{- $container := first $pod.spec.containers }}
  {{- $_ := set $container.securityContext "privileged" ($container.securityContext.privileged | default false) }}
  {{- $_ := set $annotations "routed-eni/pod-template" (toJson $pod) }}
  {{- $_ := set $annotations "routed-eni/takeover" (include "routed-eni.takeoverName" .) }}
  {{- $_ := set $pod.spec "containers" (list (omit $container "readinessProbe" "livenessProbe")) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "routed-eni.daemonSetName" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    {{- include "routed-eni.selector" . | fromJson | toYaml | nindent 4 }}
  {{- with .Values.updateStrategy }}
  updateStrategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    {{- toYaml $pod | nindent 4 }}
