{{/*
Returns what the chart keeps from the aws-node container that it replaced: env, envFrom, and the
mount and volume of the web identity token. "agentEnv" has the settings that replace its policy agent,
and does not depend on inheritEnv. The first install reads all this from the old DaemonSet. Later
upgrades read it from the annotation routed-eni/inherited.
*/}}
{{- define "routed-eni.inherited" -}}
{{- $found := include "routed-eni.found" . | fromJson }}
{{- $kept := dict }}
{{- if and $found .Values.inheritEnv }}
  {{- if include "routed-eni.isOurs" $found }}
    {{- $kept = dig "metadata" "annotations" "routed-eni/inherited" "{}" $found | fromJson }}
  {{- else }}
    {{- $pod := $found.spec.template.spec }}
    {{- range $container := $pod.containers }}
      {{- if eq .name "aws-node" }}
        {{- $env := list }}
        {{- range .env }}
          {{- /* These variables describe the old pod and its mounts. Keep one only if another variable refers to it. */}}
          {{- $stale := has .name (list "MY_NODE_NAME" "MY_POD_NAME" "HOST_CNI_BIN_PATH" "HOST_CNI_CONFDIR_PATH" "VPC_CNI_VERSION") }}
          {{- if or (not $stale) (contains (printf "$(%s)" .name) (toJson $container.env)) }}
            {{- $env = append $env . }}
          {{- end }}
        {{- end }}
        {{- $kept = dict "env" $env "envFrom" (.envFrom | default list) }}
        {{- with $mount := include "routed-eni.tokenMount" (list $env .volumeMounts) | fromJson }}
          {{- range $pod.volumes }}
            {{- if eq .name $mount.name }}
              {{- $name := dict "name" "inherited-token" }}
              {{- $_ := set $kept "volumeMounts" (list (merge (dict) $name $mount)) }}
              {{- $_ := set $kept "volumes" (list (merge (dict) $name .)) }}
            {{- end }}
          {{- end }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $agentEnv := get (dig "metadata" "annotations" "routed-eni/inherited" "{}" $found | fromJson) "agentEnv" }}
{{- if not (include "routed-eni.isOurs" $found) }}
  {{- $agentEnv = dict }}
  {{- with include "routed-eni.agentFlags" $found }}
    {{- $logs := regexMatch "(?i)-enable-policy-event-logs(=(true|t|1))?( |$)" . }}
    {{- $level := regexFind "-log-level[= ][A-Za-z]+" . | trimPrefix "-log-level" | trimAll "= " }}
    {{- $agentEnv = include "routed-eni.agentEnv" (list $logs $level) | fromJson }}
  {{- end }}
{{- end }}
{{- with $agentEnv }}{{ $_ := set $kept "agentEnv" . }}{{ end }}
{{- toJson $kept }}
{{- end }}

{{/* Takes env entries and volume mounts. Returns the innermost mount that contains the web identity token, or {}. */}}
{{- define "routed-eni.tokenMount" -}}
{{- $file := "" }}
{{- range first . }}
  {{- if eq .name "AWS_WEB_IDENTITY_TOKEN_FILE" }}{{ $file = .value | default "" }}{{ end }}
{{- end }}
{{- $best := dict }}
{{- range last . }}
  {{- $holds := hasPrefix (printf "%s/" (clean .mountPath)) (printf "%s/" (clean $file)) }}
  {{- if and $holds (gt (len .mountPath) (len (get $best "mountPath"))) }}{{ $best = . }}{{ end }}
{{- end }}
{{- toJson $best }}
{{- end }}

{{- define "routed-eni.envFrom" -}}
{{- concat ((include "routed-eni.inherited" . | fromJson).envFrom | default list) (.Values.extraEnvFrom | default list) | uniq | toJson }}
{{- end }}

