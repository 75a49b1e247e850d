{{/*
The value of the label app.kubernetes.io/name. Names follow the rules of amazon-vpc-cni-k8s's chart.
`helm upgrade --reuse-values` hides the defaults that an earlier release lacked, so templates repeat them.
*/}}
{{- define "routed-eni.name" -}}
{{- dig "nameOverride" "aws-node" .Values.AsMap | default "aws-vpc-cni" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* The name of the DaemonSet that serves the cluster. A canary runs beside it. */}}
{{- define "routed-eni.fullname" -}}
{{- $name := include "routed-eni.name" . }}
{{- $derived := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- dig "fullnameOverride" "aws-node" .Values.AsMap | default $derived | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "routed-eni.daemonSetName" -}}
{{- ternary "routed-eni-canary" (include "routed-eni.fullname" .) (not (empty .Values.canary)) }}
{{- end }}

{{/* A canary's pods must not match the selector of the DaemonSet beside it. */}}
{{- define "routed-eni.labels" -}}
app.kubernetes.io/name: {{ ternary "routed-eni-canary" (include "routed-eni.name" .) (not (empty .Values.canary)) | quote }}
app.kubernetes.io/part-of: routed-eni
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
k8s-app: {{ ternary "routed-eni-canary" "aws-node" (not (empty .Values.canary)) }}
{{- end }}

{{/* The DaemonSet that serves the cluster now, or {}. `helm template` never finds one. */}}
{{- define "routed-eni.found" -}}
{{- $found := lookup "apps/v1" "DaemonSet" .Release.Namespace "aws-node" }}
{{- $name := include "routed-eni.fullname" . }}
{{- if ne $name "aws-node" }}
  {{- if $found }}
    {{- fail (printf "the values name the DaemonSet %s, and aws-node already serves these nodes. Pass --set fullnameOverride=aws-node" $name) }}
  {{- end }}
  {{- $found = lookup "apps/v1" "DaemonSet" .Release.Namespace $name }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* Whether a DaemonSet runs routed-eni. It checks the pod template's label, because `kubectl rollout undo` restores only the template. */}}
{{- define "routed-eni.isOurs" -}}
{{- if eq (dig "spec" "template" "metadata" "labels" "app.kubernetes.io/part-of" "" .) "routed-eni" }}true{{ end }}
{{- end }}

{{/* Whether an object that `lookup` found existed before this release. If so, `helm uninstall` must not delete it. */}}
{{- define "routed-eni.isOlder" -}}
{{- if . }}
  {{- $ours := eq (dig "metadata" "labels" "app.kubernetes.io/part-of" "" .) "routed-eni" }}
  {{- if eq (get . "kind") "DaemonSet" }}{{ $ours = include "routed-eni.isOurs" . }}{{ end }}
  {{- if or (not $ours) (dig "metadata" "annotations" "helm.sh/resource-policy" "" .) }}true{{ end }}
{{- end }}
{{- end }}

{{/* Whether our pods outlive `helm uninstall`. Then so must their account and their rights. */}}
{{- define "routed-eni.podsOutlive" -}}
{{- if not .Values.canary }}{{ include "routed-eni.isOlder" (include "routed-eni.found" . | fromJson) }}{{ end }}
{{- end }}

{{- define "routed-eni.serviceAccountName" -}}
{{- $account := .Values.serviceAccount }}
{{- $name := include "routed-eni.fullname" . }}
{{- if .Values.canary }}
  {{- $name = dig "spec" "template" "spec" "serviceAccountName" $name (include "routed-eni.found" . | fromJson) }}
{{- end }}
{{- /* To amazon-vpc-cni-k8s's chart, a null name with create: false is the account "default". */}}
{{- if and (not $account.create) (kindIs "invalid" $account.name) }}{{ $name = "default" }}{{ end }}
{{- $account.name | default $name }}
{{- end }}

{{/* A DaemonSet's selector cannot change, so that of an existing DaemonSet comes first. */}}
{{- define "routed-eni.selector" -}}
{{- $labels := dict "k8s-app" (ternary "routed-eni-canary" "aws-node" (not (empty .Values.canary))) }}
{{- if .Values.canary }}
  {{- toJson (dict "matchLabels" $labels) }}
{{- else }}
  {{- if eq (toString .Values.originalMatchLabels) "false" }}
    {{- $labels = dict "app.kubernetes.io/name" (include "routed-eni.name" .) "app.kubernetes.io/instance" .Release.Name }}
    {{- $labels = merge $labels (include "routed-eni.strings" .Values.podLabels | fromJson) }}
  {{- end }}
  {{- $given := .Values.selector | default (dict "matchLabels" $labels) }}
  {{- toJson (dig "spec" "selector" $given (include "routed-eni.found" . | fromJson)) }}
{{- end }}
{{- end }}

{{- define "routed-eni.hostPaths" -}}
{{- $paths := dict "plugins" "/opt/cni/bin" "configuration" "/etc/cni/net.d" "namespaces" "/var/run/netns" }}
{{- range $key, $path := .Values.hostPaths }}{{ $_ := set $paths $key (clean $path) }}{{ end }}
{{- toJson $paths }}
{{- end }}

{{- define "routed-eni.image" -}}
{{- $image := .Values.image }}
{{- if $image.digest }}
  {{- printf "%s@%s" $image.repository $image.digest }}
{{- else if or (not $image.tag) (include "routed-eni.isUpstreamTag" $image.tag) }}
  {{- printf "%s:%s" $image.repository .Chart.AppVersion }}
{{- else }}
  {{- printf "%s:%s" $image.repository $image.tag }}
{{- end }}
{{- end }}

{{/* A value as text. Helm reads numbers as floats, and toString would write a large one with an exponent. */}}
{{- define "routed-eni.text" -}}
{{- if kindIs "float64" . }}{{ toJson . }}{{ else if not (kindIs "invalid" .) }}{{ toString . }}{{ end }}
{{- end }}

{{/* A map with each value as text, as labels and annotations need. */}}
{{- define "routed-eni.strings" -}}
{{- $strings := dict }}
{{- range $key, $value := . }}{{ $_ := set $strings $key (include "routed-eni.text" $value) }}{{ end }}
{{- toJson $strings }}
{{- end }}
