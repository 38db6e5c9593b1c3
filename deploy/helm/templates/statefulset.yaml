{{- $v := .Values }}
{{- if not (or $v.tokens.secret $v.tls.mutual $v.allowUnauthenticated) }}
{{- fail "set tokens.secret, tls.mutual or allowUnauthenticated" }}
{{- end }}
{{- if and $v.tls.mutual (not $v.tls.secret) }}
{{- fail "tls.mutual is set, and needs tls.secret" }}
{{- end }}
{{- if hasKey $v.flags "drain_timeout" }}
{{- fail "flags.drain_timeout is set: use drainTimeoutSeconds, which the grace period follows" }}
{{- end }}
{{- if not (regexMatch "^[0-9]+$" (toJson $v.drainTimeoutSeconds | trimAll "\"")) }}
{{- fail (printf "drainTimeoutSeconds is %v, and must be a whole number" $v.drainTimeoutSeconds) }}
{{- end }}
{{- $secrets := dict "tokens" $v.tokens.secret "tls" $v.tls.secret -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "winnow.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "winnow.name" . }}
  replicas: {{ $v.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "winnow.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "winnow.selector" . | nindent 8 }}
      annotations: {{ toJson $v.podAnnotations }}
    spec:
      terminationGracePeriodSeconds: {{ add $v.drainTimeoutSeconds 30 }}
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      {{- with $v.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      affinity: {{ toJson $v.affinity }}
      tolerations: {{ toJson $v.tolerations }}
      containers:
        - name: winnow
          image: "{{ $v.image.repository }}:{{ $v.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ $v.image.pullPolicy }}
          # These follow the image's own, which open the three ports.
          args:
            - --device=cuda:0
            - --drain_timeout={{ int $v.drainTimeoutSeconds }}
            {{- if $v.tokens.secret }}
            - --tokens=/etc/winnow/tokens/tokens
            {{- end }}
            {{- if $v.tls.secret }}
            - --tls_certificate=/etc/winnow/tls/tls.crt
            - --tls_key=/etc/winnow/tls/tls.key
            {{- end }}
            {{- if $v.tls.mutual }}
            - --tls_client_ca=/etc/winnow/tls/ca.crt
            {{- end }}
            {{- if $v.allowUnauthenticated }}
            - --allow_unauthenticated
            {{- end }}
            {{- /* Helm would print a number of a million or more with an exponent. */}}
            {{- range $name, $value := $v.flags }}
            - {{ printf "--%s=%s" $name (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
            - { name: health, containerPort: 9465 }
          # Pinning a large host pool takes minutes.
          startupProbe:
            httpGet: { path: /livez, port: health }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /livez, port: health }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: health }
            periodSeconds: 2
          resources: {{ toJson $v.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $name }}, mountPath: /etc/winnow/{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
      volumes:
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: { secretName: {{ quote $secret }}, defaultMode: 0440 }
        {{- end }}
        {{- end }}
