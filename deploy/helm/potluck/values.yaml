image:
  # Where you pushed the image that deploy/container/Dockerfile builds. The default is for an image
  # that each machine has imported: under this name, none is ever pulled from a stranger.
  repository: localhost/potluck
  # A pool runs REPOSITORY:TAG-VARIANT. The tag defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each pool is a StatefulSet, and takes from `defaults` what it doesn't set. No two pods of a
# release share a machine, so give each pool a nodeSelector if there are several.
pools:
  cpu:
    replicas: 1
  gpu:
    replicas: 0
    variant: cuda
    gpu:
      count: 1
    tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule

defaults:
  replicas: 1
  # cpu, cuda or vulkan.
  variant: cpu
  # A whole image reference, in place of the one made from `image` and `variant`.
  image: ""
  gpu:
    # On NixOS with k3s: nvidia.com/gpu-all, and the runtime class nvidia.
    resource: nvidia.com/gpu
    count: 0
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  nodeAffinity: {}
  tolerations: []
  # In an upgrade, the time that a new pod has to load its models before the next one goes.
  minReadySeconds: 30
  # A node sizes its threads and its share of RAM to the limits. Without one it offers all free RAM.
  resources:
    requests:
      cpu: 500m
      memory: 1Gi
  # Holds the model store and the node's identity. Without it, a new pod starts with neither.
  persistence:
    enabled: true
    size: 100Gi
    storageClass: ""
  # Other flags of `potluck up`, as in {memory: 6G, device: [CUDA0], no-standby: true}.
  settings: {}
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 8373
    runAsGroup: 8373
    fsGroup: 8373
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]

# Loaded at start. Each is a name, or a name with replicas, context, kvCache, split, promptTokens,
# draft, speculation and activations.
models: []

secret:
  # A Secret of your own, with the keys `secret`, `api-key` and, for gated models, `hf-token`.
  existing: ""
  # Otherwise the chart makes one. What is left empty is generated at random, and kept from then on.
  clusterSecret: ""  # Or the code from `potluck invite`, to join a cluster that exists.
  apiKey: ""
  hfToken: ""

api:
  port: 8373
  # Names for --allow-host, besides those of the Service and the Ingress.
  allowedHosts: []
  # Web pages whose scripts may use the API.
  allowedOrigins: []

mesh:
  port: 8374
  # hostPort or hostNetwork offers the mesh at each machine's own address, for members outside.
  expose: none
  # HOST:PORT of members outside the cluster, for the pods to dial.
  peers: []

# "::" where a pod's first address is IPv6. The API then listens on IPv6 alone.
listenAddress: 0.0.0.0
clusterDomain: cluster.local
logFormat: json

termination:
  # For Services to stop sending requests, before the node begins to refuse them.
  delaySeconds: 5
  # For running requests to finish.
  drainSeconds: 120

# All three ask /health, which depends on no peer and no model.
probes:
  startup:
    periodSeconds: 2
    timeoutSeconds: 2
    failureThreshold: 300
  readiness:
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: 3
  liveness:
    periodSeconds: 20
    timeoutSeconds: 10
    failureThreshold: 6

service:
  type: ClusterIP
  port: 8373
  annotations: {}
  # A dashboard's sign-in and a stored response live on one node.
  sessionAffinity: ClientIP

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

ingress:
  enabled: false
  className: ""
  hosts: []
  # A Secret with the certificate for those hosts.
  tlsSecret: ""
  # A response that isn't streamed sends nothing until it is whole.
  timeoutSeconds: 3600
  annotations: {}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