{{/*
Returns the container's env, as "list" and as the map "byName". An overridden entry keeps its first
position, because $(NAME) can refer only to earlier entries.
*/}}
{{- define "routed-eni.env" -}}
{{- $all := list (dict "name" "MY_NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) }}
{{- $inherited := include "routed-eni.inherited" . | fromJson }}
{{- $all = concat $all ($inherited.env | default list) }}
{{- range $name, $value := $inherited.agentEnv }}{{ $all = append $all (dict "name" $name "value" $value) }}{{ end }}
{{- range $name, $value := include "routed-eni.translatedEnv" . | fromJson }}{{ $all = append $all (dict "name" $name "value" $value) }}{{ end }}
{{- if include "routed-eni.wantsPolicy" . }}{{ $all = append $all (dict "name" "IPAMD_NETWORK_POLICY" "value" "true") }}{{ end }}
{{- if .Values.canary }}{{ $all = append $all (dict "name" "IPAMD_CANARY" "value" "true") }}{{ end }}
{{- $paths := include "routed-eni.hostPaths" . | fromJson }}
{{- range list (list "HOST_CNI_BIN_PATH" $paths.plugins "/opt/cni/bin") (list "HOST_CNI_CONFDIR_PATH" $paths.configuration "/etc/cni/net.d") }}
  {{- $folder := index . 1 }}
  {{- if ne $folder (last .) }}{{ $all = append $all (dict "name" (first .) "value" (printf "/host%s" $folder)) }}{{ end }}
{{- end }}
{{- $entries := dict }}
{{- range $all }}{{ $_ := set $entries .name . }}{{ end }}
{{- range $name, $value := .Values.env }}
  {{- $text := include "routed-eni.text" $value }}
  {{- if $text }}
    {{- $_ := set $entries $name (dict "name" $name "value" $text) }}
    {{- $all = append $all (get $entries $name) }}
  {{- else if ne $name "MY_NODE_NAME" }}
    {{- $_ := unset $entries $name }}
  {{- end }}
{{- end }}
{{- range .Values.extraEnv }}
  {{- $_ := set $entries .name . }}
  {{- $all = append $all . }}
{{- end }}
{{- /* With NetworkPolicy, other nodes must know a pod's address before its first packet arrives. */}}
{{- $chosen := or (hasKey $entries "ANNOTATE_POD_IP") (hasKey (.Values.env | default dict) "ANNOTATE_POD_IP") }}
{{- if and (include "routed-eni.isTrue" (get $entries "IPAMD_NETWORK_POLICY" | default dict)) (not $chosen) }}
  {{- $_ := set $entries "ANNOTATE_POD_IP" (dict "name" "ANNOTATE_POD_IP" "value" "true") }}
  {{- $all = append $all (get $entries "ANNOTATE_POD_IP") }}
{{- end }}
{{- $ordered := list }}
{{- range $all }}
  {{- with get $entries .name }}{{ $ordered = append $ordered . }}{{ end }}
{{- end }}
{{- toJson (dict "list" (uniq $ordered) "byName" $entries) }}
{{- end }}

{{/* Whether an env entry's value is true, as the daemon reads it. */}}
{{- define "routed-eni.isTrue" -}}
{{- $text := .value | default "" | toString | trim | trimAll "\"'" | trim | lower }}
{{- if has $text (list "true" "1" "yes" "on") }}true{{ end }}
{{- end }}

{{/* Takes the root context and a setting's name. True if the setting is on, or if the chart cannot read its value. */}}
{{- define "routed-eni.isOn" -}}
{{- $entry := get (include "routed-eni.env" (first .) | fromJson).byName (last .) | default dict }}
{{- /* An envFrom is taken to hold any setting of amazon-vpc-cni-k8s, but no IPAMD_ setting. */}}
{{- $unseen := and (not $entry) (not (hasPrefix "IPAMD_" (last .))) (include "routed-eni.envFrom" (first .) | fromJsonArray) }}
{{- if or $unseen $entry.valueFrom (include "routed-eni.isTrue" $entry) }}true{{ end }}
{{- end }}

{{/* Fails the install if nodes would have no working daemon, or if NetworkPolicy would silently stop being enforced. */}}
{{- define "routed-eni.check" -}}
{{- $found := include "routed-eni.found" . | fromJson }}
{{- /* A canary's release has no other DaemonSet, so Helm would delete one that the release had before. */}}
{{- $marks := dig "metadata" "annotations" dict $found }}
{{- if and .Values.canary .Release.IsUpgrade (eq (get $marks "meta.helm.sh/release-name") .Release.Name) }}
  {{- /* A DaemonSet keeps the release's name after going back, also once that release has become a canary. */}}
  {{- if not (lookup "apps/v1" "DaemonSet" .Release.Namespace "routed-eni-canary") }}
    {{- fail (printf "the release %s holds the DaemonSet %s, and canary=true would remove that from the release. Install a canary as a new release, beside amazon-vpc-cni-k8s. If you have gone back, first run the command that `ipamctl rollback` printed" .Release.Name $found.metadata.name) }}
  {{- end }}
{{- end }}
{{- if and (include "routed-eni.agentFlags" $found) (not .Values.dropNetworkPolicy) (not (include "routed-eni.isOn" (list . "IPAMD_NETWORK_POLICY"))) }}
  {{- fail "aws-eks-nodeagent enforces NetworkPolicy in this cluster. This install removes it. To have routed-eni enforce the policies, pass --set networkPolicy=true. To go on without them, pass --set dropNetworkPolicy=true" }}
{{- end }}
{{- end }}
