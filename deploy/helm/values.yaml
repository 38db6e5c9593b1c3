# One for each GPU.
replicas: 1

image:
  # Where you pushed the image that the Dockerfile builds.
  repository: winnow
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# At least one of tokens.secret, tls.mutual and allowUnauthenticated must be set.
tokens:
  # A Secret whose key `tokens` has lines of TOKEN TENANT [admin].
  secret: ""
tls:
  # A Secret with tls.crt and tls.key.
  secret: ""
  # Clients need a certificate from that Secret's ca.crt.
  mutual: false
allowUnauthenticated: false

# How long a pod that is told to stop still serves its sequences. Its grace period is 30 s longer.
drainTimeoutSeconds: 300

# Any of winnow-server's other flags. Pinned host_memory counts toward the pod's memory.
flags:
  memory: 64GiB
  log_format: json
  audit_rate: 0.001

resources:
  requests: { cpu: 4, memory: 8Gi }
  limits: { nvidia.com/gpu: 1 }

# How many pods a voluntary disruption may take at once.
maxUnavailable: 1

# This needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

runtimeClassName: ""
podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
