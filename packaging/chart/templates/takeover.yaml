{{- /* A Job cannot be changed, so each pod template gets a Job of its own. */ -}}
{{- define "routed-eni.takeoverName" -}}
routed-eni-takeover-{{ include "routed-eni.pod" . | sha256sum | trunc 10 }}
{{- end }}

{{- if and .Values.takeOver (not .Values.canary) }}
{{- $labels := dict "app.kubernetes.io/name" "routed-eni-takeover" "app.kubernetes.io/part-of" "routed-eni" }}
{{- $metadata := dict "name" "routed-eni-takeover" "namespace" .Release.Namespace "labels" $labels }}
{{- $daemonSet := include "routed-eni.fullname" . }}
{{- $job := include "routed-eni.takeoverName" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ quote $daemonSet }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: routed-eni-takeover
subjects:
  - kind: ServiceAccount
    name: routed-eni-takeover
    namespace: {{ .Release.Namespace }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- merge (dict "name" $job) $metadata | toYaml | nindent 2 }}
spec:
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
    spec:
      serviceAccountName: routed-eni-takeover
      restartPolicy: OnFailure
      {{- include "routed-eni.placement" . | nindent 6 }}
      containers:
        - name: takeover
          image: {{ include "routed-eni.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
          command: [python3, -m, ipamd.takeover, {{ quote .Release.Namespace }}, {{ quote $daemonSet }}, {{ $job }}]
          {{- with (include "routed-eni.env" . | fromJson).byName.CLUSTER_ENDPOINT }}
          env:
            {{- toYaml (list .) | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
