{{- define "joiner.name" -}}
{{- .Values.nameOverride | default (contains "karpenter" .Release.Name | ternary "karpenter" "joiner") | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "joiner.fullname" -}}
{{- $name := include "joiner.name" . -}}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "joiner.account" -}}
{{- .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "joiner.fullname" .) "default") -}}
{{- end -}}

{{- define "joiner.selector" -}}
app.kubernetes.io/name: {{ include "joiner.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes root, and perhaps name or suffix, isGlobal, labels and annotations. */}}
{{- define "joiner.metadata" -}}
{{- $root := .root -}}
{{- $own := dict "helm.sh/chart" (printf "joiner-%s" $root.Chart.Version | replace "+" "_") "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
metadata:
  name: {{ .name | default (print (include "joiner.fullname" $root) (.suffix | default "")) | quote }}
  {{- if not .isGlobal }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- mergeOverwrite $own (include "joiner.selector" $root | fromYaml) ($root.Values.additionalLabels | default dict) (.labels | default dict) | toYaml | nindent 4 }}
  {{- with mergeOverwrite dict ($root.Values.additionalAnnotations | default dict) (.annotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{/* Takes root, kind, suffix and account. */}}
{{- define "joiner.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
{{ include "joiner.metadata" (dict "root" .root "suffix" .suffix "isGlobal" (eq .kind "ClusterRole")) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ print (include "joiner.fullname" .root) .suffix | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ .account | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}

{{- define "joiner.image" -}}
{{- $image := .Values.controller.image -}}
{{- if regexMatch "karpenter([/-]controller)?$" $image.repository -}}
{{- fail (printf "controller.image.repository is %s, which is Karpenter's image and would run Karpenter; remove controller.image from your values, or name an image of Joiner" $image.repository) -}}
{{- end -}}
{{- if and $image.digest (eq $image.repository "joiner") -}}
{{- fail "controller.image.digest is set without a repository, so it is probably that of Karpenter's image; remove it" -}}
{{- end -}}
{{- printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) -}}
{{- with $image.digest }}@{{ . }}{{ end -}}
{{- end -}}

{{- define "joiner.confinement" -}}
{{- $context := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "privileged" false "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
{{- range $key, $value := pick (.Values.controller.securityContext | default dict) "appArmorProfile" "seLinuxOptions" "seccompProfile" -}}
{{- if $value }}{{ $_ := set $context $key $value }}{{ end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end -}}

{{/* Writes those of a dict's fields that have a value. */}}
{{- define "joiner.fields" -}}
{{- $given := dict -}}
{{- range $key, $value := . }}{{ if $value }}{{ $_ := set $given $key $value }}{{ end }}{{ end -}}
{{- if $given }}{{ toYaml $given }}{{ end -}}
{{- end -}}

{{/* Writes the AWS gates that have a value, as Name=value with commas between. */}}
{{- define "joiner.awsGates" -}}
{{- $settings := .Values.settings -}}
{{- $gates := dict -}}
{{- if eq (toString $settings.enableDRA) "true" }}{{ $gates = dict "draNVIDIAGPU" true "draEFA" true }}{{ end -}}
{{- range $name, $value := $settings.awsFeatureGates -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $gates $name $value }}{{ end -}}
{{- end -}}
{{- $entries := list -}}
{{- range $name, $value := $gates -}}
  {{- $entries = append $entries (printf "%s=%v" (regexReplaceAll "^Dra([A-Z])" (title $name) "DRA${1}") $value) -}}
{{- end -}}
{{- join "," $entries -}}
{{- end -}}

{{- define "joiner.ignoresDRA" -}}
{{- if regexMatch "DRA(NVIDIAGPU|EFA)=true" (include "joiner.awsGates" .) -}}
false
{{- else if not (kindIs "invalid" .Values.settings.ignoreDRARequests) -}}
{{- .Values.settings.ignoreDRARequests -}}
{{- end -}}
{{- end -}}
