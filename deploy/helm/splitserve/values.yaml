# docs/deployment.md explains these.

image:
  repository: ""  # required: where you pushed the Dockerfile's image
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any of docs/configuration.md: the model, each fleet's num_instances, its parallel sizes...
settings: {}
# The same as one text, for `--set-file config=plan.yaml`. `settings` wins over it.
config: ""

# A Secret with `cluster-key`, `api-key` and, if you want them, `admin-key` and `hf-token`.
# Left empty, the chart makes one with all three keys.
keysSecret: ""

# Each rank gets one, unless its `device` is cpu.
gpuResource: nvidia.com/gpu
rdma:
  resource: ""  # the device plugin's name for it, such as rdma/hca_shared_devices_a
  count: 1

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}

# Where models and compiled kernels are kept. A claim here saves each new pod a download.
cacheVolume: {}  # an emptyDir

service:
  type: ClusterIP
  sessionAffinity: ClientIP  # a session, or a request to abort, is in one router
  annotations: {}

networkPolicy:
  enabled: true
  clients: []  # the peers that may reach the routers. Empty: all.
  scrapers: []  # those that may reach the workers' metrics. Empty: none.

router:
  replicas: 2
  insecure: false  # true lets them serve with neither `api-key` nor `tls.client_ca_file`
  # Where they store updated weights' paths and adapters' names, such as a ReadWriteMany claim.
  # With neither this nor cacheVolume, they refuse those changes.
  stateVolume: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  maxUnavailable: 1
  autoscaling: {enabled: false, min: 2, max: 8, metric: splitserve_open_requests, target: "200"}
  env: []
  podAnnotations: {}
  volumes: []
  volumeMounts: []
  placement: {}  # nodeSelector, tolerations, affinity, or any other field of a pod's spec

# For all fleets. `context`, `generation`, `mixed` and `encoder` take the same keys, and win.
workers:
  resources:
    requests: {cpu: "2", memory: 4Gi}
  maxUnavailable: 1
  loadTimeoutSeconds: 1800
  autoscaling: {enabled: false, min: 1, max: 8, metric: splitserve_busy_share, target: 700m}
  env: []
  podAnnotations: {}
  volumes: []
  volumeMounts: []
  placement: {}

context: {}
# One stream keeps a decoder busy, so these go by how full they are.
generation:
  autoscaling: {metric: splitserve_room_share}
mixed:
  autoscaling: {metric: splitserve_room_share}
encoder: {}
