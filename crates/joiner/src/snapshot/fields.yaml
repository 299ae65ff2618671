# Every field that a decision reads. A snapshot holds nothing else, and a near miss of one of these names is a mistake.
# A list is described by its items. A leaf says what --anonymize does:
#
#   keep       nothing                        key      replaces a label key, resource or driver that is not a public one
#   name       replaces it                    value    replaces it, unless the key beside it has public values
#   namespace  replaces it, as a namespace    labels   key and value, for each entry
#   private    leaves it out                  amounts  key, for each entry
#   reason     replaces it, unless it is one word or a duration
#   address    replaces it, unless it means every address
parts:
  - &test {key: key, operator: keep, values: value, minValues: keep}
  - &taint {key: key, value: value, effect: keep, timeAdded: keep}
  - &selector {matchLabels: labels, matchExpressions: *test}
  - &nodeTerm {matchExpressions: *test, matchFields: {key: keep, operator: keep, values: name}}
  - &podTerm
    topologyKey: key
    labelSelector: *selector
    namespaces: namespace
    namespaceSelector: *selector
    matchLabelKeys: key
    mismatchLabelKeys: key
  - &podAffinity
    requiredDuringSchedulingIgnoredDuringExecution: *podTerm
    preferredDuringSchedulingIgnoredDuringExecution: {weight: keep, podAffinityTerm: *podTerm}
  - &resources {requests: amounts, limits: amounts}
  - &container
    name: name
    restartPolicy: keep
    resources: *resources
    ports: {containerPort: keep, hostPort: keep, hostIP: address, protocol: keep}
  - &containerStatus {name: name, resources: *resources, allocatedResources: amounts}
  - &conditions {type: key, status: keep, reason: reason, message: private, lastTransitionTime: keep}
  - &metadata
    name: name
    namespace: namespace
    labels: labels
    creationTimestamp: keep
    deletionTimestamp: keep
    ownerReferences: {apiVersion: key, kind: reason, name: name}
    annotations:
      karpenter.sh/do-not-disrupt: reason
      karpenter.sh/nodepool-hash: keep
      karpenter.sh/nodepool-hash-version: keep
      controller.kubernetes.io/pod-deletion-cost: keep
      pv.kubernetes.io/bind-completed: keep
      storageclass.kubernetes.io/is-default-class: keep
      volume.beta.kubernetes.io/storage-class: name
      joiner.dev/budget-time-zone: keep
      joiner.dev/expire-ahead: keep
      joiner.dev/max-moves-per-hour: keep
      joiner.dev/min-saving: keep
      joiner.dev/volume-detach-timeout: keep
      joiner.dev/surge: keep
      joiner.dev/surged-from: name
  - &claimSpec
    requirements: *test
    nodeClassRef: {group: keep, kind: keep, name: name}
    taints: *taint
    startupTaints: *taint
    expireAfter: keep
    terminationGracePeriod: keep
    resources: {requests: amounts}
  - &pod
    metadata: *metadata
    spec:
      nodeName: name
      containers: *container
      initContainers: *container
      resources: *resources
      overhead: amounts
      priority: keep
      priorityClassName: name
      nodeSelector: labels
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: *nodeTerm}
          preferredDuringSchedulingIgnoredDuringExecution: {weight: keep, preference: *nodeTerm}
        podAffinity: *podAffinity
        podAntiAffinity: *podAffinity
      tolerations: {key: key, operator: keep, value: value, effect: keep}
      topologySpreadConstraints:
        topologyKey: key
        maxSkew: keep
        whenUnsatisfiable: keep
        labelSelector: *selector
        matchLabelKeys: key
        minDomains: keep
        nodeAffinityPolicy: keep
        nodeTaintsPolicy: keep
      volumes: {name: name, persistentVolumeClaim: {claimName: name}, ephemeral: {}}
      resourceClaims: {}
      hostNetwork: keep
      terminationGracePeriodSeconds: keep
    status:
      phase: keep
      nominatedNodeName: name
      startTime: keep
      conditions: {type: key, status: keep, reason: reason}
      containerStatuses: *containerStatus
      initContainerStatuses: *containerStatus
  - &workload
    metadata: *metadata
    spec: {replicas: keep, parallelism: keep, completions: keep, template: *pod, volumeClaimTemplates: {}}

Pod: *pod
DaemonSet: {metadata: *metadata, spec: {template: *pod}}
Node:
  metadata: *metadata
  spec: {providerID: name, taints: *taint, unschedulable: keep}
  status: {capacity: amounts, allocatable: amounts, conditions: {type: key, status: keep}}
NodeClaim:
  metadata: *metadata
  spec: *claimSpec
  status:
    nodeName: name
    providerID: name
    capacity: amounts
    allocatable: amounts
    lastPodEventTime: keep
    conditions: *conditions
NodePool:
  metadata: *metadata
  spec:
    template: {metadata: {labels: labels}, spec: *claimSpec}
    disruption: {consolidateAfter: keep, consolidationPolicy: keep, budgets: keep}
    limits: amounts
    weight: keep
    replicas: keep
  status: {conditions: *conditions}
EC2NodeClass:
  metadata:
    name: name
    deletionTimestamp: keep
    annotations: {joiner.dev/learned: keep, joiner.dev/digest: private}
  spec:
    subnetSelectorTerms: {}
    securityGroupSelectorTerms: {}
    amiSelectorTerms: {alias: keep}
    amiFamily: keep
    kubelet: {maxPods: keep, podsPerCore: keep, systemReserved: keep, kubeReserved: keep, evictionHard: keep, evictionSoft: keep}
    blockDeviceMappings: {deviceName: keep, rootVolume: keep, ebs: {volumeSize: keep}}
    instanceStorePolicy: keep
    networkInterfaces: keep
    connectionTracking: keep
    cpuOptions: keep
  status:
    subnets: {id: name, zone: keep, zoneID: keep}
    amis: {id: name, requirements: *test}
    conditions: *conditions
Namespace: {metadata: {name: namespace, labels: labels}}
LimitRange:
  metadata: *metadata
  spec: {limits: {type: keep, defaultRequest: amounts, default: amounts, max: amounts, min: amounts}}
PodDisruptionBudget:
  metadata: *metadata
  spec: {selector: *selector, maxUnavailable: keep, minAvailable: keep, unhealthyPodEvictionPolicy: keep}
  status: {disruptionsAllowed: keep}
PersistentVolumeClaim:
  metadata: *metadata
  spec: {volumeName: name, storageClassName: name, accessModes: keep}
  status: {phase: keep}
PersistentVolume:
  metadata: *metadata
  spec: {nodeAffinity: {required: {nodeSelectorTerms: *nodeTerm}}, csi: {driver: key}, awsElasticBlockStore: {}}
StorageClass:
  metadata: *metadata
  provisioner: key
  volumeBindingMode: keep
  allowedTopologies: {matchLabelExpressions: *test}
CSINode: {metadata: {name: name}, spec: {drivers: {name: key, allocatable: keep}}}
PriorityClass: {metadata: {name: name}, value: keep, globalDefault: keep}

# These are only checked: in a snapshot, their pods speak for them.
Deployment: *workload
StatefulSet: *workload
ReplicaSet: *workload
Job: *workload
CronJob: {metadata: *metadata, spec: {jobTemplate: *workload}}
