{{- if .Values.teardown.enabled -}}
{{- if .Values.settings.shadow -}}
{{- fail "teardown.enabled would delete the other autoscaler's nodes when a shadow is uninstalled; turn it off" -}}
{{- end -}}
{{- $account := printf "%s-teardown" (include "joiner.fullname" . | trunc 54 | trimSuffix "-") -}}
apiVersion: v1
kind: ServiceAccount
{{ include "joiner.metadata" (dict "root" . "name" $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "joiner.metadata" (dict "root" . "suffix" "-teardown" "isGlobal" true) }}
rules:
  - {apiGroups: [karpenter.sh], resources: [nodepools, nodeclaims], verbs: [list, delete]}
  - {apiGroups: [karpenter.k8s.aws], resources: [ec2nodeclasses], verbs: [list, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
{{ include "joiner.binding" (dict "root" . "kind" "ClusterRole" "suffix" "-teardown" "account" $account) }}
---
apiVersion: batch/v1
kind: Job
{{ include "joiner.metadata" (dict "root" . "name" $account "annotations" (dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded")) }}
spec:
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $account | quote }}
      # It must not run on a node that it deletes.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: karpenter.sh/nodepool, operator: DoesNotExist}
      {{- include "joiner.fields" (set (pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations") "securityContext" .Values.podSecurityContext) | nindent 6 }}
      containers:
        - name: teardown
          image: {{ include "joiner.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [joiner, teardown, --yes, {{ printf "--timeout=%s" .Values.teardown.timeout | quote }}]
          securityContext:
            {{- include "joiner.confinement" . | nindent 12 }}
{{- end }}
