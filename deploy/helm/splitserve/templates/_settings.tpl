{{/* The user's settings, as YAML. */}}
{{- define "splitserve.given" -}}
{{- $file := fromYaml .Values.config }}
{{- if $file.Error }}{{ fail (print "config is not a YAML file of settings: " $file.Error) }}{{ end }}
{{- toYaml (mergeOverwrite $file (deepCopy .Values.settings)) }}
{{- end }}

{{/* Each fleet that has workers, by role: its values, with `settings`, `replicas` and `port`. */}}
{{- define "splitserve.fleets" -}}
{{- $given := include "splitserve.given" . | fromYaml }}
{{- $asked := dict }}
{{- range list "context" "generation" "mixed" "encoder" }}
{{- $_ := set $asked . (dig (print . "_servers") "num_instances" -1 $given | int) }}
{{- end }}
{{- $isMixedOnly := and (gt $asked.mixed 0) (lt $asked.context 1) (lt $asked.generation 1) }}
{{- $fleets := dict }}
{{- range $role, $port := dict "context" 8100 "generation" 8200 "mixed" 8300 "encoder" 8400 }}
  {{- $count := get $asked $role }}
  {{- if lt $count 0 }}{{ $count = ternary 0 1 (or $isMixedOnly (eq $role "mixed" "encoder")) }}{{ end }}
  {{- if $count }}
    {{- $settings := mergeOverwrite (deepCopy $given) (get $given (print $role "_servers") | default dict) }}
    {{- $fleet := mergeOverwrite (deepCopy $.Values.workers) (get $.Values $role) }}
    {{- if $settings.ranks_per_host }}
      {{- fail "ranks_per_host cannot be used: a worker is one pod. Use Ray for one that spans hosts." }}
    {{- end }}
    {{- if and $fleet.autoscaling.enabled (dig "auto_balance_config" "enable" false $given) }}
      {{- fail "auto_balance_config cannot be used with a fleet's autoscaling, which counts pods by the role that they started in." }}
    {{- end }}
    {{- $_ := set $fleets $role (merge (dict "settings" $settings "replicas" $count "port" $port) $fleet) }}
  {{- end }}
{{- end }}
{{- if not (or $fleets.mixed (and $fleets.context $fleets.generation)) }}
  {{- fail "A deployment needs a context server and a generation server, or a mixed one." }}
{{- end }}
{{- toYaml $fleets }}
{{- end }}

{{/* The name that routers give the model, by this tree of settings. */}}
{{- define "splitserve.servedName" -}}
{{- $model := (.generation_servers).model | default (.mixed_servers).model | default .model }}
{{- .served_model_name | default $model | default "HuggingFaceTB/SmolLM2-135M-Instruct" }}
{{- end }}

{{/*
What every pod reads. Routers find each fleet by its headless Service's name. The model and its
revision are in each worker's arguments instead, so that an old pod that restarts during a roll
keeps its checkpoint.
*/}}
{{- define "splitserve.settingsFile" -}}
{{- $given := include "splitserve.given" . | fromYaml }}
{{- $named := $given }}{{/* through a roll, clients go on calling the model by its first name */}}
{{- with lookup "v1" "ConfigMap" .Release.Namespace (print (include "splitserve.name" .) "-settings") }}
{{- if not $given.served_model_name }}{{ $named = get .data "settings.yaml" | fromYaml }}{{ end }}
{{- end }}
{{- $settings := set (omit $given "model" "revision") "served_model_name" (include "splitserve.servedName" $named) }}
{{- $fleets := include "splitserve.fleets" . | fromYaml }}
{{- range $role := list "context" "generation" "mixed" "encoder" }}
  {{- $section := omit (get $settings (print $role "_servers") | default dict) "model" "revision" "num_instances" "urls" "urls_file" }}
  {{- with get $fleets $role }}
    {{- $_ := set $section "urls" (list (printf "%s-%s:%d" (include "splitserve.name" $) $role (int .port))) }}
  {{- end }}
  {{- $_ := set $settings (print $role "_servers") $section }}
{{- end }}
{{- $_ := set $settings "fleet_name" ($given.fleet_name | default (print .Release.Namespace "/" .Release.Name)) }}
{{- $service := print (include "splitserve.name" .) "-router" }}
{{- $qualified := print $service "." .Release.Namespace }}
{{- $hosts := $settings.allowed_hosts | default list }}
{{- if kindIs "string" $hosts }}{{ $hosts = list $hosts }}{{ end }}
{{- $_ := set $settings "allowed_hosts" (concat $hosts (list $service $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local"))) }}
{{- toYaml $settings }}
{{- end }}
