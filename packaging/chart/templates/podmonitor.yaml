{{- if .Values.podMonitor.create }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: aws-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) (include "routed-eni.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  # This names the job "aws-node". The alert RoutedEniDaemonDown selects that job.
  jobLabel: k8s-app
  selector:
    matchLabels:
      k8s-app: aws-node
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: {{ .Values.podMonitor.interval | quote }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
