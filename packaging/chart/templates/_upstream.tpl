{{/* What becomes of the values of amazon-vpc-cni-k8s's chart. */}}

{{/* Its releases for Kubernetes 1.26 and later are all v1.10 or above. */}}
{{- define "routed-eni.isUpstreamTag" -}}
{{- if regexMatch `^v1\.[1-9][0-9]\.[0-9]+` (toString .) }}true{{ end }}
{{- end }}

{{/* Whether the values ask for NetworkPolicy, in our words or in those of amazon-vpc-cni-k8s. */}}
{{- define "routed-eni.wantsPolicy" -}}
{{- if or .Values.networkPolicy (include "routed-eni.wantsAgent" .) }}true{{ end }}
{{- end }}

{{/* Whether aws-eks-nodeagent would enforce policies with these values. */}}
{{- define "routed-eni.wantsAgent" -}}
{{- $hasAgent := ne (toString (get (.Values.nodeAgent | default dict) "enabled")) "false" }}
{{- $enabled := include "routed-eni.isTrue" (dict "value" .Values.enableNetworkPolicy) }}
{{- if and $enabled $hasAgent (not .Values.dropNetworkPolicy) }}true{{ end }}
{{- end }}

{{/* Takes a DaemonSet. Returns the command line of its aws-eks-nodeagent, if that enforces policies. */}}
{{- define "routed-eni.agentFlags" -}}
{{- range dig "spec" "template" "spec" "containers" list . }}
  {{- $words := concat (.command | default list) (.args | default list) | join " " }}
  {{- if and (eq .name "aws-eks-nodeagent") (regexMatch "(?i)-enable-network-policy(=(true|t|1))?( |$)" $words) }}{{ $words }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes whether that agent logs flows, and its log level. Returns our settings that do the same. It logs allowed flows only at debug, its default. */}}
{{- define "routed-eni.agentEnv" -}}
{{- $env := dict "IPAMD_POLICY_DIALECT" "eks" }}
{{- if first . }}
  {{- $isDebug := eq (last . | default "debug" | toString | lower) "debug" }}
  {{- $_ := set $env "IPAMD_POLICY_LOG" (ternary "all" "denied" $isDebug) }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{/* The settings that do what nodeAgent, init.env and the network configuration in cniConfig did. */}}
{{- define "routed-eni.translatedEnv" -}}
{{- $env := dict }}
{{- if include "routed-eni.wantsAgent" . }}
  {{- $agent := .Values.nodeAgent | default dict }}
  {{- $logs := include "routed-eni.isTrue" (dict "value" $agent.enablePolicyEventLogs) }}
  {{- $env = include "routed-eni.agentEnv" (list $logs $agent.logLevel) | fromJson }}
{{- end }}
{{- $demux := get (get (.Values.init | default dict) "env" | default dict) "DISABLE_TCP_EARLY_DEMUX" }}
{{- if include "routed-eni.isTrue" (dict "value" $demux) }}{{ $_ := set $env "DISABLE_TCP_EARLY_DEMUX" "true" }}{{ end }}
{{- $config := .Values.cniConfig | default dict }}
{{- if $config.enabled }}
  {{- $text := $config.fileContents | default "" | trimPrefix "\ufeff" | trim }}
  {{- /* Older releases of that chart took the file in base64. */}}
  {{- if not (hasPrefix "{" $text) }}{{ $text = nospace $text | b64dec }}{{ end }}
  {{- $plugins := (fromJson $text).plugins }}
  {{- if not (kindIs "slice" $plugins) }}
    {{- fail "cniConfig.fileContents is not a network configuration. Give JSON that has a list \"plugins\", or set cniConfig.enabled=false" }}
  {{- end }}
  {{- $chained := list }}
  {{- range $plugin := $plugins }}
    {{- if eq (toString .type) "aws-cni" }}
      {{- range $key, $name := dict "mtu" "POD_MTU" "vethPrefix" "AWS_VPC_K8S_CNI_VETHPREFIX" }}
        {{- $value := include "routed-eni.text" (get $plugin $key) }}
        {{- if and $value (not (hasPrefix "__" $value)) }}{{ $_ := set $env $name $value }}{{ end }}
      {{- end }}
    {{- else if and (eq (toString .type) "bandwidth") (not (omit $plugin "type" "name" "capabilities")) }}
      {{- $_ := set $env "ENABLE_BANDWIDTH_PLUGIN" "true" }}
    {{- else if not (has .type (list "egress-cni" "egress-v4-cni" "portmap")) }}
      {{- with regexFind "__[A-Z]+__" (toJson $plugin) }}
        {{- fail (printf "in cniConfig.fileContents, the plugin %s has the placeholder %s. Write its value there" $plugin.type .) }}
      {{- end }}
      {{- $chained = append $chained $plugin }}
    {{- end }}
  {{- end }}
  {{- with $chained }}{{ $_ := set $env "IPAMD_CHAINED_PLUGINS" (toJson .) }}{{ end }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{/* The data of the ConfigMap that EKS's controllers read, or {} if the values set none of it. */}}
{{- define "routed-eni.controllerSettings" -}}
{{- $given := dict }}
{{- $defaults := dict }}
{{- range list
  (list "enableNetworkPolicy" "enable-network-policy-controller" "false")
  (list "enableWindowsIpam" "enable-windows-ipam" "false")
  (list "enableWindowsPrefixDelegation" "enable-windows-prefix-delegation" "false")
  (list "warmWindowsPrefixTarget" "warm-prefix-target" "0")
  (list "warmWindowsIPTarget" "warm-ip-target" "1")
  (list "minimumWindowsIPTarget" "minimum-ip-target" "3")
  (list "branchENICooldown" "branch-eni-cooldown" "60")
}}
  {{- $key := index . 1 }}
  {{- $_ := set $defaults $key (last .) }}
  {{- with include "routed-eni.text" (get $.Values (first .)) }}{{ $_ := set $given $key . }}{{ end }}
{{- end }}
{{- $found := lookup "v1" "ConfigMap" .Release.Namespace "amazon-vpc-cni" }}
{{- /* If this release made the ConfigMap, Helm would delete it once the chart left it out. */}}
{{- $owned := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name }}
{{- if or $given $owned }}{{ toJson (merge $given ($found.data | default dict) $defaults) }}{{ else }}{}{{ end }}
{{- end }}

