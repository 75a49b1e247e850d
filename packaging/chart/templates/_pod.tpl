{{/* The DaemonSet's pod template. */}}
{{- define "routed-eni.pod" -}}
{{- $inherited := include "routed-eni.inherited" . | fromJson }}
{{- $env := (include "routed-eni.env" . | fromJson).list }}
{{- /* Mount the inherited token only if AWS_WEB_IDENTITY_TOKEN_FILE points to it and extraVolumeMounts does not provide it. */}}
{{- $needsToken := include "routed-eni.tokenMount" (list $env $inherited.volumeMounts) | fromJson }}
{{- $hasToken := include "routed-eni.tokenMount" (list $env .Values.extraVolumeMounts) | fromJson }}
{{- $token := ternary $inherited dict (and (not (empty $needsToken)) (empty $hasToken)) }}
{{- $mounts := list }}
{{- $volumes := list }}
{{- $paths := list }}
{{- range include "routed-eni.ownMounts" . | fromJsonArray }}
  {{- $mounts = append $mounts (omit . "volume") }}
  {{- $volumes = append $volumes (set .volume "name" .name) }}
  {{- $paths = append $paths .mountPath }}
{{- end }}
{{- range concat ($token.volumeMounts | default list) (.Values.extraVolumeMounts | default list) }}
  {{- if not (has (clean .mountPath) $paths) }}{{ $mounts = append $mounts . }}{{ end }}
{{- end }}
{{- $labels := merge (dict) ((include "routed-eni.selector" . | fromJson).matchLabels | default dict) (include "routed-eni.labels" . | fromYaml) -}}
metadata:
  labels:
    {{- merge $labels (include "routed-eni.strings" .Values.podLabels | fromJson) | toYaml | nindent 4 }}
  {{- with .Values.podAnnotations }}
  annotations:
    {{- include "routed-eni.strings" . | fromJson | toYaml | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ include "routed-eni.serviceAccountName" . | quote }}
  terminationGracePeriodSeconds: 10
  {{- include "routed-eni.placement" . | nindent 2 }}
  {{- with .Values.podSecurityContext }}
  securityContext:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: aws-node
      image: {{ include "routed-eni.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
      env:
        {{- toYaml $env | nindent 8 }}
      {{- with include "routed-eni.envFrom" . | fromJsonArray }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - name: metrics
          containerPort: 61678
      {{- range list
        (list "readinessProbe" "/readyz" (dict "periodSeconds" 2 "timeoutSeconds" 5))
        (list "livenessProbe" "/livez" (dict "initialDelaySeconds" 30 "periodSeconds" 10 "timeoutSeconds" 5 "failureThreshold" 6))
      }}
      {{- $probe := last . }}
      {{- range $key, $value := omit (get $.Values (first .) | default dict) "exec" "httpGet" "tcpSocket" "grpc" }}{{ $_ := set $probe $key $value }}{{ end }}
      {{- with get $.Values (printf "%sTimeoutSeconds" (first .)) }}{{ $_ := set $probe "timeoutSeconds" (int .) }}{{ end }}
      {{ first . }}:
        # Probe 127.0.0.1, because a Node has no address until its cloud controller sets one.
        httpGet: {host: 127.0.0.1, port: 61678, path: {{ index . 1 }}}
        {{- toYaml $probe | nindent 8 }}
      {{- end }}
      {{- if and .Values.takeOver (not .Values.canary) }}
      # This holds the rollout back until the Job has put the other two probes in place.
      startupProbe:
        httpGet: {host: 127.0.0.1, port: 61678, path: /readyz}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 1000000
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- include "routed-eni.resources" . | fromJson | toYaml | nindent 8 }}
      securityContext:
        {{- include "routed-eni.securityContext" . | fromJson | toYaml | nindent 8 }}
      volumeMounts:
        {{- toYaml $mounts | nindent 8 }}
  volumes:
    {{- concat $volumes ($token.volumes | default list) (.Values.extraVolumes | default list) | toYaml | nindent 4 }}
{{- end }}

{{/* Where the pods run, and what lets them start on a node that has no network plugin yet. */}}
{{- define "routed-eni.placement" -}}
{{- $fields := pick .Values "priorityClassName" "tolerations" "nodeSelector" "affinity" "imagePullSecrets" | deepCopy }}
{{- if .Values.canary }}
  {{- $_ := set $fields "nodeSelector" (merge (dict "routed-eni/canary" "true") ($fields.nodeSelector | default dict)) }}
  {{- /* The scheduler applies this in both directions, and until a pod has ended. So a node never has two daemons. */}}
  {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (dict "k8s-app" "aws-node")) }}
  {{- $affinity := $fields.affinity | default dict }}
  {{- $anti := $affinity.podAntiAffinity | default dict }}
  {{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $_ := set $anti $key (append (get $anti $key | default list) $apart) }}
  {{- $_ := set $fields "affinity" (set $affinity "podAntiAffinity" $anti) }}
{{- end -}}
hostNetwork: true
# Use the node's resolver. The cluster's DNS pods cannot start until this daemon runs.
dnsPolicy: Default
enableServiceLinks: false
{{- range $key, $value := $fields }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* The daemon's mounts, each with its volume. None gets a name that extraVolumes has. */}}
{{- define "routed-eni.ownMounts" -}}
{{- $paths := include "routed-eni.hostPaths" . | fromJson }}
{{- $folders := list
  (list "cni-bin-dir" $paths.plugins "/host" "DirectoryOrCreate")
  (list "cni-net-dir" $paths.configuration "/host" "DirectoryOrCreate")
  (list "log-dir" "/var/log/aws-routed-eni" "/host" "DirectoryOrCreate")
  (list "sysctls" "/proc/sys/net" "/host" "Directory")
  (list "run-dir" "/var/run/aws-node" "" "DirectoryOrCreate")
  (list "xtables-lock" "/run/xtables.lock" "" "FileOrCreate")
  (list "netns" "/var/run/netns" "" "DirectoryOrCreate")
}}
{{- /* The runtime names a pod's namespace by its path on the host, so that folder is mounted at the same path. */}}
{{- range without (list $paths.namespaces) "/var/run/netns" "/run/netns" }}
  {{- $folders = append $folders (list "runtime-netns" . "" "DirectoryOrCreate") }}
{{- end }}
{{- $mounts := list }}
{{- range $folders }}
  {{- $volume := dict "hostPath" (dict "path" (index . 1) "type" (last .)) }}
  {{- $mount := dict "name" (first .) "mountPath" (print (index . 2) (index . 1)) "volume" $volume }}
  {{- if hasSuffix "netns" (first .) }}{{ $_ := set $mount "mountPropagation" "HostToContainer" }}{{ end }}
  {{- $mounts = append $mounts $mount }}
{{- end }}
{{- $mounts = append $mounts (dict "name" "scratch" "mountPath" "/tmp" "volume" (dict "emptyDir" dict)) }}
{{- range $mount := $mounts }}
  {{- range $.Values.extraVolumes }}
    {{- if eq .name $mount.name }}{{ $_ := set $mount "name" (print "routed-eni-" .name) }}{{ end }}
  {{- end }}
{{- end }}
{{- toJson $mounts }}
{{- end }}

{{/* The securityContext of the values, with what the daemon cannot do without. */}}
{{- define "routed-eni.securityContext" -}}
{{- $context := .Values.securityContext | default dict | deepCopy }}
{{- $needed := list "NET_ADMIN" "NET_RAW" "SYS_ADMIN" }}
{{- $capabilities := dict }}
{{- range $key := list "add" "drop" }}
  {{- $others := list }}
  {{- range get ($context.capabilities | default dict) $key | default list }}
    {{- if not (has (upper . | trimPrefix "CAP_") $needed) }}{{ $others = append $others . }}{{ end }}
  {{- end }}
  {{- $_ := set $capabilities $key $others }}
{{- end }}
{{- $_ := set $capabilities "add" (concat $needed $capabilities.add) }}
{{- $_ := set $context "capabilities" $capabilities }}
{{- $_ := set $context "runAsUser" 0 }}
{{- if or $context.runAsNonRoot (get (.Values.podSecurityContext | default dict) "runAsNonRoot") }}
  {{- $_ := set $context "runAsNonRoot" false }}
{{- end }}
{{- /* The API server refuses a privileged container that forbids privilege escalation. */}}
{{- if $context.privileged }}{{ $_ := unset $context "allowPrivilegeEscalation" }}{{ end }}
{{- toJson $context }}
{{- end }}

{{/* The resources of the values. A memory limit that was sized for another daemon must not stop ours. */}}
{{- define "routed-eni.resources" -}}
{{- $resources := .Values.resources | default dict | deepCopy }}
{{- with $limit := get ($resources.limits | default dict) "memory" }}
  {{- $request := get ($resources.requests | default dict) "memory" | default "0" }}
  {{- $bytes := dict }}
  {{- range $key, $quantity := dict "limit" $limit "request" $request "needed" "128Mi" "usual" "256Mi" }}
    {{- $text := include "routed-eni.text" $quantity }}
    {{- $unit := regexFind "[A-Za-z]*$" $text }}
    {{- $factor := get (dict "k" 1000 "M" 1000000 "G" 1000000000 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824) $unit | default 1 }}
    {{- $_ := set $bytes $key (mulf (trimSuffix $unit $text) $factor) }}
  {{- end }}
  {{- if lt $bytes.limit (maxf $bytes.request $bytes.needed) }}
    {{- $_ := set $resources.limits "memory" (ternary $request "256Mi" (gt $bytes.request $bytes.usual)) }}
  {{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}
