{{- range $role, $fleet := include "splitserve.fleets" . | fromYaml }}
{{- $it := dict "root" $ "role" $role "values" $fleet }}
{{- $settings := $fleet.settings }}
{{- $devices := dict }}
{{- if ne (toString $settings.device) "cpu" }}
{{- $_ := set $devices $.Values.gpuResource (mul ($settings.tensor_parallel_size | default 1) ($settings.pipeline_parallel_size | default 1)) }}
{{- end }}
{{- with $.Values.rdma.resource }}{{ $_ := set $devices . $.Values.rdma.count }}{{ end }}
---
{{ include "splitserve.deployment" $it }}
          args:
            - {{ $role }}
            {{- with $settings.model }}
            - {{ quote . }}
            {{- end }}
            {{- with $settings.revision }}
            - {{ print "--revision=" . | quote }}
            {{- end }}
            - --config=/etc/splitserve/settings.yaml
            - --host=$(POD_IP)
            - --port={{ $fleet.port }}
            - --metrics-port=9100
            - --probe-port=9101
          ports:
            - {name: grpc, containerPort: {{ $fleet.port }}}
            - {name: metrics, containerPort: 9100}
            - {name: probe, containerPort: 9101}
          resources: {{ toJson (merge (deepCopy $fleet.resources) (dict "limits" $devices)) }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]{{ if $.Values.rdma.resource }}, add: [IPC_LOCK]{{ end }}}
          startupProbe:  # a checkpoint that the routers refuse must not replace one that serves
            tcpSocket: {port: probe}
            periodSeconds: 5
            failureThreshold: {{ div $fleet.loadTimeoutSeconds 5 | max 1 }}
          readinessProbe:
            {{- if $settings.cluster_tls }}{{/* the kubelet's gRPC probe has no TLS */}}
            tcpSocket: {port: grpc}
            {{- else }}
            grpc: {port: {{ $fleet.port }}}
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # not its health, which a pause turns off. A stalled one exits by itself.
            tcpSocket: {port: grpc}
---
apiVersion: v1
kind: Service
{{ include "splitserve.metadata" $it }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # routers must still reach one that is paused or draining
  selector: {{- include "splitserve.labels" $it | nindent 4 }}
  ports:
    - {name: grpc, port: {{ $fleet.port }}, targetPort: grpc}
---
{{ include "splitserve.policies" $it }}
{{- end }}