{{/* A line for each value that has no effect, or not the effect that it had. */}}
{{- define "routed-eni.notes" -}}
{{- $values := .Values }}
{{- $notes := list }}
{{- $init := $values.init | default dict }}
{{- range list
  (list "image" (omit $values.image "repository" "tag" "digest" "pullPolicy") "no effect. These name the image of amazon-vpc-cni-k8s; image.repository names ours")
  (list "init" (omit $init "env") "no effect. routed-eni has no init container")
  (list "init.env" (omit ($init.env | default dict) "DISABLE_TCP_EARLY_DEMUX") "no effect. The daemon sets the node's sysctls itself, as the settings in env require")
  (list "init.env" (pick ($init.env | default dict) "DISABLE_TCP_EARLY_DEMUX") "if true, it is passed to the daemon. It matters only after a rollback: routed-eni turns early demux off by itself where pods need that")
  (list "nodeAgent" ($values.nodeAgent | default dict) "routed-eni has no such container. The daemon itself enforces NetworkPolicy, if networkPolicy is true, or enableNetworkPolicy is and nodeAgent.enabled is not false. In the second case, enablePolicyEventLogs and logLevel set IPAMD_POLICY_LOG")
  (list "livenessProbe" (pick ($values.livenessProbe | default dict) "exec" "httpGet" "tcpSocket" "grpc") "no effect. The probe asks the daemon's /livez; the timings apply")
  (list "readinessProbe" (pick ($values.readinessProbe | default dict) "exec" "httpGet" "tcpSocket" "grpc") "no effect. The probe asks the daemon's /readyz; the timings apply")
  (list "eniConfig" (pick ($values.eniConfig | default dict) "region") "no effect. A subnet's ID implies its region")
  (list "crd" ($values.crd | default dict) "no effect. Helm creates the ENIConfig CRD if the cluster lacks it")
  (list "cri" ($values.cri | default dict) "no effect. routed-eni does not use the container runtime's socket")
}}
  {{- $section := first . }}
  {{- $keys := list }}
  {{- range keys (index . 1) | sortAlpha }}{{ $keys = append $keys (printf "%s.%s" $section .) }}{{ end }}
  {{- if $keys }}{{ $notes = append $notes (printf "%s: %s." (join ", " $keys) (last .)) }}{{ end }}
{{- end }}
{{- if include "routed-eni.isUpstreamTag" $values.image.tag }}
  {{- $notes = append $notes (printf "image.tag: no effect. %s is a release of amazon-vpc-cni-k8s, so the image is %s." $values.image.tag (include "routed-eni.image" .)) }}
{{- end }}
{{- if get ($values.cniConfig | default dict) "enabled" }}
  {{- $notes = append $notes "cniConfig.fileContents: its mtu, its vethPrefix and the plugins that you added became settings. The daemon writes the rest of the file itself, including portmap's entry." }}
{{- end }}
{{- $context := include "routed-eni.securityContext" . | fromJson }}
{{- if ne (toJson $context) (toJson $values.securityContext) }}
  {{- $notes = append $notes "securityContext: adjusted, because the daemon must run as root with NET_ADMIN, NET_RAW and SYS_ADMIN." }}
{{- end }}
{{- $resources := include "routed-eni.resources" . | fromJson }}
{{- if ne (toJson $resources) (toJson ($values.resources | default dict)) }}
  {{- $notes = append $notes (printf "resources.limits.memory: raised to %s, because it was below the request or the 128Mi that the daemon needs." $resources.limits.memory) }}
{{- end }}
{{- $own := include "routed-eni.ownMounts" . | fromJsonArray }}
{{- range $mount := $values.extraVolumeMounts }}
  {{- range $own }}
    {{- if eq .mountPath (clean $mount.mountPath) }}
      {{- $notes = append $notes (printf "extraVolumeMounts: %s is left out. The chart has its own mount at %s." $mount.name .mountPath) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $values.canary (or (get ($values.eniConfig | default dict) "create") (include "routed-eni.controllerSettings" . | fromJson)) }}
  {{- $notes = append $notes "canary: the ENIConfigs and the ConfigMap amazon-vpc-cni stay as they are until canary is false." }}
{{- end }}
{{- join "\n" $notes }}
{{- end }}
