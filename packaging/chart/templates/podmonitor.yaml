{{- $monitor := .Values.podMonitor | default dict }}
{{- if $monitor.create }}
{{- $labels := include "routed-eni.labels" . | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "routed-eni.daemonSetName" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (include "routed-eni.strings" $monitor.labels | fromJson) $labels | toYaml | nindent 4 }}
  {{- with $monitor.annotations }}
  annotations:
    {{- include "routed-eni.strings" . | fromJson | toYaml | nindent 4 }}
  {{- end }}
spec:
  # This names the job "aws-node". The alert RoutedEniDaemonDown selects that job.
  jobLabel: k8s-app
  selector:
    matchLabels:
      {{- pick $labels "k8s-app" | toYaml | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      {{- range $key := list "interval" "scrapeTimeout" }}
      {{- with get $monitor $key }}
      {{ $key }}: {{ quote . }}
      {{- end }}
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        {{- if .Values.canary }}
        - {action: replace, replacement: aws-node, targetLabel: job}
        {{- end }}
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
