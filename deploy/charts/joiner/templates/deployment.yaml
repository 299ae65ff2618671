{{- $settings := .Values.settings -}}
{{- if not (or $settings.clusterName .Values.controller.envFrom) -}}
{{- fail "settings.clusterName is empty; set it to the name of the cluster" -}}
{{- end -}}

{{- $pod := pick .Values "imagePullSecrets" "priorityClassName" "hostNetwork" "schedulerName" "dnsPolicy" "dnsConfig" "initContainers" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" | deepCopy -}}
{{- $_ := set $pod "securityContext" .Values.podSecurityContext -}}
{{- $_ := set $pod "volumes" .Values.extraVolumes -}}
{{- $terms := $pod.topologySpreadConstraints | default list -}}
{{- range pick ($pod.affinity | default dict) "podAffinity" "podAntiAffinity" | values | compact -}}
  {{- $terms = concat $terms (.requiredDuringSchedulingIgnoredDuringExecution | default list) -}}
  {{- range .preferredDuringSchedulingIgnoredDuringExecution }}{{ $terms = append $terms .podAffinityTerm }}{{ end -}}
{{- end -}}
{{- range $terms -}}
  {{- if not .labelSelector }}{{ $_ := set . "labelSelector" (dict "matchLabels" (include "joiner.selector" $ | fromYaml)) }}{{ end -}}
{{- end -}}

{{- $gates := list -}}
{{- range $name, $value := omit $settings.featureGates "drift" -}}
  {{- $gates = append $gates (printf "%s=%v" (title $name) $value) -}}
{{- end -}}
{{- $schedulerConfig := $settings.schedulerConfig -}}
{{- if kindIs "map" $schedulerConfig }}{{ $schedulerConfig = toYaml $schedulerConfig }}{{ end -}}
{{- $variables := dict
  "AMI_REFRESH_INTERVAL" $settings.amiRefreshInterval
  "AWS_FEATURE_GATES" (include "joiner.awsGates" .)
  "BATCH_IDLE_DURATION" $settings.batchIdleDuration
  "BATCH_MAX_DURATION" $settings.batchMaxDuration
  "CLUSTER_CA_BUNDLE" $settings.clusterCABundle
  "CLUSTER_ENDPOINT" $settings.clusterEndpoint
  "CLUSTER_NAME" $settings.clusterName
  "COLLECT_NODE_LEASES" $settings.collectNodeLeases
  "DENIED_TYPE_DURATION" $settings.deniedTypeDuration
  "DISABLE_CLUSTER_STATE_OBSERVABILITY" $settings.disableClusterStateObservability
  "DISABLE_DRY_RUN" $settings.disableDryRun
  "EKS_CONTROL_PLANE" $settings.eksControlPlane
  "ENABLE_ZONAL_SHIFT" $settings.enableZonalShift
  "FEATURE_GATES" (join "," $gates)
  "HEALTH_PROBE_PORT" .Values.controller.healthProbe.port
  "IGNORE_DRA_REQUESTS" (include "joiner.ignoresDRA" .)
  "INTERRUPTION_QUEUE" $settings.interruptionQueue
  "ISOLATED_VPC" $settings.isolatedVPC
  "KARPENTER_DEFAULTS" $settings.karpenterDefaults
  "LEADER_ELECTION_NAMESPACE" $settings.leaderElectionNamespace
  "LEAN_METRICS" $settings.leanMetrics
  "LEGACY_NODE_REPAIR" (eq (toString $settings.legacyNodeRepair) "true" | ternary "true" "")
  "LOG_LEVEL" .Values.logLevel
  "LOG_OUTPUT_PATHS" (join "," .Values.logOutputPaths)
  "MAX_ORPHANS" $settings.maxOrphans
  "METRICS_PORT" .Values.controller.metrics.port
  "MIN_VALUES_POLICY" $settings.minValuesPolicy
  "NODE_REPAIR_GRACE" $settings.nodeRepairGrace
  "NODE_REPAIR_THRESHOLD" $settings.nodeRepairThreshold
  "NODE_REPAIR_TOLERATIONS" (join "," $settings.nodeRepairTolerations)
  "PREFERENCE_POLICY" $settings.preferencePolicy
  "RESERVED_ENIS" $settings.reservedENIs
  "SCHEDULER_CONFIG" $schedulerConfig
  "SECURITY_GROUP_REFRESH_INTERVAL" $settings.securityGroupRefreshInterval
  "SHADOW" $settings.shadow
  "SPOT_ADVISOR" $settings.spotAdvisor
  "STEERING" $settings.steering
  "SUBNET_REFRESH_INTERVAL" $settings.subnetRefreshInterval
  "VM_MEMORY_OVERHEAD_PERCENT" $settings.vmMemoryOverheadPercent
-}}
{{- /* A variable that is listed twice fails a server-side apply. */ -}}
{{- $overridden := list -}}
{{- range .Values.controller.env }}{{ $overridden = append $overridden .name }}{{ end -}}

apiVersion: apps/v1
kind: Deployment
{{ include "joiner.metadata" (dict "root" .) }}
spec:
  replicas: {{ .Values.replicas }}
  revisionHistoryLimit: {{ .Values.revisionHistoryLimit }}
  {{- include "joiner.fields" (pick .Values "strategy") | nindent 2 }}
  selector:
    matchLabels:
      {{- include "joiner.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "joiner.fields" (dict "labels" (merge (include "joiner.selector" . | fromYaml) (.Values.podLabels | default dict)) "annotations" .Values.podAnnotations) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "joiner.account" . | quote }}
      automountServiceAccountToken: true
      {{- if not (kindIs "invalid" .Values.terminationGracePeriodSeconds) }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      {{- end }}
      {{- include "joiner.fields" $pod | nindent 6 }}
      containers:
        - name: {{ .Values.controller.containerName | quote }}
          image: {{ include "joiner.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          securityContext:
            {{- include "joiner.confinement" . | nindent 12 }}
          env:
            {{- if not (has "SYSTEM_NAMESPACE" $overridden) }}
            - name: SYSTEM_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- end }}
            {{- range $name, $value := $variables }}
            {{- if not (or (kindIs "invalid" $value) (eq (toString $value) "") (has $name $overridden)) }}
            - name: {{ $name }}
              value: {{ tpl (toString $value) $ | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http-metrics, containerPort: {{ .Values.controller.metrics.port }}, protocol: TCP}
            - {name: http, containerPort: {{ .Values.controller.healthProbe.port }}, protocol: TCP}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            initialDelaySeconds: 5
            timeoutSeconds: 30
          {{- with include "joiner.fields" (dict "envFrom" .Values.controller.envFrom "resources" .Values.controller.resources "volumeMounts" .Values.controller.extraVolumeMounts) }}
          {{- . | nindent 10 }}
          {{- end }}
        {{- range deepCopy (.Values.controller.sidecarContainer | default list) }}
        {{- $mounts := concat (.volumeMounts | default list) ($.Values.controller.extraVolumeMounts | default list) ($.Values.controller.sidecarVolumeMounts | default list) }}
        - {{- include "joiner.fields" (set . "volumeMounts" $mounts) | nindent 10 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "joiner.metadata" (dict "root" . "name" ($settings.shadow | ternary "" .Values.podDisruptionBudget.name)) }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "joiner.selector" . | nindent 6 }}
