apiVersion: v1
kind: Service
{{ include "joiner.metadata" (dict "root" . "annotations" .Values.service.annotations) }}
spec:
  selector:
    {{- include "joiner.selector" . | nindent 4 }}
  # The metrics of an unready controller say why it is.
  publishNotReadyAddresses: true
  ports:
    - {name: http-metrics, port: {{ .Values.controller.metrics.port }}, targetPort: http-metrics, protocol: TCP}
{{- $monitor := .Values.serviceMonitor }}
{{- if and $monitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "joiner.metadata" (dict "root" . "labels" $monitor.additionalLabels) }}
spec:
  jobLabel: app.kubernetes.io/name
  {{- if not (kindIs "invalid" $monitor.sampleLimit) }}
  sampleLimit: {{ $monitor.sampleLimit | int }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "joiner.selector" . | nindent 6 }}
  endpoints:
    - {{- $relabelings := pick $monitor "relabelings" "metricRelabelings" | include "joiner.fields" | fromYaml }}
      {{- mergeOverwrite (dict "port" "http-metrics" "path" "/metrics") $relabelings ($monitor.endpointConfig | default dict) | toYaml | nindent 6 }}
{{- end }}
