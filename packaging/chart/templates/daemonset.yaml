{{- include "routed-eni.check" . }}
{{- $inherited := include "routed-eni.inherited" . | fromJson }}
{{- $env := (include "routed-eni.env" . | fromJson).list }}
{{- /* Mount the inherited token only if AWS_WEB_IDENTITY_TOKEN_FILE points to it and extraVolumeMounts does not provide it. */}}
{{- $needsToken := include "routed-eni.tokenMount" (list $env $inherited.volumeMounts) | fromJson }}
{{- $hasToken := include "routed-eni.tokenMount" (list $env .Values.extraVolumeMounts) | fromJson }}
{{- $token := ternary $inherited dict (and (not (empty $needsToken)) (empty $hasToken)) }}
{{- $found := lookup "apps/v1" "DaemonSet" .Release.Namespace "aws-node" }}
{{- /* A DaemonSet's selector cannot change, so keep the selector of an existing DaemonSet. */}}
{{- $selector := dig "spec" "selector" (dict "matchLabels" (dict "k8s-app" "aws-node")) $found }}
{{- /* The runtime names a pod's namespace by its path on the host, so that folder is mounted at the same path. */}}
{{- $namespaces := without (list (clean .Values.hostPaths.namespaces)) "/var/run/netns" "/run/netns" }}
{{- $annotations := dict }}
{{- if $found }}
  {{- if or (not (include "routed-eni.isOurs" $found)) (dig "metadata" "annotations" "helm.sh/resource-policy" "" $found) }}
    {{- /* The DaemonSet existed before this release, so `helm uninstall` must not delete it. */}}
    {{- $_ := set $annotations "helm.sh/resource-policy" "keep" }}
    {{- $_ := set $annotations "routed-eni/inherited" (toJson $inherited) }}
  {{- end }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aws-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "routed-eni.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (dict) ($selector.matchLabels | default dict) (include "routed-eni.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Values.serviceAccount.name }}
      hostNetwork: true
      # Use the node's resolver. The cluster's DNS pods cannot start until this daemon runs.
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- range $key := list "priorityClassName" "tolerations" "nodeSelector" "affinity" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: aws-node
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            {{- toYaml $env | nindent 12 }}
          {{- with $inherited.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: metrics
              containerPort: 61678
          # Probe 127.0.0.1, because a Node has no address until its cloud controller sets one.
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 61678, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 61678, path: /livez}
            initialDelaySeconds: 30
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: cni-bin-dir, mountPath: {{ printf "/host%s" (clean .Values.hostPaths.plugins) | quote }}}
            - {name: cni-net-dir, mountPath: {{ printf "/host%s" (clean .Values.hostPaths.configuration) | quote }}}
            - {name: log-dir, mountPath: /host/var/log/aws-routed-eni}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            - {name: run-dir, mountPath: /var/run/aws-node}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            {{- range $namespaces }}
            - {name: runtime-netns, mountPath: {{ quote . }}, mountPropagation: HostToContainer}
            {{- end }}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: scratch, mountPath: /tmp}
            {{- with concat ($token.volumeMounts | default list) (.Values.extraVolumeMounts | default list) }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: cni-bin-dir
          hostPath: {path: {{ clean .Values.hostPaths.plugins | quote }}, type: DirectoryOrCreate}
        - name: cni-net-dir
          hostPath: {path: {{ clean .Values.hostPaths.configuration | quote }}, type: DirectoryOrCreate}
        - name: log-dir
          hostPath: {path: /var/log/aws-routed-eni, type: DirectoryOrCreate}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: run-dir
          hostPath: {path: /var/run/aws-node, type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /var/run/netns, type: DirectoryOrCreate}
        {{- range $namespaces }}
        - name: runtime-netns
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: scratch
          emptyDir: {}
        {{- with concat ($token.volumes | default list) (.Values.extraVolumes | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
